"""Node types registered with JAX, PyTorch or optree. None of the three is imported here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from ._keys import DictKey, adopt_key
from ._kinds import Kind, custom_kind, flat_positions, is_namedtuple

_Parts = tuple[Sequence[Any], Sequence[Any], Any]


def jax_kind(cls: type) -> Kind | None:
    util: Any = sys.modules.get("jax.tree_util")
    if not hasattr(util, "default_registry") or not util.default_registry.is_node(cls):
        return None
    # JAX calls every namedtuple a node. Only its private table tells which have a registration.
    if is_namedtuple(cls) and cls not in sys.modules["jax._src.tree_util"]._registry:
        return None
    return _jax_kind(cls)


@functools.cache
def _jax_kind(cls: type) -> Kind:
    util = sys.modules["jax.tree_util"]
    registry, leaf = util.default_registry, util.tree_structure(0)

    def split(node: Any) -> tuple[Sequence[Any], Any]:
        children, aux = registry.flatten_one_level(node)
        return list(children), aux

    def keyed(node: Any) -> _Parts:
        pairs, aux = registry.flatten_one_level_with_keys(node)
        return _unzip(pairs, aux)

    def build(aux: Any, children: list[Any]) -> Any:
        leaves = [leaf] * len(children)
        treedef = util.PyTreeDef.from_node_data_and_children(registry, (cls, aux), leaves)
        return treedef.unflatten(children)

    return custom_kind(cls, keyed, build, split)


def _unzip(pairs: Any, aux: Any) -> _Parts:
    pairs = list(pairs)
    return [adopt_key(key) for key, _ in pairs], [child for _, child in pairs], aux


def torch_kind(cls: type) -> Kind | None:
    entry = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(cls)
    if entry is None:
        return None

    def keyed(node: Any) -> _Parts:
        if entry.flatten_with_keys_fn is not None:
            return _unzip(*entry.flatten_with_keys_fn(node))
        children, aux = entry.flatten_fn(node)
        return flat_positions(aux, len(children)), children, aux

    return custom_kind(cls, keyed, lambda aux, children: entry.unflatten_fn(children, aux))


def optree_kind(cls: type) -> Kind | None:
    # optree files most registrations under a namespace, and lists them all only in this table.
    table = getattr(sys.modules.get("optree.registry"), "_NODETYPE_REGISTRY", {})
    entry = next((entry for entry in reversed(table.values()) if entry.type is cls), None)
    if entry is None:
        return None

    def keyed(node: Any) -> _Parts:
        children, aux, *named = entry.flatten_func(node)
        children = list(children)
        if named and named[0] is not None:
            return [DictKey(key) for key in named[0]], children, aux
        return flat_positions(aux, len(children)), children, aux

    return custom_kind(cls, keyed, entry.unflatten_func)
