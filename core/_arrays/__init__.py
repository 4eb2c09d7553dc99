"""One interface to the arrays of NumPy, JAX and PyTorch, and to arrays that are read on demand.

Other packages ask `dispatch` about any leaf: its `Spec`, a reader of its values, or its library's
`adapter`. They may also use `spec`, `grid`, `dtypes`, `convert`, `memory`, `lazy`, `tiles`,
`scratch`, `read_ahead` and `narrow_sums`. Only code that is about one library imports `jax_adapter`
or `torch_adapter`.
"""
