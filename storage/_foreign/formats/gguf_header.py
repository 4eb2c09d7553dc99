"""The start of a GGUF file: its metadata, and where each of its tensors lies.

The `gguf` package's reader needs a local path, has no limits, and is slow over a vocabulary.
"""

from __future__ import annotations

import struct
from typing import IO, NamedTuple

import numpy as np

from ....core._arrays.grid import Shape
from ..._errors import Damage, Refusal
from ..._limits import MAX_BYTES, require_count
from ..._places.file_range import FileRange

MAGIC = b"GGUF"
MAX_VALUES = 8_000_000
"""The most values in a file's metadata. A vocabulary of 262,144 with its merges has 1.3 million."""
MAX_NESTING = 16
_MAX_AXES = 32
_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    code: np.dtype(f"<{name}")
    for code, name in enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?"))
} | {10: np.dtype("<u8"), 11: np.dtype("<i8"), 12: np.dtype("<f8")}
_LENGTH = struct.Struct("<Q")


class TensorEntry(NamedTuple):
    """`shape` is in NumPy's order, and `start` counts from the start of the file."""

    shape: Shape
    type_code: int
    start: int


class Header(NamedTuple):
    file: FileRange
    metadata: dict[str, object]
    tensors: dict[str, TensorEntry]


class _Cursor:
    """Takes values from the front of a file."""

    def __init__(self, file: FileRange, stream: IO[bytes]) -> None:
        self._file, self._stream, self._end = file, stream, min(file.size, MAX_BYTES)
        self.position = self._values = 0

    def take(self, size: int) -> bytes:
        if self.position + size > self._end:
            self._file.part(self.position, size)
            raise Refusal(f"has a header past the limit of {MAX_BYTES:,} bytes.")
        self.position += size
        if len(data := self._stream.read(size)) < size:
            raise Damage("the file ends early")
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self, errors: str = "surrogateescape") -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors=errors)

    def values(self, code: int, count: int, depth: int = 0) -> list[object]:
        """`count` values of one type."""
        self._file.part(self.position, count)  # each takes a byte at least
        self._values += count
        if self._values > MAX_VALUES:
            raise Refusal(f"has more than the limit of {MAX_VALUES:,} values in its metadata.")
        if code == _STRING:
            # Some vocabularies hold pieces that are no UTF-8, and metadata must stay printable.
            return [self.text("backslashreplace") for _ in range(count)]
        if code == _ARRAY:
            if depth >= MAX_NESTING:
                raise Refusal(f"nests its metadata deeper than the limit of {MAX_NESTING} levels.")
            return [self.values(self.integer(4), self.integer(8), depth + 1) for _ in range(count)]
        if code not in _NUMBERS:
            raise Damage(f"its metadata has a value of the unknown type {code}")
        dtype = _NUMBERS[code]
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())


def read_header(file: FileRange) -> Header:
    with file.stream() as stream:
        cursor = _Cursor(file, stream)
        if cursor.take(4) != MAGIC:
            raise Refusal("is not a GGUF file.")
        _require_version(cursor.take(4))
        tensor_count, key_count = cursor.integer(8), cursor.integer(8)
        file.part(cursor.position, tensor_count + key_count)
        require_count(max(tensor_count, key_count))
        metadata: dict[str, object] = {}
        for _ in range(key_count):
            if (key := cursor.text()) in metadata:
                raise Damage(f"its metadata has the key {key!r} twice")
            (metadata[key],) = cursor.values(cursor.integer(4), 1)
        entries: dict[str, TensorEntry] = {}
        for _ in range(tensor_count):
            if (name := cursor.text()) in entries:
                raise Damage(f"it has the tensor {name!r} twice")
            entries[name] = _entry(cursor, name)
    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise Damage("its alignment is not a positive integer")
    if stray := [name for name, x in entries.items() if x.start % alignment]:
        raise Damage(f"the tensor {stray[0]!r} does not start at a multiple of {alignment} bytes")
    base = cursor.position + -cursor.position % alignment
    tensors = {name: x._replace(start=base + x.start) for name, x in entries.items()}
    return Header(file, metadata, tensors)


def _require_version(data: bytes) -> None:
    if int.from_bytes(data, "big") in (1, 2, 3):
        raise Refusal("is a big-endian GGUF file, which is not read. Use a little-endian copy.")
    if (version := int.from_bytes(data, "little")) not in (2, 3):
        raise Refusal(f"is a GGUF file of version {version}. Versions 2 and 3 are read.")


def _entry(cursor: _Cursor, name: str) -> TensorEntry:
    if (axes := cursor.integer(4)) > _MAX_AXES:
        raise Damage(f"the tensor {name!r} has {axes:,} axes")
    fastest_first = struct.unpack(f"<{axes}Q", cursor.take(8 * axes))
    return TensorEntry(fastest_first[::-1], cursor.integer(4), cursor.integer(8))
