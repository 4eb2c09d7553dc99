"""Comparing two arrays whose axes may be in any order."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..core._arrays.spec import Array

_TAIL = 0.5 ** np.arange(7, 21)
_FRACTIONS = np.unique([*np.linspace(0, 1, 129), *_TAIL, *(1 - _TAIL)])
"""Where the sorted values are compared. The tails are dense, since a small error shows there."""
_LARGEST = 1e30
_MASKED_BELOW, _MASKS = -1e8, (-1e4, -65504)
"""What masks hold. Those values count as zero, or they would hide every error beside them."""
_MOST_AXES = 5
_SAMPLE = 256
_NEAR = 0.1
"""Arrays this close, as a share of their spread, hold their values in the same places."""


class Values:
    """An array that a layer took or gave, as floats in host memory.

    Attributes:
        is_result: Whether the whole model gave it. Two of one shape are compared as they lie.
    """

    def __init__(self, array: Array, *, is_float: bool = True) -> None:
        if (array <= max(_MASKS)).any():
            array = np.where((array <= _MASKED_BELOW) | np.isin(array, _MASKS), 0, array)
        self.array, self.size = np.minimum(array, _LARGEST), array.size
        self.is_float, self.is_result = is_float, False

    @staticmethod
    def joined(parts: Sequence[Values]) -> Values:
        """Several arrays side by side, as a fused layer would give them."""
        if len(parts) == 1:
            return parts[0]
        fit = len({x.array.shape[:-1] for x in parts}) == 1 and all(x.array.ndim for x in parts)
        return Values(np.concatenate([x.array for x in parts], axis=-1 if fit else None))

    @cached_property
    def _quantiles(self) -> Array:
        places = np.minimum((_FRACTIONS * self.size).astype(int), self.size - 1)
        return np.asarray(np.sort(self.array, axis=None)[places], np.float64)

    def sorted_error(self, other: Values) -> float:
        """The relative error of the sorted values. Layout and broadcasting do not affect it."""
        if max(self.size, other.size) % min(self.size, other.size):
            return np.inf
        scale = abs(other._quantiles) + abs(other._quantiles).mean() + 1e-30
        error = np.sqrt(np.mean(((self._quantiles - other._quantiles) / scale) ** 2))
        return np.inf if np.isnan(error) else float(error)

    def aligned(self, other: Values) -> tuple[Array, Array]:
        """Both arrays, of one size, flat and with their axes in the order that fits best."""
        ours, theirs = self.array.squeeze(), other.array.squeeze()
        if self.is_result and other.is_result and ours.shape == theirs.shape:
            return ours.ravel(), theirs.ravel()
        at = np.random.default_rng(0).integers(self.size, size=_SAMPLE)
        pairs = [*((ours, x) for x in _turned(theirs)), *((x, theirs) for x in _turned(ours))]
        best = min(pairs, key=lambda pair: abs(pair[0].flat[at] - pair[1].flat[at]).sum())
        return best[0].ravel(), best[1].ravel()

    def error(self, other: Values, near: float = _NEAR) -> float:
        """The relative error, element by element. It is infinite unless the two are `near`."""
        if self.size != other.size:
            return np.inf
        ours, theirs = self.aligned(other)
        gap, whole = _norm(ours - theirs), _norm(theirs)
        spread = _norm(theirs - theirs.mean(dtype=np.float64)) + 1e-3 * whole
        return gap / (whole or 1) if gap <= near * (spread or 1e-30) else np.inf

    def moved(self, other: Values) -> float:
        """The relative change from an array of the same layout. NaN counts as a large one."""
        if self.array.shape != other.array.shape:
            return np.inf
        change = _norm(self.array - other.array) / (_norm(other.array) or 1)
        return np.inf if np.isnan(change) else change


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


def _turned(array: Array) -> Iterator[Array]:
    orders = itertools.permutations(range(array.ndim))
    return map(array.transpose, itertools.islice(orders, 1 if array.ndim > _MOST_AXES else None))


class Match(NamedTuple):
    """An array with the same values as another. If `in_order`, the error is element by element."""

    values: Values
    error: float
    in_order: bool


def match(values: Values, among: Iterable[Values], rtol: float) -> Match | None:
    """The array whose sorted values agree best. Its elements may still differ by more."""
    errors = ((values.sorted_error(x), x) for x in among)
    found = sorted((x for x in errors if x[0] <= rtol), key=lambda x: x[0])
    for _, other in found:
        if (error := values.error(other)) < np.inf:
            return Match(other, error, True)
    return Match(found[0][1], found[0][0], False) if found else None


def agrees(values: Values, among: Iterable[Values], rtol: float) -> bool:
    return (found := match(values, among, rtol)) is not None and found.error <= rtol
