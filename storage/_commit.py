"""All-or-nothing changes to a local folder: write beside the target, sync, rename, sync."""

from __future__ import annotations

import errno
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..core._threads import uninterrupted
from . import _fs

_SCRATCH = re.compile(r"\.pytree-(tmp|gone)-[0-9a-f]{16}")
ASIDE = ".pytree-old-"
"""Where a folder waits, between two renames, on systems that cannot exchange two names."""

_ABANDONED_AFTER = 7 * 24 * 3600  # seconds; used only where no lock can tell


def _fresh(parent: str, kind: str) -> str:
    return os.path.join(parent, f".pytree-{kind}-{os.urandom(8).hex()}")


class Scratch:
    """A hidden folder beside a target. Its lock tells later writers that its owner is alive."""

    def __init__(self, parent: str) -> None:
        self.parent = parent
        self._keep = False
        self._choose_name()

    def _choose_name(self) -> None:
        self.path = _fresh(self.parent, "tmp")
        self._lock = _fs.Lock(os.path.join(self.path, "lock"))

    def _make(self) -> None:
        for _ in range(100):
            os.mkdir(self.path)
            # Until it is locked it looks abandoned, and another writer may take it away.
            with suppress(FileNotFoundError):
                if self._lock.try_acquire() is not False and os.path.isdir(self.path):
                    return
            self._lock.release()
            self._choose_name()
        raise OSError(errno.EBUSY, "Other writers keep removing its temporary folder")

    def _remove(self) -> None:
        with suppress(OSError):
            self._lock.release()
        if not self._keep:
            shutil.rmtree(self.path, ignore_errors=True)

    def settle(self) -> None:
        """Make the renames durable. Until they are, whatever was moved in here must stay."""
        self._keep = True
        _fs.sync_folder(self.parent)
        self._keep = False

    def install(self, staged: str, target: str, *, replace: bool) -> None:
        """Put a synced file or folder at `target`."""

        def steps() -> None:
            if not replace or not os.path.lexists(target):
                try:
                    _fs.rename_new(staged, target)
                except FileExistsError:
                    if not replace:
                        raise
                else:
                    return self.settle()
            with suppress(OSError):
                shutil.copymode(target, staged)
            if not os.path.isdir(staged) and not os.path.isdir(target):
                os.replace(staged, target)
            elif not _fs.exchange(staged, target):
                self._swap_in_steps(staged, target)
            self.settle()

        uninterrupted(steps)

    def _swap_in_steps(self, staged: str, target: str) -> None:
        aside = aside_of(target)
        os.rename(target, aside)
        try:
            _fs.sync_folder(self.parent)
            os.rename(staged, target)
        except OSError:
            with suppress(OSError):
                os.rename(aside, target)
            raise
        self.settle()
        with suppress(FileNotFoundError):
            os.rename(aside, os.path.join(self.path, "old"))

    def take(self, target: str) -> None:
        """Make `target` vanish at once. Its contents go when this folder does."""
        os.rename(target, _fresh(self.path, "gone"))
        self.settle()


@contextmanager
def scratch(parent: str) -> Iterator[Scratch]:
    _fs.make_folders(parent)
    _clear_debris(parent)
    folder = Scratch(parent)
    try:
        uninterrupted(folder._make)
        yield folder
    finally:
        uninterrupted(folder._remove)


def aside_of(target: str) -> str:
    parent, name = os.path.split(target)
    return os.path.join(parent, ASIDE + name)


def finish_swap(target: str) -> None:
    """Undo or complete a swap by two renames that was cut short."""
    aside = aside_of(target)
    if os.path.lexists(aside):
        with scratch(os.path.dirname(target)) as folder, suppress(FileNotFoundError):
            if os.path.lexists(target):
                folder.settle()
                folder.take(aside)
            else:
                _fs.rename_new(aside, target)
                folder.settle()


def _clear_debris(parent: str) -> None:
    """Remove what dead writers left. It is never a reason to fail a save."""
    with suppress(OSError):
        for name in filter(_SCRATCH.fullmatch, os.listdir(parent)):
            with suppress(OSError):
                _clear(parent, os.path.join(parent, name))


def _clear(parent: str, path: str) -> None:
    if os.path.islink(path):
        return
    lock = _fs.Lock(os.path.join(path, "lock"))
    age = time.time() - os.stat(path).st_mtime
    try:
        free = lock.try_acquire()
        if not free and (free is False or age < _ABANDONED_AFTER):
            return
        if _fs.posix is None:  # Windows cannot rename a folder in which a file is open
            lock.release()
        # Were its writer alive after all, it now fails, and cannot commit half a checkpoint.
        gone = _fresh(parent, "gone")
        os.rename(path, gone)
    finally:
        lock.release()
    _fs.sync_folder(parent)  # it may hold the old checkpoint of a swap that is not durable yet
    shutil.rmtree(gone, ignore_errors=True)
