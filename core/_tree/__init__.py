"""The pytree machinery that is compatible with JAX: node types, keys, treedefs and traversal.

Besides what `pytree_nb.core` exports, other packages open and rebuild trees with `branch`, write
paths with `keys` and `path_text`, and inspect nodes with `registry`, `node_types`,
`state_node_types`, `stand_ins` and `class_names`.
"""
