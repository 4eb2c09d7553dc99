"""Locks between threads and processes, which the system frees when their holder dies."""

from __future__ import annotations

import errno
import os
import platform
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

import xxhash

from . import local_files

if TYPE_CHECKING:
    from filelock import BaseFileLock

_OPEN: WeakSet[Lock] = WeakSet()
_opening = threading.RLock()

_DISKS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_MOUNTS, _BOOT = Path("/proc/self/mounts"), Path("/proc/sys/kernel/random/boot_id")
DISK, CLUSTER = "disk", "cluster"


def held_by_this_thread() -> OSError:
    reason = "This thread is in the middle of changing it, as in a signal handler"
    return OSError(errno.EDEADLK, reason)


class Lock:
    """An exclusive lock on a file, made if need be. A `transient` file is deleted on release."""

    def __init__(self, path: str, *, transient: bool = False) -> None:
        self._path, self._transient = path, transient
        self._file: local_files.File | None = None
        self._portable: BaseFileLock | None = None
        self._holder: int | None = None

    def acquire(self) -> bool:
        """Wait for the lock. False if the file system has no locks."""
        while (taken := self.try_acquire()) is False:
            me = self._path, threading.get_ident()
            with _opening:
                if any((lock._path, lock._holder) == me for lock in _OPEN):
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
            self._holder = None if taken is False else threading.get_ident()
        finally:
            if taken is False:
                self._close()
        return taken

    def keeps_others_out(self) -> bool:
        """Whether this held lock excludes others. Some file systems grant every request."""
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
        """Unlock. Errors are ignored, since closing the file frees the lock anyway."""
        try:
            if self._holder is not None and self._file is not None:
                with suppress(OSError):
                    if self._transient:
                        os.unlink(self._path)
                with suppress(OSError):
                    local_files.posix.unlock(self._file.fd)
        finally:
            self._close()

    def _close(self) -> None:
        self._holder = None
        with suppress(OSError):
            if self._file is not None:
                self._file.close()
            if self._portable is not None:
                self._portable.release()
        self._file = self._portable = None


def _close_in_child() -> None:
    """Drop the locks in a forked child, such as a data loader, which could outlive its parent."""
    for lock in _OPEN:
        lock._portable = None
        lock._close()
    _opening.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_close_in_child
    )


def _mount_of(folder: str) -> tuple[str, set[str]]:
    """The type and the options of the file system, where Linux tells them."""
    try:
        lines = os.fsdecode(_MOUNTS.read_bytes()).split("\n")
    except OSError:
        return "", set()
    kind, options, longest = "", "", 0
    for _, point, own_kind, own_options, *_ in (line.split(" ") for line in lines if line):
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point).rstrip("/") + "/"
        if f"{folder}/".startswith(point) and len(point) >= longest:
            kind, options, longest = own_kind, own_options, len(point)
    return kind, set(options.split(","))


def is_fuse(folder: str) -> bool:
    return _mount_of(folder)[0].partition(".")[0] == "fuse"


def realm_of(folder: str) -> str:
    """The folder's lock realm: a name that two processes share only if their locks conflict.

    A free lock proves its writer dead only to a process in the same realm.
    """
    kind, options = _mount_of(folder)
    if kind in _DISKS:
        return DISK
    if (
        (kind in ("nfs", "nfs4") and not options & {"nolock", "local_lock=flock", "local_lock=all"})
        or (kind == "lustre" and "flock" in options)
        or kind == "ceph"
    ):
        return CLUSTER
    # As with FUSE, each mount on each host may have locks of its own.
    host = _BOOT.read_text() if _BOOT.exists() else platform.node()
    return xxhash.xxh3_64_hexdigest(f"{host} {os.stat(folder).st_dev}".encode())
