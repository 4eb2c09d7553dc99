"""What a training program writes beside its checkpoints: logged metrics, and its settings.

`logged` holds the curves of any source. `tensorboard_logs` and `metrics_csv` read the loggers'
files, and `settings` the files of hyperparameters. `home` says in which folder these lie.
"""
