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
from .local_lock import CLUSTER, DISK, Lock, realm_of
from .local_unfinished import SCRATCH, SCRATCH_LOCK, cannot_rename
from .protocol import CommitMarker

_GONE = re.compile(r"\.pytree-gone-[0-9a-f]{16}")
ASIDE = ".pytree-old-"
"""The prefix of a folder that is moved aside, on systems that cannot exchange two names at once."""

_SWAP_LOCK = ".pytree-lck-"
_ABANDONED_AFTER = 7 * 24 * 3600  # seconds; used only where no lock can tell


def _random_path(parent: str, kind: str) -> str:
    return os.path.join(parent, f".pytree-{kind}-{os.urandom(8).hex()}")


class Scratch:
    """A hidden folder beside a target. Its lock tells later writers that its owner is alive."""

    def __init__(self, parent: str, marker: CommitMarker) -> None:
        self._parent, self._marker, self.realm = parent, marker, realm_of(parent)
        self._must_stay = False
        self.renamed = False  # whether `install` or `take` has had its effect
        self._choose_name()

    def _choose_name(self) -> None:
        self.path = _random_path(self._parent, f"tmp-{self.realm}-{int(time.time())}")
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
        if not self._must_stay:
            shutil.rmtree(self.path, ignore_errors=True)

    def _make_durable(self, target: str) -> None:
        """Sync a rename. Until that succeeds, whatever was moved into this folder must be kept."""
        self._must_stay = self.renamed = True
        local_files.sync_folder(os.path.dirname(target))
        self._must_stay = False

    def require_folder_renames(self) -> None:
        """Raise unless the mount can rename a folder. It is called before anything is written."""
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
                self._make_durable(target)
                return True
        folders = os.path.isdir(staged), os.path.isdir(target)
        with suppress(OSError):
            if folders[0] == folders[1]:
                shutil.copymode(target, staged)
        if not any(folders):
            os.replace(staged, target)
        elif not local_files.exchange(staged, target):
            return False
        self._make_durable(target)
        return True

    def _swap_in_steps(self, staged: str, target: str) -> None:
        aside = aside_of(target)
        while True:
            _recover_swap(target)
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
        self._make_durable(target)
        with suppress(OSError):  # the next write would clear it
            os.rename(aside, os.path.join(self.path, "old"))

    def take(self, target: str) -> None:
        """Move `target` into this folder atomically, to be deleted with it."""

        def steps() -> None:
            try:
                os.rename(target, _random_path(self.path, "gone"))
            except OSError as error:
                if not cannot_rename(error, target):
                    raise
                local_unfinished.move_out(target, self.path, self._marker)
            self._make_durable(target)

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
        _clear_leftovers(parent, folder.realm)
    try:
        uninterrupted(folder._make)
        yield folder
    finally:
        uninterrupted(folder._remove)


def aside_of(target: str) -> str:
    parent, name = os.path.split(target)
    return os.path.join(parent, ASIDE + name)


def _swap_lock(target: str) -> Lock:
    """The lock held during a swap by two renames, so that nobody recovers one in progress."""
    parent, name = os.path.split(target)
    return Lock(os.path.join(parent, _SWAP_LOCK + name), transient=True)


def finish_swap(target: str) -> None:
    """Undo or complete a swap by two renames that was cut short."""
    if os.path.lexists(aside_of(target)):
        lock = _swap_lock(target)
        try:
            lock.acquire()
            _recover_swap(target)
        finally:
            lock.release()


def _recover_swap(target: str) -> None:
    aside, parent = aside_of(target), os.path.dirname(target)
    if not os.path.lexists(aside):
        return
    with suppress(FileExistsError):
        if not os.path.lexists(target):
            local_files.rename_new(aside, target)
    local_files.sync_folder(parent)
    if os.path.lexists(aside):
        gone = _random_path(parent, "gone")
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


def _clear_leftovers(parent: str, realm: str) -> None:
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
    """Delete the unfinished folders whose writer is dead. The caller holds the store's lock."""
    for target in targets:
        with suppress(OSError):
            if owner := local_unfinished.owner_of(target):
                _clear_leftovers(parent := os.path.dirname(target), realm_of(parent))
                if not local_files.is_there(owner):
                    local_unfinished.clear(target, marker)


def _clear_swap(target: str) -> None:
    lock = _swap_lock(target)
    try:
        if lock.try_acquire():
            _recover_swap(target)
    finally:
        lock.release()


def _clear_scratch(path: str, shares_locks: bool, started: int) -> None:
    if os.path.islink(path):
        return
    lock = Lock(os.path.join(path, SCRATCH_LOCK))
    # A mounted bucket may give every folder one time of long ago.
    is_young = time.time() - max(started, os.stat(path).st_mtime) < _ABANDONED_AFTER
    # The portable lock recreates its folder and must be released before the rename, so it cannot
    # stop a writer that is about to take it. Such a writer's folder is still empty.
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
        # If its writer is still alive, this makes it fail, so it cannot commit half a checkpoint.
        gone = _random_path(os.path.dirname(path), "gone")
        os.rename(path, gone)
    except OSError as error:
        if not cannot_rename(error, path):
            raise
        return local_unfinished.revoke(path)
    finally:
        lock.release()
    _erase(gone)
