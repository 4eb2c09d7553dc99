"""The transform behind a rule, which reads any box of a new leaf from boxes of the old ones.

Both sides are made of the same named axes. So a box of the result is a range on each axis, and
those ranges are a box in each input.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from .._arrays.grid import Box, Shape, box_shape, part_in, slab_shape, within
from .._arrays.lazy import Reader
from .._arrays.memory import allocate, as_opaque
from .._arrays.spec import Array, Spec
from .axes import Dimension

Ranges = Mapping[str, range]
_KEPT_BLOCKS = 2


@dataclass(frozen=True)
class Rearrange:
    """The transform that makes one new leaf.

    Attributes:
        sizes: The length of each axis, over all the old leaves together.
        inputs: The part of each axis that each old leaf holds, where that is not all of it.
        output: The same for the new leaf.
    """

    before: tuple[Dimension, ...]
    after: tuple[Dimension, ...]
    sizes: Mapping[str, int]
    inputs: Sequence[Ranges]
    output: Ranges
    itemsize: int

    def _held(self, own: Ranges) -> dict[str, range]:
        return {name: own.get(name, range(size)) for name, size in self.sizes.items()}

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        held, first = self._held(self.output), inputs[0]
        shape = tuple(math.prod(len(held[name]) for name in axes) for axes in self.after)
        traits = {name: x for name, x in first.traits.items() if name != "mesh"}
        return Spec(shape, first.dtype, first.library, traits)

    def cell(self, inputs: Sequence[Shape]) -> Shape:
        """A cell that maps to consecutive rows of an old leaf, which are contiguous in a file."""
        held = self._held(self.output)
        order = [name for axes in self.before for name in axes]
        lengths = tuple(len(held[name]) for name in order)
        steps = dict(zip(order, slab_shape(lengths, self.itemsize), strict=True))
        cell = []
        for axes in self.after:
            length, whole = 1, False
            for n, name in enumerate(axes):
                step, size = max(steps.get(name, 1), 1), len(held[name])
                # Within a dimension, only a run of its values can be a cell.
                length *= size if whole or (n and size % step) else step
                whole |= step > 1
            cell.append(max(length, 1))
        return tuple(cell)

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        held, dtype = self._held(self.output), inputs[0].dtype
        order = [name for axes in self.after for name in axes]
        order += [name for name in self.sizes if name not in order]
        homes, rows = [self._held(own) for own in self.inputs], _RowCache(readers)

        def read(box: Box) -> Array:
            if 0 in box_shape(box):
                return np.empty(box_shape(box), dtype)
            wanted = dict(held)
            for axes, part in zip(self.after, box, strict=True):
                wanted |= _ranges_around(part, axes, held)
            out = allocate(tuple(len(wanted[name]) for name in order), dtype)
            for number, home in enumerate(homes):
                if (shared := _overlap(wanted, home)) is not None:
                    reach = _box_around(self.before, _overlap(held, home) or home, home)[0]
                    values = self._values(rows, number, shared, home, reach, order)
                    as_opaque(out)[_slices(shared, wanted, order)] = as_opaque(values)
            around = _box_around(self.after, wanted, held)[0]
            return part_in(out.reshape(box_shape(around)), within(box, around))

        return read

    def _values(
        self,
        rows: _RowCache,
        number: int,
        wanted: Ranges,
        home: Ranges,
        reach: Box,
        order: list[str],
    ) -> Array:
        """The values of one old leaf in these ranges, with the axes in `order`."""
        box, covered = _box_around(self.before, wanted, home)
        own = [name for axes in self.before for name in axes]
        own += [name for name in order if name not in own]
        block = rows.read(number, box, reach).reshape([len(covered[name]) for name in own])
        values: Array = block[_slices(wanted, covered, own)]
        return values.transpose([own.index(name) for name in order])


def _overlap(a: Ranges, b: Ranges) -> dict[str, range] | None:
    found = {x: range(max(a[x].start, b[x].start), min(a[x].stop, b[x].stop)) for x in a}
    return found if all(found.values()) else None


def _slices(part: Ranges, outer: Ranges, order: list[str]) -> tuple[slice | EllipsisType, ...]:
    return (
        *(slice(part[x].start - outer[x].start, part[x].stop - outer[x].start) for x in order),
        ...,
    )


def _ranges_around(part: slice, axes: Dimension, held: Ranges) -> dict[str, range]:
    """The ranges of a dimension's axes that together form a contiguous run covering `part`."""
    found, first, last, narrow = {}, part.start, part.stop - 1, True
    for n, name in enumerate(axes):
        inner = math.prod(len(held[x]) for x in axes[n + 1 :])
        found[name] = held[name][first // inner : last // inner + 1] if narrow else held[name]
        narrow, first, last = len(found[name]) == 1 and narrow, first % inner, last % inner
    return found


def _box_around(
    dimensions: tuple[Dimension, ...], wanted: Ranges, held: Ranges
) -> tuple[Box, dict[str, range]]:
    """The box of a leaf that covers the `wanted` ranges, and the ranges that it really spans."""
    box, covered = [], dict(wanted)
    for axes in dimensions:
        start, length = 0, 1
        for name in axes:
            covered[name] = held[name] if length > 1 else wanted[name]
            start = start * len(held[name]) + covered[name].start - held[name].start
            length *= len(covered[name])
        box.append(slice(start, start + length))
    return tuple(box), covered


class _RowCache:
    """Reads old leaves by whole rows, and caches the rows for the next reads of their columns."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers, self._lock = readers, threading.Lock()
        self._kept: list[tuple[int, Box, Array]] = []

    def read(self, number: int, box: Box, reach: Box) -> Array:
        """Read `box` of input `number`. `reach` is all that the new leaf needs of that input."""
        lead = next((n + 1 for n, length in enumerate(box_shape(box)) if length > 1), len(box))
        rows = (*box[:lead], *reach[lead:])
        if rows == box:
            return self._readers[number](box)
        with self._lock:
            block = next((x for n, at, x in self._kept if (n, at) == (number, rows)), None)
            if block is None:
                del self._kept[: 1 - _KEPT_BLOCKS]
                self._kept.append((number, rows, block := self._readers[number](rows)))
        return part_in(block, within(box, rows))
