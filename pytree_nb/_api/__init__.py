"""The public functions. `pytree_nb` exports them."""
