"""Saving: prepare a tree, write its chunks from one process or several, and commit.

`save` writes a checkpoint to a location. A store's save puts `begin`, `prepare`, `shard_assignment`
and `write_checkpoint` together itself. A `receipt` tells a front end how far either has come.
The processes of a job find each other in `process_group`, and divide a store by `claims`.
A model's folder is written with the checks of `export`.
"""
