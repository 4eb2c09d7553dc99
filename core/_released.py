"""The names under which our own classes and functions stand in users' files.

A checkpoint records a class or function as `module:name`, and so does a pickle. Version 1 of the
format wrote the private modules on the left below. Those names are pinned, wherever the code lives
now, so that old and new releases read each other's checkpoints.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from types import ModuleType

_HOMES = {
    "_analysis": ["_api.analysis", "_widget.entry"],
    "_checkpoints": ["_api.checkpoints"],
    "_magics._extension": ["_magics.extension"],
    "_trees": ["_api.trees"],
    "core._algebra": ["core._tree.transpose"],
    "core._axes": ["core._axes.mapped_axes"],
    "core._backends": ["core._axes.array_ops"],
    "core._blocks": ["core._axes.blockwise"],
    "core._check": ["core._analysis.check"],
    "core._diff": ["core._analysis.diff"],
    "core._distance": ["core._analysis.array_distance"],
    "core._keys": ["core._tree.keys"],
    "core._mismatch": ["core._tree.prefix_errors"],
    "core._partial": ["core._tree.partial"],
    "core._ravel": ["core._axes.ravel"],
    "core._register": ["core._tree.register"],
    "core._scans": ["core._axes.scan"],
    "core._sharded": ["core._axes.sharded_apply"],
    "core._standins": ["core._tree.stand_ins"],
    "core._stats": ["core._analysis.stats"],
    "core._table": ["core._analysis.table", "core._runtime.text"],
    "core._treedef": ["core._tree.treedef"],
    "core._trees": ["core._tree.functions"],
    "core._values": ["core._json.leaf_types"],
}
_PRESENT = {f"pytree_nb.{old}": [f"pytree_nb.{x}" for x in new] for old, new in _HOMES.items()}
_STORED = {module: old for old, new in _PRESENT.items() for module in new}
_MOVED_ALONE = {"pytree_nb._api.analysis:show": "pytree_nb._views._show:show"}
"""Stored names of the functions that moved without the rest of their former module."""

_LOADED_LATE = ("Change", "Finding", "Histogram", "LeafStats", "Plan", "Stats")
"""The public classes that a checkpoint can hold, and that importing `core` does not load."""

_PICKLED = {
    *("Change", "Diff", "Finding", "Findings", "Histogram", "LeafStats", "Stats"),
    *("_unpickle", "Unresolved", "Unknown", "StandIn", "MappingStandIn"),  # in a treedef
    *("NumPy", "Jax", "Torch"),  # in an `Unravel`
}
"""What the pickles that docs/format.md promises to load may name, besides `core`'s public names."""


def own_class(stored: str) -> object:
    """The class in `_LOADED_LATE` that a stored name refers to, imported if need be, or None."""
    module, _, name = stored.partition(":")
    if module.partition(".")[0] != "pytree_nb" or name not in _LOADED_LATE:
        return None
    return getattr(sys.modules["pytree_nb"], name)


def stored_name(module: str, name: str) -> str:
    """The name that a file gives to a class or function of a module."""
    return _MOVED_ALONE.get(f"{module}:{name}") or f"{_STORED.get(module, module)}:{name}"


def present_modules(stored: str) -> list[str]:
    """The modules that hold the code which a file lists under the module `stored`."""
    return _PRESENT.get(stored, [stored])


def _look_up(stored: str, name: str) -> object:
    if name in _PICKLED or name in sys.modules["pytree_nb.core"].__all__:
        for module in map(importlib.import_module, _PRESENT[stored]):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {stored!r} has no attribute {name!r}")


def keep_old_pickles_loadable() -> None:
    """Make the former modules of `core` importable, with only the names that pickles need."""
    for stored in _PRESENT:
        if not stored.startswith("pytree_nb.core.") or stored in sys.modules:
            continue
        if importlib.util.find_spec(stored) is None:
            sys.modules[stored] = alias = ModuleType(stored)
            vars(alias)["__getattr__"] = functools.partial(_look_up, stored)
