"""The runner for Flax NNX and Equinox."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from .._training.jax_layers import Place, intercepted, jax_layers_of
from ..core._arrays import dispatch as arrays
from ..core._arrays.dtypes import number_kind
from ..core._arrays.spec import Array
from ..core._state.align import model_ties
from ..core._state.flat import Flat
from ..core._tree.path_text import child_path
from .runner import Around, Call, Runner, Slot, Weights, is_weight, wide


def _for_evaluation(model: Any) -> Any:
    if (equinox := sys.modules.get("equinox")) and isinstance(model, equinox.Module):
        return equinox.nn.inference_mode(model)
    model.eval()
    return model


class JaxRunner(Runner):
    library = "jax"

    def __init__(self, model: Any, args: object, *, widen: bool) -> None:
        super().__init__(args, widen=widen)
        self._jax = sys.modules["jax"]
        jax_layers_of(model)
        shared, first = model_ties(flat := Flat(model)), dict[object, str]()
        model = _for_evaluation(flat.rebuild(map(self._concrete, flat.leaves)))
        for layer in jax_layers_of(model).values():
            self._note_heads(layer)
            if widen and vars(layer).get("dtype") in (self._jax.numpy.bfloat16, np.float16):
                vars(layer)["dtype"] = np.float32
        self.adopt(model)
        found = {path: np.asarray(x) for path, x in self._leaves.items() if is_weight(x)}
        self.own = {path: x.astype(wide(x.dtype), copy=False) for path, x in found.items()}
        self.ties = {path: first.setdefault(shared.get(path, path), path) for path in self.own}

    def _concrete(self, leaf: Any) -> object:
        if arrays.is_abstract(leaf):
            leaf = self._jax.numpy.zeros(leaf.shape, leaf.dtype)
        return (
            leaf.astype(wide(leaf.dtype), copy=False) if self._widen and is_weight(leaf) else leaf
        )

    def adopt(self, model: object) -> None:
        self._flat = Flat(model)
        self._leaves = dict(self._flat.by_path)

    @property
    def model(self) -> Any:
        """New modules for each run, so that none keeps state from the last."""
        return self._flat.rebuild(self._leaves.values())

    def _native(self, array: Array, *, is_foreign: bool) -> object:
        like = next((self._leaves[path] for path in self.own), array)
        is_cast = is_foreign and number_kind(array.dtype) == "f"
        return self._jax.numpy.asarray(array, like.dtype if is_cast else None)

    def _set(self, path: str, values: Array) -> None:
        tied = [x for x, first in self.ties.items() if first == self.ties[path]]
        self._leaves |= dict.fromkeys(tied, self._array(values, path))

    def _array(self, values: Array, path: str) -> object:
        return self._jax.numpy.asarray(values, self._leaves[path].dtype)

    def _forward(self, args: tuple[Any, ...], kwargs: Any, around: Around | None) -> object:
        watched = True

        def call(place: Place, layer: Any, run: Callable[[], object], given: Any) -> object:
            if not watched or around is None:
                return run()
            above = child_path(place.name, "")
            slots = [Slot(path, place.slice) for path in self.own if path.startswith(above)]

            def with_weights(weights: Weights) -> object:
                nonlocal watched
                if not weights:
                    return run()
                new = {x.path.removeprefix(above): self._array(weights[x], x.path) for x in weights}
                flat, watched = Flat(layer), False
                try:
                    return flat.rebuild((flat.by_path | new).values())(*given[0], **given[1])
                finally:
                    watched = True

            return around(Call(self, place, slots, given, with_weights))

        layers = jax_layers_of(model := self.model)
        watching = intercepted(layers, layers, call) if around else nullcontext()
        with self._jax.default_matmul_precision("highest"), self._jax.disable_jit(), watching:
            return model(*args, **kwargs)
