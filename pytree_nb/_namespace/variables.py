"""What a notebook's variables hold, and how they are named.

An "object" here is a model, an optimizer or anything else that is changed by `load_state_dict`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, MutableMapping

from ..core._arrays.dispatch import is_array
from ..core._libraries.torch_types import Stateful
from ..core._runtime.text import nearest
from ..core._tree.branch import Branch, expand
from ..core._tree.registry import STATEFUL, state_view
from ..storage._restore.holders import (
    HeldArray,
    HeldGenerator,
    generator_kind,
    holders_and_leaves,
    trained_tensors,
)

Namespace = MutableMapping[str, object]


def is_object(node: object) -> bool:
    return state_view(type(node)) is STATEFUL


def outside_objects(tree: object) -> object:
    """`tree` opened down to its objects, which stay closed."""
    return expand(tree, is_leaf=lambda _, node: is_object(node))


def parts_of(value: object) -> list[object]:
    """The objects in a value, and the leaves outside them. A value that is no tree has none."""
    try:
        return list(holders_and_leaves(outside_objects(value)))
    except Exception:  # a cycle, or a class of the user's that fails to open
        return []


def objects_in(value: object) -> list[object]:
    return list(filter(is_object, parts_of(value)))


def holds_state(value: object) -> bool:
    return any(is_object(part) or is_array(part) for part in parts_of(value))


def objects_lost(before: object, after: object) -> list[object]:
    """The objects of `before` that `after` lacks, unless it has another of their class."""
    kept = set(map(type, objects_in(after)))
    return [x for x in objects_in(before) if type(x) not in kept]


def loaded_in_place(like: object) -> list[Stateful]:
    """What a restore loads through `load_state_dict` when `like` is its template."""
    root = expand(like)
    holders = (end.origin for end in holders_and_leaves(root) if type(end) is Branch)
    distinct = {id(holder): holder for holder in holders if holder is not None}
    generators = map(HeldGenerator, filter(generator_kind, holders_and_leaves(root)))
    return [*distinct.values(), *trained_tensors(root).values(), *generators]


def has_plain_leaves(like: object) -> bool:
    """Whether a template has leaves that a restore cannot load in place, and only returns."""
    root = expand(like)
    trained = trained_tensors(root)
    leaves = (end for end in holders_and_leaves(root) if type(end) is not Branch)
    return any(id(leaf) not in trained and not generator_kind(leaf) for leaf in leaves)


def kinds_of(holders: Iterable[object]) -> str:
    """The distinct class names of `holders`, such as `Linear, Adam`."""
    own = (x.array if isinstance(x, HeldArray) else x for x in holders)
    own = (x.generator if isinstance(x, HeldGenerator) else x for x in own)
    return ", ".join(dict.fromkeys(type(x).__name__ for x in own))


def provide_library(namespace: Namespace) -> str:
    """This package's name in `namespace`, which is added if need be. No variable is replaced."""
    package = sys.modules["pytree_nb"]
    for name in ("pt", "pytree_nb"):
        if namespace.setdefault(name, package) is package:
            return name
    return '__import__("pytree_nb")'


def public(names: Iterable[object]) -> list[str]:
    return [name for name in names if isinstance(name, str) and not name.startswith("_")]


def near_variable(name: str, namespace: Mapping[str, object]) -> str | None:
    """A variable with arrays or a model in it, of which `name` could be a misspelling."""
    near = nearest(name, public(list(namespace)), cutoff=0.75)
    return near if near and holds_state(namespace[near]) else None
