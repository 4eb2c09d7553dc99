"""Saving: prepare a tree, write its chunks from one process or several, and commit.

`save` is for a path. A store's save puts `begin`, `prepare` and `write_checkpoint` together itself.
"""
