"""Lazy arrays that only move the values of others: slices, joins, transposes and reshapes."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from .._arrays import dispatch as arrays
from .._arrays.grid import Box, Shape, box_shape, part_in
from .._arrays.lazy import Reader
from .._arrays.memory import allocate, as_opaque
from .._arrays.spec import Array, Spec
from .._rules.axes import Dimension
from .._rules.rearrange import Rearrange
from .._state.transform import Transformed


class UnmovableError(Exception):
    """A result cannot be had by moving the values of its inputs."""


def _replaced(items: tuple[slice, ...], axis: int, start: int, stop: int) -> Box:
    return (*items[:axis], slice(start, stop), *items[axis + 1 :])


@dataclass(frozen=True)
class _Slice:
    axis: int
    start: int
    shape: Shape

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[0]._replace(shape=self.shape)

    def cell(self, inputs: Sequence[Shape]) -> None:
        return None

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        def read(box: Box) -> Array:
            span, start = box[self.axis], self.start
            return readers[0](_replaced(box, self.axis, start + span.start, start + span.stop))

        return read


@dataclass(frozen=True)
class _Join:
    """Input `i` fills the indices from `edges[i]` to `edges[i + 1]` of an axis."""

    axis: int
    edges: tuple[int, ...]
    shape: Shape

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        if len({spec.shown_dtype for spec in inputs}) > 1:
            raise UnmovableError("it joins arrays of different dtypes")
        return inputs[0]._replace(shape=self.shape)

    def cell(self, inputs: Sequence[Shape]) -> None:
        return None

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        axis, edges = self.axis, self.edges
        is_stack = len(inputs[0].shape) < len(self.shape)

        def read(box: Box) -> Array:
            out, span = allocate(box_shape(box), inputs[0].dtype), box[axis]
            first, end = bisect.bisect(edges, span.start) - 1, bisect.bisect_left(edges, span.stop)
            for i in range(first, end):
                start, stop = max(span.start, edges[i]), min(span.stop, edges[i + 1])
                own = _replaced(box, axis, start - edges[i], stop - edges[i])
                values = readers[i]((*own[:axis], *own[axis + 1 :]) if is_stack else own)
                at = (*[slice(None)] * axis, slice(start - span.start, stop - span.start))
                part_in(as_opaque(out), at)[...] = as_opaque(values).reshape(box_shape(own))
            return out

        return read


class _Joined(Transformed):
    """A join opens only the inputs that are read, since it may have hundreds of experts."""

    @property
    def _cell(self) -> None:
        return None

    @functools.cached_property
    def _download(self) -> int:
        return super()._download

    def _reader(self) -> Reader:
        opened = functools.cache(lambda i: arrays.reader(self._inputs[i]))

        def read(i: int, box: Box) -> Array:
            return opened(i)(box)

        readers = [functools.partial(read, i) for i in range(len(self._inputs))]
        return self._transform.reader(self._specs, readers)


def sliced(leaf: object, axis: int, start: int, length: int) -> Transformed:
    shape = arrays.spec_of(leaf).shape
    return Transformed(_Slice(axis, start, (*shape[:axis], length, *shape[axis + 1 :])), [leaf])


def joined(leaves: Sequence[object], axis: int, shape: Shape) -> Transformed:
    """The concatenation of arrays, or their stack if `shape` has an axis more than they do."""
    shapes = [arrays.spec_of(leaf).shape for leaf in leaves]
    lengths = (own[axis] if len(own) == len(shape) else 1 for own in shapes)
    return _Joined(_Join(axis, (0, *itertools.accumulate(lengths)), shape), leaves)


def _rearranged(
    leaf: object, before: Sequence[Dimension], after: Sequence[Dimension], sizes: dict[str, int]
) -> Transformed:
    itemsize, stored = arrays.spec_of(leaf).dtype.itemsize, arrays.stored_cell([leaf])
    return Transformed(Rearrange((*before,), (*after,), sizes, [{}], {}, itemsize, stored), [leaf])


def permuted(leaf: object, order: Sequence[int]) -> Transformed:
    sizes = {str(axis): n for axis, n in enumerate(arrays.spec_of(leaf).shape)}
    return _rearranged(leaf, [(name,) for name in sizes], [(str(x),) for x in order], sizes)


def reshaped(leaf: object, shape: Shape) -> Transformed:
    """A reshape that splits and merges axes, so that both shapes are products of the same ones."""
    old = arrays.spec_of(leaf).shape
    ends = [[1, *itertools.accumulate(x, operator.mul)] for x in (old, shape)]
    cuts = sorted({*ends[0], *ends[1]})
    if not math.prod(shape) or any(b % a for a, b in itertools.pairwise(cuts)):
        raise UnmovableError(f"it reshapes {[*old]} to {[*shape]}")
    sizes = {str(b): b // a for a, b in itertools.pairwise(cuts)}
    before, after = (
        [tuple(str(x) for x in cuts if a < x <= b) for a, b in itertools.pairwise(own)]
        for own in ends
    )
    return _rearranged(leaf, before, after, sizes)
