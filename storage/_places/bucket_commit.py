"""All-or-nothing writes to a bucket, which has no rename. The caller holds the target's lease.

A folder is committed by a conditional put of its root document, last. While it holds objects that
the root does not describe, a mark beside it says that they are the remains of a write of ours.
"""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core._runtime.threads import run_all
from .._errors import ExistsError
from .._native.zarr_layout import ROOT
from .bucket_client import Conflict, version_of
from .local import LocalPlace

if TYPE_CHECKING:
    from .bucket import BucketPlace

UNFINISHED = ".pytree-unfinished-"
_ONE_PUT_BYTES = 64 << 20
_LEAST_PART, _MOST_PARTS = 8 << 20, 9_000  # S3 takes 10,000


def is_own(key: str) -> bool:
    return re.fullmatch(r"zarr\.json|c(\.\d+)*", key.rpartition("/")[2]) is not None


def _own_keys(target: BucketPlace) -> list[str]:
    keys = target.client.keys(target.key)
    return [key for key in keys if is_own(key) and key != target.at(ROOT)]


def _delete(target: BucketPlace, keys: list[str]) -> None:
    for start in range(0, len(keys), 1000):
        target.require_lease()
        target.client.delete(keys[start : start + 1000])


def tidy(target: BucketPlace) -> None:
    """Clear away a marked folder that was never committed, or is half deleted."""
    if target.client.head(target.at(ROOT)) is None:
        _delete(target, _own_keys(target))
        _delete(target, [target.beside(UNFINISHED)])


def remove_folder(target: BucketPlace) -> None:
    target.client.put(target.beside(UNFINISHED), b"")
    _delete(target, [target.at(ROOT)])
    tidy(target)


def _condition(target: BucketPlace, key: str, check: Callable[[], bool], kind: str) -> Any:
    """What the commit must find: nothing, or the version that `check` allowed it to replace."""
    meta = target.client.head(key)
    if not check():
        return "create"
    if meta is None:
        raise ExistsError(f"{target} is not a {kind}. Delete it first, or choose another path.")
    return version_of(meta)


def _commit(target: BucketPlace, key: str, data: bytes, condition: Any) -> Any:
    for _ in range(5):
        target.require_lease()
        with suppress(Conflict):
            return target.client.put(key, data, condition)
        meta = target.client.head(key)
        if (version_of(meta) if meta else "create") != condition:  # else it was S3's passing 409
            break
    raise ExistsError(f"Another writer saved {target} first.")


@dataclass
class _Folder:
    """A new folder is written in place. A replacement is written below `key`, and then moved."""

    target: BucketPlace
    key: str
    condition: Any

    @property
    def place(self) -> BucketPlace:
        return self.target.child(self.key)

    def commit(self, root: Callable[[str], bytes] | None = None) -> None:
        assert root is not None
        target = self.target
        version = _commit(target, target.at(ROOT), root(self.key), self.condition)
        if self.key:
            keys, under = _own_keys(target), f"{self.place.key}/"
            moves = {key: target.at(key[len(under) :]) for key in keys if key.startswith(under)}
            run_all(
                (functools.partial(self._copy, *move) for move in moves.items()), target.threads
            )
            _commit(target, target.at(ROOT), root(""), version)
            _delete(target, sorted(set(keys) - set(moves.values())))
        with suppress(OSError):
            _delete(target, [target.beside(UNFINISHED)])

    def _copy(self, source: str, key: str) -> None:
        self.target.require_lease()
        self.target.client.copy(source, key)


@contextmanager
def stage_folder(
    target: BucketPlace, check: Callable[[], bool], *, shared: bool
) -> Iterator[_Folder]:
    if target.is_unfinished():
        tidy(target)
    condition = _condition(target, target.at(ROOT), check, "Zarr group")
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
    """It is written on the local disk, and goes up as one object."""

    target: BucketPlace
    place: LocalPlace
    condition: Any
    key = ""

    def commit(self, root: Callable[[str], bytes] | None = None) -> None:
        target, size = self.target, os.path.getsize(self.place.path)
        if size <= _ONE_PUT_BYTES:
            _commit(target, target.key, Path(self.place.path).read_bytes(), self.condition)
            return
        # An upload in parts takes no condition, so here the lease alone keeps other writers out.
        part_size = max(_LEAST_PART, size // _MOST_PARTS)
        target.client.upload(target.key, lambda: self._parts(part_size), part_size)

    def _parts(self, size: int) -> Iterator[bytes]:
        with open(self.place.path, "rb") as file:
            yield from iter(functools.partial(file.read, size), b"")
        self.target.require_lease()


@contextmanager
def stage_file(target: BucketPlace, check: Callable[[], bool]) -> Iterator[_File]:
    condition = _condition(target, target.key, check, "single object")
    with tempfile.TemporaryDirectory(prefix="pytree-nb-") as folder:
        yield _File(target, LocalPlace(os.path.join(folder, "new"), str(target)), condition)
