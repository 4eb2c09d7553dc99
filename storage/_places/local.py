"""A place on a local or mounted file system."""

from __future__ import annotations

import errno
import functools
import os
import stat
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core._arrays.memory import same_bytes
from ...core._runtime.text import printable
from ...core._runtime.threads import run_all
from .._errors import Damage
from . import local_commit, local_files
from .local_lock import Lock

if TYPE_CHECKING:
    from .protocol import Place

# Each fsync waits for the disk, so from here on one sync of the whole file system is quicker.
_MANY_FILES = 64
_SYNC_THREADS = 8


class LocalPlace:
    """`path` is absolute, so that a change of directory cannot move it. `typed` is for messages."""

    threads = None

    def __init__(self, path: str, typed: str) -> None:
        self.path, self._typed = path, typed
        self._folders = {""}  # made by us, or seen to be real folders and not links
        self._written: list[str] = []
        self._witness: local_files.File | None = None

    def __str__(self) -> str:
        return printable(self._typed)

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalPlace, (self.path, self._typed)

    def _at(self, key: str) -> str:
        return f"{self.path}{os.sep}{key}" if key else self.path

    def child(self, key: str) -> LocalPlace:
        typed = os.path.join(self._typed, key) if key else self._typed
        return LocalPlace(os.path.normpath(self._at(key)), typed)

    def readable(self) -> LocalPlace:
        aside = local_commit.aside_of(self.path)
        waiting = not os.path.lexists(self.path) and os.path.lexists(aside)
        return LocalPlace(aside if waiting else self.path, self._typed)

    def kind(self) -> str | None:
        try:
            mode = os.lstat(self.path).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISLNK(mode):  # those in a user's own path were resolved, so a store holds this
            raise local_files.link_error(self.path)
        return "folder" if stat.S_ISDIR(mode) else "file"

    def stamp(self, key: str) -> Hashable:
        info = os.stat(self._at(key))
        return info.st_ino, info.st_size, info.st_mtime_ns

    def names(self) -> list[str]:
        try:
            return list({name.removeprefix(local_commit.ASIDE) for name in os.listdir(self.path)})
        except (FileNotFoundError, NotADirectoryError):
            return []

    def holding_checkpoints(self, names: list[str]) -> list[str]:
        return names

    def keys(self) -> list[str]:
        found = []
        for folder, below, files in os.walk(self.path):
            start = folder[len(self.path) + 1 :].replace(os.sep, "/")
            links = [name for name in below if os.path.islink(os.path.join(folder, name))]
            found += [f"{start}/{name}" if start else name for name in files + links]
        return found

    def staged_keys(self) -> list[str]:
        return self.keys()

    def open(self) -> local_files.File:
        return local_files.File(self.path)

    def _inside(self, folder: str) -> None:
        """Refuse a link on the way to a file: it could lead out of the checkpoint."""
        if folder not in self._folders:
            self._inside(folder.rpartition("/")[0])
            info = os.lstat(self._at(folder))
            if not stat.S_ISDIR(info.st_mode) or getattr(info, "st_reparse_tag", 0) & 1 << 29:
                raise OSError(errno.ELOOP, "it is a link or a file, not a folder", folder)
            self._folders.add(folder)

    def _open(self, key: str) -> local_files.File:
        self._inside(key.rpartition("/")[0])
        return local_files.File(self._at(key), follow=False)

    def read(self, key: str, limit: int) -> bytearray:
        with self._open(key) as file:
            if file.size > limit:
                raise Damage(f"{key} has {file.size:,} bytes, past the limit of {limit:,}")
            data = bytearray(file.size)
            del data[file.read_into(data, 0) :]
            return data

    def read_into(self, key: str, buffer: Any, size: int) -> None:
        with self._open(key) as file:
            if file.size != size or file.read_into(buffer, 0) < len(buffer):
                raise Damage(f"a chunk has {file.size:,} bytes instead of {size:,}")

    def total_size(self, folder: str, keys: list[str]) -> int:
        self._inside(folder)
        return sum(local_files.regular_size(os.lstat(self._at(key)), key) for key in keys)

    def _make(self, folder: str) -> None:
        # Never the staging folder itself: if that was cleared away, the write must fail.
        if folder not in self._folders:
            self._make(folder.rpartition("/")[0])
            try:  # noqa: SIM105 - hot
                os.mkdir(self._at(folder))
            except FileExistsError:
                pass
            self._folders.add(folder)

    def write(self, key: str, data: Any, size: int | None = None) -> None:
        self._make(key.rpartition("/")[0])
        with local_files.File.create(self._at(key)) as file:
            file.write(data, 0)
            if size is not None and size > len(data):
                os.ftruncate(file.fd, size)
        self._written.append(key)

    def share(self, key: str, data: Any, size: int, other: Place, other_key: str) -> bool:
        assert isinstance(other, LocalPlace)
        stored = np.empty(size, np.uint8)
        try:
            other.read_into(other_key, stored, size)
            if not same_bytes(stored[: len(data)], np.frombuffer(data, np.uint8)):
                return False
            self._make(key.rpartition("/")[0])
            os.link(other._at(other_key), self._at(key))
        except (OSError, Damage):
            return False
        self._written.append(key)  # its count of links must last, too
        return True

    def flush(self) -> None:
        many = len(self._written) + len(self._folders) > _MANY_FILES
        if not (many and self._witness and local_files.posix.sync_file_system(self._witness.fd)):
            files = [
                functools.partial(local_files.sync_file, self._at(key)) for key in self._written
            ]
            folders = [
                functools.partial(local_files.sync_folder, self._at(key)) for key in self._folders
            ]
            run_all(files + folders, _SYNC_THREADS if many else 1)
        self._written.clear()

    @contextmanager
    def stage(
        self, *, folder: bool, check: Callable[[], bool], shared: bool = False
    ) -> Iterator[_Staging]:
        local_commit.finish_swap(self.path)
        seen, replace = _look(self.path), check()
        with local_commit.scratch(os.path.dirname(self.path)) as scratch:
            place = LocalPlace(os.path.join(scratch.path, "new"), self._typed)
            try:
                if folder:
                    os.mkdir(place.path)
                if (
                    folder and local_files.posix is not None
                ):  # opened first, to hear of every write error
                    place._witness = local_files.File.create(os.path.join(scratch.path, "witness"))
                yield _Staging(place, scratch, self.path, replace, check, seen)
            finally:
                if place._witness is not None:
                    place._witness.close()

    def publish(self, key: str, data: bytes) -> None:
        target = self.child(key).path
        local_files.make_folders(os.path.dirname(target))
        self._inside(key.rpartition("/")[0])
        with local_commit.scratch(
            self.path
        ) as scratch:  # at the top, where every write clears debris
            staged = os.path.join(scratch.path, "new")
            with local_files.File.create(staged) as file:
                file.write(data, 0)
                file.sync()
            scratch.install(staged, target, replace=True)

    def remove(self, key: str) -> None:
        target = self.child(key).path
        if os.path.lexists(os.path.dirname(target)):
            self._inside(key.rpartition("/")[0])
        local_commit.finish_swap(target)
        if os.path.lexists(target):
            with local_commit.scratch(self.path) as scratch:
                scratch.take(target)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Without locks, writers still cannot replace each other's steps: the loser fails."""
        local_files.make_folders(self.path)
        lock = Lock(self._at(".pytree-lock"))
        try:
            lock.acquire()
            yield
        finally:
            lock.release()


def _look(path: str) -> Hashable:
    """Changes when a file is written to, or when a folder gains or loses a name."""
    try:
        info = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns


@dataclass
class _Staging:
    place: LocalPlace
    scratch: local_commit.Scratch
    target: str
    replace: bool
    check: Callable[[], bool]
    seen: Hashable

    @property
    def key(self) -> str:
        return os.path.relpath(self.place.path, self.target)

    def commit(self, root: Callable[[str], bytes] | None = None) -> None:
        if root is not None:
            self.place.write("zarr.json", root(""))
            self.place.flush()
        if self.replace and _look(self.target) != self.seen:  # it may now hold someone's files
            self.replace = self.check()
        try:
            self.scratch.install(self.place.path, self.target, replace=self.replace)
        except FileExistsError:  # something came while we wrote
            if not self.check():
                raise
            self.scratch.install(self.place.path, self.target, replace=True)
