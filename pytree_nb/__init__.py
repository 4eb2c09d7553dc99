"""See, change, compare, save and restore model state. In a notebook: `%load_ext pytree_nb`."""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported on first use, which keeps this import quick.
__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)

# `import *` must hide neither Python's own names nor other libraries' common ones.
_UNSTARRED = {
    *("log", "map", "open", "report", "core", "load_ipython_extension", "unload_ipython_extension"),
    *("Browser", "Findings", "LazyArray", "Overview", "StandIn", "Stats", "Table", "Unresolved"),
    *("Loop", "testing", "AffectedSteps", "copy", "prune", "runs", "slim", "tag", "untag"),
    "spectrum",
}
__all__ = [name for name in _names if name not in _UNSTARRED]
