"""Checkpoints and stores. The public names are in `pytree_nb`.

The front ends resolve what a user names with `_source`. docs/architecture.md
describes the packages.
"""
