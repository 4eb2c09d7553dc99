"""Which NaN and Inf are signs of trouble. `check` and a store's history share this one rule."""

from __future__ import annotations

import cmath

import numpy as np

from .._state.flat import Flat
from .._state.selector import Selector
from . import name_heuristics as roles
from .stats import LeafStats, Stats, leaf_stats, stats
from .unmeasured import inner_arrays


def troubling(path: str, nan: int, inf: int, *, scalar: bool) -> tuple[int, int]:
    """Of an array's counts of NaN and Inf, those that should not be there.

    A mask holds Inf on purpose, and a best score so far starts out as Inf.
    """
    expected = inf and (roles.is_buffer(path) or (scalar and roles.is_record(path)))
    return nan, 0 if expected else inf


def troubling_in(path: str, leaf: LeafStats) -> tuple[int, int]:
    return troubling(path, leaf.nan, leaf.inf, scalar=not leaf.shape)


def troubling_outside_stats(path: str, leaf: object) -> tuple[int, int]:
    """As `troubling_in`, for a Python number or a special array, which have no statistics.

    Python's Inf is a usual best loss so far.
    """
    if type(leaf) is float or type(leaf) is complex:
        return int(cmath.isnan(leaf)), 0
    found = [x for x in map(leaf_stats, inner_arrays(leaf) or ()) if x]
    return troubling(path, sum(x.nan for x in found), sum(x.inf for x in found), scalar=False)


def is_troubling_value(path: str, leaf: object) -> bool:
    """For a leaf whose statistics a checkpoint does not record, such as a single number."""
    if not isinstance(leaf, np.generic) or leaf.dtype.names:
        return any(troubling_outside_stats(path, leaf))
    if leaf.dtype.kind not in "fcV":
        return False
    found = None if leaf.dtype.kind != "V" and np.isfinite(leaf) else leaf_stats(leaf)
    return found is not None and any(troubling_in(path, found))


def troubling_paths(flat: Flat, selector: Selector, arrays: Stats | None = None) -> list[str]:
    """The selected leaves that hold such values. `arrays` are their statistics, if known."""
    arrays = stats(flat, selector.takes) if arrays is None else arrays
    return [
        path
        for path, leaf in flat.by_path.items()
        if (
            any(troubling_in(path, arrays[path]))
            if path in arrays
            else selector.takes(path, leaf) and is_troubling_value(path, leaf)
        )
    ]
