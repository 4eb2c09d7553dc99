"""Handing a mapped function copies, so that `x *= 2` or `x[0] = 0` leaves the source as it was."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.dispatch import is_abstract, library_of, same_values


def own_copy(leaf: Any) -> object:
    """A copy of an array that can be written to. Anything else as it is."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return leaf.clone() if library_of(leaf) == "torch" else leaf


def call_on_copies(fn: Callable[..., object], *values: object) -> object:
    copies = list(map(own_copy, values))
    result = fn(*copies)
    # An array that the function passes over takes no more memory, and stays tied.
    is_the_copy = result is copies[0] is not values[0] and not is_abstract(result)
    return values[0] if is_the_copy and same_values(result, values[0]) else result
