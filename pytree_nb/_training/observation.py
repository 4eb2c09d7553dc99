"""What is measured in the course of one recorded step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core._analysis.measures import Measure, measures
from ..core._arrays.grid import Shape
from ..core._arrays.lazy import Reader
from ..core._arrays.spec import Spec
from ..core._state.flat import Flat
from ..core._state.gradients import gradient_of
from ..core._state.selector import Selector
from ..core._state.transform import Transformed
from ..core._tree.path_text import child_path, unquoted
from .capture import map_tensors
from .shards import own_measures, own_part

KINDS = ("activations", "grads", "updates", "weights", "buffers")


class ChosenTensors:
    """The tensors and layers that a selector matches, by kind and name.

    The selector may name one with or without its kind: `grads/fc.bias` or `fc.bias`.
    """

    def __init__(
        self,
        selector: Selector,
        parameters: Mapping[str, Any],
        buffers: Mapping[str, Any],
        layers: Mapping[str, Any],
    ):
        own = dict.fromkeys(KINDS, parameters) | {"activations": layers, "buffers": buffers}
        names = {f"{kind}/{name}": name for kind, found in own.items() for name in found}
        selector.pair(names)
        self.paths = list(names)
        self.of = {
            kind: {
                name: x
                for name, x in found.items()
                if selector.takes_either(f"{kind}/{name}", name, x)
            }
            for kind, found in own.items()
        }


@dataclass(frozen=True)
class _WeightedSum:
    """The sum of arrays of one shape, each times its factor. Narrow floats are widened."""

    factors: tuple[float, ...]

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        dtype = inputs[0].dtype
        return Spec(inputs[0].shape, dtype if dtype.itemsize >= 4 else np.dtype(np.float32))

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        return None

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        dtype = self.spec(inputs).dtype

        def read(box: Any) -> Any:
            with np.errstate(all="ignore"):
                terms = zip(self.factors, readers, strict=True)
                return np.asarray(sum(x * read(box).astype(dtype, copy=False) for x, read in terms))

        return read


class Observation:
    """The statistics of one step so far, by path.

    Attributes:
        latest: The statistics of the outputs since the last backward pass.
        activations: The statistics of the outputs before that.
    """

    def __init__(self, measures_replicas: Callable[[], bool]) -> None:
        self._measures_replicas = functools.cache(measures_replicas)
        self.latest: dict[str, Measure] = {}
        self.activations: dict[str, Measure] = {}
        self._found: dict[str, Measure] = {}
        self._before: dict[str, Any] = {}

    def see_output(self, name: str, output: object) -> None:
        """Measure a layer's output. Its calls within one step, as on micro-batches, are pooled."""
        if not self._measures_replicas():
            return
        flat = Flat.of(map_tensors(output, lambda x: x.detach()))
        floats = {
            unquoted(child_path(f"activations/{name}", path)) if path else f"activations/{name}": x
            for path, x in flat.by_path.items()
            if type(x).__name__ == "Tensor" and x.is_floating_point()
        }
        _join(self.latest, measures(floats))

    def end_pass(self, *, adds: bool) -> None:
        """End a forward pass. Earlier ones are dropped, unless its gradients add to theirs."""
        self.activations = self.activations if adds else {}
        _join(self.activations, self.latest)
        self.latest = {}

    def see_gradients(self, parameters: Mapping[str, Any], scale: float) -> None:
        """Measure the gradients, divided by any `GradScaler` scale that is still in them."""
        found = {name: x for name, p in parameters.items() if (x := gradient_of(p)) is not None}
        parts = self._parts(found)
        if scale != 1:
            parts = {
                name: Transformed(_WeightedSum((1 / scale,)), [x]) for name, x in parts.items()
            }
        self._add("grads", parts, found)

    def keep_weights(self, parameters: Mapping[str, Any]) -> None:
        """Copy the weights to host memory, of which there is more to spare than on a device."""
        self._before = {name: x.to("cpu", copy=True) for name, x in self._parts(parameters).items()}

    def finish(
        self, trained: Mapping[str, Any], weights: Mapping[str, Any], buffers: Mapping[str, Any]
    ) -> dict[str, Measure]:
        updates = {
            name: Transformed(_WeightedSum((1, -1)), [x, self._before[name]])
            for name, x in self._parts(trained).items()
        }
        self._add("updates", updates, trained)
        self._before = {}
        self._add("weights", self._parts(weights), weights)
        self._add("buffers", self._parts(buffers), buffers)
        self.end_pass(adds=True)
        return self.activations | self._found

    def _parts(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        replicas = self._measures_replicas()
        parts = {name: own_part(x.detach(), replicas=replicas) for name, x in tensors.items()}
        return {name: x for name, x in parts.items() if x is not None}

    def _add(self, kind: str, parts: Mapping[str, object], wholes: Mapping[str, Any]) -> None:
        self._found |= {f"{kind}/{name}": x for name, x in own_measures(parts, wholes).items()}


def _join(known: dict[str, Measure], more: Mapping[str, Measure]) -> None:
    for path, measure in more.items():
        known[path] = known[path].joined(measure) if path in known else measure
