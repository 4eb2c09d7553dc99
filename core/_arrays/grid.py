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


class _Indexable(Protocol[_Part]):
    def __getitem__(self, index: tuple[slice | EllipsisType, ...], /) -> _Part: ...


def part_in(array: _Indexable[_Part], box: Box) -> _Part:
    """The part of an array in `box`. It is an array even where there are no axes."""
    return array[(*box, ...)]
