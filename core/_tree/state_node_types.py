"""The node types that the state view adds, or opens in its own way.

Nothing here runs a class's `__init__`, so the same builders serve live trees and files.
"""

from __future__ import annotations

import argparse
import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from .node_types import (
    NodeType,
    attr_keys,
    build_defaultdict,
    build_dict,
    dict_keys,
    node_type_with_keys,
    positions,
)

_T = TypeVar("_T")


def attributes(obj: object) -> dict[str, Any]:
    """An instance's own attributes, slots included."""
    found = dict(getattr(obj, "__dict__", ()))
    for cls in type(obj).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(obj, name):
                    found[name] = slot.__get__(obj)
    return found


def set_attributes(obj: _T, values: Mapping[str, object]) -> _T:
    """Fill an instance without running its `__setattr__` or its properties."""
    for name, value in values.items():
        slot = next((vars(c)[name] for c in type(obj).__mro__ if name in vars(c)), None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(obj, value)
        else:  # the table may be the instance itself, with a `__setitem__` of its own
            dict.__setitem__(vars(obj), name, value)
    return obj


class InstanceFields(NamedTuple):
    """The static data of a namedtuple or dataclass.

    `names` are the attributes that are children, and `static` holds the others.
    """

    cls: type
    names: tuple[str, ...]
    static: dict[str, object]


def _split_dataclass(node: Any) -> tuple[list[object], InstanceFields]:
    held = attributes(node)
    held.pop("__orig_class__", None)  # left by typing on an instance made as Box[int](...)
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    values = {name: held[name] if name in held else getattr(node, name) for name in names} | held
    return list(values.values()), InstanceFields(type(node), tuple(values), {})


def _build_dataclass(aux: InstanceFields, children: list[object]) -> object:
    return set_attributes(object.__new__(aux.cls), build_dict(aux.names, children) | aux.static)


class MappingShape(NamedTuple):
    """The static data of a Mapping other than a plain dict.

    Attributes:
        holder: The attribute that is a dict of the items, as in `UserDict`; "__dict__" for a
            dict that serves as its own attribute table; else None.
        mirrored: Whether each item is also an attribute, as in "attribute dicts".
        static: The other attributes, such as the `_metadata` of a PyTorch state dict.
    """

    cls: Any
    keys: tuple[Any, ...]
    holder: str | None
    mirrored: bool
    static: dict[str, object]


def split_mapping(node: Mapping[object, object]) -> tuple[list[object], MappingShape]:
    keys = tuple(node)
    children = [node[key] for key in keys]
    items = build_dict(keys, children)

    def holds_items(table: Mapping[Any, object]) -> bool:
        return all(key in table and table[key] is child for key, child in items.items())

    holder: str | None = None
    static = attributes(node)
    if getattr(node, "__dict__", None) is node:
        holder, static = "__dict__", {}
    elif isinstance(node, defaultdict):
        static["default_factory"] = node.default_factory
    elif not isinstance(node, dict):
        tables = (name for name, x in static.items() if type(x) is dict and len(x) == len(keys))
        holder = next((name for name in tables if holds_items(static[name])), None)
        static = {name: x for name, x in static.items() if name != holder}
    mirrored = bool(keys) and holds_items(static)
    if mirrored:
        static = {name: x for name, x in static.items() if name not in items}
    return children, MappingShape(type(node), keys, holder, mirrored, static)


def builds_without_init(shape: MappingShape) -> bool:
    """Whether such a mapping can be rebuilt without calling its class."""
    cls = shape.cls
    return issubclass(cls, dict) or cls is MappingProxyType or shape.holder is not None


def _build_mapping(aux: MappingShape, children: list[object]) -> object:
    items = build_dict(aux.keys, children)
    if aux.cls is MappingProxyType or not builds_without_init(aux):
        return aux.cls(items)
    if issubclass(aux.cls, dict):
        base: Any = OrderedDict if issubclass(aux.cls, OrderedDict) else dict
        node = base.__new__(aux.cls)
        for key, child in items.items():
            base.__setitem__(node, key, child)
        if aux.holder:
            object.__setattr__(node, "__dict__", node)
    else:
        node = set_attributes(object.__new__(aux.cls), {str(aux.holder): items})
    return set_attributes(node, aux.static | items if aux.mirrored else aux.static)


def _namespace_node_type(name: str, cls: type) -> NodeType:
    return node_type_with_keys(
        name,
        lambda x: (list(vars(x).values()), tuple(vars(x))),
        attr_keys,
        lambda names, xs: set_attributes(cls(), build_dict(names, xs)),
        cls,
    )


DICT = node_type_with_keys(
    "dict", lambda x: (list(x.values()), tuple(x)), dict_keys, build_dict, dict, lambda _, k: k
)
DEFAULT_DICT = node_type_with_keys(
    "defaultdict",
    lambda x: (list(x.values()), (x.default_factory, tuple(x))),
    lambda aux, _: dict_keys(aux[1]),
    build_defaultdict,
    defaultdict,
    lambda aux, keys: (aux[0], keys),
)
MAPPING = node_type_with_keys(
    "mapping",
    split_mapping,
    lambda aux, _: dict_keys(aux.keys),
    _build_mapping,
    rekey=lambda aux, keys: aux._replace(keys=keys),
)
NAMEDTUPLE = node_type_with_keys(
    "namedtuple",
    lambda x: (x, InstanceFields(type(x), x._fields, dict(getattr(x, "__dict__", ())))),
    lambda aux, _: attr_keys(aux.names),
    lambda aux, xs: set_attributes(tuple.__new__(aux.cls, xs), aux.static),
)
DATACLASS = node_type_with_keys(
    "dataclass", _split_dataclass, lambda aux, _: attr_keys(aux.names), _build_dataclass
)
DEQUE = node_type_with_keys(
    "deque", lambda x: (list(x), x.maxlen), positions, lambda limit, xs: deque(xs, limit), deque
)
NAMESPACE = _namespace_node_type("SimpleNamespace", SimpleNamespace)
ARGUMENTS = _namespace_node_type("Namespace", argparse.Namespace)
