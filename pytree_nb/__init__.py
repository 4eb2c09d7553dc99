"""See, change, compare, save and restore model state. In a notebook: `%load_ext pytree_nb`."""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the public names. Each is imported on first use, which keeps this import quick.
__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)

# `import *` must not hide Python's own `map` and `open`, nor import the notebook's libraries.
_UNSTARRED = {
    "map",
    "open",
    "core",
    "Browser",
    "load_ipython_extension",
    "unload_ipython_extension",
}
__all__ = [name for name in _names if name not in _UNSTARRED]
