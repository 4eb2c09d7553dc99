"""All-or-nothing writes to a bucket, which has no rename. The caller holds the target's lease.

A folder is committed by a conditional put of its commit marker, last. While it holds objects that
this does not describe, a mark beside it says that they are the remains of a write of ours.
"""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ...core._runtime.threads import run_all
from .._errors import ExistsError
from .bucket_client import Condition, ObjectVersion, version_of
from .bucket_failures import Conflict
from .bucket_read import ReadableBucket
from .local import LocalPlace
from .protocol import UNFINISHED

FOLDERS_STAY = ".pytree-folders-stay"
"""An empty object, which says that the folders beside it may hold nothing."""

B = TypeVar("B", bound=ReadableBucket)
_ONE_PUT_BYTES = 64 << 20
_LEAST_PART, _MOST_PARTS = 8 << 20, 9_000  # S3 takes 10,000


def _marker_key(target: ReadableBucket) -> str:
    return target.at(target.marker.key)


def _own_keys(target: ReadableBucket) -> list[str]:
    keys = target.client.keys(target.key)
    return [key for key in keys if target.marker.is_own(key) and key != _marker_key(target)]


def _delete(target: ReadableBucket, keys: list[str]) -> None:
    for start in range(0, len(keys), 1000):
        target.require_lease()
        target.client.delete(keys[start : start + 1000])


def tidy(target: ReadableBucket) -> None:
    """Clear away a marked folder that was never committed, or is half deleted."""
    if target.client.head(_marker_key(target)) is None:
        _delete(target, _own_keys(target))
        _remove_empty_folders(target)
        _delete(target, [target.beside(UNFINISHED)])


def _is_listed(target: ReadableBucket) -> bool:
    return target.key.rpartition("/")[2] in target.parent().names()


def _remove_empty_folders(target: ReadableBucket) -> None:
    """In a hierarchical namespace, such as Azure's, a folder outlives its objects."""
    client = target.client
    if client.keeps_folders is False or client.has_objects(target.key):
        return
    client.keeps_folders = client.keeps_folders or _is_listed(target)
    if not client.keeps_folders:
        return
    levels = [[target.key]]
    while above := levels[-1]:
        below = run_all((functools.partial(client.names, key) for key in above), target.threads)
        levels.append([f"{x}/{name}" for x, own in zip(above, below, strict=True) for name in own])
    with suppress(OSError):
        for keys in reversed(levels):
            _delete(target, keys)
    if _is_listed(target):
        client.put(target.parent().at(FOLDERS_STAY), b"")


def remove_folder(target: ReadableBucket) -> None:
    target.client.put(target.beside(UNFINISHED), b"")
    _delete(target, [_marker_key(target)])
    tidy(target)


def _condition(target: ReadableBucket, key: str, check: Callable[[], bool], kind: str) -> Condition:
    """What the commit must find: nothing, or the version that `check` allowed it to replace."""
    meta = target.client.head(key)
    if not check():
        return "create"
    if meta is None:
        raise ExistsError(f"{target} is not a {kind}. Delete it first, or choose another path.")
    return version_of(meta)


def _commit(target: ReadableBucket, key: str, data: bytes, condition: Condition) -> ObjectVersion:
    for _ in range(5):
        target.require_lease()
        with suppress(Conflict):
            return target.client.put(key, data, condition)
        meta = target.client.head(key)
        if (version_of(meta) if meta else "create") != condition:  # else it was S3's passing 409
            break
    raise ExistsError(f"Another writer saved {target} first.")


@dataclass
class _Folder(Generic[B]):
    """A new folder is written in place. A replacement is written below `key`, and then moved."""

    target: B
    key: str
    condition: Condition
    committed: bool | None = False

    @property
    def place(self) -> B:
        return self.target.child(self.key)

    def commit(self, marker: Callable[[str], bytes] | None = None) -> None:
        assert marker is not None
        target, self.committed = self.target, None
        version = _commit(target, _marker_key(target), marker(self.key), self.condition)
        self.committed = True
        if self.key:
            keys, under = _own_keys(target), f"{self.place.key}/"
            moves = {key: target.at(key[len(under) :]) for key in keys if key.startswith(under)}
            run_all(
                (functools.partial(self._copy, *move) for move in moves.items()), target.threads
            )
            _commit(target, _marker_key(target), marker(""), version)
            _delete(target, sorted(set(keys) - set(moves.values())))
        with suppress(OSError):
            _delete(target, [target.beside(UNFINISHED)])

    def _copy(self, source: str, key: str) -> None:
        self.target.require_lease()
        self.target.client.copy(source, key)


@contextmanager
def stage_folder(target: B, check: Callable[[], bool], *, shared: bool) -> Iterator[_Folder[B]]:
    if target.is_unfinished():
        tidy(target)
    condition = _condition(target, _marker_key(target), check, target.marker.noun)
    target.client.put(target.beside(UNFINISHED), b"")
    key = "" if condition == "create" else f"_pytree_{os.urandom(8).hex()}"
    try:
        yield _Folder(target, key, condition)
    except BaseException:
        # Without the mark, a chunk that another process puts later would pass for a checkpoint.
        if not shared:
            with suppress(OSError):  # else the next write does it
                tidy(target)
        raise


@dataclass
class _File:
    """A single file, which is written on the local disk and goes up as one object."""

    target: ReadableBucket
    place: LocalPlace
    condition: Condition
    committed: bool | None = False
    key = ""

    def commit(self, marker: Callable[[str], bytes] | None = None) -> None:
        target, size = self.target, os.path.getsize(self.place.path)
        self.committed = None
        if size <= _ONE_PUT_BYTES:
            _commit(target, target.key, Path(self.place.path).read_bytes(), self.condition)
        else:
            # An upload in parts takes no condition, so the lease alone keeps other writers out.
            part_size = max(_LEAST_PART, size // _MOST_PARTS)
            target.client.upload(target.key, lambda: self._parts(part_size), part_size)
        self.committed = True

    def _parts(self, size: int) -> Iterator[bytes]:
        with open(self.place.path, "rb") as file:
            yield from iter(functools.partial(file.read, size), b"")
        self.target.require_lease()


@contextmanager
def stage_file(target: ReadableBucket, check: Callable[[], bool]) -> Iterator[_File]:
    condition = _condition(target, target.key, check, "single object")
    with tempfile.TemporaryDirectory(prefix="pytree-nb-") as folder:
        yield _File(
            target, LocalPlace(os.path.join(folder, "new"), str(target), target.marker), condition
        )
