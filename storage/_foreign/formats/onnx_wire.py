"""Protocol buffers, read field by field so that long values can be stepped over."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....core._arrays.grid import BLOCK_BYTES
from ....core._arrays.spec import Array, DType
from ..._errors import Damage, Refusal
from ..._limits import MAX_BYTES, MAX_ITEMS
from ..._places.file_range import BlobStream, FileRange

VARINT, SIZED = 0, 2
_FIXED = {1: 8, 5: 4}  # the bytes of a value, by its wire type
_LONGEST = 10  # bytes of a varint
_MALFORMED = "a field of its protocol buffer is malformed"


class WireField(NamedTuple):
    """One field, whose value lies from `start` to `stop`. Only a varint's `value` is read."""

    number: int
    wire: int
    start: int
    stop: int
    value: int = 0


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A number, and where it ends. Raises IndexError if that is past the data."""
    value = 0
    for i in range(_LONGEST):
        value |= (data[at + i] & 127) << 7 * i
        if data[at + i] < 128:
            return value, at + i + 1
    raise Damage(_MALFORMED)


class WireReader:
    """Reads the fields of a file that is one protobuf message."""

    def __init__(self, source: FileRange, stream: io.BufferedReader[BlobStream]) -> None:
        self.source, self._stream = source, stream
        self.whole = WireField(0, SIZED, 0, source.size)
        self._fields = self._held = 0

    def fields(self, message: WireField) -> Iterator[WireField]:
        if message.wire != SIZED:
            raise Damage(_MALFORMED)
        at = message.start
        while at < message.stop:
            self.count(1)
            self._stream.seek(at)
            field = self._field(at, self._stream.read(2 * _LONGEST))
            if field.stop > message.stop:
                self.source.part(0, field.stop)  # raises if the file is cut short
                raise Damage(_MALFORMED)
            yield field
            at = field.stop

    def count(self, values: int) -> None:
        self._fields += values
        if self._fields > MAX_ITEMS:
            raise Refusal(f"is past the limit of {MAX_ITEMS:,} values.")

    def _field(self, at: int, data: bytes) -> WireField:
        try:
            tag, start = _varint(data, 0)
            number, wire = tag >> 3, tag & 7
            if not number or wire not in (VARINT, SIZED, *_FIXED):
                raise Damage(_MALFORMED)
            if wire in _FIXED:
                return WireField(number, wire, at + start, at + start + _FIXED[wire])
            value, stop = _varint(data, start)
        except IndexError:
            raise Damage("it ends early; the download or copy may have been cut short") from None
        if wire == VARINT:
            return WireField(number, wire, at + start, at + stop, value)
        return WireField(number, wire, at + stop, at + stop + value)

    def data(self, field: WireField) -> bytes:
        self._held += field.stop - field.start
        if self._held > MAX_BYTES:
            raise Refusal(f"has names and text past the limit of {MAX_BYTES:,} bytes.")
        self._stream.seek(field.start)
        return self._stream.read(field.stop - field.start)

    def text(self, field: WireField) -> str:
        return self.data(field).decode(errors="surrogateescape")

    def numbers(self, field: WireField) -> list[int]:
        """The values in one field of repeated int64s, packed or not."""
        if field.wire == VARINT:
            return [field.value - (field.value >> 63 << 64)]
        self.count(field.stop - field.start)
        found: list[int] = varints(np.frombuffer(self.data(field), "u1"), np.dtype("i8")).tolist()
        return found

    def pair(self, message: WireField) -> tuple[str, str]:
        """A message of a key and a value, both text."""
        found = {field.number: self.text(field) for field in self.fields(message)}
        return found.get(1, ""), found.get(2, "")

    def range(self, field: WireField) -> FileRange:
        return self.source.part(field.start, field.stop - field.start)


def varints(data: Array, dtype: DType) -> Array:
    """A run of varints, each cut down to `dtype`."""
    parts, at = [np.empty(0, dtype)], 0
    while at < len(data):
        block = data[at : at + BLOCK_BYTES // 8]
        stops = np.flatnonzero(block < 128) + 1
        lengths = np.diff(stops, prepend=0)
        if not len(stops) or lengths.max() > _LONGEST:
            raise Damage(_MALFORMED)
        starts, values = stops - lengths, np.zeros(len(stops), np.uint64)
        for i in range(lengths.max()):
            longer = lengths > i
            values[longer] |= (block[starts[longer] + i] & 127).astype(np.uint64) << 7 * i
        parts.append(values.astype(dtype))
        at += int(stops[-1])
    return np.concatenate(parts)
