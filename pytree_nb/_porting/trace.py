"""What a model's layers took and gave in one run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._training.capture import call_key, require_module
from .._training.jax_layers import Place
from ..core._libraries.jax_private import is_jax_module
from ..core._runtime.text import format_shape, listing
from ..storage._errors import UsageError
from .jax_runner import JaxRunner
from .runner import Call, Runner, Slot
from .torch_runner import TorchRunner
from .values import Values

Example = tuple[Any, ...] | Mapping[str, Any]
OUTPUT = "(output)"
_FLOAT32_RTOL = 1e-4


def runner_of(model: object, args: object, caller: str, *, widen: bool) -> Runner:
    require_module(model, caller)
    return (JaxRunner if is_jax_module(model) else TorchRunner)(model, args, widen=widen)


def first_traces(
    first: Runner, second: Runner, names: tuple[str, str], option: str
) -> tuple[Trace, Trace]:
    """Run both models on their examples. An error says which of them it is from."""
    with _noting(f"This came from running {names[0]} on the example."):
        trace = Trace(first)
    if any(np.isnan(x.array).any() for x in trace.outputs.values()):
        raise UsageError(f"The example makes {names[0]} give NaN, which nothing can agree with.")
    with _noting(f"This came from running {names[1]}. If it takes other arguments, pass {option}."):
        return trace, Trace(second)


@contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def tolerance(rtol: float | None, *traces: Trace) -> float:
    """By default, a few roundings of the coarsest float that the models have computed with."""
    if rtol is not None and not 0 < rtol < 1:
        raise UsageError(f"rtol must be above 0 and below 1; got {rtol}.")
    return rtol or max(_FLOAT32_RTOL, *(4 * x.runner.eps for x in traces))


@dataclass(eq=False)
class Seen:
    """One call of a layer.

    Attributes:
        key: Its name, as `capture` gives it.
        slots: All the weights within it.
        own: Those of them that no layer within it was called with.
    """

    key: str
    place: Place
    slots: list[Slot]
    inputs: list[Values]
    outputs: list[Values]
    own: list[Slot] = field(default_factory=list)

    @property
    def is_basic(self) -> bool:
        """Whether it has weights and calls no layer that has any, as a linear layer or a norm."""
        return bool(self.slots) and self.own == self.slots

    @property
    def input(self) -> Values | None:
        return next((x for x in self.inputs if x.is_float), None)

    def is_beside(self, other: Seen) -> bool:
        """Whether both took the same input, as a query and a key do."""
        return bool(self.input and other.input and not self.input.sorted_error(other.input))


class Trace:
    """Runs a model once. Its `calls` are in the order in which they finish."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.calls, self._counts = runner, list[Seen](), Counter[str]()
        self.outputs = runner.run(self._see)
        if not self.outputs:
            raise UsageError("A model gives no array of floats, so there is nothing to compare.")
        deepest = sorted(self.calls, key=lambda x: len(x.place.name))
        owners = {slot.path: x.place.name for x in deepest for slot in x.slots}
        for x in self.calls:
            x.own = [slot for slot in x.slots if owners[slot.path] == x.place.name]
        self.basic = [x for x in self.calls if x.is_basic]
        self.arrays = [values for x in self.calls for values in (*x.outputs, *x.inputs)]

    @property
    def shapes(self) -> str:
        return listing([format_shape(x.array.shape) for x in self.outputs.values()], 3)

    def _see(self, call: Call) -> object:
        inputs, result, name = call.inputs, call.run({}), call.place.name
        self._counts[name] += 1
        key = call_key(name or OUTPUT, self._counts[name])
        self.calls.append(Seen(key, call.place, call.slots, inputs, call.outputs(result)))
        return result


class OutputPair(NamedTuple):
    ours: str
    theirs: str
    error: float


def other_shapes(ours: Mapping[str, Values], theirs: Mapping[str, Values]) -> list[str]:
    """A remark if outputs were compared in another order of their axes."""
    pairs = ((ours[x.ours].array, theirs[x.theirs].array) for x in paired_outputs(ours, theirs))
    return [
        f"The output {format_shape(a.shape)} was rearranged to fit {format_shape(b.shape)}."
        for a, b in pairs
        if a.squeeze().shape != b.squeeze().shape
    ]


def paired_outputs(
    ours: Mapping[str, Values], theirs: Mapping[str, Values]
) -> Iterator[OutputPair]:
    """The outputs that both models give. One of them may give more.

    Outputs of one size pair by name, or else in order, so that two cannot change places unseen.
    """
    for size in sorted({x.size for x in ours.values()} & {x.size for x in theirs.values()}):
        own, other = ([path for path, x in y.items() if x.size == size] for y in (ours, theirs))
        other, spare = own if set(own) == set(other) else other, len(own) - len(other)
        ways = (
            zip(own[max(n, 0) :], other[max(-n, 0) :], strict=False)
            for n in range(min(spare, 0), max(spare, 0) + 1)
        )
        found = ([OutputPair(a, b, ours[a].error(theirs[b], np.inf)) for a, b in x] for x in ways)
        yield from min(found, key=lambda pairs: max(x.error for x in pairs))
