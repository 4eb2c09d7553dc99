"""Local files, on any system. `posix` is None where only the portable calls exist."""

from __future__ import annotations

import errno
import os
import stat
import threading
from typing import Any

from .protocol import Buffer, OutBuffer, Version

if os.name == "posix":
    from . import posix_calls

    posix: Any = posix_calls
else:
    posix = None

_BINARY = getattr(os, "O_BINARY", 0)
_MOST_PER_CALL = 1 << 30
_WORTH_WRITEBACK = 256 << 10


class File:
    """An open regular file that several threads read or write, each at its own offset."""

    fd = -1
    size = 0
    _first_seen: os.stat_result

    def __init__(self, path: str, flags: int = os.O_RDONLY, *, follow: bool = True) -> None:
        if posix is not None:  # opening a named pipe would otherwise wait for ever
            flags |= posix.NO_BLOCK | (0 if follow else posix.NO_FOLLOW)
        elif not follow and os.path.islink(path):
            raise link_error(path)
        self._seeking = threading.Lock()
        try:
            # With a plain call, Ctrl-C could come before the descriptor is stored, and leak it.
            (self.fd,) = map(os.open, [path], [flags | _BINARY], [0o666])
            if not flags & os.O_EXCL:
                self._first_seen = os.fstat(self.fd)
                self.size = regular_size(self._first_seen, path)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and not follow and os.path.islink(path):
                raise link_error(path) from None
            raise

    @classmethod
    def create(cls, path: str) -> File:
        return cls(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def __enter__(self) -> File:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close  # Ctrl-C can come just before a `with` takes effect

    @property
    def version(self) -> Version:
        """The version at the time of opening. A newly created file has none."""
        return version_from(self._first_seen)

    def has_changed(self) -> bool:
        return version_from(os.fstat(self.fd)) != self.version

    def read_into(self, buffer: OutBuffer, offset: int) -> int:
        """Fill a buffer, and return the bytes read: fewer only at the end of the file."""
        view, done = memoryview(buffer), 0
        while done < len(view):
            part = view[done : done + _MOST_PER_CALL]
            if posix is not None:
                count = posix.read_at(self.fd, part, offset + done)
            else:
                with self._seeking:
                    os.lseek(self.fd, offset + done, os.SEEK_SET)
                    data = os.read(self.fd, len(part))
                count = len(data)
                part[:count] = data
            if not count:
                break
            done += count
        return done

    def write(self, data: Buffer, offset: int) -> None:
        view, done = memoryview(data), 0
        while done < len(view):
            part = view[done : done + _MOST_PER_CALL]
            if posix is not None:
                count = posix.write_at(self.fd, part, offset + done)
            else:
                with self._seeking:
                    os.lseek(self.fd, offset + done, os.SEEK_SET)
                    count = os.write(self.fd, part)
            if not count:
                raise OSError(errno.ENOSPC, "The disk accepts no more bytes")
            done += count
        if posix is not None and done >= _WORTH_WRITEBACK:
            posix.start_writeback(self.fd, offset, done)

    def reserve(self, start: int, end: int) -> None:
        if posix is not None and end - start >= _WORTH_WRITEBACK:
            posix.reserve(self.fd, start, end - start)

    def sync(self) -> None:
        """Sync to disk. Never retry this: after a failure the system may mark lost pages clean."""
        (os.fsync if posix is None else posix.sync)(self.fd)


def version_from(info: os.stat_result) -> Version:
    return Version(info.st_size, info.st_mtime_ns, info.st_ino)


def link_error(path: str) -> OSError:
    return OSError(errno.ELOOP, f"{os.path.basename(path)} is a link, which is not followed", path)


def regular_size(info: os.stat_result, path: str) -> int:
    if not stat.S_ISREG(info.st_mode):
        raise OSError(errno.ELOOP, "it is not a regular file", path)
    return info.st_size


def sync_file(path: str) -> None:
    # A chunk shared with an older step may be read-only. Only Windows needs to write to it.
    with File(path, os.O_RDWR if posix is None else os.O_RDONLY) as file:
        file.sync()


def sync_folder(path: str) -> None:
    if posix is not None:
        posix.sync_folder(path)


def is_there(path: str) -> bool:
    """As `os.path.lexists`, but a disk error is raised and not taken for "no"."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def walk(path: str) -> list[tuple[str, list[str], list[str]]]:
    """As `os.walk`, but a folder that cannot be listed raises and is not skipped."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    return list(os.walk(path, onerror=fail))


def make_folders(path: str) -> None:
    """Make a folder and its missing parents, durably."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    if parent != path:
        make_folders(parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, f"{path} is a file, not a folder") from None
    sync_folder(parent)


def exchange(a: str, b: str) -> bool:
    """Swap two names in one step. False where the system cannot."""
    return posix is not None and bool(posix.rename_with(a, b, exchange=True))


def rename_new(source: str, target: str) -> None:
    """Rename, or raise FileExistsError if `target` exists and is not an empty folder."""
    if os.path.isdir(source):
        try:
            if posix is None and os.path.isdir(target):
                os.rmdir(target)
            os.rename(source, target)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.ENOTDIR):
                raise FileExistsError(errno.EEXIST, "File exists", target) from None
            raise
    elif posix is None or not posix.rename_with(source, target, exchange=False):
        try:
            os.link(source, target)
        except OSError:  # if there are no hard links, looking first is the best that is left
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, "File exists", target) from None
            os.rename(source, target)
