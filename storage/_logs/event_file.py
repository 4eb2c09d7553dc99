"""The scalars in one of TensorBoard's event files, which may still be growing.

The file is a row of TFRecords: a length of 8 bytes, its checksum, an `Event`, and its checksum.
TensorBoard's own classes say what an event means. Its reader of records is not used: without
TensorFlow it needs minutes for a million events, and it takes damage for the end of the file.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from contextlib import closing
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.util.tensor_util import make_ndarray

from ...core._analysis.curves import Curve
from ...core._arrays.spec import Array
from .._limits import MAX_BYTES
from .._places.protocol import Blob, Readable

_HEADER, _FOOTER = 12, 4
_BLOCK = 8 << 20
_length_at = struct.Struct("<Q").unpack_from
_TIME_KEY, _STEP_KEY = 0x09, 0x10  # the bytes before these two fields of an event
_PROBE = 1.2345678e-21


class EventFile:
    """What has been read of one file. `update` reads only what was added since.

    Attributes:
        started: The time of its first event.
        restarts: The steps from which its writer said that earlier values are void.
        damage: What is wrong with the file, if anything.
    """

    def __init__(self) -> None:
        self.started: float | None = None
        self.restarts: list[int] = []
        self.damage = ""
        self._parts: dict[str, list[Curve]] = defaultdict(list)
        self._scalar_tensors: set[str] = set()
        self._offset, self._last_checksum = 0, b""

    def curves(self) -> dict[str, Curve]:
        for parts in self._parts.values():
            parts[:] = [Curve.joined(parts)]
        return {tag: parts[0] for tag, parts in self._parts.items()}

    def updated(self, place: Readable) -> EventFile:
        """This object with the file's new events, or a new one if the file was replaced."""
        with closing(place.open()) as blob:
            last = _read(blob, self._offset - len(self._last_checksum), len(self._last_checksum))
            file = self if last == self._last_checksum and not self.damage else EventFile()
            while file._read_block(blob):
                pass
        return file

    def _read_block(self, blob: Blob) -> bool:
        """Read the next whole records. False if there are none."""
        data = _read(blob, self._offset, _BLOCK)
        if len(data) < _HEADER:
            return False
        (length,) = _length_at(data)
        if not _has_checksums(data, np.array([0]), np.array([8]))[0] or length > MAX_BYTES:
            if any(data):  # a crash can leave zeros at the end
                self.damage = f"it is damaged at byte {self._offset:,}, and the rest is lost"
            return False
        if _HEADER + length + _FOOTER > len(data):
            data = _read(blob, self._offset, _HEADER + length + _FOOTER)
        starts, ends = _frames(data)
        if not len(starts):  # the last event is half written
            return False
        is_sound = _has_checksums(data, starts, ends)
        used = int(ends[-1]) + _FOOTER
        if not is_sound[-1] and self._offset + used == blob.size:  # it may be half written too
            starts, ends, is_sound = starts[:-1], ends[:-1], is_sound[:-1]
            used = int(ends[-1]) + _FOOTER if len(ends) else 0
        if not is_sound.all():
            first = self._offset + starts[np.argmin(is_sound)] - _HEADER
            self.damage = self.damage or f"its event at byte {first:,} is damaged"
        try:
            self._add_events(data, starts[is_sound], ends[is_sound])
        except (DecodeError, ValueError, TypeError, LookupError):
            self.damage = "it holds records that are not events of TensorBoard"
            return False
        if used:
            self._offset, self._last_checksum = self._offset + used, data[used - _FOOTER : used]
        return used > 0

    def _add_events(self, data: bytes, starts: Array, ends: Array) -> None:
        """Parse events. The usual ones of a tag differ only in their time, step and last 4 bytes.

        So one of those is parsed, and the steps and values of the rest are taken by NumPy.
        """
        if not len(starts):
            return
        if self.started is None:
            self.started = Event.FromString(data[starts[0] : ends[0]]).wall_time
        steps, bodies = _steps_of(np.frombuffer(data + bytes(24), np.uint8), starts)
        shapes = _slices(data, bodies, ends - 4)
        numbers = {shape: i for i, shape in enumerate(dict.fromkeys(shapes))}
        kinds = np.fromiter(map(numbers.__getitem__, shapes), np.intp, len(shapes))
        groups = np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1])
        is_unusual = np.ones(len(starts), bool)
        for shape, events in zip(numbers, groups, strict=True):
            if len(events) > 1 and (tag := _tag_of_usual(shape)) is not None:
                values = _words(data, ends[events] - 4).view("<f4")
                self._parts[tag].append(Curve.of(steps[events], values))
                is_unusual[events] = False
        points: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for event in map(Event.FromString, _slices(data, starts[is_unusual], ends[is_unusual])):
            if event.session_log.status == SessionLog.START:
                self.restarts.append(event.step)
            for value in event.summary.value:
                if (number := self._scalar(value)) is not None:
                    points[value.tag].append((event.step, number))
        for tag, found in points.items():
            self._parts[tag].append(Curve.of([x[0] for x in found], [x[1] for x in found]))

    def _scalar(self, value: Any) -> float | None:
        if value.HasField("simple_value"):
            return float(value.simple_value)
        if value.metadata.plugin_data.plugin_name == "scalars":  # only a tag's first may say so
            self._scalar_tensors.add(value.tag)
        is_scalar = value.tag in self._scalar_tensors and not value.tensor.tensor_shape.dim
        return float(make_ndarray(value.tensor).item()) if is_scalar else None


def _read(blob: Blob, offset: int, length: int) -> bytes:
    data = bytearray(max(min(length, blob.size - offset), 0))
    return bytes(memoryview(data)[: blob.read_into(data, offset)]) if data else b""


def _frames(data: bytes) -> tuple[Array, Array]:
    """Where each event starts and ends, up to the first header that is damaged or cut off."""
    edges, at, last = [0], 0, len(data) - _HEADER
    while at <= last and (at := at + _length_at(data, at)[0] + _HEADER + _FOOTER) <= len(data):
        edges.append(at)
    heads, ends = np.array(edges[:-1], np.int64), np.array(edges[1:], np.int64) - _FOOTER
    # Few lengths occur, so each is checked once with each checksum that it has.
    pairs = (ends - heads) << 32 | _words(data, heads + 8)
    firsts = np.unique(pairs, return_index=True)[1]
    damaged = firsts[~_has_checksums(data, heads[firsts], heads[firsts] + 8)]
    count = damaged.min(initial=len(heads))
    return heads[:count] + _HEADER, ends[:count]


def _slices(data: bytes, starts: Array, ends: Array) -> list[bytes]:
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _words(data: bytes, offsets: Array) -> Array:
    """The 32-bit number at each offset."""
    everywhere: Array = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
    return everywhere[offsets]


def _has_checksums(data: bytes, starts: Array, ends: Array) -> Array:
    """For each range, whether its masked CRC-32C follows it."""
    crc = np.fromiter(map(google_crc32c.value, _slices(data, starts, ends)), np.uint32, len(ends))
    return np.asarray((crc >> 15 | crc << 17) + np.uint32(0xA282EAD8) == _words(data, ends))


def _steps_of(data: Array, starts: Array) -> tuple[Array, Array]:
    """Each event's step, which is a varint, and the offset of the fields that follow it."""
    at = starts + 9 * (data[starts] == _TIME_KEY)
    steps, left = np.zeros(len(at), np.uint64), np.flatnonzero(data[at] == _STEP_KEY)
    at[left] += 1
    for shift in range(0, 64, 7):
        byte = data[at[left]]
        steps[left] |= (byte & 127).astype(np.uint64) << np.uint64(shift)
        at[left] += 1
        left = left[byte > 127]
    return steps.view(np.int64), at


def _tag_of_usual(shape: bytes) -> str | None:
    """The tag, if these bytes and a float make an event with that one value and nothing else."""
    try:
        event = Event.FromString(shape + struct.pack("<f", _PROBE))
    except DecodeError:
        return None
    values = event.summary.value
    is_usual = len(values) == 1 and not event.step and values[0].simple_value == np.float32(_PROBE)
    return str(values[0].tag) if is_usual else None
