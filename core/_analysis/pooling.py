"""The statistics of several leaves together, worked out from those of each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._arrays.spec import Array
from .stats import Histogram

_AT_ONCE = 1 << 16
"""How many pairs of an edge and a bin are worked on in one call."""


def pooled_moments(
    counts: Array, means: Array, stds: Array, owners: Array, groups: int
) -> tuple[Array, Array]:
    """The mean and deviation of each group of leaves. They are NaN for a group with no values.

    Each leaf has a count of finite values, their mean and deviation, and its group's number.
    """
    used = counts > 0
    counts, halves, stds, owners = counts[used], means[used] / 2, stds[used], owners[used]

    def total(values: Array) -> Array:
        return np.bincount(owners, values, groups).astype(float)

    def largest(values: Array) -> Array:
        found = np.full(groups, np.nan)
        np.fmax.at(found, owners, values)
        return found

    # Halved, and then scaled by the widest, since sums and squares of the largest floats overflow.
    shares = counts / total(counts)[owners]
    mean = np.clip(total(shares * halves), -largest(-halves), largest(halves))
    spreads = np.hypot(stds / 2, halves - mean[owners])
    widest = largest(spreads)
    scaled = spreads / np.where(widest > 0, widest, 1)[owners]
    return 2 * mean, 2 * (widest * np.sqrt(total(shares * scaled**2)))


def tightened(histogram: Histogram, low: float | None, high: float | None) -> Histogram:
    """`histogram`, or one bin of no width if `low` and `high` show that all values are equal."""
    if low is None or low != high:
        return histogram
    return Histogram((float(low), float(low)), (sum(histogram.counts),), 0, 0)


def pooled_counts(histograms: Sequence[Histogram], bins: int, tail: float = 0) -> Array | None:
    """Counts in equal bins over several histograms, taking values to lie evenly within each bin.

    `tail` is the share of the values that may be left out at either end. A single value gives a
    spike in the middle. None if the range is too wide or too narrow to be cut.
    """
    lows = np.concatenate([x.edges[:-1] for x in histograms]) / 2
    highs = np.concatenate([x.edges[1:] for x in histograms]) / 2
    counts = np.concatenate([x.counts for x in histograms]).astype(float)
    low, high = lows.min(), highs.max()
    if tail:
        order = np.argsort(lows)
        ranks = np.cumsum(counts[order])
        first, last = order[np.searchsorted(ranks, ranks[-1] * np.array([tail, 1 - tail]))]
        low, high = lows[first], highs[last]
    if low == high:
        return np.where(
            np.arange(bins) == bins // 2, counts[(lows == low) & (highs == low)].sum(), 0
        )

    def count_below(edges: Array) -> Array:
        points = (lows < edges) | ((edges == high) & (lows == edges))
        shares = np.where(highs > lows, np.clip((edges - lows) / (highs - lows), 0, 1), points)
        return np.asarray(np.vecdot(shares, counts))

    step = max(_AT_ONCE // len(counts), 1)
    with np.errstate(all="ignore"):
        edges = np.linspace(low, high, bins + 1)[:, None]
        below = [count_below(edges[at : at + step]) for at in range(0, len(edges), step)]
    found = np.diff(np.concatenate(below))
    return found if np.isfinite(found).all() and found.any() else None
