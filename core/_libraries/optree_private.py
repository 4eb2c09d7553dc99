"""Every private call of optree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .lookup import private, warn_of_lost_registry


class Registration(Protocol):
    flatten_func: Callable[[object], tuple[Any, ...]]
    unflatten_func: Callable[[object, list[object]], object]


def registration(cls: type) -> Registration | None:
    """How optree opens and builds the nodes of `cls`, if it is registered in any namespace."""
    # The public look-up takes one namespace, and only this table has them all.
    table = private("optree.registry", "_NODETYPE_REGISTRY")
    if isinstance(table, dict):
        return next((entry for entry in reversed(table.values()) if entry.type is cls), None)
    warn_of_lost_registry("optree", cls)
    return None
