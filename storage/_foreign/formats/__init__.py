"""One file for each format of another tool, with the guards that it needs."""
