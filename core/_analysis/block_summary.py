"""The summary statistics of a block. Summaries merge without rounding, in any order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dtypes import number_kind
from .._arrays.grid import BLOCK_BYTES, cells, slab_shape
from .._arrays.memory import native
from .._arrays.spec import Array
from .._kernels import compiled
from .._runtime.json_type import Json
from . import histogram_sketch
from .exact_sums import POINT, RUN, dot, exact_total, fixed, quotient, root, runs, safe_power
from .histogram_sketch import COARSEST, EXACT, LARGEST, MOST_BUCKETS, Sketch

_FEW = 1 << 13
"""Up to this many elements, sorting them costs less than setting up a table of counts."""

_FINEST_SINGLE = -126 - COARSEST


class Summary(NamedTuple):
    """Counts of some values, and the range, sums and sketch of the finite ones.

    `total` and `squares` are fixed-point integers, with `POINT` and twice `POINT` binary places.
    """

    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    low: float | None = None
    high: float | None = None
    total: int = 0
    squares: int = 0
    sketch: Sketch = Sketch(np.empty(0), None)

    def to_json(self) -> Json:
        return [*self[:6], hex(self.total), hex(self.squares), self.sketch.to_json()]

    @staticmethod
    def from_json(data: Any) -> Summary:
        finite, nan, inf, zeros, low, high, first, second, sketch = data
        sums = int(first, 16), int(second, 16)
        return Summary(finite, nan, inf, zeros, low, high, *sums, Sketch.from_json(sketch))


def summarize(block: Array) -> Summary | None:
    """The summary of a block of any shape and strides, or None if it holds no numbers."""
    kind = number_kind(block.dtype)
    if kind is None:
        return None
    if block.nbytes > 2 * BLOCK_BYTES:
        boxes = cells(block.shape, slab_shape(block.shape, block.itemsize))
        return merge([summarize(block[box]) or Summary() for _, box in boxes])
    values = native(block.ravel("K"))
    with np.errstate(all="ignore"):
        if kind == "c" or values.itemsize > 8:
            return _summarize_wide(values, kind)
        return _summarize_real(values, kind)


def _summarize_real(values: Array, kind: str) -> Summary:
    code = compiled.type_of(values.dtype) if compiled.vectors else None
    summary = None
    if code is not None:
        if len(values) > (MOST_BUCKETS if values.itemsize == 2 else _FEW):
            summary = _summarize_compiled(values, code)
    elif len(values) > _FEW:
        is_narrow = values.itemsize <= 2
        summary = _summarize_narrow(values, kind) if is_narrow else _summarize_unsorted(values)
    if summary:
        return summary
    if values.itemsize <= 2:
        values = values.astype(np.int32 if kind == "i" else np.float32)
    return merge([_summarize_sorted(np.sort(run), None) for run in runs(values, RUN // 4)])


def _summarize_wide(values: Array, kind: str) -> Summary:
    """Summarize complex or long double values, as magnitudes or values clipped to float64."""
    if kind == "c" and values.dtype != np.clongdouble:
        values = values.astype(np.complex128)
    nan = int(np.count_nonzero(np.isnan(values)))
    kept = values[np.isfinite(values)]
    real = np.clip(np.abs(kept) if kind == "c" else kept, -LARGEST, LARGEST).astype(np.float64)
    zeros = len(kept) - int(np.count_nonzero(kept))
    return _summarize_real(real, "f")._replace(
        nan=nan, inf=len(values) - len(kept) - nan, zeros=zeros
    )


def _summarize_narrow(values: Array, kind: str) -> Summary:
    """Summarize values of one or two bytes by counting each bit pattern."""
    patterns = values.view(f"u{values.itemsize}")
    if values.dtype == bool:
        true = np.count_nonzero(values)
        table = np.array([len(values) - true, true])
    elif compiled.vectors and values.itemsize == 2:
        table = np.frombuffer(compiled.passes.patterns(patterns), np.uint32)
    else:
        table = np.zeros(256**values.itemsize, np.int64)
        for run in runs(patterns):
            found = np.bincount(run)
            table[: len(found)] += found
    present = np.flatnonzero(table != 0)
    distinct = present.astype(patterns.dtype).view(values.dtype)
    distinct = distinct.astype(np.int32 if kind == "i" else np.float32)
    order = np.argsort(distinct, kind="stable")  # fast, since they are a few sorted runs
    return _summarize_sorted(distinct[order], table[present[order]].astype(np.int64))


def _summarize_sorted(values: Array, counts: Array | None) -> Summary:
    """Summarize ascending values with NaNs last, each seen once or `counts` times."""

    def number(start: Any, stop: Any) -> int:
        return int(stop - start if counts is None else counts[start:stop].sum())

    nan = inf = 0
    if len(values) and not (math.isfinite(values[0]) and math.isfinite(values[-1])):
        start, end = values.searchsorted(np.array([-np.inf, np.inf], values.dtype), "right")
        stop = values.searchsorted(values.dtype.type(np.inf))
        nan, inf = number(end, len(values)), number(0, start) + number(stop, end)
        values, counts = values[start:stop], None if counts is None else counts[start:stop]
    if not len(values):
        return Summary(0, nan, inf)
    finite, low, high = number(0, len(values)), values.item(0), values.item(-1)
    floats = values.astype(np.float64, copy=False)
    zeros = number(floats.searchsorted(0.0), floats.searchsorted(0.0, "right"))
    sketch = Sketch(floats, counts, EXACT, 0 if type(low) is int else -1074)
    if len(values) > MOST_BUCKETS:
        sketch = histogram_sketch.compact(sketch)
    sums = _sums(values, floats, counts, finite)
    return Summary(finite, nan, inf, zeros, low + 0, high + 0, *sums, sketch)  # -0.0 + 0 is 0.0


def _sums(values: Array, floats: Array, counts: Array | None, count: int) -> tuple[int, int]:
    """The sum of sorted values and of their squares, taken about the median if far from zero."""
    terms = values if values.dtype.kind in "iu" else floats
    if len(values) == 1:
        summed = count * fixed(values.item(0))
    else:  # only values of two bytes come with counts, so their products are exact
        summed = exact_total(terms if counts is None else terms * counts)
    ranks = (count // 4, count // 2, 3 * count // 4)
    at: Any = ranks if counts is None else counts.cumsum().searchsorted(ranks, "right")
    pivot = 0 if values.item(at[0]) <= 0 <= values.item(at[2]) else values.item(at[1])
    power = safe_power(max(-floats.item(0), floats.item(-1)))
    offsets = floats = np.ldexp(floats, -power) if power else floats
    if pivot and values.dtype.kind in "iu" and values.itemsize == 8:
        # Subtract before rounding to float64. Unsigned arithmetic gives any distance exactly.
        cut, unsigned, middle = at[1], values.view(np.uint64), np.uint64(pivot % 2**64)
        offsets = np.concatenate([middle - unsigned[:cut], unsigned[cut:] - middle]).astype(float)
        offsets[:cut] *= -1
    elif pivot:
        offsets = floats - math.ldexp(pivot, -power)
    weighted = offsets if counts is None else offsets * counts
    origin, squares = fixed(pivot), fixed(dot(weighted, offsets), 2 * power + POINT)
    return summed, squares + origin * (2 * summed - count * origin)


def _summarize_unsorted(values: Array) -> Summary | None:
    """Summarize without sorting. None if the values cluster far from zero, or are extreme."""
    size, nan = len(values), 0
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        nan, values = int(np.count_nonzero(np.isnan(values))), values[np.isfinite(values)]
        if not len(values):
            return Summary(0, nan, size - nan)
        low, high = values.min().item(), values.max().item()
    count, inf = len(values), size - len(values) - nan
    if low == high:
        return _summarize_sorted(values[:1].copy(), np.array([count]))._replace(nan=nan, inf=inf)
    if safe_power(max(-low, high)):
        return None
    buckets = histogram_sketch.Buckets(values.dtype, min(count, RUN))
    scratch = np.empty(min(count, RUN))
    first = second = 0
    for run in runs(values):
        floats = scratch[: len(run)]
        np.copyto(floats, run)
        first += exact_total(run if run.dtype.kind in "iu" else floats)
        second += fixed(dot(floats, floats), POINT)
        buckets.add(run, floats)
    sketch = buckets.sketch()
    if not histogram_sketch.shows_bulk(sketch):
        return None
    zeros = int(np.count_nonzero(values == 0)) if 0 in sketch.starts else 0
    return Summary(count, nan, inf, zeros, low + 0, high + 0, first, second, sketch)


def _summarize_compiled(values: Array, code: int) -> Summary | None:
    """Like `_summarize_narrow` or, for float32, `_summarize_unsorted`, in one compiled pass."""
    found = compiled.passes.spread(values.view(np.uint8), code)
    nan, inf, zeros, low, high, total, squares, starts, counts = found
    if not (count := len(values) - nan - inf):
        return Summary(0, nan, inf)
    sketch = Sketch(np.frombuffer(starts), np.frombuffer(counts, np.int64))
    if isinstance(squares, bytes):  # of floats of two bytes, whose sums and sketch are exact
        second = int.from_bytes(squares, "little") << 2 * (POINT - 149)
        if len(sketch.starts) > MOST_BUCKETS:
            sketch = histogram_sketch.compact(sketch)
    elif low == high:
        return _summarize_sorted(np.array([low]), np.array([count]))._replace(nan=nan, inf=inf)
    else:
        second = fixed(squares, POINT)
        sketch = Sketch(sketch.starts, sketch.counts, COARSEST, _FINEST_SINGLE)
        if not histogram_sketch.shows_bulk(sketch):
            return None
    first = int.from_bytes(total, "little", signed=True) << POINT - 149
    return Summary(count, nan, inf, zeros, low, high, first, second, sketch)


def merge(parts: Sequence[Summary]) -> Summary:
    """The summary of the blocks of one array together."""
    if len(parts) <= 1:
        return parts[0] if parts else Summary()
    return Summary(
        sum(part.finite for part in parts),
        sum(part.nan for part in parts),
        sum(part.inf for part in parts),
        sum(part.zeros for part in parts),
        min((part.low for part in parts if part.low is not None), default=None),
        max((part.high for part in parts if part.high is not None), default=None),
        sum(part.total for part in parts),
        sum(part.squares for part in parts),
        histogram_sketch.merge_sketches([part.sketch for part in parts]),
    )


def stats_json(summary: Summary) -> dict[str, Any]:
    """The final statistics, as "Recorded statistics" in docs/format.md describes them."""
    counts = {"nan": summary.nan, "inf": summary.inf, "zeros": summary.zeros}
    count, low, high = summary.finite, summary.low, summary.high
    if low is None or high is None:
        return dict(counts)
    has_each = summary.sketch.counts is None and type(low) is float
    if has_each and (found := _json_of_sorted(summary.sketch.starts)):  # as `small_stats_json` does
        return found | counts
    spread = 0 if low == high else max(count * summary.squares - summary.total**2, 0)
    l2 = quotient(root(summary.squares), 1 << POINT)
    return {
        **counts,
        "min": low,
        "max": high,
        "mean": float(min(max(quotient(summary.total, count << POINT), low), high)),
        "std": min(quotient(root(spread), count << POINT), LARGEST),
        "l2": l2 if l2 <= LARGEST else None,
        "histogram": histogram_sketch.histogram(summary.sketch, count),
    }


def small_stats_json(block: Array) -> dict[str, Any] | None:
    """A fast path to `stats_json(summarize(block))` for a few floats. None for other blocks."""
    if not compiled.vectors or block.size > MOST_BUCKETS:
        return None
    if compiled.type_of(block.dtype) is None and block.dtype != np.float64:
        return None
    values = block.flatten("K") if block.itemsize > 2 else block.ravel("K").astype(np.float32)
    values.sort()
    return _json_of_sorted(values)


def _json_of_sorted(values: Array) -> dict[str, Any] | None:
    if not compiled.vectors or (found := compiled.passes.figures(values)) is None:
        return None
    nan, inf, zeros, low, high, mean, std, l2, binned = found
    bins = histogram_sketch.as_record(*binned)
    ends = {"min": low, "max": high, "mean": mean, "std": std, "l2": l2, "histogram": bins}
    return {"nan": nan, "inf": inf, "zeros": zeros, **ends}
