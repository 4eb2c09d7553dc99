"""Locks between threads and processes, which the system frees when their holder dies."""

from __future__ import annotations

import errno
import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakSet

from . import local_files

if TYPE_CHECKING:
    from filelock import BaseFileLock

_OPEN: WeakSet[Lock] = WeakSet()
_opening = threading.RLock()


def held_by_this_thread() -> OSError:
    reason = "This thread is in the middle of changing it, as in a signal handler"
    return OSError(errno.EDEADLK, reason)


class Lock:
    """The lock on a file, which is made if need be. A `transient` one is deleted on release."""

    def __init__(self, path: str, *, transient: bool = False) -> None:
        self._path, self._transient = path, transient
        self._file: local_files.File | None = None
        self._portable: BaseFileLock | None = None
        self._taker: int | None = None

    def acquire(self) -> bool:
        """Wait for it. False if there are no locks here."""
        while (taken := self.try_acquire()) is False:
            me = self._path, threading.get_ident()
            with _opening:
                if any((lock._path, lock._taker) == me for lock in _OPEN):
                    raise held_by_this_thread()
            time.sleep(0.005)
        return bool(taken)

    def try_acquire(self) -> bool | None:
        """True if it is now held, False if someone else has it, None if there are no locks here."""
        taken: bool | None = False
        try:
            with _opening:
                _OPEN.add(self)
            taken = self._try_portable() if local_files.posix is None else self._try_posix()
            self._taker = None if taken is False else threading.get_ident()
        finally:
            if taken is False:
                self._close()
        return taken

    def keeps_others_out(self) -> bool:
        """Of one that is held. Some file systems grant every lock that is asked for."""
        other = Lock(self._path)
        try:
            return other.try_acquire() is False
        finally:
            other.release()

    def _try_posix(self) -> bool | None:
        with _opening:
            self._file = local_files.File(self._path, os.O_RDWR | os.O_CREAT, follow=False)
        taken: bool | None = local_files.posix.try_lock(self._file.fd)
        if taken and self._transient:  # its last holder may have deleted the file that we opened
            with suppress(FileNotFoundError):
                return os.path.samestat(os.fstat(self._file.fd), os.lstat(self._path))
            return False
        return taken

    def _try_portable(self) -> bool | None:
        import filelock

        os.stat(os.path.dirname(self._path))  # filelock would make a missing folder again
        self._portable = filelock.FileLock(self._path, thread_local=False)
        try:
            self._portable.acquire(timeout=0)
        except filelock.Timeout:
            return False
        except NotImplementedError:
            return None
        return True

    def release(self) -> None:
        """Closing the file frees the lock whatever fails here, and nothing was written to it."""
        try:
            if self._taker is not None and self._file is not None:
                with suppress(OSError):
                    if self._transient:
                        os.unlink(self._path)
                with suppress(OSError):
                    local_files.posix.unlock(self._file.fd)
        finally:
            self._close()

    def _close(self) -> None:
        self._taker = None
        with suppress(OSError):
            if self._file is not None:
                self._file.close()
            if self._portable is not None:
                self._portable.release()
        self._file = self._portable = None


def _disown() -> None:
    """A forked child, such as a data loader, would keep its parent's locks past its death."""
    for lock in _OPEN:
        lock._portable = None
        lock._close()
    _opening.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_disown
    )
