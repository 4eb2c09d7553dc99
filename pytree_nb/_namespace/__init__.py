"""Code that touches the variables of a notebook. The magics and the widget share it.

They may use `undo`, `change`, `changes`, `objects`, `names`, `cell_function`, `fingerprint` and
`mistake`.
"""
