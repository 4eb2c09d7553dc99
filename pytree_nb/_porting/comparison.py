"""Pairing the layers of two runs, and finding where they part."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..core._arrays.spec import Array
from .trace import Seen, Trace, paired_outputs
from .values import Match, Values, match

_SAME_WEIGHTS = 2e-3
"""How far rounding to 16 bits may move a sum over a layer's weights."""
_REACH = 5
"""How many basic layers a query, a key and a value may lie within, their norms included."""
_JUMP = 10
"""An error that is this many times those before it has a cause of its own."""
_LARGE = 0.1
_COARSE = 1e-3
"""Above this tolerance, unrelated arrays may have the same sorted values."""


@dataclass(eq=False)
class _Group:
    """A basic layer, or several with one input, which the other model may have fused."""

    trace: Trace
    calls: tuple[Seen, ...]

    @property
    def name(self) -> str:
        return " + ".join(x.key for x in self.calls)

    @cached_property
    def output(self) -> Values:
        return Values.joined([x.outputs[0] for x in self.calls])

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """That of its output, and that of its weights without biases."""
        return self.output.size, sum(self.trace.runner.sizes(x.slots)[-1] for x in self.calls)

    @cached_property
    def sums(self) -> Array:
        """Two figures of the weights that no layout changes."""
        found = [abs(self.trace.runner.weight(slot)) for x in self.calls for slot in x.slots]
        sums = [(x.sum(dtype=np.float64), np.vdot(x, x)) for x in found]
        return np.asarray(np.sum(sums, axis=0, initial=1e-30))


def _groups(trace: Trace) -> Iterator[_Group]:
    basic = [x for x in trace.basic if x.outputs]
    for n, call in enumerate(basic):
        beside = [x for x in basic[n + 1 : n + _REACH] if x.is_beside(call)]
        yield from (_Group(trace, (call, *beside[:k])) for k in range(min(len(beside), 2) + 1))


class Row(NamedTuple):
    """A call in the second model, and what it is compared with in the first."""

    call: Seen
    values: Values
    partner: str
    found: Match


class Parting(NamedTuple):
    """Where two runs first differ.

    Attributes:
        after: The last layer that agrees.
        given: The match of the layer's input, if the difference arises inside that layer.
    """

    row: Row
    after: str | None
    is_inside: bool
    given: Match | None

    def __str__(self) -> str:
        key = self.row.call.key
        if self.is_inside:
            return f"in {key}"
        end = "the output" if not self.row.call.place.name else key
        return f"between {self.after or 'the input'} and {end}"


class Comparison:
    """The calls of `b`, each with its counterpart in `a`.

    Attributes:
        unpaired: The keys of the calls that have none.
    """

    def __init__(self, a: Trace, b: Trace, rtol: float) -> None:
        self._a, self._b, self._rtol = a, b, rtol
        self._theirs, self._ours = [*_groups(a)], [*_groups(b)]
        self._names = {x: call.key for call in a.calls for x in call.outputs}
        self._names |= {x.output: x.name for x in self._theirs}
        self._names |= {x: f"input of {call.key}" for call in a.calls for x in call.inputs}
        self._used: dict[str, _Group] = {}
        self._last = -1
        rows = [self._row(call) for call in b.calls[:-1] if call.outputs]
        self.rows = [x for x in (*rows, self._output_row()) if x and not self._is_passing(x)]
        paired = {x.call for x in self.rows}
        self.unpaired = [x.key for x in b.calls if x.outputs and x not in paired]

    def _agreeing(self, values: Values | None) -> Match | None:
        found = values and match(values, self._names, self._rtol)
        return found if found and found.error <= self._rtol else None

    def _row(self, call: Seen) -> Row | None:
        groups = sorted((x for x in self._ours if call in x.calls), key=lambda x: len(x.calls))
        own, partner = self._by_weights(groups) if groups else (None, None)
        if own and partner:
            self._used[own.name] = partner
            self._last = self._a.calls.index(partner.calls[-1])
        for values in (call.outputs[0], *(x.output for x in groups[1:])):
            if found := self._agreeing(values):
                return Row(call, values, self._names[found.values], found)
        if own and partner:
            error = own.output.error(partner.output, np.inf)
            return Row(call, own.output, partner.name, Match(partner.output, error, True))
        # A layer without weights of its own: one like it must finish before the next basic one.
        between = itertools.takewhile(lambda x: not x.is_basic, self._a.calls[self._last + 1 : -1])
        near = [(call.outputs[0].error(y, 0.7), x.key, y) for x in between for y in x.outputs[:1]]
        error, name, values = min(near, key=lambda x: x[0], default=(np.inf, "", call.outputs[0]))
        is_paired = error < np.inf and not groups
        return Row(call, call.outputs[0], name, Match(values, error, True)) if is_paired else None

    def _by_weights(self, groups: list[_Group]) -> tuple[_Group | None, _Group | None]:
        """The layers that have the same weights, or else the next of those sizes."""
        if known := next((x for x in groups if x.name in self._used), None):
            return known, self._used[known.name]
        taken = {call for x in self._used.values() for call in x.calls}
        free = [x for x in self._theirs if taken.isdisjoint(x.calls)]
        pairs = [
            (x, y)
            for x in groups
            for y in free
            if 1 in (len(x.calls), len(y.calls)) and x.sizes == y.sizes
        ]

        def distance(pair: tuple[_Group, _Group]) -> float:
            return float(np.fmin(abs(pair[0].sums / pair[1].sums - 1).max(), _SAME_WEIGHTS))

        return min(pairs, key=distance, default=(None, None))

    @cached_property
    def _outputs(self) -> list[tuple[Values, Match]]:
        found = paired_outputs(self._b.outputs, self._a.outputs)
        return [
            (self._b.outputs[x.ours], Match(self._a.outputs[x.theirs], x.error, True))
            for x in found
        ]

    def _output_row(self) -> Row | None:
        if not self._outputs:
            return None
        values, found = max(self._outputs, key=lambda x: x[1].error)
        return Row(self._b.calls[-1], values, self._a.calls[-1].key, found)

    def _is_passing(self, row: Row) -> bool:
        """Whether a difference is gone by the next layer, as where one model's layer does more."""
        at = self._b.calls.index(row.call)
        # A small difference may only have been thinned out, as by a residual connection.
        is_small = row.found.error <= max(min(100 * self._rtol, _LARGE), self._rtol)
        if is_small or row.call is self._b.calls[-1]:
            return False
        given = next((x.input for x in self._b.calls[at:][1:] if x.is_basic and x.input), None)
        if given is None:
            return bool(self._outputs) and all(x.error <= self._rtol for _, x in self._outputs)
        earlier = [y for x in self._b.calls[:at] for y in (*x.inputs, *x.outputs)]
        is_new = all(map(given.sorted_error, (*earlier, *row.call.inputs)))
        return is_new and (found := self._agreeing(given)) is not None and self._is_sure(found)

    def _is_sure(self, found: Match) -> bool:
        return found.in_order or self._rtol <= _COARSE

    def _first_jump(self, beyond: int) -> int:
        """The row at which an error arose that passes the tolerance only at the row `beyond`."""
        noise, errors = 8 * self._b.runner.eps, [x.found.error for x in self.rows[: beyond + 1]]
        for at, error in enumerate(errors):
            if error > _JUMP * noise and error * _JUMP > errors[-1]:
                return at
            noise = max(noise, error)
        return beyond

    @cached_property
    def parting(self) -> Parting | None:
        at = next((n for n, x in enumerate(self.rows) if not x.found.error <= self._rtol), None)
        if at is None:
            return None
        at = self._first_jump(at)
        while at and not self._is_sure(self.rows[at - 1].found):
            at -= 1
        call, calls = self.rows[at].call, self._b.calls
        before = [x.place.name for x in calls[: calls.index(call)][-1:]]
        has_layers = any(
            x.startswith((f"{call.place.name}.", f"{call.place.name}/")) for x in before
        )
        is_leaf = call.is_basic or not (has_layers or call is calls[-1])
        given = self._agreeing(call.input) if is_leaf else None
        if given and given.error * _JUMP > self.rows[at].found.error:  # it only passed the error on
            given = None
        after = self.rows[at - 1].call.key if at else None
        return Parting(self.rows[at], after, is_leaf and bool(given or not call.input), given)
