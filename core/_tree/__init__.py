"""The pytree machinery that is compatible with JAX: node types, keys, treedefs and traversal.

Other packages traverse trees with `functions`, `transpose`, `treedef` and `fast_flatten`, open and
rebuild them with `branch`, write paths with `keys` and `path_text`, and inspect nodes with
`registry`, `node_types`, `state_node_types`, `stand_ins` and `class_names`.
"""
