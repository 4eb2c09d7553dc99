"""All-or-nothing changes to a local folder: write beside the target, sync, rename, sync."""

from __future__ import annotations

import errno
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...core._runtime.threads import uninterrupted
from . import local_files, local_unfinished
from .local_lock import Lock
from .local_unfinished import SCRATCH, SCRATCH_LOCK, cannot_rename
from .lock_realm import CLUSTER, DISK, realm_of
from .protocol import CommitMarker

_GONE = re.compile(r"\.pytree-gone-[0-9a-f]{16}")
ASIDE = ".pytree-old-"
"""Where a folder waits, between two renames, on systems that cannot exchange two names."""

_SWAP_LOCK = ".pytree-lck-"
_ABANDONED_AFTER = 7 * 24 * 3600  # seconds; used only where no lock can tell


def _fresh(parent: str, kind: str) -> str:
    return os.path.join(parent, f".pytree-{kind}-{os.urandom(8).hex()}")


class Scratch:
    """A hidden folder beside a target. Its lock tells later writers that its owner is alive."""

    def __init__(self, parent: str, marker: CommitMarker) -> None:
        self._parent, self._marker, self.realm = parent, marker, realm_of(parent)
        self._keep = False
        self.renamed = False  # whether `install` or `take` has had its effect
        self._choose_name()

    def _choose_name(self) -> None:
        self.path = _fresh(self._parent, f"tmp-{self.realm}-{int(time.time())}")
        self._lock = Lock(os.path.join(self.path, SCRATCH_LOCK))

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
        self._lock.release()
        if not self._keep:
            shutil.rmtree(self.path, ignore_errors=True)

    def _settle(self, target: str) -> None:
        """Make a rename durable. Until it is, whatever was moved in here must stay."""
        self._keep = self.renamed = True
        local_files.sync_folder(os.path.dirname(target))
        self._keep = False

    def require_folder_renames(self) -> None:
        """Refuse, before anything is written, to replace a folder where that takes many steps."""
        os.mkdir(trial := os.path.join(self.path, "trial"))
        local_files.File.create(os.path.join(trial, "file")).close()
        _move_aside(trial, trial + "-moved")

    def install(self, staged: str, target: str, *, replace: bool) -> None:
        """Put a synced file or folder at `target`."""
        if not uninterrupted(lambda: self._install_at_once(staged, target, replace)):
            lock = _swap_lock(target)
            try:
                lock.acquire()
                uninterrupted(lambda: self._swap_in_steps(staged, target))
            finally:
                uninterrupted(lock.release)

    def _put_new(self, staged: str, target: str) -> None:
        try:
            local_files.rename_new(staged, target)
        except OSError as error:
            if not cannot_rename(error, staged):
                raise
            local_unfinished.move_in(staged, target, self._marker)

    def _install_at_once(self, staged: str, target: str, replace: bool) -> bool:
        if not replace or not os.path.lexists(target):
            try:
                self._put_new(staged, target)
            except FileExistsError:
                if not replace:
                    raise
            else:
                self._settle(target)
                return True
        folders = os.path.isdir(staged), os.path.isdir(target)
        with suppress(OSError):
            if folders[0] == folders[1]:
                shutil.copymode(target, staged)
        if not any(folders):
            os.replace(staged, target)
        elif not local_files.exchange(staged, target):
            return False
        self._settle(target)
        return True

    def _swap_in_steps(self, staged: str, target: str) -> None:
        aside = aside_of(target)
        while True:
            _mend(target)
            with suppress(FileNotFoundError):
                _move_aside(target, aside)
            try:
                local_files.sync_folder(os.path.dirname(target))
                local_files.rename_new(staged, target)
                break
            except FileExistsError:  # another writer found the name free, and took it
                continue
            except OSError:
                with suppress(OSError):
                    local_files.rename_new(aside, target)
                raise
        self._settle(target)
        with suppress(OSError):  # the next write would clear it
            os.rename(aside, os.path.join(self.path, "old"))

    def take(self, target: str) -> None:
        """Make `target` vanish at once. Its contents go when this folder does."""

        def steps() -> None:
            try:
                os.rename(target, _fresh(self.path, "gone"))
            except OSError as error:
                if not cannot_rename(error, target):
                    raise
                local_unfinished.move_out(target, self.path, self._marker)
            self._settle(target)

        uninterrupted(steps)


def _move_aside(path: str, aside: str) -> None:
    try:
        os.rename(path, aside)
    except OSError as error:
        if not cannot_rename(error, path):
            raise
        raise OSError(
            errno.ENOTSUP,
            "This mount cannot rename a folder, so it cannot replace one safely. "
            "Delete the old one first, or choose another name",
        ) from None


@contextmanager
def scratch(parent: str, marker: CommitMarker, *, clearing: bool = True) -> Iterator[Scratch]:
    local_files.make_folders(parent)
    folder = Scratch(parent, marker)
    if clearing:  # it lists the whole folder
        _clear_debris(parent, folder.realm)
    try:
        uninterrupted(folder._make)
        yield folder
    finally:
        uninterrupted(folder._remove)


def aside_of(target: str) -> str:
    parent, name = os.path.split(target)
    return os.path.join(parent, ASIDE + name)


def _swap_lock(target: str) -> Lock:
    """Held during a swap by two renames, so that nobody mends one that is still going on."""
    parent, name = os.path.split(target)
    return Lock(os.path.join(parent, _SWAP_LOCK + name), transient=True)


def finish_swap(target: str) -> None:
    """Undo or complete a swap by two renames that was cut short."""
    if os.path.lexists(aside_of(target)):
        lock = _swap_lock(target)
        try:
            lock.acquire()
            _mend(target)
        finally:
            lock.release()


def _mend(target: str) -> None:
    aside, parent = aside_of(target), os.path.dirname(target)
    if not os.path.lexists(aside):
        return
    with suppress(FileExistsError):
        if not os.path.lexists(target):
            local_files.rename_new(aside, target)
    local_files.sync_folder(parent)
    if os.path.lexists(aside):
        gone = _fresh(parent, "gone")
        os.rename(aside, gone)
        _erase(gone)


def _erase(path: str) -> None:
    # It may be the old side of a rename that is not durable yet.
    local_files.sync_folder(os.path.dirname(path))
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            os.unlink(path)


def _clear_debris(parent: str, realm: str) -> None:
    """Remove what dead writers left. It is never a reason to fail a save."""
    with suppress(OSError):
        for name in [name for name in os.listdir(parent) if name.startswith(".pytree-")]:
            with suppress(OSError):
                if found := SCRATCH.fullmatch(name):
                    shares_locks = found[1] == realm if found[1] else realm in (DISK, CLUSTER)
                    _clear_scratch(os.path.join(parent, name), shares_locks, int(found[2] or 0))
                elif _GONE.fullmatch(name):
                    _erase(os.path.join(parent, name))
                elif name.startswith((ASIDE, _SWAP_LOCK)):
                    _clear_swap(os.path.join(parent, name.split("-", 2)[2]))


def clear_abandoned(targets: list[str], marker: CommitMarker) -> None:
    """Of marked folders that no other writer may touch, clear those whose writer is gone."""
    for target in targets:
        with suppress(OSError):
            if owner := local_unfinished.owner_of(target):
                _clear_debris(parent := os.path.dirname(target), realm_of(parent))
                if not local_files.is_there(owner):
                    local_unfinished.clear(target, marker)


def _clear_swap(target: str) -> None:
    lock = _swap_lock(target)
    try:
        if lock.try_acquire():
            _mend(target)
    finally:
        lock.release()


def _clear_scratch(path: str, shares_locks: bool, started: int) -> None:
    if os.path.islink(path):
        return
    lock = Lock(os.path.join(path, SCRATCH_LOCK))
    # A mounted bucket may give every folder one time of long ago.
    is_young = time.time() - max(started, os.stat(path).st_mtime) < _ABANDONED_AFTER
    # The portable lock makes its folder anew and must be let go before the rename, so it cannot
    # keep out a writer that has yet to take it. A writer adds nothing here until it has.
    if is_young and (
        not shares_locks or (local_files.posix is None and set(os.listdir(path)) <= {SCRATCH_LOCK})
    ):
        return
    try:
        free = lock.try_acquire()
        if free is False or (is_young and not (free and lock.keeps_others_out())):
            return
        if local_files.posix is None:  # Windows cannot rename a folder in which a file is open
            lock.release()
        # Were its writer alive after all, it now fails, and cannot commit half a checkpoint.
        gone = _fresh(os.path.dirname(path), "gone")
        os.rename(path, gone)
    except OSError as error:
        if not cannot_rename(error, path):
            raise
        return local_unfinished.revoke(path)
    finally:
        lock.release()
    _erase(gone)
