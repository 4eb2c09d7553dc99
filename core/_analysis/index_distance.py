"""The distance between two arrays for each index of one axis, such as each token's row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from .._arrays.dispatch import cell_of, reader, spec_of
from .._arrays.grid import Box, cells
from .._arrays.spec import Array, Spec
from .array_distance import Change, Compared, Distance, compared_by, known_result
from .reduce import Operands, Reduction, reduce_all

_SUMS = ("unequal", "differing", "nonfinite", "aa", "bb", "ab", "dd")
_DTYPE = np.dtype([(name, float) for name in (*_SUMS, "largest")])
_RUN = 1 << 17

Parts = dict[tuple[int, int], Array]
"""By the start and stop along the axis, a row of `_DTYPE` for each index."""


class Slicing(NamedTuple):
    """How to cut an array: along `axis`, into slices of `width` indices, each with a label.

    With `is_centered`, the mean change of the indices is taken from each.
    """

    axis: int
    width: int = 1
    label: Callable[[int], str | None] = lambda index: None
    is_centered: bool = False


def _sums(atol: float, rtol: float, a: Array, b: Array) -> Array:
    """The figures for each row of two matrices."""
    wide = complex if np.iscomplexobj(a) or np.iscomplexobj(b) else float
    a, b, found = a.astype(wide), b.astype(wide), np.zeros(len(a), _DTYPE)
    gaps = np.abs(b - a)
    if not np.isfinite(gaps).all():
        finite = np.isfinite(a) & np.isfinite(b)
        found["nonfinite"] = (~finite & (a != b) & ((a == a) | (b == b))).sum(1)
        a, b, gaps = (np.where(finite, x, 0) for x in (a, b, gaps))
    for name, bound in (("unequal", 0), ("differing", atol + rtol * np.abs(b) if rtol else atol)):
        found[name] = np.count_nonzero(gaps > bound, 1) + found["nonfinite"]
    for name, pair in (("aa", (a, a)), ("bb", (b, b)), ("ab", (a, b)), ("dd", (gaps, gaps))):
        found[name] = np.vecdot(*pair).real
    found["largest"] = gaps.max(1, initial=0)
    return found


def _across(box: Box, axis: int) -> Box:
    return (*box[:axis], slice(0, 1), *box[axis + 1 :])


def _mean_change(axis: int, job: Operands) -> Array:
    """The mean of `b - a` along an axis, which stays with length 1. NaN and Inf count as 0."""
    shape, (read_a, read_b) = spec_of(job[0]).shape, map(reader, job)
    wide = complex if any(spec_of(x).dtype.kind == "c" for x in job) else float
    found = np.zeros((*shape[:axis], 1, *shape[axis + 1 :]), wide)
    with np.errstate(all="ignore"):
        for _, box in cells(shape, cell_of(job[1])):
            change = read_b(box).astype(wide) - read_a(box).astype(wide)
            found[_across(box, axis)] += change.sum(axis, keepdims=True, where=np.isfinite(change))
    return found / shape[axis]


def _block(
    axis: int, atol: float, rtol: float, shift: Array | None, box: Box, a: Array, b: Array
) -> Parts:
    b = b if shift is None else b.astype(shift.dtype) - shift[_across(box, axis)]
    a, b = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (a, b))
    rows = max(_RUN // max(a.shape[1], 1), 1)
    with np.errstate(all="ignore"):
        runs = [_sums(atol, rtol, a[i : i + rows], b[i : i + rows]) for i in range(0, len(a), rows)]
    return {(box[axis].start, box[axis].stop): np.concatenate(runs)}


def _pooled(rows: Array) -> Array:
    """The figures of a table's rows together, along its last axis."""
    found = np.empty(rows.shape[:-1], _DTYPE)
    for name in _SUMS:
        found[name] = rows[name].sum(-1)
    found["largest"] = rows["largest"].max(-1, initial=0)
    return found


def _merge(parts: Sequence[Parts]) -> Parts:
    spans: dict[tuple[int, int], list[Array]] = {}
    for span, rows in (item for part in parts for item in part.items()):
        spans.setdefault(span, []).append(rows)
    return {span: _pooled(np.stack(found, -1)) for span, found in spans.items()}


def _distance(row: tuple[float, ...]) -> Distance:
    *counts, aa, bb, ab, dd, largest = row
    unequal, differing, nonfinite = map(int, counts)
    return Distance(unequal, differing, nonfinite, largest, aa, bb, ab, dd)


def _finish(specs: Sequence[Spec], parts: Parts) -> Compared:
    rows = np.concatenate([np.empty(0, _DTYPE), *(parts[span] for span in sorted(parts))])
    if not np.isfinite(rows["aa"].sum() + rows["bb"].sum() + rows["dd"].sum()):
        raise ValueError("These values are too large to compare by index: their squares overflow.")
    return compared_by(specs, _distance(_pooled(rows).item()))._replace(rows=rows)


def compare_slices(
    jobs: Mapping[str, Operands],
    cuts: Mapping[str, Slicing],
    atol: float = 0,
    rtol: float = 0,
    executor: Executor | None = None,
) -> dict[str, Compared]:
    """Compare the pairs of arrays that have a cut. A result has `rows`, if they were read."""
    found: dict[str, Compared] = {}
    batches: dict[tuple[int, str | None], dict[str, Operands]] = {}
    for path, cut in cuts.items():
        is_shifted = cut.is_centered and not known_result(jobs[path])
        batches.setdefault((cut.axis, path if is_shifted else None), {})[path] = jobs[path]
    for (axis, shifted), own in batches.items():
        shift = None if shifted is None else _mean_change(axis, own[shifted])
        block = functools.partial(_block, axis, atol, rtol, shift)
        how = Reduction(known_result, block, _merge, _finish)
        found |= reduce_all(how, own, "comparing", executor)
    return found


def slice_changes(
    rows: Array, width: int, most: int | None = None
) -> dict[int, tuple[Change, float]]:
    """The slices that differ, most first, each with its change and its share of the squared one."""
    rows = _pooled(rows.reshape(-1, width))
    order = np.lexsort((-rows["dd"], rows["nonfinite"] == 0))
    order = order[rows["differing"][order] > 0][:most]
    whole = float(rows["dd"].sum()) or 1
    distances = zip(order.tolist(), map(_distance, rows[order].tolist()), strict=True)
    return {i: (x.change(), x.dd / whole) for i, x in distances}
