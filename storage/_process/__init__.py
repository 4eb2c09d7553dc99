"""The user's process: its signals, its exit status, its executors, its rank and its notebook.

Other packages may use every module: `signals`, `exit_status`, `executor`, `ranks` and `notebook`.
"""
