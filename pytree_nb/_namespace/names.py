"""The names that lines for pasting rely on, and names that may have been misspelt."""

from __future__ import annotations

import sys
from collections.abc import Mapping, MutableMapping

from ..core._runtime.text import nearest
from .objects import holds_state


def provide_library(namespace: MutableMapping[str, object]) -> str:
    """Make sure that this package has a name there, and give it. No variable is replaced."""
    package = sys.modules["pytree_nb"]
    for name in ("pt", "pytree_nb"):
        if namespace.setdefault(name, package) is package:
            return name
    return '__import__("pytree_nb")'


def near_variable(name: str, namespace: Mapping[str, object]) -> str | None:
    """A variable with arrays or a model in it, of which `name` could be a misspelling."""
    known = [key for key in list(namespace) if type(key) is str and not key.startswith("_")]
    near = nearest(name, known, cutoff=0.75)
    return near if near and holds_state(namespace[near]) else None
