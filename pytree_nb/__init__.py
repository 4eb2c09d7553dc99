"""See, change, compare, save and restore model state. In a notebook: `%load_ext pytree_nb`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "._trees": ("combine", "map", "partition", "select"),
    "._analysis": ("browse", "check", "diff", "show", "stats"),
    "._checkpoints": ("open", "plan", "restore", "save", "verify"),
    "._magics": ("load_ipython_extension", "unload_ipython_extension"),
    ".core._analysis.check": ("Finding",),
    ".core._analysis.diff": ("Change", "Diff"),
    ".core._analysis.stats": ("Histogram", "LeafStats"),
    ".core._json.leaf_types": ("register_leaf",),
    ".storage._open.checkpoint": ("Checkpoint",),
    ".storage._errors": ("CheckpointError", "CorruptCheckpointError", "MismatchError"),
    ".storage._restore.plan": ("Plan",),
    ".storage._store": ("Store",),
}

# `map` and `open` are left out, so that `import *` does not hide Python's own.
__all__ = [
    *("Change", "Checkpoint", "CheckpointError", "CorruptCheckpointError", "Diff", "Finding"),
    *("Histogram", "LeafStats", "MismatchError", "Plan", "Store", "browse", "check", "combine"),
    *("diff", "partition", "plan", "register_leaf", "restore", "save", "select", "show", "stats"),
    "verify",
]

if TYPE_CHECKING:
    from . import core as core
    from ._analysis import browse as browse
    from ._analysis import check as check
    from ._analysis import diff as diff
    from ._analysis import show as show
    from ._analysis import stats as stats
    from ._checkpoints import open as open
    from ._checkpoints import plan as plan
    from ._checkpoints import restore as restore
    from ._checkpoints import save as save
    from ._checkpoints import verify as verify
    from ._trees import combine as combine
    from ._trees import map as map
    from ._trees import partition as partition
    from ._trees import select as select
    from .core._analysis.check import Finding as Finding
    from .core._analysis.diff import Change as Change
    from .core._analysis.diff import Diff as Diff
    from .core._analysis.stats import Histogram as Histogram
    from .core._analysis.stats import LeafStats as LeafStats
    from .core._json.leaf_types import register_leaf as register_leaf
    from .storage._errors import CheckpointError as CheckpointError
    from .storage._errors import CorruptCheckpointError as CorruptCheckpointError
    from .storage._errors import MismatchError as MismatchError
    from .storage._open.checkpoint import Checkpoint as Checkpoint
    from .storage._restore.plan import Plan as Plan
    from .storage._store import Store as Store
else:

    def __getattr__(name: str) -> Any:
        """Import a name's module on first use, which keeps `import pytree_nb` quick."""
        if name == "core":
            return importlib.import_module(".core", __name__)
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(home, __name__), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(["core", *(name for names in _HOMES.values() for name in names)])
