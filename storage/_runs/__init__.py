"""Runs, which are checkpoints by step.

`refs`, `log`, `history`, `norms`, `trouble`, `verify_run` and `average` read any `protocol.Run`.
A store of ours is made of `native`, `arguments`, `retention`, `save_step`, `step_index`, `rewind`,
`background`, `record_step` and `records`, and `records_run` opens its records as steps.
`other_tools` and `nested_stores` notice that a folder which is to become a store holds other runs.
"""
