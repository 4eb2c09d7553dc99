"""Weights that are finite and still look wrong: dead units, outliers, and arrays saved empty."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from .._arrays import dispatch as arrays
from .._arrays.grid import Shape, cells
from .._arrays.lazy import has_values
from .._runtime.text import format_number
from . import name_heuristics as roles

_NUMBER = re.compile("[0-9]+")
_FEWEST_SIBLINGS = 3

# The bounds lie beyond what the published models of tests/core/analysis/test_oddities.py reach.
_MATRIX_APART, _VECTOR_APART = 10, 50
_SPIKE, _LEAST_SPIKE, _FEWEST_VALUES = 1000, 10, 256
_DEAD_SHARE = 0.25


class _Magnitudes(Protocol):
    @property
    def min(self) -> float | None: ...
    @property
    def max(self) -> float | None: ...
    @property
    def l2(self) -> float: ...


def is_matrix(shape: Shape) -> bool:
    return sum(length > 1 for length in shape) > 1


def find_outliers(leaves: Mapping[str, tuple[Shape, _Magnitudes]]) -> dict[str, str]:
    """A message for each float array that is out of scale with its siblings, or has a spike.

    Siblings have one shape, and paths that differ only in their numbers.
    """
    found: dict[str, str] = {}
    families: dict[tuple[str, Shape], dict[str, float]] = {}
    patterns = _NUMBER.sub("0", "\n".join(leaves)).split("\n")  # no path holds a newline
    for pattern, (path, (shape, leaf)) in zip(patterns, leaves.items(), strict=False):
        low, high, l2 = leaf.min, leaf.max, leaf.l2
        if type(low) is not float or high is None or not 0 < l2 < math.inf:
            continue
        if (size := math.prod(shape)) > 1:
            families.setdefault((pattern, shape), {})[path] = l2 / math.sqrt(size)
        extreme = low if -low >= high else high
        if size >= _FEWEST_VALUES and abs(extreme) >= _LEAST_SPIKE and _is_spike(extreme, l2, size):
            found[path] = (
                f"it reaches {format_number(extreme)}, over {_SPIKE:,} times its other values"
            )
    for (name, shape), scales in families.items():
        # Leaves with only a position, as in a list, need not be the same part of a layer.
        if len(scales) >= _FEWEST_SIBLINGS and not roles.is_nameless(name):
            found |= _out_of_scale(scales, is_matrix(shape), roles.is_bias(name))
    return found


def _is_spike(extreme: float, l2: float, size: int) -> bool:
    rest = l2 * math.sqrt(max(1 - (extreme / l2) ** 2, 0) / (size - 1))
    return abs(extreme) >= _SPIKE * rest


def _out_of_scale(scales: Mapping[str, float], matrix: bool, is_bias: bool) -> dict[str, str]:
    ordered = sorted(scales.values())
    usual, factor = ordered[len(ordered) // 2], _MATRIX_APART if matrix else _VECTOR_APART
    return {
        path: f"its root mean square is {format_number(scale)}, and that of its "
        f"{len(scales) - 1:,} siblings about {format_number(usual)}"
        for path, scale in scales.items()
        # A bias may well stay near the zero at which it starts.
        if (scale > factor * usual and (scale > 1 or not is_bias))
        or (scale * factor < usual and not is_bias)
    }


def dead_units(leaf: object, shape: Shape, zeros: int) -> str | None:
    """A message if many rows or columns are all zero. An array with few zeros is not read."""
    if not is_matrix(shape) or not _DEAD_SHARE * math.prod(shape) <= zeros < math.prod(shape):
        return None
    if not has_values(leaf):
        return None
    # PyTorch has a layer's units along the first axis, and Flax along the last.
    alive = {axis: np.zeros(shape[axis], bool) for axis in (0, len(shape) - 1)}
    read = arrays.reader(leaf)
    for _, box in cells(shape, arrays.cell_of(leaf)):
        used = read(box) != 0
        for axis, found in alive.items():
            found[box[axis]] |= used.any(tuple(x for x in range(len(shape)) if x != axis))
    for (axis, found), noun in zip(alive.items(), ("rows", "columns"), strict=True):
        if (dead := np.flatnonzero(~found)).size >= max(_DEAD_SHARE * len(found), 2):
            what = noun if len(shape) == 2 else f"slices along axis {axis}"
            return f"{len(dead):,} of {len(found):,} {what} are all zero, the first at {dead[0]}"
    return None


def empty_weights(floats: Sequence[tuple[str, Shape]]) -> Iterator[str]:
    """The paths of weights of shape [0]. Observers and other buffers have that shape by design."""
    empty = [path for path, shape in floats if shape == (0,)]
    is_most = len(empty) > max(len(floats) / 2, 1)
    return (path for path in empty if is_most or roles.is_parameter(path))
