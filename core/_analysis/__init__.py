"""Statistics, differences and checks of trees, computed block by block.

Other packages call `stats`, `stacked_stats`, `pooling`, `diff`, `find_renames`,
`quantized_codes` and `check`, and show results with `table` and `render`. A store records and
judges statistics with `block_summary`, `histogram_sketch`, `measures`, `nonfinite`, `oddities` and
`name_heuristics`. A heatmap uses `matrix_cells`, and an export `text_entries`.
Advice on paths that do not pair comes from `prefix`. A run's metrics are `curves`, for `plot`.
A change is explained with `change_summary`, `index_distance`, `spectrum` and `singular_values`, and
measured with `array_distance` and `reduce`. A monitor words its `faults` by `repeated_layers`.
"""
