"""What the schemes share: a quantized weight as it is found, and decoding by blocks of scales."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dispatch import is_array, spec_of, tie_key
from .._arrays.dtypes import is_numeric, number_kind
from .._arrays.grid import Box, Shape, box_shape, cells, grid_shape, overlap, slab_shape, within
from .._arrays.lazy import Packing, Reader, is_lazy, packing_of
from .._arrays.spec import Array, Spec
from .._state.transform import Transform, Transformed

FLOAT32 = np.dtype(np.float32)
Siblings = Mapping[str, Any]
"""The children of one node, by their keys."""


class UndecodableError(ValueError):
    """A weight is quantized, and cannot be decoded with certainty."""


@dataclass(frozen=True)
class SourceInfo:
    """What a source holds besides its leaves that may be needed to decode them.

    Attributes:
        metadata: The checkpoint's metadata.
        config: Gives the model's configuration, as in a config.json. It may cost a request.
    """

    metadata: Mapping[str, Any] = field(default_factory=dict)
    config: Callable[[], Mapping[str, Any]] = dict

    def settings(self) -> Mapping[str, Any]:
        """The `quantization_config`, which a live model has as an object."""
        found = self.config().get("quantization_config")
        return found if isinstance(found, Mapping) else getattr(found, "__dict__", {})


class Decoded(Transformed):
    """The float32 values of a weight. The first input is its codes."""

    def __init__(self, stored_type: str, transform: Transform, inputs: Sequence[object]) -> None:
        super().__init__(transform, inputs)
        self._stored_type = stored_type

    @property
    def _packing(self) -> Packing:
        stored = (packing_of(x) or spec for x, spec in zip(self._inputs, self._specs, strict=True))
        return Packing(self._stored_type, sum(x.nbytes for x in stored))

    @property
    def _origin(self) -> object:
        """A key that is equal for tied weights. None if this weight cannot be tied."""
        keys = tuple(map(tie_key, self._inputs))
        return None if None in keys else (self._transform, keys)


class Quantized(NamedTuple):
    """A quantized weight among siblings. Finding one reads no array.

    Attributes:
        scheme: What messages call it, such as "bitsandbytes NF4".
        codes: The key of the sibling that holds the codes. Empty for a weight that is one object.
        others: The keys of the other siblings that are part of it.
        decode: None if we do not decode the scheme. It may raise `UndecodableError`.
        name: The weight's own key, if that is not `codes`.
    """

    scheme: str
    codes: str
    others: Sequence[str] = ()
    decode: Callable[[SourceInfo], Decoded] | None = None
    name: str | None = None


def known_spec(leaf: object) -> Spec | None:
    """The spec of an array, unless it would cost a computation."""
    if is_lazy(leaf):
        return None if leaf._deferred else leaf._spec
    return spec_of(leaf) if is_array(leaf) else None


def dtype_name(leaf: object) -> str:
    """The name of an array's dtype, or "" if `known_spec` gives None."""
    return spec.shown_dtype if (spec := known_spec(leaf)) else ""


def array_in(siblings: Siblings, key: str) -> Any:
    if not is_array(siblings.get(key)):
        raise UndecodableError(f"its array {key!r} is missing")
    return siblings[key]


def by_slabs(shape: Shape, decode: Callable[[Box], Array]) -> Reader:
    """A reader that decodes a few MiB at a time, so that temporary arrays stay small."""
    slab = slab_shape(shape, FLOAT32.itemsize)

    def read(box: Box) -> Array:
        values = np.empty(box_shape(box), FLOAT32)
        with np.errstate(all="ignore"):  # a scale may be NaN or Inf, and then so are its values
            for _, cell in cells(shape, slab, box):
                if (part := overlap(cell, box)) is not None:
                    values[within(part, box)] = decode(part)
        return values

    return read


def _long_axes(shape: Shape) -> list[int]:
    return [n for n in shape if n != 1]


@dataclass(frozen=True)
class BlockScaled:
    """The transform `(codes - zero_point) * scale * factor`, of two or three such inputs.

    Attributes:
        block: The shape of the blocks. The last along each axis may be cut short.
    """

    block: Shape
    factor: float = 1

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        codes, scale = inputs[:2]
        if not all(map(is_numeric, inputs)) or number_kind(scale.dtype) != "f":
            dtypes = " and ".join(x.shown_dtype for x in inputs)
            raise UndecodableError(f"its codes and scales are of {dtypes}")
        if len(self.block) != len(codes.shape) or min(self.block, default=1) < 1:
            raise UndecodableError(f"{list(self.block)} is no block of {list(codes.shape)}")
        grid = grid_shape(codes.shape, self.block)
        for spec in inputs[1:]:
            if spec.size != 1 and _long_axes(spec.shape) != _long_axes(grid):
                raise UndecodableError(
                    f"its codes of shape {list(codes.shape)} make {list(grid)} blocks, "
                    f"and it has scales or zero points of shape {list(spec.shape)}"
                )
        return Spec(codes.shape, FLOAT32, codes.library)

    def cell(self, inputs: Sequence[Shape]) -> None:
        return None

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        shape = inputs[0].shape
        grid = grid_shape(shape, self.block)

        def spread(number: int, box: Box) -> Array:
            """An input's value for each element of `box`, in a form that broadcasts to it."""
            own = inputs[number]
            counts = grid if own.size != 1 else (1,) * len(shape)
            spans = [
                slice(s.start // step, -(-s.stop // step)) if count > 1 else slice(0, 1)
                for s, step, count in zip(box, self.block, counts, strict=True)
            ]
            long = iter(span for span, count in zip(spans, counts, strict=True) if count > 1)
            stored = tuple(next(long) if n > 1 else slice(0, 1) for n in own.shape)
            values = readers[number](stored).astype(FLOAT32).reshape(box_shape(tuple(spans)))
            for axis, (s, step) in enumerate(zip(box, self.block, strict=True)):
                if step > 1 and values.shape[axis] > 1:
                    values = values.take(np.arange(s.start, s.stop) // step - s.start // step, axis)
            return values

        def decode(box: Box) -> Array:
            values = readers[0](box).astype(FLOAT32)
            if len(inputs) > 2:
                values -= spread(2, box)
            values *= spread(1, box)
            if self.factor != 1:
                values *= np.float32(self.factor)
            return values

        return by_slabs(shape, decode)
