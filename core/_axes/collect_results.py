"""Collecting the results of a Python loop into outputs that are allocated once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._tree.functions import tree_flatten
from .._tree.treedef import PyTreeDef, leaves_like
from .array_ops import NUMPY, NativeArray, along, backend_of, common_backend, shape_of
from .mapped_axes import LeafNamer, axes_over, checked_axis, namer


def result_axes(
    result: object, leaves: Sequence[object], out_axes: object, added: int
) -> list[int | None]:
    """The axis along which each leaf of a result is joined, counted from the front."""
    name = namer("result", result)
    return [
        None if axis is None else checked_axis(axis, leaves[i], name, i, added)
        for i, axis in enumerate(axes_over("out_axes", result, out_axes))
    ]


def resized(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def shape_error(name: str, first: Sequence[int], later: Sequence[int]) -> ValueError:
    return ValueError(
        f"Cannot join the results: {name} has shape {tuple(first)} in the first call, "
        f"but {tuple(later)} in a later one."
    )


class _UnmappedOutput:
    """A leaf of the results that is not mapped, and so must be the same in every call."""

    def __init__(self, first: object) -> None:
        self.output = first

    def put(self, index: int, leaf: object, name: LeafNamer, position: int) -> None:
        backend = backend_of(self.output)
        first = self.output
        if leaf is not first and not backend.equal(backend.array(first), backend.array(leaf)):
            raise ValueError(f"out_axes is None for {name(position)}, but it differs among calls.")

    def finish(self) -> object:
        return self.output


class _MappedOutput:
    """A leaf of the results that is joined from one piece for each call.

    The first `whole` pieces have one shape, and a shorter one may follow. Pieces that cannot be
    written in place are kept, and joined at the end.
    """

    def __init__(self, first: NativeArray, axis: int, stacked: bool, size: int, step: int) -> None:
        self.backend, self.axis, self.stacked = backend_of(first), axis, stacked
        self.shape, self.whole = shape_of(first), size // step
        self.width = 1 if stacked else self.shape[axis]
        self.kept: dict[int, NativeArray] = {}
        self.output: NativeArray | None = None
        if self.backend.is_writable(first):
            after = self.shape[axis if stacked else axis + 1 :]
            length = self.width * size // step
            self.output = self.backend.empty((*self.shape[:axis], length, *after), first)

    def put(self, index: int, leaf: object, name: LeafNamer, position: int) -> None:
        shape, start = shape_of(leaf), index * self.width
        short = index == self.whole and len(shape) == len(self.shape)
        if shape != (resized(self.shape, self.axis, shape[self.axis]) if short else self.shape):
            raise shape_error(name(position), self.shape, shape)
        piece = self.backend.array(leaf, self.output)
        if self.output is None or (short and start + shape[self.axis] != self.length):
            # A copy, since the next call may change its argument or its buffer in place.
            self.kept[index] = self.backend.cast(piece, piece.dtype)
            return
        if piece.dtype != self.output.dtype:
            common = self.backend.common_dtype([self.output.dtype, piece.dtype])
            if common != self.output.dtype:
                self.output = self.backend.cast(self.output, common)
        self.output = self.backend.write(self.output, piece, start, self.axis)

    @property
    def length(self) -> int:
        return shape_of(self.output)[self.axis]

    def finish(self) -> object:
        if not self.kept:
            return self.output
        pieces = [self.kept[index] for index in sorted(self.kept)]
        if self.output is not None:  # the short piece was not as long as its share
            pieces.insert(0, self.output[along(self.axis, slice(self.whole * self.width))])
        join = self.backend.xp.stack if self.stacked else self.backend.xp.concatenate
        return join(pieces, self.axis)


class LoopResults:
    """The results of a loop over `size` elements: one by one, or `step` at a time."""

    def __init__(
        self, inputs: Sequence[object], size: int, out_axes: object = 0, step: int | None = None
    ) -> None:
        self._backend = common_backend(inputs, "the arguments")
        self._like = next(x for x in inputs if backend_of(x) is self._backend)
        self._size, self._out_axes, self._step = size, out_axes, step
        self._treedef: PyTreeDef | None = None
        self._outputs: list[_MappedOutput | _UnmappedOutput] = []

    def _array(self, leaf: Any) -> NativeArray:
        """A result's leaf as an array. A Python number gets the library of the inputs."""
        if not hasattr(leaf, "shape"):
            return self._backend.array(leaf, self._like)
        return NUMPY.array(leaf) if backend_of(leaf) is NUMPY else leaf

    def put(self, index: int, result: object) -> None:
        """Add the result of one call. Where it can be copied at once, no reference is kept."""
        if self._treedef is None:
            leaves, self._treedef = tree_flatten(result)
            stacked = self._step is None
            axes = result_axes(result, leaves, self._out_axes, added=int(stacked))
            self._outputs = [
                _UnmappedOutput(leaf)
                if axis is None
                else _MappedOutput(self._array(leaf), axis, stacked, self._size, self._step or 1)
                for leaf, axis in zip(leaves, axes, strict=True)
            ]
        else:
            leaves = leaves_like(self._treedef, result, "result")
        name = namer("result", result)
        for position, (output, leaf) in enumerate(zip(self._outputs, leaves, strict=True)):
            output.put(index, leaf, name, position)

    def finish(self) -> object:
        if self._treedef is None:
            raise ValueError(
                "The input has length 0, so the function is never called and the shape of its "
                "result is unknown. Handle the empty case before the call."
            )
        return self._treedef.unflatten([output.finish() for output in self._outputs])
