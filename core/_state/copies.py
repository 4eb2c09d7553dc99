"""Handing a mapped function copies, so that `x *= 2` or `x[0] = 0` leaves the source as it was."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.dispatch import is_abstract, library_of, spec_of, to_numpy
from .._arrays.memory import as_bytes, contiguous


def own_copy(leaf: Any) -> object:
    """A copy of an array that can be written to. Anything else as it is."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return leaf.clone() if library_of(leaf) == "torch" else leaf


def call_on_copies(fn: Callable[..., object], *values: object) -> object:
    copies = list(map(own_copy, values))
    result = fn(*copies)
    # An array that the function passes over takes no more memory, and stays tied.
    passed_over = result is copies[0] is not values[0] and same_values(result, values[0])
    return values[0] if passed_over else result


def same_values(a: object, b: object) -> bool:
    if is_abstract(a) or is_abstract(b) or spec_of(a)[:2] != spec_of(b)[:2]:
        return False
    first, second = (as_bytes(contiguous(to_numpy(x))) for x in (a, b))
    return np.array_equal(first, second)
