"""Living with the user's process: its signals, its exit status and its executors.

Other packages may use every module: `signals`, `exit_status` and `executor`.
"""
