"""Boxes within an array, and regular grids of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Protocol, TypeVar

_Part = TypeVar("_Part", covariant=True)

Shape = tuple[int, ...]
Box = tuple[slice, ...]
"""One slice per axis, each with its start and stop given and no step."""

BLOCK_BYTES = 4 << 20
SMALL_BYTES = 64 << 10
"""For an array up to this size, Python's overhead costs more than moving its bytes."""


def whole(shape: Shape) -> Box:
    """The box that covers an array of this shape."""
    return tuple(slice(0, n) for n in shape)


def box_shape(box: Box) -> Shape:
    return tuple(s.stop - s.start for s in box)


def overlap(a: Box, b: Box) -> Box | None:
    """The box that two boxes share, or None if they share no element."""
    box = tuple(
        slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )
    return box if all(s.start < s.stop for s in box) else None


def within(box: Box, outer: Box) -> Box:
    """`box` in coordinates relative to the corner of `outer`."""
    return tuple(
        slice(s.start - o.start, s.stop - o.start) for s, o in zip(box, outer, strict=True)
    )


def slab_shape(shape: Shape, itemsize: int) -> Shape:
    """A cell of at most `BLOCK_BYTES` that is contiguous in C order and cuts `shape` evenly."""
    if 0 < itemsize * math.prod(shape) <= BLOCK_BYTES:
        return shape
    cell = [max(n, 1) for n in shape]
    for axis, length in enumerate(cell):
        row = itemsize * math.prod(cell[axis + 1 :])
        if row <= BLOCK_BYTES:
            pieces = -(-length // (BLOCK_BYTES // max(row, 1)))
            cell[axis] = -(-length // pieces)
            break
        cell[axis] = 1
    return tuple(cell)


def grouped(shape: Shape, chunk: Shape, itemsize: int, target: int) -> Shape:
    """The shape of a block of whole chunks: as many as fit in `target` bytes, and at least one."""
    cell = [max(min(c, n), 1) for c, n in zip(chunk, shape, strict=True)]
    for axis in reversed(range(len(cell))):
        room = max(target // (itemsize * math.prod(cell)), 1)
        cell[axis] = max(min(cell[axis] * room, shape[axis]), 1)
    return tuple(cell)


def grid_shape(shape: Sequence[int], cell: Sequence[int]) -> Shape:
    """The number of cells along each axis."""
    return tuple(-(-n // c) for n, c in zip(shape, cell, strict=True))


def cells(shape: Shape, cell: Shape, box: Box | None = None) -> Iterator[tuple[int, Box]]:
    """The cells that touch `box`: each one's number in C order, and its part of the array."""
    axes = []
    stride = 1
    for n, c, s in reversed(list(zip(shape, cell, box or whole(shape), strict=True))):
        if s.start >= s.stop:
            return
        axes.append((n, c, stride, range(s.start // c, -(-s.stop // c))))
        stride *= -(-n // c)
    steps = [
        [(i * stride, slice(i * c, min(i * c + c, n))) for i in span]
        for n, c, stride, span in reversed(axes)
    ]
    for parts in itertools.product(*steps):
        yield sum(number for number, _ in parts), tuple(s for _, s in parts)


def boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Boxes that hold exactly the elements from `start` to `stop` in C order, in that order."""
    if stop - start == math.prod(shape):
        yield whole(shape)
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, skipped = divmod(start, row)
        rows = 1 if skipped else max((stop - start) // row, 1)
        end = min(stop, (index + rows) * row)
        for rest in boxes_of_run(shape[1:], skipped, min(end - index * row, row)):
            yield (slice(index, index + rows), *rest)
        start = end


class _Indexable(Protocol[_Part]):
    def __getitem__(self, index: tuple[slice | EllipsisType, ...], /) -> _Part: ...


def part_in(array: _Indexable[_Part], box: Box) -> _Part:
    """The part of an array in `box`. It is an array even where there are no axes."""
    return array[(*box, ...)]
