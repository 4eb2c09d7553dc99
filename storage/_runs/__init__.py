"""Runs, which are checkpoints by step.

`refs`, `log`, `history`, `norms`, `trouble`, `verify_run` and `average` read any `protocol.Run`.
A store of ours is made of `native`, `arguments`, `retention`, `save_step`, `step_index`, `rewind`,
`background`, `record_step` and `records`.
"""
