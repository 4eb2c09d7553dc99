"""One interface to the arrays of NumPy, JAX and PyTorch, and to arrays that are read on demand."""
