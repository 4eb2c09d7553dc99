"""A curve: one quantity over the steps of a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from .._arrays.spec import Array


@dataclass(frozen=True, eq=False)
class Curve:
    """One value for each of some steps, which rise. The values are int64 or float64."""

    steps: Array
    values: Array

    @staticmethod
    def of(steps: Sequence[int] | Array, values: Sequence[float] | Array) -> Curve:
        """The curve of points in any order. Of two values for a step, the later counts."""
        at, numbers = np.asarray(steps, np.int64), np.asarray(values)
        numbers = numbers.astype(np.int64 if numbers.dtype.kind == "i" else np.float64, copy=False)
        if (at[1:] > at[:-1]).all():
            return Curve(at, numbers)
        order = np.argsort(at, kind="stable")
        is_last = np.append(at[order][1:] != at[order][:-1], True)
        return Curve(at, numbers)[order[is_last]]

    @staticmethod
    def joined(curves: Iterable[Curve]) -> Curve:
        """The points of one or more curves. Where they overlap, the later curve counts."""
        steps, values = zip(*((x.steps, x.values) for x in curves), strict=True)
        return Curve.of(np.concatenate(steps), np.concatenate(values))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, points: slice | Array) -> Curve:
        return Curve(self.steps[points], self.values[points])

    def point(self, index: int | np.integer) -> tuple[int, float]:
        return self.steps[index].item(), self.values[index].item()

    def at(self, step: int) -> float | None:
        index = np.searchsorted(self.steps, step)
        return self.point(index)[1] if index < len(self) and self.steps[index] == step else None

    def first_nan(self) -> int | None:
        steps = self.steps[np.isnan(self.values)]
        return steps[0].item() if len(steps) else None

    def best(self, mode: str) -> tuple[int, float] | None:
        """The first point with the "min" or the "max" value. NaN never wins."""
        known = self[~np.isnan(self.values)]
        choose = np.argmin if mode == "min" else np.argmax
        return known.point(choose(known.values)) if known else None

    def thinned(self, columns: int) -> Curve:
        """Few enough points to draw, which look the same in a plot that is `columns` pixels wide.

        Each column keeps its first, last, lowest and highest finite point, and its first and last
        NaN and Inf. So no spike is lost, and no break in the line.
        """
        if len(self) <= 4 * columns:
            return self
        offsets = self.steps.astype(np.float64) - float(self.steps[0])
        column = (offsets / offsets[-1] * columns).astype(np.int64)
        is_kept = np.zeros(len(self), bool)
        for kind in (np.isnan, np.isinf, np.isfinite):
            points = np.flatnonzero(kind(self.values))
            if len(points):
                is_kept[points[_extremes(column[points], self.values[points])]] = True
        return self[is_kept]


def _extremes(groups: Array, values: Array) -> Array:
    """The indices of the first, last, lowest and highest value in each run of equal `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    ends = np.append(starts[1:], len(groups))
    found = [starts, ends - 1]
    for extreme in (np.minimum, np.maximum):
        hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, starts), ends - starts))
        found.append(hits[np.flatnonzero(np.diff(groups[hits], prepend=-1))])
    return np.concatenate(found)
