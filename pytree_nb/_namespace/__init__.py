"""Code that touches the variables of a notebook: undo, and functions made from cells."""
