"""The traversal with keys: open a tree into `Branch`es, and build one from them again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .keys import bare_key
from .node_types import KeyedParts, NodeType, dict_keys
from .path_text import join, key_texts
from .registry import STATEFUL, View, state_of, state_view
from .state_node_types import DICT as STATE_DICT

MAX_DEPTH = 200
"""The most levels that a tree may have. Our recursions then stay within Python's default limit."""

_ONLY_TEXT = frozenset([str])
LEAF = object()
"""A placeholder for a leaf, where only the structure matters."""


@dataclass(slots=True, eq=False)
class Branch:
    """An opened node. Each child is a Branch, or else a leaf itself.

    Attributes:
        kind: Its node type.
        aux: Its static data, in the form that `kind` gives it.
        keys: The key entry of each child.
        origin: The live object that was opened, if there was one.
        stateful: Whether this is the state dict of `origin` rather than `origin` itself.
        parameters: For an optimizer's state dict, the path of each parameter that the optimizer
            trains, in the optimizer's order. A parameter that is not in the tree has None.
    """

    kind: NodeType
    aux: Any
    keys: Sequence[object]
    children: list[Any]
    origin: Any = None
    stateful: bool = False
    parameters: Sequence[str | None] | None = None
    _texts: list[str] | None = field(default=None, init=False, repr=False)

    @property
    def texts(self) -> list[str]:
        """Each key as it stands in a path."""
        if self._texts is None:
            self._texts = key_texts(self.keys)
        return self._texts

    def named(self) -> zip[tuple[str, Any]]:
        """Each child, with its key as it stands in a path."""
        return zip(self.texts, self.children, strict=True)

    def holding(self, children: list[object]) -> Branch:
        """A copy of this Branch with other children."""
        kept = self.origin, self.stateful, self.parameters
        other = Branch(self.kind, self.aux, self.keys, children, *kept)
        other._texts = self._texts
        return other


def children_by_key(node: object) -> dict[Any, Any]:
    """A Branch's children by their bare keys. A leaf has none."""
    if type(node) is not Branch:
        return {}
    return dict(zip(map(bare_key, node.keys), node.children, strict=True))


class BranchSource(ABC):
    """A source, such as a checkpoint, that supplies its own Branches. It may be inside a tree."""

    @property
    def _loose_keys(self) -> bool:
        """Whether its format drops the types of keys and empty nodes, as most tools' formats do."""
        return False

    @abstractmethod
    def _root(self) -> Any:
        """The top Branch, or the only leaf."""


class NestingError(ValueError):
    """The error for a tree that holds itself, or is nested too deeply."""


def expand(
    tree: object,
    view: View = state_view,
    is_leaf: Callable[[tuple[object, ...], object], bool] | None = None,
) -> Any:
    """Open every node of `tree`. `is_leaf` gets a key path and the subtree there."""
    known: dict[type, NodeType | None] = {}
    keys_above: list[object] = []
    nodes_above: list[object] = []
    leaf_classes: set[type] = set()
    shared_keys: dict[tuple[object, ...], Sequence[object]] = {}

    def keyed_dict(node: dict[object, object]) -> KeyedParts:
        """Open a dict. Dicts with the same keys share their key entries, since layers repeat."""
        names = tuple(node)
        if not _ONLY_TEXT.issuperset(map(type, names)):  # 0, 0.0 and False are equal
            return STATE_DICT.keyed(node)
        keys = shared_keys.get(names) or shared_keys.setdefault(names, dict_keys(names))
        return keys, list(node.values()), names

    def visit(node: Any) -> object:
        if is_leaf is not None and is_leaf(tuple(keys_above), node):
            return node
        cls = type(node)
        if cls not in known:
            if view is state_view and BranchSource in cls.__mro__:
                return node._root()
            known[cls] = view(cls)
        kind = known[cls]
        if kind is None:
            if is_leaf is None:
                leaf_classes.add(cls)
            return node
        nodes_above.append(node)
        if len(nodes_above) > MAX_DEPTH:
            raise _nesting_error(nodes_above, keys_above)
        opened = node
        if kind is STATEFUL:
            opened = state_of(node)
            kind = view(type(opened))
            if kind is None or kind is STATEFUL:
                raise TypeError(
                    f"{cls.__name__}.state_dict() at {join(keys_above)!r} returned "
                    f"a {type(opened).__name__}; expected a dict"
                )
        keys, children, aux = keyed_dict(opened) if kind is STATE_DICT else kind.keyed(opened)
        visited = []
        for key, child in zip(keys, children, strict=True):
            if type(child) in leaf_classes:
                visited.append(child)
                continue
            keys_above.append(key)
            visited.append(visit(child))
            keys_above.pop()
        nodes_above.pop()
        return Branch(kind, aux, keys, visited, node, opened is not node)

    try:
        return visit(tree)
    finally:
        # `visit` is a reference cycle, which would keep the tree alive until the next collection.
        visit = None  # type: ignore[assignment]


def _nesting_error(nodes: list[object], keys: list[object]) -> NestingError:
    first_seen: dict[int, int] = {}
    for depth, node in enumerate(nodes):
        first = first_seen.setdefault(id(node), depth)
        if first != depth:
            outer = repr(join(keys[:first])) if first else "the root"
            return NestingError(
                f"The tree has a cycle: the {type(node).__name__} at {outer} "
                f"holds itself at {join(keys[:depth])!r}."
            )
    return NestingError(
        f"The tree is nested deeper than the limit of {MAX_DEPTH} levels, below {join(keys[:8])!r}."
    )


def assemble(node: object, replace: Callable[[Any], object] = lambda leaf: leaf) -> Any:
    """Build new containers for `node`, calling `replace` on each leaf in order."""
    if type(node) is not Branch:
        return replace(node)
    return node.kind.build(node.aux, [assemble(child, replace) for child in node.children])
