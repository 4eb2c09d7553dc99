"""Pytrees without JAX: the functions of `jax.tree_util`, and maps and scans along axes.

A tree is a nest of containers, such as dicts, lists and tuples. The containers are its nodes, and
the values in them, such as arrays, are its leaves. A treedef is a tree's structure without the
leaves. A node's static data is all that it holds besides its children, such as a dict's keys.
"""

from . import _released, filtering, nest
from ._axes.blockwise import arg_is_blockwise
from ._axes.mapped_axes import flatten_axes, tree_stack, tree_unstack
from ._axes.ravel import Unravel, ravel_pytree
from ._axes.scan import map_fn, scan
from ._axes.sharded_apply import sharded_apply, sharded_map
from ._tree.functions import (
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
from ._tree.keys import (
    DictKey,
    FlattenedIndexKey,
    GetAttrKey,
    KeyEntry,
    KeyPath,
    SequenceKey,
    keystr,
)
from ._tree.partial import Partial
from ._tree.prefix_errors import prefix_errors
from ._tree.register import (
    register_dataclass,
    register_pytree_node,
    register_pytree_node_class,
    register_pytree_with_keys,
    register_pytree_with_keys_class,
    register_static,
)
from ._tree.transpose import (
    tree_broadcast,
    tree_transpose,
    treedef_children,
    treedef_is_leaf,
    treedef_tuple,
)
from ._tree.treedef import PyTreeDef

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
    "Unravel",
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
