"""Statistics, differences and checks of trees, computed block by block.

Other packages call `stats`, `stacked_stats`, `pooling`, `diff`, `find_renames` and `check`, and
show results with `table` and `render`. A save records statistics with `block_summary` and
`nonfinite`.
"""
