"""Counts of values by their leading bits, which merge exactly and give an exact histogram.

A bucket holds the values that round down to the same float with `bits` bits of mantissa. Its
width is a power of two and it starts on a multiple of that width, so it lies wholly inside one
bin of any histogram whose bins are cut the same way and are at least as wide.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.spec import Array, DType
from .._kernels import compiled
from .._runtime.json_type import Json

EXACT = 52
COARSEST = 5
MOST_BUCKETS = 2048
"""A sketch gives up mantissa bits, down to `COARSEST`, until it has no more buckets than this."""

MOST_BINS = 40
LARGEST = sys.float_info.max
_MAGNITUDE = 2**63 - 1


class Sketch(NamedTuple):
    """Finite values, counted by bucket.

    Attributes:
        starts: Each bucket's lower end, ascending. In an exact sketch they may repeat.
        counts: None if each start is one value.
        finest: No bin may be narrower than `2 ** finest`.
    """

    starts: Array
    counts: Array | None
    bits: int = EXACT
    finest: int = -1074

    def weights(self) -> Array:
        return np.ones(len(self.starts), np.int64) if self.counts is None else self.counts

    def to_json(self) -> Json:
        steps = np.diff(_keys(self.starts) >> (EXACT - self.bits), prepend=0)
        return [steps.tolist(), self.weights().tolist(), self.bits, self.finest]

    @staticmethod
    def from_json(data: Any) -> Sketch:
        steps, counts, bits, finest = data
        keys = np.cumsum(np.array(steps, np.int64)) << (EXACT - bits)
        return Sketch(_values(keys), np.array(counts, np.int64), bits, finest)


class Buckets:
    """Builds the coarsest sketch of finite values without sorting, from runs of up to `length`."""

    def __init__(self, dtype: DType, length: int) -> None:
        self._single = dtype == np.float32
        info = np.finfo(np.float32 if self._single else np.float64)
        self._float, self._unsigned = info.dtype, np.dtype(f"u{info.bits // 8}")
        self._shift = info.nmant - COARSEST
        self._finest = 0 if dtype.kind in "iu" else info.minexp - COARSEST
        self._table = np.zeros(1 << (info.bits - self._shift), np.int64)
        self._keys = np.empty(length, f"i{info.bits // 8}")

    def add(self, run: Array, floats: Array) -> None:
        """Count `run`. `floats` is its copy in float64, which is overwritten."""
        keys, indices = self._keys[: len(run)], floats.view(np.int64)
        bits = (run if self._single else floats).view(keys.dtype)
        # Taking one from a negative number's bits makes dropping the low ones round it down.
        np.add(bits, np.right_shift(bits, 8 * keys.itemsize - 1, out=keys), out=keys)
        np.right_shift(keys.view(self._unsigned), self._shift, out=indices, casting="unsafe")
        found = np.bincount(indices)
        self._table[: len(found)] += found

    def sketch(self) -> Sketch:
        table, half = self._table, len(self._table) // 2
        table[0] += table[half - 1]  # where -0.0 has wrapped to
        table[half - 1] = 0
        down, up = np.flatnonzero(table[half:] != 0)[::-1] + half, np.flatnonzero(table[:half] != 0)
        bits = np.concatenate([down + 1, up]).astype(self._unsigned) << self._shift
        starts = bits.view(self._float).astype(np.float64)
        np.maximum(starts, -(2.0**128) if self._single else -LARGEST, out=starts)  # not -Inf
        return Sketch(starts, table[np.concatenate([down, up])], COARSEST, self._finest)


def _keys(values: Array) -> Array:
    """Integers in the order of the floats, with both zeros at 0."""
    bits = values.view(np.int64)
    sign = bits >> 63
    keys: Array = ((bits & _MAGNITUDE) ^ sign) - sign
    return keys


def _values(keys: Array) -> Array:
    values: Array = np.maximum(np.copysign(np.abs(keys).view(np.float64), keys), -LARGEST)
    return values


def compact(sketch: Sketch) -> Sketch:
    """`sketch` with distinct buckets, as fine as `MOST_BUCKETS` allows."""
    if not len(sketch.starts):
        return sketch
    shift = EXACT - sketch.bits
    if compiled.vectors:
        starts, sums, shift = compiled.passes.joined(
            sketch.starts, sketch.counts, MOST_BUCKETS, shift, EXACT - COARSEST
        )
        return Sketch(
            np.frombuffer(starts), np.frombuffer(sums, np.int64), EXACT - shift, sketch.finest
        )
    keys = _keys(sketch.starts)
    differing = (keys[1:] ^ keys[:-1]).view(np.uint64)
    if len(differing) >= MOST_BUCKETS:
        to_hide = int(np.partition(differing, -MOST_BUCKETS)[-MOST_BUCKETS])
        shift = min(max(shift, to_hide.bit_length()), EXACT - COARSEST)
    firsts = np.concatenate([[0], np.flatnonzero(differing >= 1 << shift) + 1])
    if sketch.counts is None:
        counts = np.diff(firsts, append=len(keys))
    else:
        counts = np.add.reduceat(sketch.counts, firsts)
    return Sketch(_values(keys[firsts] >> shift << shift), counts, EXACT - shift, sketch.finest)


def merge_sketches(parts: Sequence[Sketch]) -> Sketch:
    """Merge sketches. The result does not depend on their order or grouping."""
    starts = np.concatenate([part.starts for part in parts])
    counts = np.concatenate([part.weights() for part in parts])
    order = np.argsort(starts, kind="stable")
    bits, finest = min(part.bits for part in parts), max(part.finest for part in parts)
    return compact(Sketch(starts[order], counts[order], bits, finest))


def _bulk(starts: Array, ranks: Array | None, count: int) -> tuple[float, float]:
    """The range without outliers: the values within the middle 90%'s own width of that middle."""
    tail = max(count // 20, int(count > 4))
    while True:
        ends: Any = (tail, count - 1 - tail)
        first, last = ends if ranks is None else ranks.searchsorted(ends, "right")
        low, high = starts.item(first), starts.item(last)
        if low < high or not tail:
            break
        tail //= 8  # nearly all values are the same, so it is the others that have a shape
    first = starts.searchsorted(low - (high - low))
    last = starts.searchsorted(high + (high - low), "right") - 1
    return starts.item(first), starts.item(last)


def _wanted_power(low: float, high: float) -> int:
    """The exponent of the narrowest power-of-two bin for the range from `low` to `high`."""
    if low == high:
        return math.frexp(low)[1] - 1 if low else 0
    scale = math.frexp(max(-low, high))[1]  # or high - low could overflow
    span = math.ldexp(high, -scale) - math.ldexp(low, -scale)
    return math.frexp(span / (MOST_BINS - 1))[1] + scale


def _bucket_power(sketch: Sketch, low: float, high: float) -> int:
    """The exponent of the widest bucket between `low` and `high`."""
    exponent = math.frexp(max(-low, high, sys.float_info.min))[1]
    return max(exponent - 1 - sketch.bits, sketch.finest)


def shows_bulk(sketch: Sketch) -> bool:
    """Whether the buckets are fine enough for a full histogram."""
    ranks = np.cumsum(sketch.weights())
    tail = int(ranks[-1]) // 20
    first, last = ranks.searchsorted((tail, ranks[-1] - 1 - tail), "right")
    if first == last and sketch.starts[first] != 0:
        return False
    low, high = _bulk(sketch.starts, ranks, int(ranks[-1]))
    return low < high and _wanted_power(low, high) >= _bucket_power(sketch, low, high)


def _bin_of(value: float, power: int) -> int:
    top, bottom = value.as_integer_ratio()
    return top // (bottom << power) if power >= 0 else (top << -power) // bottom


def edges_of(first: int, power: int, bins: int) -> Array:
    """The multiples of `2 ** power` from the `first` on, kept within the range of a float."""
    multiples = np.arange(first, first + bins + 1, dtype=np.float64)
    if power < 960:
        return multiples * 2.0**power
    with np.errstate(over="ignore"):
        edges: Array = np.clip(np.ldexp(multiples, power), -LARGEST, LARGEST)
    return edges


def histogram(sketch: Sketch, count: int) -> dict[str, Any]:
    """The histogram of a sketch of `count` values, at least one, as it is recorded."""
    ranks = None if sketch.counts is None else sketch.counts.cumsum()
    if compiled.vectors and (
        found := compiled.passes.histogram(sketch.starts, ranks, sketch.bits, sketch.finest)
    ):
        return as_record(*found)
    low, high = _bulk(sketch.starts, ranks, count)
    power = max(_wanted_power(low, high), _bucket_power(sketch, low, high))
    first = _bin_of(low, power)
    edges = edges_of(first, power, _bin_of(high, power) - first + 1)
    before = sketch.starts.searchsorted(edges)
    if edges[-1] == LARGEST:
        before[-1] = len(sketch.starts)
    if ranks is not None:
        before = np.concatenate([[0], ranks])[before]
    counts = (before[1:] - before[:-1]).tolist()
    return as_record(first, power, counts, before.item(0), count - before.item(-1))


def as_record(first: int, power: int, counts: list[int], below: int, above: int) -> dict[str, Any]:
    return {"first": first, "power": power, "counts": counts, "below": below, "above": above}
