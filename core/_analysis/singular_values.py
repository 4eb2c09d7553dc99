"""A matrix's singular values and vectors: all of a small one, the leading ones of a large one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._arrays.dispatch import cell_of, reader, spec_of
from .._arrays.grid import Shape, cells
from .._arrays.spec import Array

EXACT_SIDE = 2048
"""Up to this shorter side, the whole Gram matrix is decomposed. The time is cubic."""

_STRIPE = 1 << 21
_TOLERANCE = 5e-4
"""The iteration ends when no wanted eigenvalue has grown by more than this share."""

_FEWEST_COLUMNS, _MOST_COLUMNS = 32, 128

Wanted = Callable[[Array], int | None]
"""Given the squares of the leading values, how many are wanted. None if it takes more."""


def effective_rank(values: Array) -> float:
    """The exponential of the entropy of the singular values."""
    shares = values[values > 0] / values.sum()
    return math.exp(-float(shares @ np.log(shares))) if len(shares) else 0.0


def roots_of(squares: Array, side: int) -> tuple[Array, float]:
    """Singular values from a Gram matrix's eigenvalues, and the floor below which they become 0."""
    values = np.sqrt(np.maximum(squares, 0))
    floor = float(values[0]) * math.sqrt(side * np.finfo(float).eps)
    return np.where(values > floor, values, 0), floor


class Factors(NamedTuple):
    """A low-rank matrix `left @ right`, and the share of a matrix's squared norm that it has."""

    left: Array
    right: Array
    captured: float


class Matrix:
    """An array, or its change from another, held in memory as a matrix of at least 32 bits.

    Attributes:
        square: Its squared norm. That is NaN if it holds NaN or Inf.
    """

    def __init__(self, leaf: object, base: object, shape: Shape) -> None:
        specs = [spec_of(x) for x in (leaf, base) if x is not None]
        dtype = np.float64 if max(x.dtype.itemsize for x in specs) > 4 else np.float32
        values, largest = np.empty(specs[0].shape, dtype), 0.0
        read, read_base = reader(leaf), None if base is None else reader(base)
        with np.errstate(all="ignore"):
            for _, box in cells(values.shape, cell_of(leaf)):
                values[box] = read(box)
                if read_base:
                    values[box] -= read_base(box).astype(dtype, copy=False)
                largest = float(np.maximum(largest, np.abs(values[box]).max()))
        self._is_wide = shape[0] < shape[1]
        self._tall = values.reshape(shape).T if self._is_wide else values.reshape(shape)
        self.side, self._scale, self._square = min(shape), 1.0, math.nan
        if math.isfinite(largest):
            # A power of two keeps the values exact, and their squares within range.
            self._scale = 2.0 ** (power := math.frexp(largest)[1] - 1)
            np.ldexp(values, -power, out=values)
            self._square = sum(float(np.vecdot(x, x).sum()) for x in self._stripes())
        self.square = self._square * self._scale * self._scale

    def _stripes(self) -> Iterator[Array]:
        rows = max(_STRIPE // self.side, 1)
        for start in range(0, len(self._tall), rows):
            yield self._tall[start : start + rows].astype(float, copy=False)

    def _gram(self) -> Array:
        found = np.zeros((self.side, self.side))
        for stripe in self._stripes():
            found += stripe.T @ stripe
        return found

    def _by_krylov(self, wanted: Wanted) -> tuple[Array, Array] | None:
        """The leading eigenvalues and vectors of the Gram matrix, by randomized block Lanczos.

        None if that needs so large a basis that decomposing the whole matrix is quicker.
        """
        tall, random = self._tall, np.random.default_rng(0)
        width = min(
            max(wanted(np.zeros(self.side)) or _MOST_COLUMNS, _FEWEST_COLUMNS), _MOST_COLUMNS
        )
        most = min(self.side // 2, max(EXACT_SIDE, self.side // 4))
        basis, projected = np.empty((most, self.side), tall.dtype), np.zeros((most, most))
        block, before = random.standard_normal((width, self.side), tall.dtype), np.zeros(most)
        for stop in range(width, most + 1, width):
            known = basis[: stop - width]
            for _ in range(2):  # the second pass removes what rounding has left
                block = np.linalg.qr((block - (block @ known.T) @ known).T)[0].T
            basis[stop - width : stop] = block
            block = (tall @ block.T).T @ tall
            projected[stop - width : stop, :stop] = block @ basis[:stop].T
            squares = np.linalg.eigvalsh(projected[:stop, :stop])[::-1]
            if (count := wanted(squares)) and count <= stop - width:
                gains = squares[:count] - before[:count]
                if (gains <= _TOLERANCE * (squares[:count] + 1e-3 * squares[0])).all():
                    vectors = np.linalg.eigh(projected[:stop, :stop])[1][:, : -count - 1 : -1]
                    return squares[:count], basis[:stop].T @ vectors.astype(tall.dtype)
            before[:stop] = squares
        return None

    def values(self, leading: int) -> tuple[Array, bool]:
        """The singular values, falling, and whether all those that are not zero are among them."""
        if not self._square:
            return np.zeros(self.side if self.side <= EXACT_SIDE else leading), True
        if self.side > EXACT_SIDE and (found := self._by_krylov(lambda _: leading)):
            squares = np.where(found[0] > 1e-6 * found[0][0], found[0], 0)  # float32's rounding
            return np.sqrt(squares) * self._scale, squares.sum() > (1 - 1e-5) * self._square
        return roots_of(np.linalg.eigvalsh(self._gram())[::-1], self.side)[0] * self._scale, True

    def stable_rank(self, largest: float) -> float:
        return self._square / (largest / self._scale) ** 2 if largest else 0.0

    def factors(self, rank: float) -> Factors:
        """The best factors of a whole `rank`, or the least that keep that share of the square."""

        def wanted(squares: Array) -> int | None:
            if type(rank) is int:
                return min(rank, self.side)
            is_enough = np.cumsum(squares) >= min(rank, 1 - 1e-9) * self._square
            return int(is_enough.argmax()) + 1 if is_enough.any() else None

        is_few = type(rank) is int and self.side >= 32 * max(rank, 16)
        if found := (is_few or self.side > EXACT_SIDE) and self._by_krylov(wanted):
            # One more step, with nothing squared, regains the small values that float32 has lost.
            right = np.linalg.qr(self._tall.T @ np.linalg.qr(self._tall @ found[1])[0])[0]
        else:
            squares, vectors = np.linalg.eigh(self._gram())
            right = vectors[:, : -(wanted(squares[::-1]) or self.side) - 1 : -1]
        right = np.ascontiguousarray(right, self._tall.dtype)
        left = self._tall @ right
        squares = np.einsum("ij,ij->j", left, left, dtype=float)
        # Both factors get the same scale, which suits further training.
        sizes = np.where(squares > 0, squares, 1) ** 0.25
        left *= math.sqrt(self._scale) / sizes
        right *= math.sqrt(self._scale) * sizes
        captured = min(float(squares.sum()) / self._square, 1)
        return (
            Factors(right, left.T, captured) if self._is_wide else Factors(left, right.T, captured)
        )
