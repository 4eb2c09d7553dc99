"""Every private call of h5py."""

from __future__ import annotations

from .lookup import private


def holds_h5py_lock() -> bool:
    """Whether this thread holds h5py's global lock.

    A loop over a group's `items()` holds it, as does the traceback of such a loop that failed.
    """
    return bool(getattr(private("h5py._objects", "phil"), "_is_owned", bool)())
