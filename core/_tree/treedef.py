"""The structure of a tree, as a value."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from .._runtime.text import brief
from . import fast_flatten as skeletons
from .branch import LEAF, Branch
from .fast_flatten import Skeleton, class_of, count_leaves, fold, nodes, steps_of
from .jax_registration import catch_up
from .node_types import DICT, LIST, NAMEDTUPLE, NONE, TUPLE, NodeType
from .prefix_errors import Mismatch, mismatches
from .registry import jax_view


class PyTreeDef:
    """The structure of a tree, without its leaves. `tree_flatten` and `tree_structure` make one.

    >>> from pytree_nb.core import tree_structure
    >>> treedef = tree_structure({"w": 1, "stats": (2, None)})
    >>> treedef
    PyTreeDef({'stats': (*, None), 'w': *})
    >>> treedef.num_leaves, treedef.num_nodes
    (2, 5)

    Two treedefs are equal if their trees have the same structure. One of ours also equals JAX's
    for that structure, but only when ours is on the left of `==` or `!=`, and their hashes differ.
    """

    __slots__ = ("__weakref__", "_hash", "_num_leaves", "_skeleton")

    def __init__(self, _skeleton: Skeleton, _num_leaves: int | None = None, /) -> None:
        self._skeleton = _skeleton
        self._num_leaves = count_leaves(_skeleton) if _num_leaves is None else _num_leaves
        self._hash: int | None = None

    @property
    def num_leaves(self) -> int:
        """How many leaves `unflatten` takes."""
        return self._num_leaves

    @property
    def num_nodes(self) -> int:
        """How many nodes there are, counting the leaves."""
        return sum(1 for _ in nodes(self._skeleton))

    def unflatten(self, leaves: Iterable[object], /) -> Any:
        """Build a tree of this structure from `leaves`.

        >>> from pytree_nb.core import tree_structure
        >>> tree_structure({"a": 0, "b": [0]}).unflatten([1, 2])
        {'a': 1, 'b': [2]}
        """
        catch_up()
        return skeletons.unflatten(self._skeleton, iter(self._counted(leaves)))

    def _counted(self, leaves: Iterable[object]) -> list[object]:
        if type(leaves) is not list:
            # Taking one extra detects too many leaves, even from an endless iterator.
            leaves = [x for _, x in zip(range(self._num_leaves + 1), leaves, strict=False)]
        if len(leaves) < self._num_leaves:
            raise ValueError(
                f"Too few leaves for PyTreeDef; expected {self._num_leaves}, got {len(leaves)}"
            )
        if len(leaves) > self._num_leaves:
            raise ValueError(f"Too many leaves for PyTreeDef; expected {self._num_leaves}.")
        return leaves

    def flatten_up_to(self, tree: object, /) -> list[Any]:
        """The subtrees of `tree` that stand where this structure has its leaves.

        >>> from pytree_nb.core import tree_structure
        >>> tree_structure([0, 0]).flatten_up_to([(1, 2), None])
        [(1, 2), None]
        """
        return self._up_to(tree, "tree")

    def _up_to(self, tree: object, name: str) -> list[object]:
        found = skeletons.gather(self._skeleton, tree)
        if found is None:
            raise self._mismatch(tree, exact=False).error(name)
        return found

    def _mismatch(self, tree: object, *, exact: bool) -> Mismatch:
        """The first difference from a tree that is known to differ."""
        unstable = Mismatch((), "different pytree metadata", f"Expected {self}, got {brief(tree)}.")
        return next(mismatches(self._to_branch(), tree, exact=exact), unstable)

    def children(self) -> list[PyTreeDef]:
        """The structures of the root's children.

        >>> from pytree_nb.core import tree_structure
        >>> tree_structure([1, (2, 3)]).children()
        [PyTreeDef(*), PyTreeDef((*, *))]
        """
        return [PyTreeDef(child) for child in skeletons.children_of(self._skeleton)]

    def node_data(self) -> tuple[type, Any] | None:
        """The root's class and static data, or None if the root is a leaf.

        >>> from pytree_nb.core import tree_structure
        >>> tree_structure({"b": 1, "a": 2}).node_data()
        (<class 'dict'>, ['a', 'b'])
        """
        if (root := next(nodes(self._skeleton))) is None:
            return None
        kind, aux, _ = root
        return class_of(kind, aux), None if kind is NAMEDTUPLE else aux

    def compose(self, inner: PyTreeDef, /) -> PyTreeDef:
        """This structure, with `inner` in place of each leaf.

        >>> from pytree_nb.core import tree_structure
        >>> tree_structure([0, 0]).compose(tree_structure({"a": 0}))
        PyTreeDef([{'a': *}, {'a': *}])
        """
        below = as_treedef(inner)._skeleton
        composed: Skeleton = []
        for node in nodes(self._skeleton):
            composed += below if node is None else steps_of(*node)
        return PyTreeDef(composed)

    def walk(
        self,
        f_node: Callable[[tuple[Any, ...], Any], object],
        f_leaf: Callable[[Any], object] | None,
        leaves: Iterable[object],
        /,
    ) -> Any:
        """Reduce a tree of this structure that holds `leaves`, from the leaves up to the root.

        Each leaf becomes `f_leaf(leaf)`. Each node becomes `f_node(results, static data)`, where
        `results` is a tuple of what its children became.

        >>> from pytree_nb.core import tree_structure
        >>> tree_structure([0, (0, 0)]).walk(lambda xs, _: sum(xs), abs, [1, -2, 3])
        6
        """
        source = iter(self._counted(leaves))
        return fold(
            self._skeleton,
            lambda: next(source) if f_leaf is None else f_leaf(next(source)),
            lambda kind, aux, children: f_node(tuple(children), aux),
        )

    def to_json(self) -> str:
        """This structure as JSON text. Classes and functions are recorded by name.

        >>> from pytree_nb.core import tree_structure
        >>> treedef = tree_structure({"a": (1, None)})
        >>> PyTreeDef.from_json(treedef.to_json()) == treedef
        True
        """
        from .._json.treedef_json import treedef_to_json

        return treedef_to_json(self._to_branch())

    @classmethod
    def from_json(cls, text: str) -> PyTreeDef:
        """The structure that `to_json` wrote. It imports nothing: load its classes first.

        >>> from pytree_nb.core import tree_structure
        >>> PyTreeDef.from_json(tree_structure([1, 2]).to_json())
        PyTreeDef([*, *])
        """
        from .._json.treedef_json import treedef_from_json

        return cls._from_branch(treedef_from_json(text))

    def _to_branch(self) -> object:
        return fold(self._skeleton, lambda: LEAF, lambda kind, aux, xs: Branch(kind, aux, (), xs))

    @classmethod
    def _from_branch(cls, branch: object) -> PyTreeDef:
        return cls(skeletons.skeleton_of(branch))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PyTreeDef):
            if type(other) is not getattr(sys.modules.get("jax.tree_util"), "PyTreeDef", None):
                return NotImplemented
            try:
                other = as_treedef(other)
            except ValueError:  # it is deeper than ours can be, or has a node that we cannot open
                return False
        return not skeletons.differ(self._skeleton, other._skeleton)

    def __hash__(self) -> int:
        # Static data stays out: it may be unhashable, or equal to something with another hash.
        if self._hash is None:
            self._hash = hash(tuple(x and (x[0].name, x[2]) for x in nodes(self._skeleton)))
        return self._hash

    def __repr__(self) -> str:
        return f"PyTreeDef({fold(self._skeleton, lambda: '*', _node_text)})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A node type holds closures, so its class goes in its place.
        return _unpickle, ([node and _by_class(*node) for node in nodes(self._skeleton)],)


def _by_class(kind: NodeType, aux: object, size: int) -> tuple[type | None, object, int]:
    return None if kind is NAMEDTUPLE else class_of(kind, aux), aux, size


def _node_text(kind: NodeType, aux: Any, children: list[str]) -> str:
    inside = ", ".join(children)
    if kind is NONE:
        return "None"
    if kind is TUPLE:
        return f"({inside},)" if len(children) == 1 else f"({inside})"
    if kind is LIST:
        return f"[{inside}]"
    if kind is DICT:
        return "{" + ", ".join(f"{k!r}: {x}" for k, x in zip(aux, children, strict=True)) + "}"
    if kind is NAMEDTUPLE:
        return f"CustomNode(namedtuple[{aux.__name__}], [{inside}])"
    return f"CustomNode({class_of(kind, aux).__name__}[{aux!s}], [{inside}])"


def _registered_node_type(cls: type) -> NodeType:
    kind = jax_view(cls)
    if kind is None:
        raise ValueError(f"The structure has a node of type {cls}, which is not registered.")
    return kind


def _unpickle(pickled: list[tuple[type | None, object, int] | None]) -> PyTreeDef:
    skeleton: Skeleton = []
    for node in pickled:
        if node is None:
            skeleton.append(None)
        else:
            cls, aux, size = node
            skeleton += steps_of(
                NAMEDTUPLE if cls is None else _registered_node_type(cls), aux, size
            )
    return PyTreeDef(skeleton)


def as_treedef(treedef: object) -> PyTreeDef:
    """`treedef` as one of ours. It may be JAX's."""
    if isinstance(treedef, PyTreeDef):
        return treedef
    if not hasattr(treedef, "node_data"):
        raise TypeError(
            f"Expected a PyTreeDef, got {brief(treedef)}. tree_structure(tree) makes one."
        )
    skeleton: Skeleton = []
    waiting: list[Any] = [treedef]
    while waiting:
        node = waiting.pop()
        if (data := node.node_data()) is None:
            skeleton.append(None)
        else:
            kind, children = _registered_node_type(data[0]), node.children()
            skeleton += steps_of(kind, data[0] if kind is NAMEDTUPLE else data[1], len(children))
            waiting += reversed(children)
    return PyTreeDef(skeleton)


def leaves_like(treedef: PyTreeDef, tree: object, name: str) -> list[object]:
    """The leaves of a tree that must have exactly this structure."""
    leaves, skeleton = skeletons.flatten(tree)
    if skeletons.differ(treedef._skeleton, skeleton):
        raise treedef._mismatch(tree, exact=True).error(name)
    return leaves
