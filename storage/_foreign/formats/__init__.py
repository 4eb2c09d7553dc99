"""One module for each row of the table of formats, and the guards that some of them need."""
