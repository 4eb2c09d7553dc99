"""A record file: one step's statistics, without weights. docs/format.md specifies it.

Its tables have fixed-size rows, so that one leaf's figures can be read without the others.
"""

from __future__ import annotations

import itertools
import json
import math
import struct
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...core._analysis.histogram_sketch import MOST_BINS
from ...core._analysis.measures import FinalStats
from ...core._analysis.nonfinite import troubling
from ...core._arrays.grid import Shape
from ...core._arrays.spec import Array, DType
from .._errors import CheckpointError, Damage, UsageError
from .._places.protocol import Blob
from .inspection import Inspection

MOST_LEAVES = 1_000_000
_MAX_TEXT = 256 << 20
_MAGIC, _VERSION = b"PYTREREC", 1
_PREFIX = struct.Struct("<8sII")
_FIRST_READ = 1024
_PAGE = 32
_COUNTS = ("size", "nan", "inf", "zeros")
_MOMENTS = ("min", "max", "mean", "std", "l2")
FIGURES = np.dtype([*((x, "<u8") for x in _COUNTS), *((x, "<f8") for x in _MOMENTS)])

Metrics = dict[int, dict[str, float]]
"""Numbers by step and name."""


def _bins_dtype(count_bytes: int) -> DType:
    ends = [("first", "<i8"), ("power", "<i2"), ("bins", "u1"), ("below", "<u8"), ("above", "<u8")]
    return np.dtype([*ends, ("counts", f"<u{count_bytes}", MOST_BINS)])


class Names(NamedTuple):
    """The leaves of a record, in its order. Most records of a run share one of these."""

    paths: list[str]
    dtypes: list[str]


def _with_checksum(data: bytes) -> bytes:
    return data + xxhash.xxh3_64_digest(data)


def _verified(data: bytes) -> bytes:
    if xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
        raise Damage("a checksum does not match")
    return data[:-8]


def _packed(value: object) -> bytes:
    if len(text := json.dumps(value, separators=(",", ":")).encode()) > _MAX_TEXT:
        raise UsageError(f"A record's paths and metrics may have {_MAX_TEXT >> 20} MiB each.")
    return _with_checksum(zlib.compress(text, 1))


def _unpacked(data: bytes) -> Any:
    try:
        return json.loads(zlib.decompressobj().decompress(_verified(data), _MAX_TEXT))
    except (ValueError, RecursionError, zlib.error):
        raise Damage("it is malformed") from None


def _paged(table: Array) -> bytes:
    return b"".join(
        _with_checksum(table[i : i + _PAGE].tobytes()) for i in range(0, len(table), _PAGE)
    )


def encode(
    leaves: Mapping[str, FinalStats],
    metrics: Metrics,
    *,
    by_monitor: bool = False,
    inspection: Inspection | None = None,
) -> bytes:
    figures, bins, nonfinite = [], [], 0
    for path, leaf in leaves.items():
        found, size = leaf.record, math.prod(leaf.shape)
        moments = [found.get(name, math.nan) for name in _MOMENTS[:-1]]
        l2 = found.get("l2", 0)
        counts = size, found["nan"], found["inf"], found["zeros"]
        figures.append((*counts, *moments, math.inf if l2 is None else l2))
        nonfinite += any(troubling(path, found["nan"], found["inf"], scalar=size == 1))
        own = found.get("histogram") or {"first": 0, "power": 0, "below": 0, "above": 0}
        held = own.get("counts", [])
        padded = held + [0] * (MOST_BINS - len(held))
        bins.append((own["first"], own["power"], len(held), own["below"], own["above"], padded))
    width = 4 if all(row[0] < 1 << 32 for row in figures) else 8
    each = leaves.values()
    names = _packed([[*leaves], [x.dtype for x in each]])
    shapes = _packed([x.shape for x in each])
    head = {"time": time.time(), "metrics": metrics, "leaves": len(leaves), "nonfinite": nonfinite}
    head |= {"names": [len(names), names[-8:].hex()], "shapes": len(shapes), "count_bytes": width}
    if by_monitor:
        head["monitor"] = True
    if inspection is not None:
        head["inspection"] = inspection.to_json()
    tables = np.array(figures, FIGURES), np.array(bins, _bins_dtype(width))
    start = _packed(head)
    return b"".join(
        [_PREFIX.pack(_MAGIC, _VERSION, len(start)), start, names, shapes, *map(_paged, tables)]
    )


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_list_of(values: object, count: int, test: Callable[[Any], bool]) -> bool:
    return type(values) is list and len(values) == count and all(map(test, values))


class RecordFile:
    """An open record. Any method may raise `Damage`.

    Attributes:
        nonfinite: The number of its leaves with NaN or Inf.
        names_key: A hash, which is equal for records that have the same `names`.
        by_monitor: Whether a monitor wrote it, and so numbered its steps.
        inspection: What a monitor has found. None if its writer did not look for faults.
    """

    def __init__(self, blob: Blob) -> None:
        self._blob, self._start = blob, b""
        self._start = self._read(0, max(min(blob.size, _FIRST_READ), _PREFIX.size))
        magic, version, length = _PREFIX.unpack_from(self._start)
        if magic != _MAGIC or not version:
            raise Damage("it is no record")
        if version > _VERSION:
            raise CheckpointError("it is a newer record. Upgrade pytree-nb to read it")
        head = _unpacked(self._read(_PREFIX.size, length))
        try:
            self.time, self.leaves = float(head["time"]), head["leaves"]
            logged = head["metrics"]
            self.metrics: Metrics = dict(zip(map(int, logged), logged.values(), strict=True))
            self.nonfinite, (names, self.names_key) = head["nonfinite"], head["names"]
            self.by_monitor = head.get("monitor") is True
            inspected = head.get("inspection")
            self.inspection = None if inspected is None else Inspection.from_json(inspected)
            counts = [self.leaves, self.nonfinite, names, head["shapes"]]
            sound = all(map(_is_count, counts)) and self.leaves <= MOST_LEAVES
            values = itertools.chain.from_iterable(map(dict.values, logged.values()))
            sound = sound and set(map(type, values)) <= {int, float}
            sound = sound and max(map(abs, self.metrics), default=0) < 2**63
            self._bins = _bins_dtype({4: 4, 8: 8}[head["count_bytes"]])
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            sound = False
        if not sound or type(self.names_key) is not str:
            raise Damage("it is malformed")
        self._names_at = _PREFIX.size + length
        self._shapes_at = self._names_at + names
        self._figures_at = self._shapes_at + head["shapes"]

    def _read(self, offset: int, length: int) -> bytes:
        if offset + length <= len(self._start):
            return self._start[offset : offset + length]
        if offset + length > self._blob.size or (
            self._blob.read_into(data := bytearray(length), offset) < length
        ):
            raise Damage("it is cut short")
        return bytes(data)

    def names(self) -> Names:
        found = _unpacked(self._read(self._names_at, self._shapes_at - self._names_at))
        if not _is_list_of(
            found, 2, lambda texts: _is_list_of(texts, self.leaves, lambda x: type(x) is str)
        ):
            raise Damage("it is malformed")
        return Names(*found)

    def shapes(self) -> list[Shape]:
        found = _unpacked(self._read(self._shapes_at, self._figures_at - self._shapes_at))
        if not _is_list_of(
            found, self.leaves, lambda x: type(x) is list and all(map(_is_count, x))
        ):
            raise Damage("it is malformed")
        return list(map(tuple, found))

    def _length(self, rows: int, dtype: DType) -> int:
        return rows * dtype.itemsize + -(-rows // _PAGE) * 8

    def _rows(self, at: int, dtype: DType, rows: Sequence[int]) -> Array:
        """The given rows, in ascending order. One read spans from the first to the last."""
        if not rows:
            return np.empty(0, dtype)
        first, stop = rows[0] // _PAGE * _PAGE, min((rows[-1] // _PAGE + 1) * _PAGE, self.leaves)
        data = self._read(at + self._length(first, dtype), self._length(stop - first, dtype))
        step = self._length(_PAGE, dtype)
        pages = (_verified(data[i : i + step]) for i in range(0, len(data), step))
        table = np.frombuffer(b"".join(pages), dtype)
        return table if len(rows) == len(table) else table.take(np.subtract(rows, first))

    def figures(self, rows: Sequence[int]) -> Array:
        """Rows of `FIGURES`. Where no value is finite, `l2` is 0 and the other floats are NaN."""
        return self._rows(self._figures_at, FIGURES, rows)

    def statistics(self, rows: Sequence[int], dtypes: Sequence[str]) -> list[dict[str, Any]]:
        """The statistics of some rows, with their histograms, in the form that a manifest has."""
        at = self._figures_at + self._length(self.leaves, FIGURES)
        found = []
        for row, figures, (first, power, bins, below, above, counts) in zip(
            rows,
            self.figures(rows).tolist(),
            self._rows(at, self._bins, rows).tolist(),
            strict=True,
        ):
            found.append(own := as_figures(figures, dtypes[row]))
            own["l2"] = None if own["l2"] == math.inf else own["l2"]
            if bins:
                ends = {"first": first, "power": power, "below": below, "above": above}
                own["histogram"] = ends | {"counts": counts[:bins].tolist()}
        return found


def as_figures(row: tuple[Any, ...], dtype: str) -> dict[str, Any]:
    """One row of `FIGURES`, with the keys and types of a row of `history`."""
    _, nan, inf, zeros, low, high, mean, std, l2 = row
    if not (math.isfinite(low) and math.isfinite(high)):
        low = high = mean = std = None
    elif is_whole(dtype):
        low, high = int(low), int(high)
    ends = {"min": low, "max": high, "mean": mean, "std": std, "l2": l2}
    return {"nan": nan, "inf": inf, "zeros": zeros, **ends}


def is_whole(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool", ">i", ">u"))
