"""A matrix's singular values, and the norms of its rows and columns, from stripes of it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core._analysis.singular_values import effective_rank, roots_of
from ..core._arrays.spec import Array
from . import messages as m
from .heatmap import Drawable, box_of
from .wire import RefusalError, number

MOST_SIDE = 8192
"""A matrix gets singular values if its shorter side is no longer. The time is cubic."""

_STRIPE = 1 << 23
_BINS = 256


class _Matrix:
    """A two-dimensional slice of an array, transposed if need be so that it is tall."""

    def __init__(self, drawable: Drawable, request: m.SliceRequest) -> None:
        axes = [x for x in request["axes"] if x is not None and 0 <= x < len(drawable.shape)]
        if len(set(axes)) != 2:
            raise RefusalError("Singular values need two different axes.")
        self._drawable, self.shape = drawable, [drawable.shape[x] for x in axes]
        self._box = box_of(request, (0, 0), self.shape, drawable.shape)
        self.is_transposed = self.shape[0] < self.shape[1]
        self._long, self._short = axes[::-1] if self.is_transposed else axes

    def stripes(self) -> Iterator[Array]:
        box, wide = list(self._box), complex if self._drawable.is_complex else float
        length, rows = max(self.shape), max(_STRIPE // min(self.shape), 1)
        for start in range(0, length, rows):
            box[self._long] = slice(start, min(start + rows, length))
            block = self._drawable.exact(tuple(box)).astype(wide)
            yield np.moveaxis(block, (self._long, self._short), (0, 1)).reshape(-1, min(self.shape))


def spectrum(drawable: Drawable, request: m.SliceRequest) -> m.SpectrumReply:
    matrix = _Matrix(drawable, request)
    side, largest, is_finite = min(matrix.shape), 0.0, True
    with np.errstate(all="ignore"):
        for stripe in map(np.abs, matrix.stripes()):
            is_finite &= bool((finite := np.isfinite(stripe)).all())
            largest = max(largest, float(stripe.max(initial=0, where=finite)))
        problem = "It holds NaN or Inf, so it has no singular values." if not is_finite else None
        if side > MOST_SIDE:
            problem = f"Singular values need a side of at most {MOST_SIDE:,}."
        scale, along, across = largest or 1, [], np.zeros(side)
        product: Array = np.zeros(())
        for stripe in matrix.stripes():
            stripe /= scale  # so that no square overflows
            squares = np.abs(stripe) ** 2
            along.append(squares.sum(1))
            across += squares.sum(0)
            if not problem:
                product = product + stripe.conj().T @ stripe
        norms = [_norms(np.sqrt(x) * scale) for x in (np.concatenate(along), across)]
        singular = None if problem else _singular(product, scale)
    rows, columns = norms[::-1] if matrix.is_transposed else norms
    return {"rows": rows, "columns": columns, "singular": singular, "problem": problem}


def _singular(product: Array, scale: float) -> m.SingularValues:
    """The singular values, from the Gram matrix. Its rounding hides any below the `floor`."""
    values, floor = roots_of(np.linalg.eigvalsh(product)[::-1], len(product))
    return {
        "values": list(map(number, (values[values > 0] * scale).tolist())),
        "floor": number(floor * scale),
        "effectiveRank": effective_rank(values),
    }


def _norms(norms: Array) -> m.AxisNorms:
    by = -(-len(norms) // _BINS)
    lows, highs = (x.reduceat(norms, range(0, len(norms), by)) for x in (np.minimum, np.maximum))
    return {
        "count": len(norms),
        "by": by,
        "lows": list(map(number, lows.tolist())),
        "highs": list(map(number, highs.tolist())),
        "largest": int(norms.argmax()),
        "zeros": int((norms == 0).sum()),
    }
