"""What a node type is, and the node types of the JAX view."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .keys import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

Parts = tuple[Sequence[object], object]
"""A node taken apart: its children and its static data."""
KeyedParts = tuple[Sequence[object], Sequence[object], object]
"""The same, with the children's key entries in front."""

# Each node type has its own class of nodes and its own form of static data.
Split = Callable[[Any], Parts]
Keyed = Callable[[Any], KeyedParts]
Build = Callable[[Any, list[object]], object]
Rekey = Callable[[Any, tuple[object, ...]], object]

_Key = TypeVar("_Key")
_Child = TypeVar("_Child")


@dataclass(frozen=True, slots=True, eq=False)
class NodeType:
    """How to take one type of node apart and put it together again.

    Attributes:
        name: The node's `type` in a serialized tree; "custom" for every registered class.
        split: Gives `(children, aux)`, where `aux` is the node's static data.
        keyed: Gives `(key entries, children, aux)`.
        build: Takes `aux` and a new list of children, which it may keep.
        cls: The class, unless that varies and so is part of `aux`.
        rekey: Takes a mapping's `aux` and new keys, and gives the `aux` for those keys.
    """

    name: str
    split: Split
    keyed: Keyed
    build: Build
    cls: type | None = None
    rekey: Rekey | None = None


def node_type_with_keys(
    name: str,
    split: Split,
    keys: Callable[[Any, int], Sequence[object]],
    build: Build,
    cls: type | None = None,
    rekey: Rekey | None = None,
) -> NodeType:
    """A node type whose key entries follow from its `aux` and its number of children."""

    def keyed(node: object) -> KeyedParts:
        children, aux = split(node)
        return keys(aux, len(children)), children, aux

    return NodeType(name, split, keyed, build, cls, rekey)


def custom_node_type(cls: type, keyed: Keyed, build: Build, split: Split | None = None) -> NodeType:
    """The node type of a registered class."""
    return NodeType("custom", split or (lambda node: keyed(node)[1:]), keyed, build, cls)


def positions(aux: object, count: int) -> list[SequenceKey]:
    return [SequenceKey(i) for i in range(count)]


def flat_positions(aux: object, count: int) -> list[FlattenedIndexKey]:
    return [FlattenedIndexKey(i) for i in range(count)]


def dict_keys(keys: Sequence[object], count: int = 0) -> list[DictKey]:
    return [*map(DictKey, keys)]


def attr_keys(names: Sequence[str], count: int = 0) -> list[GetAttrKey]:
    return [GetAttrKey(name) for name in names]


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(getattr(cls, "_fields", None), tuple)


class UnsortableKeysError(TypeError, ValueError):
    """The error for a dict whose keys cannot be put in order."""


def _split_sorted(node: Any) -> tuple[list[object], list[object]]:
    try:
        keys = sorted(node)
    except TypeError as error:
        raise UnsortableKeysError(
            f"Comparator raised exception while sorting pytree dictionary keys: {error}"
        ) from None
    return list(map(node.__getitem__, keys)), keys


def _split_defaultdict(node: defaultdict[object, object]) -> Parts:
    children, keys = _split_sorted(node)
    return children, (node.default_factory, tuple(keys))


def build_dict(keys: Iterable[_Key], children: Iterable[_Child]) -> dict[_Key, _Child]:
    return dict(zip(keys, children))  # noqa: B905 - hot, and the keyword doubles the call's cost


def build_defaultdict(
    aux: tuple[Callable[[], object] | None, Sequence[object]], children: list[object]
) -> object:
    return defaultdict(aux[0], zip(aux[1], children, strict=True))


NONE = node_type_with_keys("none", lambda _: ((), None), positions, lambda *_: None, type(None))
TUPLE = node_type_with_keys("tuple", lambda x: (x, None), positions, lambda _, xs: tuple(xs), tuple)
LIST = node_type_with_keys("list", lambda x: (x, None), positions, lambda _, xs: xs, list)
DICT = node_type_with_keys("dict", _split_sorted, dict_keys, build_dict, dict)
ORDERED_DICT = node_type_with_keys(
    "OrderedDict",
    lambda x: (list(x.values()), tuple(x)),
    dict_keys,
    lambda keys, xs: OrderedDict(zip(keys, xs, strict=True)),
    OrderedDict,
)
DEFAULT_DICT = node_type_with_keys(
    "defaultdict",
    _split_defaultdict,
    lambda aux, _: dict_keys(aux[1]),
    build_defaultdict,
    defaultdict,
)
NAMEDTUPLE = node_type_with_keys(
    "namedtuple",
    lambda x: (x, type(x)),
    lambda cls, _: attr_keys(cls._fields),
    lambda cls, xs: cls(*xs),
)
