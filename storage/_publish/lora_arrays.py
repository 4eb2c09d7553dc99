"""The lazy arrays of a merged model. They round where peft does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core._arrays.convert import converted
from ...core._arrays.grid import Box, Shape, box_shape, cells, slab_shape, whole, within
from ...core._arrays.lazy import Reader
from ...core._arrays.spec import Array, DType, Spec


def _working(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def _pieces(box: Box) -> list[tuple[Box, Box]]:
    """Each small part of a box: within that box, and within the whole array."""
    shape, corner = box_shape(box), tuple(slice(-s.start, 0) for s in box)
    return [(part, within(part, corner)) for _, part in cells(shape, slab_shape(shape, 4))]


@dataclass(frozen=True)
class AddProduct:
    """From a weight, A and B: the weight plus `scale` times BA.

    Attributes:
        what: What an error calls the result.
        transposed: Whether the weight's first axis is the input's.
        rounds_first: Whether the update is rounded to the weight's dtype before it is added.
    """

    what: str
    scale: float
    transposed: bool
    rounds_first: bool

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[0]

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        return inputs[0]

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        dtype, working = inputs[0].dtype, _working(inputs[0].dtype)
        a, b = (readers[i](whole(inputs[i].shape)).astype(working) for i in (1, 2))
        b = b.reshape(b.shape[:2])  # a convolution's has a kernel of ones
        left, right = (a.T, b.T) if self.transposed else (b, a)

        def read(box: Box) -> Array:
            weight, result = readers[0](box), np.empty(box_shape(box), dtype)
            for part, at in _pieces(box):
                update = np.tensordot(left[at[0]], right[(slice(None), *at[1:])], 1)
                update *= self.scale
                if self.rounds_first:
                    update = converted(update, dtype, self.what).astype(working, copy=False)
                update += weight[part].astype(working, copy=False)
                result[part] = converted(update, dtype, self.what)
            return result

        return read


@dataclass(frozen=True)
class AddScaled:
    """From two arrays of one shape: the first plus `scale` times the second."""

    what: str
    scale: float

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[0]

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        return inputs[0]

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        def read(box: Box) -> Array:
            own, more = (x(box).astype(_working(inputs[0].dtype)) for x in readers)
            return converted(np.asarray(own + more * self.scale), inputs[0].dtype, self.what)

        return read


@dataclass(frozen=True)
class Cast:
    """An array in the dtype of the weight whose place it takes."""

    what: str
    dtype: DType

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[0]._replace(dtype=self.dtype)

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        return inputs[0]

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        return lambda box: converted(readers[0](box), self.dtype, self.what)
