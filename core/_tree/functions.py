"""Flattening, mapping and reducing trees, with the signatures of `jax.tree_util`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from . import fast_flatten as skeletons
from .fast_flatten import IsLeaf, PathsAndLeaves
from .jax_registration import catch_up
from .node_types import DICT, NodeType
from .registry import jax_view
from .treedef import PyTreeDef, as_treedef


class _Unspecified:
    def __repr__(self) -> str:
        return "<unspecified>"


_UNSPECIFIED: object = _Unspecified()


def tree_flatten(tree: object, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """Split a tree into a list of its leaves and a treedef, which holds its structure.

    The keys of a dict are visited in sorted order, and None is a node without children. A subtree
    for which `is_leaf` is true counts as one leaf.

    >>> tree_flatten({"b": 1, "a": (2, None)})
    ([2, 1], PyTreeDef({'a': (*, None), 'b': *}))
    """
    leaves, skeleton = skeletons.flatten(tree, is_leaf)
    return leaves, PyTreeDef(skeleton, len(leaves))


def tree_unflatten(treedef: PyTreeDef, leaves: Iterable[object]) -> Any:
    """Build a tree with the structure `treedef` from `leaves`: the inverse of `tree_flatten`.

    >>> tree_unflatten(tree_structure({"a": 0, "b": [0]}), [1, 2])
    {'a': 1, 'b': [2]}
    """
    return as_treedef(treedef).unflatten(leaves)


def tree_leaves(tree: object, is_leaf: IsLeaf = None) -> list[Any]:
    """A list of the leaves of `tree`, in the order of `tree_flatten`.

    >>> tree_leaves([1, {"a": 2}, None])
    [1, 2]
    """
    return skeletons.flatten(tree, is_leaf)[0]


def tree_structure(tree: object, is_leaf: IsLeaf = None) -> PyTreeDef:
    """The structure of `tree`, without its leaves.

    >>> tree_structure([1, {"a": 2}, None])
    PyTreeDef([*, {'a': *}, None])
    """
    return tree_flatten(tree, is_leaf)[1]


def tree_map(f: Callable[..., object], tree: object, *rest: object, is_leaf: IsLeaf = None) -> Any:
    """Call `f` on each leaf of `tree`, and return the results in a tree of the same structure.

    With more trees in `rest`, `f` also gets what each of them has in that leaf's place. They must
    have the structure of `tree`, except that they may have a subtree where `tree` has a leaf.

    >>> tree_map(lambda w, g: w - g, {"w": 3, "b": [2]}, {"w": 1, "b": [1]})
    {'b': [1], 'w': 2}
    """
    leaves, treedef = tree_flatten(tree, is_leaf)
    if not rest:
        return treedef.unflatten([f(leaf) for leaf in leaves])
    others = [treedef._up_to(other, "tree_map tree") for other in rest]
    return treedef.unflatten([f(*xs) for xs in zip(leaves, *others, strict=True)])


def tree_flatten_with_path(
    tree: object, is_leaf: Callable[..., bool] | None = None, is_leaf_takes_path: bool = False
) -> tuple[PathsAndLeaves, PyTreeDef]:
    """Like `tree_flatten`, with each leaf as a pair `(key path, leaf)`.

    With `is_leaf_takes_path`, `is_leaf` is called as `is_leaf(key path, subtree)`.

    >>> tree_flatten_with_path({"a": [1]})
    ([((DictKey(key='a'), SequenceKey(idx=0)), 1)], PyTreeDef({'a': [*]}))
    """
    test = is_leaf if is_leaf_takes_path else skeletons.ignoring_path(is_leaf)
    opened = skeletons.open_with_keys(tree, test)
    found = skeletons.paths_and_leaves(opened)
    return found, PyTreeDef(skeletons.skeleton_of(opened), len(found))


def tree_leaves_with_path(
    tree: object, is_leaf: Callable[..., bool] | None = None, is_leaf_takes_path: bool = False
) -> PathsAndLeaves:
    """A list of the leaves of `tree`, each as a pair `(key path, leaf)`.

    >>> tree_leaves_with_path([5])
    [((SequenceKey(idx=0),), 5)]
    """
    return tree_flatten_with_path(tree, is_leaf, is_leaf_takes_path)[0]


def tree_map_with_path(
    f: Callable[..., object],
    tree: object,
    *rest: object,
    is_leaf: Callable[..., bool] | None = None,
    is_leaf_takes_path: bool = False,
) -> Any:
    """Like `tree_map`, calling `f(key path, leaf, *others)`.

    >>> from pytree_nb.core import keystr
    >>> tree_map_with_path(lambda path, x: keystr(path), {"a": [1]})
    {'a': ["['a'][0]"]}
    """
    pairs, treedef = tree_flatten_with_path(tree, is_leaf, is_leaf_takes_path)
    others = [treedef._up_to(other, "tree_map_with_path tree") for other in rest]
    return treedef.unflatten([f(*pair, *xs) for pair, *xs in zip(pairs, *others, strict=True)])


def tree_reduce(
    function: Callable[[Any, Any], object],
    tree: object,
    initializer: object = _UNSPECIFIED,
    is_leaf: IsLeaf = None,
) -> Any:
    """Combine the leaves from left to right with `function`, as `functools.reduce` does.

    >>> tree_reduce(max, {"a": 1, "b": [5, 2]})
    5
    """
    start = () if initializer is _UNSPECIFIED else (initializer,)
    return functools.reduce(function, tree_leaves(tree, is_leaf), *start)


def tree_reduce_associative(
    operation: Callable[[Any, Any], object],
    tree: object,
    *,
    identity: object = _UNSPECIFIED,
    is_leaf: IsLeaf = None,
) -> Any:
    """Combine the leaves with an associative `operation`, by halves and not one by one.

    `identity` is the result for a tree that has no leaves.

    >>> tree_reduce_associative(lambda a, b: f"({a} {b})", [1, 2, 3, 4])
    '((1 2) (3 4))'
    """
    if leaves := tree_leaves(tree, is_leaf):
        return _by_halves(operation, leaves)
    if identity is _UNSPECIFIED:
        raise TypeError("Must specify identity to reduce a tree that has no leaves.")
    return identity


def _by_halves(operation: Callable[[object, object], object], xs: list[object]) -> object:
    if not (half := len(xs) // 2):
        return xs[0]
    return operation(_by_halves(operation, xs[:half]), _by_halves(operation, xs[half:]))


def tree_all(tree: object, *, is_leaf: IsLeaf = None) -> bool:
    """Whether every leaf is true.

    >>> tree_all([True, {"a": False}])
    False
    """
    return all(tree_leaves(tree, is_leaf))


def all_leaves(iterable: Iterable[object], is_leaf: IsLeaf = None) -> bool:
    """Whether every element of `iterable` is a leaf.

    >>> all_leaves([1, "a"]), all_leaves([1, [2]])
    (True, False)
    """
    return all((is_leaf is not None and is_leaf(x)) or jax_view(type(x)) is None for x in iterable)


def is_tree_node(typ: type) -> bool:
    """Whether instances of `typ` are nodes.

    >>> is_tree_node(dict), is_tree_node(set)
    (True, False)
    """
    return jax_view(typ) is not None


def _required_node_type(tree: object) -> NodeType:
    catch_up()
    kind = jax_view(type(tree))
    if kind is None:
        raise ValueError(f"can't tree-flatten type: {type(tree)}. It is a leaf.")
    return kind


def flatten_one_level(tree: object) -> tuple[Iterable[Any], Any]:
    """Open only the root of `tree`, and return its children and its static data.

    >>> flatten_one_level({"b": [1], "a": 2})
    ((2, [1]), ('a', 'b'))
    """
    kind = _required_node_type(tree)
    children, aux = kind.split(tree)
    if kind is DICT and isinstance(aux, list):
        return tuple(children), tuple(aux)
    return children if type(children) is tuple else list(children), aux


def flatten_one_level_with_keys(tree: object) -> tuple[Iterable[tuple[Any, Any]], Any]:
    """Like `flatten_one_level`, with each child as a pair `(key, child)`.

    >>> flatten_one_level_with_keys([5])
    ([(SequenceKey(idx=0), 5)], None)
    """
    kind = _required_node_type(tree)
    keys, children, aux = kind.keyed(tree)
    pairs = list(zip(keys, children, strict=True))
    return pairs, tuple(aux) if kind is DICT and isinstance(aux, list) else aux
