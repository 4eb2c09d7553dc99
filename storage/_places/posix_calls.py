"""Every call that only POSIX systems, or only some, have. `local_files` also works without them."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)
_AT_FDCWD = -100
_SYNC_FILE_RANGE_WRITE = 2
_KEEP_SIZE = 1
# The magic numbers of ext4, XFS, Btrfs and tmpfs, on which syncfs() does all that fsync() does.
_SYNCFS_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E, 0x01021994)

NO_FOLLOW = os.O_NOFOLLOW
NO_BLOCK = os.O_NONBLOCK


def read_at(fd: int, buffer: memoryview, offset: int) -> int:
    return os.preadv(fd, [buffer], offset)


def write_at(fd: int, data: memoryview, offset: int) -> int:
    return os.pwrite(fd, data, offset)


def start_writeback(fd: int, offset: int, length: int) -> None:
    """Start writing these bytes to disk. Any failure is reported again by the sync."""
    if hasattr(_libc, "sync_file_range"):
        span = ctypes.c_int64(offset), ctypes.c_int64(length)
        _libc.sync_file_range(fd, *span, _SYNC_FILE_RANGE_WRITE)


def reserve(fd: int, start: int, length: int) -> None:
    """Preallocate blocks, so that each write need not. The writes will report any failure."""
    if hasattr(_libc, "fallocate64"):
        _libc.fallocate64(fd, _KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(length))


def sync(fd: int) -> None:
    if sys.platform == "darwin":  # its fsync() stops at the drive's cache
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        else:
            return
    os.fsync(fd)


def sync_folder(path: str) -> None:
    fd = -1
    try:
        (fd,) = map(os.open, [path], [os.O_RDONLY | os.O_DIRECTORY])  # as in `local_files.File`
        sync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # some network file systems cannot sync a folder
            raise
    finally:
        if fd >= 0:
            os.close(fd)


def sync_file_system(fd: int) -> bool:
    """Sync all of the file system at once, where that is known to be as good as file by file.

    Linux reports, from 5.8 on, the write errors that came after `fd` was opened.
    """
    if sys.platform != "linux" or _kernel_version() < [5, 8]:
        return False
    info = (ctypes.c_long * 32)()
    if _libc.fstatfs(fd, info) or info[0] & 0xFFFFFFFF not in _SYNCFS_SYSTEMS:
        return False
    return _succeeded(_libc.syncfs(fd), None)


def _kernel_version() -> list[int]:
    return [int(part) for part in re.findall(r"[0-9]+", os.uname().release)[:2]]


def _succeeded(result: int, path: str | None) -> bool:
    code = ctypes.get_errno() if result else 0
    if code and code not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code), path)
    return not code


def rename_with(source: str, target: str, *, exchange: bool) -> bool:
    """Swap two names in one step, or else rename without replacing. False if it cannot be done."""
    old, new = os.fsencode(source), os.fsencode(target)
    if hasattr(_libc, "renameat2"):
        flag = 2 if exchange else 1  # RENAME_EXCHANGE, RENAME_NOREPLACE
        return _succeeded(_libc.renameat2(_AT_FDCWD, old, _AT_FDCWD, new, flag), target)
    if hasattr(_libc, "renamex_np"):
        flag = 2 if exchange else 4  # RENAME_SWAP, RENAME_EXCL
        return _succeeded(_libc.renamex_np(old, new, flag), target)
    return False


def try_lock(fd: int) -> bool | None:
    """Take the lock on an open file if it is free. None if the file system has no locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.ENOLCK):
            raise
        return None
    return True


def unlock(fd: int) -> None:
    """Unlock explicitly. Closing is not enough if a child forked outside Python shares the file."""
    fcntl.flock(fd, fcntl.LOCK_UN)
