"""Checkpoints and stores. The public names are in `pytree_nb`."""
