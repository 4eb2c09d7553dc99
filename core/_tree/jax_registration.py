"""Registering our node classes with JAX too, so that `jax.jit` and `jax.grad` open them."""

from __future__ import annotations

import sys
import threading
from types import ModuleType

from .._libraries.jax_private import is_registered
from .keys import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey, bare_key
from .node_types import NodeType

_KEY_TYPES = (DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey)
_waiting: list[tuple[type, NodeType]] = []
_lock = threading.Lock()


def mirror(cls: type, kind: NodeType) -> None:
    """Register `cls` with JAX: now if JAX is imported, else at the first `catch_up` after."""
    with _lock:
        _waiting.append((cls, kind))
    catch_up()


def catch_up() -> None:
    """Register with JAX the classes that were registered with us before it was imported."""
    if not _waiting:
        return
    util = sys.modules.get("jax.tree_util")
    if util is None or not hasattr(util, "register_pytree_with_keys"):
        return
    with _lock:
        while _waiting:
            cls, kind = _waiting[-1]
            if not is_registered(cls):
                _register(util, cls, kind)
            _waiting.pop()  # last, so that other threads wait until JAX knows the class


def _register(util: ModuleType, cls: type, kind: NodeType) -> None:
    def theirs(key: object) -> object:
        return getattr(util, type(key).__name__)(bare_key(key)) if type(key) in _KEY_TYPES else key

    def keyed(node: object) -> tuple[list[tuple[object, object]], object]:
        keys, children, aux = kind.keyed(node)
        return list(zip(map(theirs, keys), children, strict=True)), aux

    util.register_pytree_with_keys(cls, keyed, lambda aux, xs: kind.build(aux, [*xs]), kind.split)
