"""Every private call of h5py."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import cast

from .lookup import private


def h5py_lock() -> AbstractContextManager[object]:
    """The global lock of h5py, without which two threads corrupt HDF5's state.

    Each call of h5py takes it, but before version 3.16 those for direct chunks did not.
    """
    return cast(AbstractContextManager[object], private("h5py._objects", "phil") or nullcontext())


def holds_h5py_lock() -> bool:
    """Whether this thread holds h5py's global lock.

    A loop over a group's `items()` holds it, as does the traceback of such a loop that failed.
    """
    return bool(getattr(h5py_lock(), "_is_owned", bool)())
