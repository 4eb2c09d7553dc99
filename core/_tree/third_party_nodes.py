"""Node types registered with JAX, PyTorch or optree. None of the three is imported here."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from .._libraries import jax_private, optree_private, torch_private
from .keys import DictKey, adopt_key
from .node_types import KeyedParts, NodeType, Parts, custom_node_type, flat_positions


def jax_node_type(cls: type) -> NodeType | None:
    return _jax_node_type(cls) if jax_private.is_registered(cls) else None


@functools.cache
def _jax_node_type(cls: type) -> NodeType:
    entry = jax_private.registration(cls)

    def split(node: object) -> Parts:
        children, aux = entry.flatten(node)
        return list(children), aux

    def keyed(node: object) -> KeyedParts:
        return _unzip(*entry.flatten_with_keys(node))

    return custom_node_type(cls, keyed, entry.unflatten, split)


def _unzip(pairs: Iterable[tuple[object, object]], aux: object) -> KeyedParts:
    pairs = list(pairs)
    return [adopt_key(key) for key, _ in pairs], [child for _, child in pairs], aux


def torch_node_type(cls: type) -> NodeType | None:
    entry = torch_private.registration(cls)
    if entry is None:
        return None

    def keyed(node: object) -> KeyedParts:
        if entry.flatten_with_keys_fn is not None:
            return _unzip(*entry.flatten_with_keys_fn(node))
        children, aux = entry.flatten_fn(node)
        return flat_positions(aux, len(children)), children, aux

    return custom_node_type(cls, keyed, lambda aux, children: entry.unflatten_fn(children, aux))


def optree_node_type(cls: type) -> NodeType | None:
    entry = optree_private.registration(cls)
    if entry is None:
        return None

    def keyed(node: object) -> KeyedParts:
        children, aux, *named = entry.flatten_func(node)
        children = list(children)
        if named and named[0] is not None:
            return [DictKey(key) for key in named[0]], children, aux
        return flat_positions(aux, len(children)), children, aux

    return custom_node_type(cls, keyed, entry.unflatten_func)
