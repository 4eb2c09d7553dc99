"""Living with the user's process: its signals, its exit status and its executors."""
