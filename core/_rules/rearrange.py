"""The transform behind a rule, which reads any box of a new leaf from boxes of the old ones.

Both sides are made of the same named axes. The **unfolded** leaf has the new leaf's values in the
same order, with a dimension for each named axis. A box of the result is a few boxes of that. Each
of those is a range on every axis, and those ranges lie in a box of each input.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from .._arrays import grid
from .._arrays.grid import Box, Shape, box_shape, boxes_of_run, grouped, part_in
from .._arrays.lazy import Reader
from .._arrays.memory import allocate, as_opaque, copy_into
from .._arrays.spec import Array, DType, Spec
from .._arrays.tiles import TiledReader
from .axes import Dimension

Ranges = Mapping[str, range]


@dataclass(frozen=True)
class Rearrange:
    """The transform that makes one new leaf.

    Attributes:
        sizes: The length of each axis, over all the old leaves together.
        inputs: The part of each axis that each old leaf holds, where that is not all of it.
        output: The same for the new leaf.
        stored: The cell in which the old leaves are cheap to read. None if they are in memory.
    """

    before: tuple[Dimension, ...]
    after: tuple[Dimension, ...]
    sizes: Mapping[str, int]
    inputs: Sequence[Ranges]
    output: Ranges
    itemsize: int
    stored: Shape | None

    def _held(self, own: Ranges) -> dict[str, range]:
        return {name: own.get(name, range(size)) for name, size in self.sizes.items()}

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        held, first = self._held(self.output), inputs[0]
        shape = tuple(math.prod(len(held[name]) for name in axes) for axes in self.after)
        traits = {name: x for name, x in first.traits.items() if name != "mesh"}
        return Spec(shape, first.dtype, first.library, traits)

    def _steps(self) -> dict[str, int] | None:
        """The length on each axis of a stored cell, or of several small ones together.

        None if any box is cheap to read, since the old leaves are in memory or small.
        """
        nbytes = math.prod(self.sizes.values()) * self.itemsize
        if self.stored is None or nbytes <= grid.BLOCK_BYTES:
            return None
        own = [name for axes in self.before for name in axes]
        steps = dict.fromkeys([name for name in self.sizes if name not in own] + own, 1)
        for axes, length in zip(self.before, self.stored, strict=True):
            for name in reversed(axes):
                steps[name], length = length, max(length // self.sizes[name], 1)
        shape = tuple(self.sizes[name] for name in steps)
        cell = grouped(shape, tuple(steps.values()), self.itemsize, grid.BLOCK_BYTES)
        held = self._held(self.output)
        return {x: max(min(n, len(held[x])), 1) for x, n in zip(steps, cell, strict=True)}

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        """The cell that holds the values of a stored one, if they form a box in the new leaf."""
        if (steps := self._steps()) is None:
            return None
        held = self._held(self.output)
        for axes in self.after:
            for outer, inner in itertools.combinations(axes, 2):
                size = len(held[inner])
                if size % steps[inner] or (steps[outer] > 1 and steps[inner] < size):
                    return None
        return tuple(math.prod(steps[name] for name in axes) for axes in self.after)

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        held, dtype = self._held(self.output), inputs[0].dtype
        order = [name for axes in self.after for name in axes]
        unfolded = self._unfolded_reader(readers, held, order, dtype)
        if steps := self._steps():
            shape, cell = tuple(len(held[x]) for x in order), tuple(steps[x] for x in order)
            unfolded = TiledReader(unfolded, shape, dtype, cell)
        lengths = [tuple(len(held[name]) for name in axes) for axes in self.after]

        def read(box: Box) -> Array:
            shape = box_shape(box)
            if 0 in shape:
                return np.empty(shape, dtype)
            pieces = list(_pieces(box, lengths))
            if len(pieces) == 1:
                return as_opaque(unfolded(pieces[0][1])).reshape(shape).view(dtype)
            out = allocate(shape, dtype)
            for place, piece in pieces:
                values = as_opaque(unfolded(piece))
                copy_into(part_in(out, place), values.reshape(box_shape(place)))
            return out

        return read

    def _unfolded_reader(
        self, readers: Sequence[Reader], held: Ranges, order: list[str], dtype: DType
    ) -> Reader:
        """A reader of the unfolded leaf, whose axes are `order`."""
        homes = [self._held(own) for own in self.inputs]
        every = order + [name for name in self.sizes if name not in order]
        own = [name for axes in self.before for name in axes]
        own += [name for name in every if name not in own]
        permutation = [own.index(name) for name in every]

        def read(box: Box) -> Array:
            wanted = {**held, **{x: held[x][part] for x, part in zip(order, box, strict=True)}}
            out = allocate(tuple(len(wanted[name]) for name in every), dtype)
            for read_old, home in zip(readers, homes, strict=True):
                if (shared := _overlap(wanted, home)) is not None:
                    around, covered = _box_around(self.before, shared, home)
                    block = as_opaque(read_old(around)).reshape([len(covered[x]) for x in own])
                    values = block[_slices(shared, covered, own)].transpose(permutation)
                    copy_into(out[_slices(shared, wanted, every)], values)
            return out.reshape(box_shape(box))

        return read


def _overlap(a: Ranges, b: Ranges) -> dict[str, range] | None:
    found = {x: range(max(a[x].start, b[x].start), min(a[x].stop, b[x].stop)) for x in a}
    return found if all(found.values()) else None


def _slices(part: Ranges, outer: Ranges, order: list[str]) -> tuple[slice | EllipsisType, ...]:
    return (
        *(slice(part[x].start - outer[x].start, part[x].stop - outer[x].start) for x in order),
        ...,
    )


def _pieces(box: Box, lengths: Sequence[Shape]) -> Iterator[tuple[Box, Box]]:
    """Cut `box` into boxes of the unfolded leaf. Each comes after its place within `box`.

    Args:
        lengths: For each dimension, the lengths of its axes.
    """
    dimensions = []
    for part, shape in zip(box, lengths, strict=True):
        found, start = [], 0
        for run in boxes_of_run(shape, part.start, part.stop):
            stop = start + math.prod(box_shape(run))
            found.append((slice(start, stop), run))
            start = stop
        dimensions.append(found)
    for chosen in itertools.product(*dimensions):
        yield tuple(place for place, _ in chosen), tuple(s for _, run in chosen for s in run)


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
