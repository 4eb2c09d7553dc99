"""A sweep: the runs below a folder, of any tool. `discover` finds them; `table` compares them."""
