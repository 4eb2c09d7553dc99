"""`%pytree` and `%%pytree`. The magics parse, call and display; the library does the work."""

from .extension import load_ipython_extension, unload_ipython_extension

__all__ = ["load_ipython_extension", "unload_ipython_extension"]
