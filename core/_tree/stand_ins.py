"""Stand-ins for the classes and functions that a restore cannot rebuild."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._runtime.text import printable
from .branch import Branch
from .class_names import class_id, function_id
from .node_types import attr_keys, dict_keys, node_type_with_keys
from .registry import REGISTERED


def _short(name: str) -> str:
    return printable(name.rpartition(":")[2].rpartition(".")[2])


class Unresolved:
    """A stand-in for a function, class or value that a checkpoint records only by name.

    Saving it writes what was read.
    """

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._record = record
        self._name = str(record.get("name") or record.get("class") or record["type"])

    @property
    def name(self) -> str:
        """The qualified name that was saved; for an enum, the member's."""
        return str(self._record.get("member", self._name))

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise TypeError(
            f"{printable(self._name)} was saved by name only, since a checkpoint holds no code. "
            "Restore with like= to get the real one."
        )

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Unresolved):
            return self._record == other._record
        if isinstance(other, enum.Enum):
            return (self._name, self.name) == (class_id(type(other)), other.name)
        return self._record["type"] == "function" and function_id(other) == self._name

    def __hash__(self) -> int:
        position = self._record.get("position")
        return hash((self._name, self.name, position if type(position) is int else None))

    def __repr__(self) -> str:
        if "member" in self._record:  # the same as the real member's text in a path
            return f"<{_short(self._name)}.{printable(self.name)}>"
        if type(text := self._record.get("text")) is str:
            return f"<{printable(text)}>"
        return f"<{printable(self._record['type'])} {printable(self._name)}>"


def left_out(name: str, why: str) -> Unresolved:
    """A stand-in for an object of the class `name`, whose contents a tree cannot hold."""
    return Unresolved({"type": "opaque", "class": name, "text": f"{_short(name)} {why}".strip()})


class Unknown(NamedTuple):
    """The static data of a stand-in node. `record` is its JSON without the keys and children."""

    record: dict[str, Any]
    keys: tuple[Any, ...]
    static: dict[str, object]

    @property
    def is_mapping(self) -> bool:
        return self.record["type"] == "mapping" or bool(self.record.get("mapping"))


class StandIn:
    """A restored node whose class is not loaded, in place of an instance of that class.

    Its children can be reached by their saved names. Saving it writes what was read.
    """

    _unknown: Unknown
    _children: list[object]

    def __init__(self, unknown: Unknown, children: list[object]) -> None:
        vars(self).update(_unknown=unknown, _children=children)

    def __getattr__(self, name: str) -> Any:
        if "_unknown" not in vars(self):  # as while it is being copied
            raise AttributeError(name)
        if name in self._unknown.keys:
            return self[name]
        if name in self._unknown.static:
            return self._unknown.static[name]
        raise AttributeError(f"The stand-in for {_label(self._unknown)} has no {name!r}.")

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def _index(self, key: object) -> int:
        if key in self._unknown.keys:
            return self._unknown.keys.index(key)
        if isinstance(key, int) and not self._unknown.is_mapping:
            return key
        raise KeyError(key)

    def __getitem__(self, key: object) -> Any:
        return self._children[self._index(key)]

    def __setitem__(self, key: object, value: object) -> None:
        self._children[self._index(key)] = value

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._unknown.keys if self._unknown.is_mapping else self._children)

    def __dir__(self) -> list[str]:
        return [key for key in (*self._unknown.keys, *self._unknown.static) if isinstance(key, str)]

    def __repr__(self) -> str:
        pairs = zip(self._unknown.keys, self._children, strict=True)
        fields = ", ".join(f"{printable(str(key))}={child!r}" for key, child in pairs)
        return f"StandIn[{_label(self._unknown)}]({fields})"


class MappingStandIn(StandIn, Mapping[Any, Any]):
    """A stand-in for a Mapping."""


def _label(unknown: Unknown) -> str:
    return _short(unknown.record["class"])


def as_key(value: StandIn | Unresolved, position: int) -> Unresolved:
    """A stand-in for use as the dict key at `position`. Keys at different positions are unequal."""
    if isinstance(value, Unresolved):
        opaque = value._record["type"] == "opaque"
        return Unresolved({**value._record, "position": position}) if opaque else value
    plain = (type(None), bool, float, str)
    shown = [
        repr(x[:40] if type(x) is str else x)
        if type(x) in plain or (type(x) is int and x.bit_length() < 128)
        else "..."
        for x in value._children[:4]
    ]
    text = f"{_label(value._unknown)}({', '.join(shown)})"
    name = value._unknown.record["class"]
    return Unresolved({"type": "opaque", "class": name, "text": text, "position": position})


def unknown_keys(unknown: Unknown, count: int = 0) -> Sequence[object]:
    named = not unknown.is_mapping and all(isinstance(key, str) for key in unknown.keys)
    return attr_keys(unknown.keys) if named else dict_keys(unknown.keys)


STAND_IN = node_type_with_keys(
    "stand-in",
    lambda node: (node._children, node._unknown),
    unknown_keys,
    lambda unknown, xs: (MappingStandIn if unknown.is_mapping else StandIn)(unknown, xs),
)
REGISTERED[StandIn] = REGISTERED[MappingStandIn] = STAND_IN


@dataclasses.dataclass(frozen=True)
class MissingNames:
    """The `origin` of a decoded Branch: the classes and values that it has only as stand-ins."""

    names: list[str]


def class_name(branch: Branch) -> str:
    """The name of a node's class, for display."""
    if branch.kind is STAND_IN:
        return _label(branch.aux)
    if branch.stateful:
        return printable(type(branch.origin).__name__)
    cls = branch.kind.cls or getattr(branch.aux, "cls", branch.aux)
    return printable(cls.__name__)
