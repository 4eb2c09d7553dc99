"""The tree functions of `jax.tree_util` without JAX, and maps and scans along axes."""

from . import _released, filtering, nest
from ._algebra import (
    tree_broadcast,
    tree_transpose,
    treedef_children,
    treedef_is_leaf,
    treedef_tuple,
)
from ._axes import flatten_axes, tree_stack, tree_unstack
from ._blocks import arg_is_blockwise
from ._keys import DictKey, FlattenedIndexKey, GetAttrKey, KeyEntry, KeyPath, SequenceKey, keystr
from ._mismatch import prefix_errors
from ._partial import Partial
from ._ravel import ravel_pytree
from ._register import (
    register_dataclass,
    register_pytree_node,
    register_pytree_node_class,
    register_pytree_with_keys,
    register_pytree_with_keys_class,
    register_static,
)
from ._scans import map_fn, scan
from ._sharded import sharded_apply, sharded_map
from ._treedef import PyTreeDef
from ._trees import (
    all_leaves,
    flatten_one_level,
    flatten_one_level_with_keys,
    is_tree_node,
    tree_all,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_with_path,
    tree_reduce,
    tree_reduce_associative,
    tree_structure,
    tree_unflatten,
)

_released.keep_old_pickles_loadable()

__all__ = [
    "DictKey",
    "FlattenedIndexKey",
    "GetAttrKey",
    "KeyEntry",
    "KeyPath",
    "Partial",
    "PyTreeDef",
    "SequenceKey",
    "all_leaves",
    "arg_is_blockwise",
    "filtering",
    "flatten_axes",
    "flatten_one_level",
    "flatten_one_level_with_keys",
    "is_tree_node",
    "keystr",
    "map_fn",
    "nest",
    "prefix_errors",
    "ravel_pytree",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "register_pytree_with_keys",
    "register_pytree_with_keys_class",
    "register_static",
    "scan",
    "sharded_apply",
    "sharded_map",
    "tree_all",
    "tree_broadcast",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_with_path",
    "tree_reduce",
    "tree_reduce_associative",
    "tree_stack",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
    "tree_unstack",
    "treedef_children",
    "treedef_is_leaf",
    "treedef_tuple",
]
