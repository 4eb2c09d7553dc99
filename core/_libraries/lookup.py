"""Looking up a private name of a library that may not be imported, or may have changed."""

from __future__ import annotations

import sys

from .._warnings import warn


def private(module: str, name: str) -> object | None:
    """The value of `name` in `module`, or None if the module is not imported or lacks the name."""
    return getattr(sys.modules.get(module), name, None)


def warn_of_lost_registry(library: str, cls: type) -> None:
    """Warn that `library` is imported but cannot be asked whether `cls` is a node."""
    module = sys.modules.get(library)
    if module is not None and cls.__module__.partition(".")[0] not in ("numpy", "pytree_nb"):
        warn(
            f"pytree-nb cannot read the node types of {library} "
            f"{getattr(module, '__version__', 'of this version')}, so a class that is registered "
            "only there counts as unregistered. Upgrade whichever of the two is older."
        )
