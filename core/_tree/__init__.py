"""The pytree machinery that is compatible with JAX: node types, keys, treedefs and traversal."""
