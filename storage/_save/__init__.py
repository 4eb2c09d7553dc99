"""Saving: prepare a tree, write its chunks from one process or several, and commit."""
