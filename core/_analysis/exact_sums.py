"""Sums that neither overflow nor depend on their order.

Sums of squares are taken in float64 over a short run, and sums of values, which may cancel,
exactly. Runs are then added as Python integers, in fixed point.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from .._arrays.spec import Array

POINT = 1200
"""Binary places: enough for every bit of the smallest float64."""

RUN = 1 << 18
"""Elements to work on at once, so that each pass over them finds them in the cache."""

# The length of one dot product. BLAS starts no threads of its own for one this short, and a run
# has more than the 500 rows from which NumPy releases the GIL.
_ROW = 256


def runs(values: Array, length: int = RUN) -> Iterator[Array]:
    return (values[start : start + length] for start in range(0, len(values), length))


def dot(a: Array, b: Array) -> float:
    """The inner product of two float64 vectors, on this thread alone."""
    if len(a) <= 16 * _ROW:
        return float(a.dot(b))
    cut = len(a) - len(a) % _ROW
    rows = np.vecdot(a[:cut].reshape(-1, _ROW), b[:cut].reshape(-1, _ROW))
    return float(rows.sum()) + float(a[cut:].dot(b[cut:]))


def _scaled(values: Array, power: int) -> Array:
    scaled: Array = values * 2.0**power if abs(power) < 1000 else np.ldexp(values, power)
    return scaled


def exact_total(values: Array) -> int:
    """The sum of finite float64 or of integers, in fixed point, with no rounding at all."""
    if values.dtype.kind in "iu":
        wide = values.astype(values.dtype.kind + "8", copy=False)
        return (int((wide >> 32).sum()) << 32) + int((wide & 0xFFFFFFFF).sum()) << POINT
    found = 0
    while largest := max(-values.min(initial=0), values.max(initial=0)):
        # The leading bits of each value, so few that their sum is exact, and then the rest.
        power = math.frexp(largest)[1] + len(values).bit_length() - 53
        leading = _scaled(values, -power)
        found += fixed(float(np.add.reduce(np.trunc(leading, out=leading))), power)
        values = values - _scaled(leading, power)
        values = values[values != 0]
    return found


def safe_power(largest: float) -> int:
    """The power of two to divide by, so that squares of values up to `largest` fit a float64."""
    return 0 if 1e-100 < largest < 1e100 else math.frexp(largest)[1]


def fixed(value: float, power: int = 0) -> int:
    """`value * 2 ** power` in fixed point."""
    top, bottom = value.as_integer_ratio()
    shift = POINT + power - bottom.bit_length() + 1
    return top << shift if shift >= 0 else top >> -shift


def root(square: int) -> int:
    """The square root, to 64 bits."""
    half = max(square.bit_length() // 2 - 64, 0)
    return math.isqrt(square >> 2 * half) << half


def quotient(top: int, bottom: int) -> float:
    """The nearest float, or an infinity."""
    try:
        return top / bottom
    except OverflowError:
        return math.inf if top > 0 else -math.inf
