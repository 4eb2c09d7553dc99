"""The entries of a key path."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class SequenceKey:
    """A position in a list or tuple."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"


@dataclass(frozen=True, slots=True)
class DictKey:
    """A key of a mapping."""

    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True, slots=True)
class GetAttrKey:
    """The name of an attribute."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True, slots=True)
class FlattenedIndexKey:
    """A position among the children of a custom node that names none of them."""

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
