"""See, change, compare, save and restore model state. In a notebook: `%load_ext pytree_nb`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "._api.trees": ("combine", "map", "partition", "select"),
    "._api.analysis": ("browse", "check", "diff", "show", "stats"),
    "._api.checkpoints": ("open", "plan", "restore", "save", "verify"),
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
    from ._api.analysis import browse as browse
    from ._api.analysis import check as check
    from ._api.analysis import diff as diff
    from ._api.analysis import show as show
    from ._api.analysis import stats as stats
    from ._api.checkpoints import open as open
    from ._api.checkpoints import plan as plan
    from ._api.checkpoints import restore as restore
    from ._api.checkpoints import save as save
    from ._api.checkpoints import verify as verify
    from ._api.trees import combine as combine
    from ._api.trees import map as map
    from ._api.trees import partition as partition
    from ._api.trees import select as select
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
