"""The lazy arrays that `map` gives over a checkpoint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from .._arrays import dispatch as arrays
from .._arrays.lazy import DerivedArray, Reader, download_of
from .._arrays.spec import Spec
from .._runtime.gc_pause import collector_resumed
from .._runtime.text import quoted_path
from .mapped_calls import call_on

_LASTING_TRAITS = ("device", "parameter", "requires_grad")
_holding: ContextVar[list[Computed] | None] = ContextVar("holding", default=None)


@contextmanager
def holding_results() -> Iterator[None]:
    """A context in which an array that is computed for its shape is cached for its first reader."""
    token = _holding.set(held := list[Computed]())
    try:
        yield
    finally:
        _holding.reset(token)
        for leaf in held:
            leaf._held = None


class Computed(DerivedArray):
    """The result of a function of lazy arrays. It is computed anew for each reader.

    Its inputs may be computed too, in a chain of any length, so nothing here recurses.
    """

    def __init__(self, fn: Callable[..., object], inputs: Sequence[object], path: str) -> None:
        super().__init__(inputs)
        self._fn, self._path = fn, path
        self._depth: int = 1 + max((x._depth for x in self._computed_inputs()), default=0)
        self._known: Spec | None = None
        self._held: Reader | None = None

    def _computed_inputs(self) -> list[Computed]:
        return [x for x in self._inputs if type(x) is Computed]

    def _steps(self) -> list[Computed]:
        """The computed arrays that this one needs, itself included, in topological order.

        The deepest inputs come first, so that few results are held at once.
        """
        done: dict[int, Computed] = {}
        waiting = [self]
        while waiting:
            if inputs := [x for x in waiting[-1]._computed_inputs() if id(x) not in done]:
                waiting.append(max(inputs, key=lambda x: x._depth))
            else:
                step = waiting.pop()
                done[id(step)] = step
        return list(done.values())

    def _reader(self) -> Reader:
        held, self._held = self._held, None
        if held is not None:
            return held
        steps = self._steps()
        uses = Counter(id(x) for step in steps for x in step._computed_inputs())
        results: dict[int, object] = {}

        def value_of(leaf: object) -> object:
            if type(leaf) is not Computed:
                return arrays.to_numpy(leaf) if arrays.is_array(leaf) else leaf
            uses[id(leaf)] -= 1
            if uses[id(leaf)]:  # the function may change what it is given
                return arrays.to_numpy(results[id(leaf)]).copy()
            return arrays.to_numpy(results.pop(id(leaf)))

        for step in steps:
            results[id(step)] = step._compute([value_of(x) for x in step._inputs])
        return arrays.reader(results[id(self)])

    def _compute(self, values: Sequence[object]) -> object:
        with collector_resumed():  # the function may leave large arrays in cycles
            result = call_on(self._path, self._fn, values)
        if isinstance(result, bool | int | float | complex):
            result = np.asarray(result)
        if not arrays.is_array(result):
            raise TypeError(
                f"A function mapped over a checkpoint must return an array; "
                f"at {quoted_path(self._path)} it returned {type(result).__name__}."
            )
        spec, first = arrays.spec_of(result), arrays.spec_of(self._inputs[0])
        if spec.library == "numpy":  # the function saw NumPy only because the input was on disk
            same = (spec.shape, spec.dtype) == (first.shape, first.dtype)
            kept = {k: v for k, v in first.traits.items() if same or k in _LASTING_TRAITS}
            spec = spec._replace(library=first.library, traits=kept)
        self._known = spec
        return result

    @property
    def _download(self) -> int:
        inputs = (x for step in self._steps() for x in step._inputs)
        return sum(download_of(x) for x in inputs if type(x) is not Computed)

    @property
    def _deferred(self) -> bool:
        return self._known is None

    @property
    def _spec(self) -> Spec:
        if self._known is None:
            read = self._reader()
            if (held := _holding.get()) is not None:
                held.append(self)
                self._held = read
        assert self._known is not None
        return self._known

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a flat list for an executor's workers, since a long chain would recurse."""
        steps = self._steps()
        places = {id(step): _EarlierStep(n) for n, step in enumerate(steps)}
        flat = [
            (x._fn, [places.get(id(leaf), leaf) for leaf in x._inputs], x._path, x._known)
            for x in steps
        ]
        return _unpickle_chain, (flat,)


class _EarlierStep(NamedTuple):
    step: int


def _unpickle_chain(
    flat: list[tuple[Callable[..., object], list[object], str, Spec | None]],
) -> Computed:
    """Rebuild a `Computed` from the list that its `__reduce__` made."""
    steps: list[Computed] = []
    for fn, inputs, path, known in flat:
        inputs = [steps[x.step] if type(x) is _EarlierStep else x for x in inputs]
        steps.append(Computed(fn, inputs, path))
        steps[-1]._known = known
    return steps[-1]
