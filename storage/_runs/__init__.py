"""Runs, which are checkpoints by step.

`refs`, `history` and `average` read any `protocol.Run`. The rest is for a store of ours.
"""
