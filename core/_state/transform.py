"""Lazy arrays that are made from other arrays, and know their shapes without reading any."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from .._arrays import dispatch as arrays
from .._arrays.grid import Shape
from .._arrays.lazy import DerivedArray, Reader
from .._arrays.read_ahead import readers_of
from .._arrays.spec import Spec


class Transform(Protocol):
    """A way to make one array from others. It must pickle, so that an executor can run it.

    Unlike a mapped function, it gives any box of its result from the boxes of its inputs.
    """

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        """The result's description. Raises if the inputs do not fit."""

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        """The pieces in which the result is cheapest to read, given those of the inputs."""

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        """A reader of the result that reads only as much of the inputs as a box needs."""


class Transformed(DerivedArray):
    """The result of a transform."""

    def __init__(self, transform: Transform, inputs: Sequence[object], main: int = 0) -> None:
        super().__init__(inputs, main)
        self._transform = transform
        self._specs = [arrays.spec_of(leaf) for leaf in inputs]
        self._result = transform.spec(self._specs)

    @property
    def _spec(self) -> Spec:
        return self._result

    @property
    def _cell(self) -> Shape | None:
        return self._transform.cell([arrays.cell_of(leaf) for leaf in self._inputs])

    @property
    def _download(self) -> int:
        """The inputs' download, scaled down if this array is only a part of one of them."""
        largest = max(1, self.size, *(spec.size for spec in self._specs))
        return super()._download * self.size // largest

    def _reader(self) -> Reader:
        return self._transform.reader(self._specs, readers_of(self._inputs))
