"""An array whose elements lie at regular steps in a run of bytes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np

from ...core._arrays.grid import BLOCK_BYTES, SMALL_BYTES, Box, Shape, box_shape, slab_shape, within
from ...core._arrays.lazy import Reader
from ...core._arrays.memory import as_opaque
from ...core._arrays.spec import Array, Spec
from .._errors import CheckpointError, Damage
from .._places.neighbours import MAX_GAP
from .._places.protocol import Readable
from .base import ForeignArray
from .byte_runs import Bytes, Fetch, Plain, read_parts


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Strided(ForeignArray):
    """A lazy array over a run of bytes. `offset` and `strides` count bytes; C order by default."""

    _file: str | None = None  # text, since that keeps its hash

    def __init__(
        self,
        place: Readable,
        spec: Spec,
        data: Bytes,
        offset: int = 0,
        strides: Shape | None = None,
    ) -> None:
        super().__init__(place, spec)
        self._data, self._offset = data, offset
        self._strides = strides or c_strides(spec.shape, spec.dtype.itemsize)
        if spec.size and (end := offset + self._span(spec.shape)) > data.size:
            raise Damage(f"an array needs {end:,} bytes and has {data.size:,}")
        order = sorted(range(self.ndim), key=lambda axis: -self._strides[axis])
        if order != sorted(order):  # cut it so that each cell is one run in the file
            cell = slab_shape(tuple(spec.shape[axis] for axis in order), spec.dtype.itemsize)
            self._stored_cell = tuple(cell[order.index(axis)] for axis in range(self.ndim))
        if type(data) is Plain and place.is_local and self._is_one_small_read(data):
            self._file = repr((data.source.place.path, data.source.key, *data.source.version))

    def _moved(self, offset: int) -> Strided:
        """A copy of a new array in C order, at an offset where the caller knows it has room."""
        other = object.__new__(Strided)
        # Set one by one, the attributes need no dict of their own, which is most of the memory.
        other._place, other._described, other._data = self._place, self._described, self._data
        other._stored_cell, other._strides, other._file = None, self._strides, self._file
        other._remote, other._offset = self._remote, offset
        return other

    def _is_one_small_read(self, data: Plain) -> bool:
        """Whether its values are a few bytes as they lie, and reading them checks any CRC."""
        shape, dtype, *_ = spec = self._described
        is_plain = type(self)._open is Strided._open and dtype.names is None
        if not is_plain or not 0 < spec.nbytes <= SMALL_BYTES:
            return False
        is_whole = self._offset == data.skip and self._offset + spec.nbytes == data.size
        return self._strides == c_strides(shape, dtype.itemsize) and (data.crc is None or is_whole)

    @property
    def _family(self) -> Hashable | None:
        return self._file

    def _read_together(self, family: Sequence[Strided]) -> list[Array | None]:
        runs = cast("list[Plain]", [x._data for x in family])
        specs = [x._described for x in family]
        offsets = [x._offset for x in family]
        try:
            found = read_parts(runs, offsets, [spec.nbytes for spec in specs])
        except (OSError, CheckpointError):  # a read of one array by itself words the error
            return [None] * len(family)
        return [
            None if data is None else np.ndarray(spec.shape, spec.dtype, data).copy()
            for spec, data in zip(specs, found, strict=True)
        ]

    def _span(self, shape: Shape) -> int:
        steps = zip(shape, self._strides, strict=True)
        return self.dtype.itemsize + sum((n - 1) * stride for n, stride in steps)

    def _open(self) -> Reader:
        fetch = self._data.fetcher()

        def read(box: Box) -> Array:
            if self._axis_to_cut(box) is None:
                return self._read_span(fetch, box)
            out, left = np.empty(box_shape(box), self.dtype), [box]
            while left:
                part = left.pop()
                axis = self._axis_to_cut(part)
                if axis is None:
                    as_opaque(out)[within(part, box)] = as_opaque(self._read_span(fetch, part))
                    continue
                start, stop = part[axis].start, part[axis].stop
                halves = slice((start + stop) // 2, stop), slice(start, (start + stop) // 2)
                left += [(*part[:axis], half, *part[axis + 1 :]) for half in halves]
            return out

        return read

    def _axis_to_cut(self, box: Box) -> int | None:
        """The axis on which to halve a box. None if one read of its whole span wastes little."""
        shape = box_shape(box)
        span, wanted = self._span(shape), math.prod(shape) * self.dtype.itemsize
        if span <= wanted:
            return None
        axis = max((a for a, n in enumerate(shape) if n > 1), key=self._strides.__getitem__)
        return None if span <= min(BLOCK_BYTES, 2 * wanted + MAX_GAP * shape[axis]) else axis

    def _read_span(self, fetch: Fetch, box: Box) -> Array:
        shape = box_shape(box)
        steps = zip(box, self._strides, strict=True)
        start = self._offset + sum(s.start * stride for s, stride in steps)
        span = self._span(shape)
        run: Array = np.ndarray(shape, self.dtype, fetch(start, span), 0, self._strides)
        return run if span == run.nbytes else as_opaque(run).copy().view(self.dtype)
