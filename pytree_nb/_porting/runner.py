"""A copy of a model, in any framework, whose layers can be run with other weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._training.capture import copy_of, map_tensors
from .._training.jax_layers import Place
from ..core._arrays import dispatch as arrays
from ..core._arrays.dtypes import is_float, number_kind
from ..core._arrays.spec import Array, DType
from ..core._state.flat import Flat
from ..core._tree.branch import assemble, expand
from ..storage._errors import UsageError
from .values import Values


class Slot(NamedTuple):
    """A leaf of floats, or the slice of a stacked one that a scan gives to one layer."""

    path: str
    slice: int | None = None


Weights = Mapping[Slot, Array]


@dataclass
class Call:
    """A layer that is about to run. `run` takes other weights for some of its `slots`."""

    runner: Runner
    place: Place
    slots: list[Slot]
    given: object
    run: Callable[[Weights], object]

    @cached_property
    def inputs(self) -> list[Values]:
        return [*self.runner.values_in(self.given, self.place).values()]

    def outputs(self, result: object) -> list[Values]:
        return [x for x in self.runner.values_in(result, self.place).values() if x.is_float]


class Stop(Exception):
    """Ends a run early."""


Around = Callable[[Call], object]
"""Runs a layer, and gives its output."""


def is_weight(leaf: object) -> bool:
    return arrays.is_array(leaf) and is_float(spec := arrays.spec_of(leaf)) and spec.size > 0


def wide(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


class Runner(ABC):
    """A copy of a model in evaluation mode, with its example.

    Attributes:
        own: The model's own value of each leaf of floats. An abstract one is all zeros.
        ties: For each path, the first one that has the same leaf.
        heads: The numbers that its layers keep under a name with "head" in it.
        eps: The precision of the coarsest float that a layer has taken or given so far.
    """

    model: Any
    own: dict[str, Array]
    ties: dict[str, str]
    library: str

    def __init__(self, args: object, *, widen: bool) -> None:
        """`widen` makes it run in float32, where the model has narrower floats."""
        if not isinstance(args, tuple | Mapping):
            raise UsageError(
                "The example is a tuple of the model's arguments, such as (x,), or a dict of its "
                f"keyword arguments; got a {type(args).__name__}."
            )
        self._args, self._widen = dict(args) if isinstance(args, Mapping) else args, widen
        self._loaded: dict[Slot, Array] = {}
        self.heads: set[int] = set()
        self.eps = float(np.finfo(np.float32).eps)

    @abstractmethod
    def _native(self, array: Array, *, is_foreign: bool) -> object:
        """An argument as an array of the model's library. A foreign float gets its dtype."""

    @abstractmethod
    def _set(self, path: str, values: Array) -> None: ...

    @abstractmethod
    def _forward(self, args: tuple[Any, ...], kwargs: Any, around: Around | None) -> object: ...

    @abstractmethod
    def adopt(self, model: object) -> None:
        """Run this from now on. It is what a restore into `self.model` gave."""

    def weight(self, slot: Slot) -> Array:
        return self.own[slot.path] if slot.slice is None else self.own[slot.path][slot.slice]

    def sizes(self, slots: Iterable[Slot]) -> list[int]:
        return sorted(self.weight(x).size for x in slots)

    def _note_heads(self, layer: object) -> None:
        self.heads |= {x for name, x in vars(layer).items() if "head" in name and type(x) is int}

    def replace(self, values: Mapping[str, Array]) -> None:
        """Make these the model's own values."""
        self.own |= {path: values[first] for path, first in self.ties.items() if first in values}
        for path, x in values.items():
            self._set(path, x)

    def load(self, weights: Weights) -> None:
        """Give the model these weights, and its own for the rest."""
        slots = {*weights, *self._loaded}
        changed = {x.path for x in slots if weights.get(x) is not self._loaded.get(x)}
        for path in changed:
            whole = weights.get(Slot(path), self.own[path])
            if slices := [x for x in weights if x.path == path and x.slice is not None]:
                whole = whole.copy()
                for slot in slices:
                    whole[slot.slice] = weights[slot]
            self._set(path, whole)
        self._loaded = dict(weights)

    def run(self, around: Around | None = None) -> dict[str, Values]:
        """Run the example, and give the model's outputs of floats by path."""
        args = assemble(expand(self._args), self._argument)
        positional, named = (args, {}) if isinstance(args, tuple) else ((), args)
        found = self.values_in(self._forward(positional, named, around), Place(""))
        for x in found.values():
            x.is_result = True
        return {path: x for path, x in found.items() if x.is_float}

    def _argument(self, leaf: Any) -> object:
        if not arrays.is_array(leaf) or arrays.spec_of(leaf).is_key:
            return leaf
        is_foreign = arrays.library_of(leaf) != self.library or self._widen
        return self._native(np.array(arrays.to_numpy(leaf)), is_foreign=is_foreign)

    def values_in(self, tree: object, place: Place) -> dict[str, Values]:
        """The arrays of numbers in a layer's inputs or output."""
        found = {}
        for path, leaf in Flat(map_tensors(tree, lambda x: copy_of(x, place.name))).by_path.items():
            if arrays.is_array(leaf) and (spec := arrays.spec_of(leaf)).size and not spec.is_key:
                if is_float(spec):
                    self.eps = max(self.eps, float(ml_dtypes.finfo(spec.dtype).eps))
                if number_kind(spec.dtype) in ("f", "i") and spec.dtype != bool:
                    values = arrays.to_numpy(leaf).astype(wide(spec.dtype), copy=False)
                    found[path] = Values(np.atleast_1d(values), is_float=is_float(spec))
        return found
