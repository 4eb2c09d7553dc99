"""The public functions. `pytree_nb` exports them.

The magics, the widget and the command call them through `trees`, `checkpoints` and `analysis`.
"""
