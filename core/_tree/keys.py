"""The entries of a key path.

Each equals JAX's entry of the same class name and value, and has the same hash.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard, TypeVar

_Entry = TypeVar("_Entry")
KeyEntry = TypeVar("KeyEntry")
"""One entry of a key path, such as a `DictKey`. A custom node may use any object."""
KeyPath = tuple[KeyEntry, ...]
"""The entries that lead from the root of a tree to one of its nodes or leaves."""


def _is_jax_twin(other: object, entry: _Entry) -> TypeGuard[_Entry]:
    """Whether `other` is of the class in `jax.tree_util` that corresponds to `entry`'s class."""
    return type(other) is getattr(sys.modules.get("jax.tree_util"), type(entry).__name__, None)


def _position_hash(position: int, salt: int) -> int:
    """JAX's hash of a position. A user's flatten function may put a name there instead."""
    try:
        return hash(position + salt)
    except TypeError:
        return hash(position)


@dataclass(frozen=True, slots=True, eq=False)
class SequenceKey:
    """The entry of a key path that goes to a position in a list or tuple.

    >>> print(SequenceKey(2))
    [2]
    """

    idx: int

    def __eq__(self, other: object) -> bool:
        if type(other) is type(self) or _is_jax_twin(other, self):
            return self.idx == other.idx
        return NotImplemented

    def __hash__(self) -> int:
        return _position_hash(self.idx, 1)

    def __str__(self) -> str:
        return f"[{self.idx!r}]"


@dataclass(frozen=True, slots=True, eq=False)
class DictKey:
    """The entry of a key path that goes to a key of a mapping.

    >>> print(DictKey("w"))
    ['w']
    """

    key: Any

    def __eq__(self, other: object) -> bool:
        if type(other) is type(self) or _is_jax_twin(other, self):
            return self.key is other.key or bool(self.key == other.key)  # as a dict finds a NaN
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True, slots=True, eq=False)
class GetAttrKey:
    """The entry of a key path that goes to an attribute, such as a field of a namedtuple.

    >>> print(GetAttrKey("mu"))
    .mu
    """

    name: str

    def __eq__(self, other: object) -> bool:
        if type(other) is type(self) or _is_jax_twin(other, self):
            return self.name == other.name
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True, slots=True, eq=False)
class FlattenedIndexKey:
    """The entry of a key path that goes to a child of a custom node that has no keys.

    >>> print(FlattenedIndexKey(0))
    [<flat index 0>]
    """

    key: int

    def __eq__(self, other: object) -> bool:
        if type(other) is type(self) or _is_jax_twin(other, self):
            return self.key == other.key
        return NotImplemented

    def __hash__(self) -> int:
        return _position_hash(self.key, 42)

    def __str__(self) -> str:
        return f"[<flat index {self.key!r}>]"


def bare_key(entry: Any) -> Any:
    """The index, key or name inside an entry. A custom entry is its own key."""
    cls = type(entry)
    if cls is DictKey or cls is FlattenedIndexKey:
        return entry.key
    if cls is SequenceKey:
        return entry.idx
    if cls is GetAttrKey:
        return entry.name
    return entry


def adopt_key(entry: Any) -> object:
    """Our entry for one of JAX's or PyTorch's. Any other object is returned as it is."""
    cls = type(entry)
    if cls.__module__.startswith(("jax", "torch")):
        match cls.__name__:
            case "SequenceKey":
                return SequenceKey(entry.idx)
            case "DictKey" | "MappingKey":
                return DictKey(entry.key)
            case "GetAttrKey":
                return GetAttrKey(entry.name)
            case "FlattenedIndexKey":
                return FlattenedIndexKey(entry.key)
    return entry


def keystr(keys: Iterable[object], *, simple: bool = False, separator: str = "") -> str:
    """The text of a key path. `simple` leaves out the brackets, dots and quotes.

    >>> path = DictKey("layers"), SequenceKey(0), GetAttrKey("w")
    >>> keystr(path), keystr(path, simple=True, separator="/")
    ("['layers'][0].w", 'layers/0/w')
    """
    return separator.join(str(bare_key(adopt_key(key)) if simple else key) for key in keys)
