"""Slicing arrays along one axis, to show each of a stack of layers by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._arrays.dispatch import spec_of
from .._arrays.grid import Shape
from .._arrays.lazy import Reader
from .._arrays.spec import Spec
from .._state.spill import Spill
from .._state.transform import Transformed
from .measures import has_numbers

MOST_PARTS = 1_000_000


@dataclass(frozen=True)
class _Take:
    axis: int
    index: int

    def _without(self, shape: Shape) -> Shape:
        return shape[: self.axis] + shape[self.axis + 1 :]

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[0]._replace(shape=self._without(inputs[0].shape))

    def cell(self, inputs: Sequence[Shape]) -> Shape:
        return self._without(inputs[0])

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        at, own = self.axis, slice(self.index, self.index + 1)
        return lambda box: readers[0]((*box[:at], own, *box[at:])).squeeze(at)


def slices_along(leaves: Sequence[object], axis: int) -> list[dict[str, object]]:
    """Each leaf's slices, keyed by a suffix such as "[3]". A leaf without the axis stays whole."""
    if type(axis) is not int:
        raise TypeError(f"axis= is a whole number; got {axis!r}.")
    spill = Spill()
    leaves = [spill.settled(leaf) for leaf in leaves]
    shapes = [spec_of(leaf).shape if has_numbers(leaf) else () for leaf in leaves]
    lengths = [shape[axis] if -len(shape) <= axis < len(shape) else 0 for shape in shapes]
    if sum(lengths) > MOST_PARTS:
        raise ValueError(
            f"axis={axis} gives {sum(lengths):,} rows, past the limit of {MOST_PARTS:,}. "
            "Choose the stacked arrays with where=."
        )
    if not any(lengths):
        raise ValueError(f"No selected array has an axis {axis}.")

    def cut(leaf: object, rank: int, length: int) -> Iterator[tuple[str, object]]:
        return ((f"[{i}]", Transformed(_Take(axis % rank, i), [leaf])) for i in range(length))

    return [
        dict(cut(leaf, len(shape), length)) if length else {"": leaf}
        for leaf, shape, length in zip(leaves, shapes, lengths, strict=True)
    ]
