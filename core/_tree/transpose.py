"""Combining structures, and moving leaves from one structure to another."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

from .fast_flatten import IsLeaf, nodes, steps_of
from .functions import tree_flatten, tree_leaves, tree_structure
from .node_types import TUPLE
from .treedef import PyTreeDef, as_treedef


def treedef_tuple(treedefs: Iterable[PyTreeDef]) -> PyTreeDef:
    """The structure of a tuple of trees with these structures.

    >>> treedef_tuple([tree_structure(1), tree_structure([1, 2])])
    PyTreeDef((*, [*, *]))
    """
    parts = [as_treedef(treedef)._skeleton for treedef in treedefs]
    return PyTreeDef([*steps_of(TUPLE, None, len(parts)), *chain.from_iterable(parts)])


def treedef_children(treedef: PyTreeDef) -> list[PyTreeDef]:
    """The structures of the root's children.

    >>> treedef_children(tree_structure((1, [2])))
    [PyTreeDef(*), PyTreeDef([*])]
    """
    return as_treedef(treedef).children()


def treedef_is_leaf(treedef: PyTreeDef) -> bool:
    """Whether the root has no children: it is a leaf, or an empty node such as None.

    >>> [treedef_is_leaf(tree_structure(x)) for x in (1, None, [1])]
    [True, True, False]
    """
    root = next(nodes(as_treedef(treedef)._skeleton))
    return root is None or not root[2]


def tree_transpose(
    outer_treedef: PyTreeDef, inner_treedef: PyTreeDef | None, pytree_to_transpose: object
) -> Any:
    """Turn a tree of trees inside out, such as a list of dicts into a dict of lists.

    If `inner_treedef` is None, it is the structure of the first inner tree.

    >>> steps = [{"loss": 3, "acc": 0}, {"loss": 2, "acc": 1}]
    >>> tree_transpose(tree_structure([0, 0]), None, steps)
    {'acc': [0, 1], 'loss': [3, 2]}
    """
    outer, leaves = as_treedef(outer_treedef), tree_leaves(pytree_to_transpose)
    if inner_treedef is None:
        if not outer.num_leaves:
            raise ValueError(f"{outer} holds no inner tree to learn from; pass inner_treedef.")
        inner_treedef = tree_structure(outer._up_to(pytree_to_transpose, "pytree_to_transpose")[0])
    inner = as_treedef(inner_treedef)
    width = inner.num_leaves
    if len(leaves) != outer.num_leaves * width:
        found = outer.compose(inner)._mismatch(pytree_to_transpose, exact=True)
        raise TypeError(
            f"Mismatch: expected {outer.num_leaves} inner trees of {width} leaves each, "
            f"got {len(leaves)} leaves in all.\n{found.text('pytree_to_transpose')}"
        )
    return inner.unflatten([outer.unflatten(leaves[i::width]) for i in range(width)])


def spread(prefix: object, full: object, is_leaf: IsLeaf, name: str) -> list[object]:
    """For each leaf of `full`, the leaf of `prefix` that covers it."""
    values, treedef = tree_flatten(prefix, is_leaf)
    pairs = zip(values, treedef._up_to(full, name), strict=True)
    return [value for value, subtree in pairs for _ in tree_leaves(subtree)]


def tree_broadcast(prefix_tree: object, full_tree: object, is_leaf: IsLeaf = None) -> Any:
    """A tree like `full_tree`, with each leaf of `prefix_tree` repeated over the leaves below it.

    >>> tree_broadcast({"a": 0.1, "b": 0.0}, {"a": [1, 2], "b": 3})
    {'a': [0.1, 0.1], 'b': 0.0}
    """
    treedef = tree_structure(full_tree)
    return treedef.unflatten(spread(prefix_tree, full_tree, is_leaf, "tree_broadcast prefix_tree"))
