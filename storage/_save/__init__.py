"""Saving: prepare a tree, write its chunks from one process or several, and commit.

`save` writes a checkpoint to a location. A store's save puts `begin`, `prepare`, `shard_assignment`
and `write_checkpoint` together itself. A `receipt` tells a front end how far either has come.
A model's folder is written with the checks of `export`.
"""
