"""Quick statistics for an overview. A tree's many small leaves are reduced in stacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dispatch import is_partly_elsewhere, small_values, spec_of, to_numpy
from .._arrays.dtypes import is_numeric, number_kind
from .._arrays.grid import Shape
from .._arrays.lazy import has_values, is_lazy
from .._arrays.spec import Array, DType, Spec
from .stats import Histogram, LeafStats, recorded_stats, stats_by_path

_MANY = 2000
_SMALL = 1024
"""From `_MANY` leaves up, those of at most `_SMALL` elements are reduced in stacks."""
_STACK = 1 << 17


class OverviewStats(NamedTuple):
    """The fields of `LeafStats` that an overview uses. The stacked leaves have no histogram."""

    nan: int
    inf: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    l2: float
    histogram: Histogram | None = None


def _of_stats(found: LeafStats) -> OverviewStats:
    return OverviewStats(*(getattr(found, name) for name in OverviewStats._fields))


def overview_stats(arrays: Mapping[int, object], paths: Sequence[str]) -> dict[int, OverviewStats]:
    """The statistics of the arrays of numbers, under the keys of `arrays`, which index `paths`.

    An array with no values is included only if its statistics were recorded.
    """
    arrays = {i: x for i, x in arrays.items() if has_values(x) or recorded_stats(x)}
    found = _in_stacks(arrays) if len(arrays) >= _MANY else {}
    rest = [i for i in arrays if i not in found]
    measured = stats_by_path({paths[i]: arrays[i] for i in rest})
    return found | {i: _of_stats(x) for i in rest if (x := measured[paths[i]])}


def _stackable(spec: Spec) -> bool:
    real = is_numeric(spec) and number_kind(spec.dtype) != "c"
    return real and spec.dtype.isnative and spec.dtype.itemsize <= 8 and 0 < spec.size <= _SMALL


def _in_stacks(arrays: Mapping[int, Any]) -> dict[int, OverviewStats]:
    """The statistics of small leaves, a stack at a time, to save NumPy's overhead for each call."""
    groups: dict[tuple[Shape, DType], list[int]] = {}
    found: dict[int, OverviewStats] = {}
    for i, leaf in arrays.items():
        if type(leaf) is np.ndarray:
            groups.setdefault((leaf.shape, leaf.dtype), []).append(i)
        elif not is_lazy(leaf):
            if not is_partly_elsewhere(leaf) and is_numeric(spec := spec_of(leaf)):
                groups.setdefault(spec[:2], []).append(i)
        elif leaf._deferred:
            continue
        elif recorded := recorded_stats(leaf):
            found[i] = _of_stats(recorded)
        # The others are left to `stats`, which caches them, and fetches them side by side.
        elif not leaf._stats_slot and not leaf._remote and is_numeric(spec := leaf._spec):
            groups.setdefault(spec[:2], []).append(i)
    for (shape, dtype), members in groups.items():
        if not _stackable(spec := Spec(shape, dtype)):
            continue
        step = _STACK // spec.size
        for batch in (members[at : at + step] for at in range(0, len(members), step)):
            leaves = [arrays[i] for i in batch]
            pairs = zip(small_values(leaves), leaves, strict=True)
            stack = np.array([to_numpy(leaf) if x is None else x[1] for x, leaf in pairs])
            rows = _by_row(stack.reshape(len(batch), -1))
            found.update((i, row) for i, row in zip(batch, rows, strict=True) if row)
    return found


def _by_row(stack: Array) -> list[OverviewStats | None]:
    """The figures of each row. None if it has NaN or Inf, or if float64 is not exact enough."""
    whole, count = number_kind(stack.dtype) == "i", stack.shape[1]
    with np.errstate(all="ignore"):
        values = stack.astype(np.float64)
        low, high, zeros = values.min(1), values.max(1), np.count_nonzero(values == 0, 1)
        l2 = np.sqrt(np.vecdot(values, values))
        mean = np.clip(values.sum(1) / count, low, high)
        values -= mean[:, None]
        std = np.sqrt(np.vecdot(values, values) / count)
        reach = np.maximum(-low, high)
        sound = (reach == 0) | ((reach > 1e-140) & (reach < (2.0**40 if whole else 1e140)))
        sound &= (low == high) | (std > 1e-9 * reach)
        ends = [end.astype(np.int64) if whole else end for end in (low, high)]
    rows = zip(*(column.tolist() for column in (sound, zeros, *ends, mean, std, l2)), strict=True)
    return [OverviewStats(0, 0, *row) if is_sound else None for is_sound, *row in rows]
