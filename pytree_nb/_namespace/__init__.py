"""Code that touches the variables of a notebook. The magics and the widget share it.

They may use `variables`, `undo`, `changes`, `cell_function`, `fingerprint` and `mistake`.
"""
