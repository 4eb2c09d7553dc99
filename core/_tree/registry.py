"""The two views of a tree. A view says which kind of node a class is, or None for a leaf."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import node_types as kinds
from . import state_node_types as state
from .node_types import Kind
from .third_party_nodes import jax_kind, optree_kind, torch_kind

View = Callable[[type], Kind | None]

REGISTERED: dict[type, Kind] = {}
"""Classes registered with us as nodes. Both views open them."""

REGISTERED_LEAVES: dict[type, tuple[str, Callable[[Any], Any]]] = {}
"""Classes given to `register_leaf`, with name and encoder. The state view never opens them."""

STATEFUL = dataclasses.replace(state.DICT, name="stateful")
"""Marks an object that is opened through its `state_dict()`."""

_COMMON: dict[type, Kind | None] = {
    type(None): kinds.NONE,
    tuple: kinds.TUPLE,
    list: kinds.LIST,
    **dict.fromkeys((np.ndarray, bool, int, float, str)),
}
JAX_BUILTINS: dict[type, Kind | None] = _COMMON | {
    dict: kinds.DICT,
    OrderedDict: kinds.ORDERED_DICT,
    defaultdict: kinds.DEFAULT_DICT,
}
_STATE_BUILTINS: dict[type, Kind | None] = _COMMON | {
    OrderedDict: state.MAPPING,
    **{
        kind.cls: kind
        for kind in (state.DICT, state.DEFAULT_DICT, state.DEQUE, state.NAMESPACE, state.ARGUMENTS)
        if kind.cls
    },
}


def jax_view(cls: type) -> Kind | None:
    if cls in REGISTERED:
        return REGISTERED[cls]
    if cls in JAX_BUILTINS:
        return JAX_BUILTINS[cls]
    return jax_kind(cls) or (kinds.NAMEDTUPLE if kinds.is_namedtuple(cls) else None)


def state_view(cls: type) -> Kind | None:
    if cls in _STATE_BUILTINS:
        return _STATE_BUILTINS[cls]
    if cls in REGISTERED_LEAVES:
        return None
    if kind := REGISTERED.get(cls) or jax_kind(cls):
        return kind
    if all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict")):
        return STATEFUL
    if (cls.__module__, cls.__name__) == ("torch", "Size"):  # one value, like a range
        return None
    if kind := torch_kind(cls) or optree_kind(cls):
        return kind
    if kinds.is_namedtuple(cls):
        return state.NAMEDTUPLE
    if issubclass(cls, Mapping):
        return state.MAPPING
    return state.DATACLASS if dataclasses.is_dataclass(cls) else None
