"""The public functions. Each resolves its sources and calls `core` or `storage`.

The other front ends call `analysis`, `checkpoints`, `publishing`, `runs`, `transforms` and
`trees`.
"""
