"""What every format shares: the result of opening, files that notice a change, and errors."""

from __future__ import annotations

import errno
import importlib
import io
import json
import math
import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...core._arrays.grid import Box, Shape, box_shape
from ...core._arrays.lazy import LazyArray, Reader
from ...core._arrays.spec import Array, Spec
from ...core._libraries.blame import library_fault
from ...core._runtime.text import describe, printable
from ...core._state.leaving_out import advised
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    Damage,
    ReplacedError,
    damaged,
    explained,
    unsupported,
)
from .._limits import MAX_ARRAYS, MAX_BYTES, MAX_RATIO
from .._places.local_files import File

_DIGITS = re.compile(r"([0-9]+)")
SLACK = 256 << 20
"""The bytes that any file may declare, however small it is: zeros take almost no room."""


@dataclass(frozen=True)
class Foreign:
    """Another tool's file, opened. The arrays in `tree` are lazy."""

    tree: Any
    format: str
    metadata: dict[str, Any] = field(default_factory=dict)


class Refusal(Exception):
    """A file may be sound, but we do not read it. The text goes on from the file's name."""


def _stamp(info: os.stat_result) -> tuple[int, ...]:
    return info.st_ino, info.st_size, info.st_mtime_ns


@dataclass(frozen=True, slots=True)
class Source:
    """A file as it was when it was first seen, or a run of its bytes. `shown` is for messages."""

    path: str
    shown: str
    stamp: tuple[int, ...]
    start: int
    size: int

    @staticmethod
    def at(path: str, shown: str) -> Source:
        info = os.stat(path)
        return Source(path, shown, _stamp(info), 0, info.st_size)

    def part(self, start: int, size: int) -> Source:
        if start < 0 or size < 0 or start + size > self.size:
            raise Damage(
                f"it has {self.size:,} bytes where {start + size:,} are needed; "
                "the download or copy may have been cut short"
            )
        return replace(self, start=self.start + start, size=size)

    def _replaced(self) -> ReplacedError:
        return ReplacedError(
            f"{self.shown} was replaced or deleted after it was opened. Open it again."
        )

    @contextmanager
    def opened(self) -> Iterator[File]:
        try:
            file = File(self.path)
        except (FileNotFoundError, NotADirectoryError):
            raise self._replaced() from None
        with file:
            if _stamp(os.fstat(file.fd)) != self.stamp:
                raise self._replaced()
            try:
                yield file
            finally:  # most tools write over a file in place, also while we read it
                if _stamp(os.fstat(file.fd)) != self.stamp:
                    raise self._replaced() from None

    def read(self, start: int, size: int) -> Array:
        """Up to `size` bytes, in a new array."""
        data = np.empty(max(min(size, self.size - start), 0), np.uint8)
        with self.opened() as file:
            if file.read_into(data, self.start + start) < len(data):
                raise Damage("the file ends early")
        return data

    @contextmanager
    def stream(self) -> Iterator[io.BufferedReader[Any]]:
        with self.opened() as file, io.BufferedReader(_Window(file, self)) as stream:
            yield stream

    def json(self) -> Any:
        if self.size > MAX_BYTES:
            raise Refusal(f"has {self.size:,} bytes of JSON, past the limit of {MAX_BYTES:,}.")
        return json.loads(self.read(0, self.size).tobytes())


class _Window(io.RawIOBase):
    def __init__(self, file: File, source: Source) -> None:
        self._file, self._source, self._at = file, source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (0, self._at, self._source.size)[whence]
        if at < 0:
            raise OSError(errno.EINVAL, "an offset lies before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._source.size - self._at, 0)]
        count = self._file.read_into(view, self._source.start + self._at)
        self._at += count
        return count


@contextmanager
def blaming(shown: str, leaf: str | None = None) -> Iterator[None]:
    """Turn whatever a parser raises into our errors. Other libraries raise every type there is."""
    with explained("read", shown):
        try:
            yield
        except (CheckpointError, Warning):
            raise
        except Refusal as refusal:
            raise CheckpointError(f"{shown} {printable(str(refusal))}") from refusal.__cause__
        except Exception as error:
            if fault := library_fault(error):
                raise unsupported(shown, fault) from error
            from_disk = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
            if from_disk or (isinstance(error, MemoryError) and leaf is not None):
                raise
            reason = str(error).partition("\n")[0][:300].rstrip(".")
            if not isinstance(error, Damage):
                reason = f"{type(error).__name__}: {reason}"
            if leaf is not None:
                raise damaged(shown, {leaf: reason}) from error
            raise CorruptCheckpointError(f"{shown} is damaged: {printable(reason)}.") from error


def need(module: str, extra: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # it is installed, and lacks something itself
        raise Refusal(
            f"is {what}. Reading it needs {module}: pip install 'pytree-nb[{extra}]'"
        ) from None


def require_proportion(declared: int, stored: int) -> None:
    if declared > stored * MAX_RATIO + SLACK:
        raise Refusal(
            f"declares {declared:,} bytes but stores {stored:,}, past the limit of "
            f"{MAX_RATIO:,} times its size plus {SLACK >> 20} MiB."
        )


def require_count(count: int) -> None:
    if count > MAX_ARRAYS:
        raise Refusal(f"has more than the limit of {MAX_ARRAYS:,} entries.")


class ForeignArray(LazyArray):
    """An array in another tool's file. It learns its path once the whole tree is known."""

    def __init__(self, shown: str, spec: Spec, cell: Shape | None = None) -> None:
        if not all(type(n) is int and n >= 0 for n in spec.shape):
            raise Damage("an array's shape is malformed")
        if spec.dtype.hasobject or spec.dtype.subdtype or not spec.dtype.itemsize:
            raise Damage("an array's dtype is malformed")
        if spec.size == 0 or len(spec.shape) > 32:
            np.empty((0, *spec.shape[1:]) if spec.size else spec.shape, spec.dtype)  # may refuse
        self._shown, self._described, self._stored_cell, self._path = shown, spec, cell, ""

    @property
    def _spec(self) -> Spec:
        return self._described

    @property
    def _cell(self) -> Shape | None:
        return self._stored_cell

    @abstractmethod
    def _open(self) -> Reader:
        """A reader of boxes that are not empty. It may raise anything."""

    def _reader(self) -> Reader:
        with blaming(self._shown, self._path):
            fetch = self._open()

        def read(box: Box) -> Array:
            if 0 in box_shape(box):
                return np.empty(box_shape(box), self.dtype)
            with blaming(self._shown, self._path):
                return fetch(box)

        return read


class Unreadable(ForeignArray):
    """Holds the place of an entry that we do not read, so that the others stay within reach."""

    def __init__(self, shown: str, reason: str, *, damage: bool = False) -> None:
        super().__init__(shown, Spec((), np.dtype("V1")))
        self._reason, self._damage = printable(reason[:300]), damage
        self._others: list[str] = []  # the paths of all such entries in its tree
        self._all: list[str] = []  # and of all its leaves

    def _open(self) -> Reader:
        return self._refuse

    def _refuse(self, box: Box) -> Array:
        if self._damage:
            raise Damage(self._reason)
        what = f"Cannot read {describe(self._path)} of {self._shown}: {self._reason}."
        raise advised(CheckpointError(what), self._others, self._all, verb="read the rest")

    def __repr__(self) -> str:
        return f"<unreadable: {self._reason}>"


def naturally(name: str) -> tuple[list[str], str]:
    """Sorts `h.2` before `h.10`, for formats that keep no order of their own."""
    return [part.zfill(20) if part.isdigit() else part for part in _DIGITS.split(name)], name


def grouped(shape: Shape, chunk: Shape, itemsize: int, target: int) -> Shape:
    """A cell of whole chunks: as many as fit in `target` bytes, and at least one."""
    cell = [max(min(c, n), 1) for c, n in zip(chunk, shape, strict=True)]
    for axis in reversed(range(len(cell))):
        room = max(target // (itemsize * math.prod(cell)), 1)
        cell[axis] = max(min(cell[axis] * room, shape[axis]), 1)
    return tuple(cell)
