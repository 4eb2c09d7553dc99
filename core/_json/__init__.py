"""Trees as JSON records, as checkpoints store them.

Other packages may use `encode`, `decode`, `leaf_types`, `quantized_tensors` and `treedef_json`.
"""
