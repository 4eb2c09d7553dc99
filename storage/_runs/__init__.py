"""Runs: checkpoints, statistics and metrics by step.

`refs`, `timeline`, `log`, `history`, `norms`, `check_run`, `verify_run` and `average` read any
`protocol.BaseRun`. A store of ours is made of `native`, `arguments`, `save_step`, `prune`,
`step_index`, `late_metrics`, `background`, `record_step` and `records`.
"""
