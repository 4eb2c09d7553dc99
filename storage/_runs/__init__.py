"""Runs, which are checkpoints by step.

`refs`, `history` and `average` read any `protocol.Run`. A store of ours is made of `native`,
`arguments`, `retention`, `save_step` and `background`. `other_tools` recognizes the run folders
that we do not read, and `nested_stores` a folder of stores.
"""
