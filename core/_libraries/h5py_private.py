"""Every private call of h5py."""

from __future__ import annotations

from .lookup import private


def holds_h5py_lock() -> bool:
    """A loop over an h5py group's `items()` holds it, as does the traceback of one that failed."""
    return bool(getattr(private("h5py._objects", "phil"), "_is_owned", bool)())
