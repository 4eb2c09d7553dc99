"""The private calls of other libraries, in one file for each, and blame for their faults."""
