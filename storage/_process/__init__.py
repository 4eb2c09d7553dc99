"""Living with the user's process: its signals, its exit status, its executors and its rank.

Other packages may use every module: `signals`, `exit_status`, `executor` and `ranks`.
"""
