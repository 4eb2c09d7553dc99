"""The entries of a key path."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

KeyEntry = TypeVar("KeyEntry")
KeyPath = tuple[KeyEntry, ...]


@dataclass(frozen=True, slots=True)
class SequenceKey:
    """A position in a list or tuple.

    >>> print(SequenceKey(2))
    [2]
    """

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"


@dataclass(frozen=True, slots=True)
class DictKey:
    """A key of a mapping.

    >>> print(DictKey("w"))
    ['w']
    """

    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True, slots=True)
class GetAttrKey:
    """The name of an attribute.

    >>> print(GetAttrKey("mu"))
    .mu
    """

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True, slots=True)
class FlattenedIndexKey:
    """A position among the children of a custom node that names none of them.

    >>> print(FlattenedIndexKey(0))
    [<flat index 0>]
    """

    key: int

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


def adopt_key(entry: Any) -> Any:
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


def keystr(keys: Iterable[Any], *, simple: bool = False, separator: str = "") -> str:
    """The text of a key path. `simple` leaves out the brackets, dots and quotes.

    >>> path = DictKey("layers"), SequenceKey(0), GetAttrKey("w")
    >>> keystr(path), keystr(path, simple=True, separator="/")
    ("['layers'][0].w", 'layers/0/w')
    """
    return separator.join(str(bare_key(adopt_key(key)) if simple else key) for key in keys)
