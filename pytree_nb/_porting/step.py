"""Trying the options for one layer of the target, by running that layer alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..core._analysis.repeated_layers import role_of
from . import layouts
from .layouts import PART, PLAIN, Form
from .options import Option, Options, Port
from .runner import Call, Runner, Slot
from .trace import Seen, Trace
from .values import Values

MOST_TRIALS = 2000
"""How often one layer is run alone."""
_MOST_STRANGERS = 4
"""How many layers of the reference are tried that did not see the same input."""
_MOST_GUESSES = 64


class Setting(NamedTuple):
    """What one search goes by."""

    reference: Trace
    target: Runner
    rtol: float
    advance: Callable[[int], object]


@dataclass(frozen=True, eq=False)
class Step:
    """A layer of the target, or a loose weight, with the option that it has now.

    Attributes:
        is_verified: Whether the layer gave an output that the reference had too.
    """

    trials: Trials
    option: Option
    rank: int
    is_verified: bool

    @property
    def has_matrix(self) -> bool:
        return len(self.trials.lengths) > 1 and bool(self.option.calls)

    @property
    def had_rivals(self) -> bool:
        """Whether other weights of the reference might have passed as well."""
        is_fused = any(x.part or x.sources[1:] for x in self.option.ports.values())
        return is_fused or len({x.place for x in self.trials.siblings}) > 1


class Trials:
    """The options of one layer that have passed so far. More are tried when they are asked for.

    Attributes:
        siblings: The calls of the reference that saw the same input.
        lengths: The dimensions of the largest slot, but for those of length 1.
    """

    def __init__(
        self, setting: Setting, slots: Sequence[Slot], earlier: Sequence[Step], call: Call | None
    ) -> None:
        self._setting, self._earlier = setting, earlier
        self.name = call.place.name if call else slots[0].path
        self.place = call.place if call else None
        self.inputs = call.inputs if call else []
        self.output_size = 0
        taken: dict[Slot, list[Port]] = {}
        habits: set[Hashable] = set()
        for step in earlier:
            habits.update(step.option.habits(step.trials.name))
            for port in step.option.ports.values():
                for source in port.sources:
                    taken.setdefault(source, []).append(port)
        self._options = Options((setting.reference.runner, setting.target), slots, taken, habits)
        self.slots, self.lengths = self._options.slots, self._options.lengths
        self.siblings = [x for x in self._like_sized() if self.shares_input(x.inputs)]
        self._ranked = self._options.ranked(self.name, self.siblings)
        self._passed, self._failed = list[Option](), list[Option]()
        self._usual, self._unusual = self._usual_options(), self._unusual_options()
        self._strangers, self._count = self._stranger_options(), 0

    def shares_input(self, inputs: Sequence[Values]) -> bool:
        return any(x.sorted_error(y) <= self._setting.rtol for x in self.inputs for y in inputs)

    def _like_sized(self) -> Iterator[Seen]:
        """The basic layers, and any other that is as a whole what the target's layer is."""
        reference, target = self._setting.reference, self._setting.target
        sizes = target.sizes(self.slots)
        yield from reference.basic
        for call in (x for x in reference.calls if not x.is_basic and len(x.slots) == len(sizes)):
            if sizes[1:] and sizes == reference.runner.sizes(call.slots):
                yield replace(call, own=call.slots)

    def _from(self, calls: Sequence[Seen], form: Form) -> Iterator[Option]:
        for group, cut in self._options.groups(self.name, calls, any_input=calls is self._ranked):
            yield from self._options.of(group, form, cut=cut)

    def _likely_forms(self) -> list[Form]:
        """The form that this role had last, or that of a query while its key has not got it."""
        role = role_of(self.name)
        forms = [x.option.form for x in self._earlier if role_of(x.trials.name) == role][-1:]
        beside = [x.option.form for x in self._earlier[-4:] if self.shares_input(x.trials.inputs)]
        unusual = [x for x in beside if x != PLAIN]
        return [*dict.fromkeys([*forms, *(unusual if len(unusual) == 1 else ()), PLAIN])]

    def _usual_options(self) -> Iterator[Option]:
        for form in self._likely_forms():
            yield from self._from(self._ranked, form)

    def _unusual_options(self) -> Iterator[Option]:
        olds = [self._setting.reference.runner.weight(y) for x in self._ranked for y in x.own]
        if math.prod(self.lengths) not in (x.size for x in olds):
            kinds = [layouts.cut_by_head, layouts.rotary, layouts.cut_by_rotary_head]
        elif not self._passed:
            kinds = [layouts.rotary, layouts.flattened, layouts.parts_by_head]
        else:
            kinds = (
                [layouts.rotary] if self.siblings[1:] else [layouts.parts_by_head, layouts.rotary]
            )
        lengths = {*self.lengths, *(n for x in olds for n in x.shape)}
        likely = self._likely_forms()
        heads = self._setting.reference.runner.heads | self._setting.target.heads
        for form in layouts.forms_of(kinds, lengths, heads):
            yield from () if form in likely else self._from(self._ranked, form)

    def _stranger_options(self) -> Iterator[Option]:
        """Options from the first unused weights that fit, and then the slots' own values."""
        others = (x for x in self._setting.reference.calls if x.own and x not in self.siblings)
        calls = [*{x.place: x for x in others}.values()]
        fitting = (x for x in calls if not x.is_basic and any(self._options.of((x,), PLAIN)))
        loose = self._options.ranked(self.name, [*itertools.islice(fitting, _MOST_STRANGERS)])
        tests = self._options.fits, self._options.may_be_fused
        basic = [x for x in calls if x.is_basic]
        near = {x for test in tests for x in itertools.islice(filter(test, basic), _MOST_STRANGERS)}
        yield from self._from(loose, PLAIN)
        yield from self._from([x for x in basic if x in near], PLAIN)
        yield from self._options.of((), PLAIN)

    def step(self, rank: int, call: Call | None, *, widely: bool = False) -> Step | None:
        """The option of this rank. If none passes, the first that were tried are guesses.

        Args:
            call: The layer, about to run. A loose weight has none, so it has only guesses.
            widely: Also try other orders of the layer's outputs, which only later layers can tell.
        """
        self._try(self._usual, rank, call)
        if widely or not (self._passed or self._is_in_order()):
            self._try(self._unusual, rank, call, keep=False)
        if not self._passed:
            self._try(self._strangers, rank, call)
        if self._passed:
            return Step(self, self._passed[rank], rank, True) if self._passed[rank:] else None
        return Step(self, self._failed[rank], rank, False) if self._failed[rank:] else None

    def _is_in_order(self) -> bool:
        """Whether the input is a sibling's element by element, so that no swap is needed for it."""
        pairs = ((x, y) for x in self.inputs for call in self.siblings for y in call.inputs)
        return not self.siblings or any(x.error(y) < np.inf for x, y in pairs)

    def _try(
        self, options: Iterator[Option], rank: int, call: Call | None, *, keep: bool = True
    ) -> None:
        while len(self._passed) <= rank and self._count < MOST_TRIALS:
            if (option := next(options, None)) is None:
                return
            self._count += 1
            error = np.inf if call is None else self._error(option, call)
            if error <= self._setting.rtol:
                self._passed.append(option)
            elif keep and (len(self._failed) < _MOST_GUESSES or not option.calls):
                self._failed.append(replace(option))  # a copy, without the weights in memory

    def _error(self, option: Option, call: Call) -> float:
        """A bias that only the target has is tried as it is, and as zero."""
        extra = [slot for slot, x in option.ports.items() if option.calls and not x.sources]
        zeros = {slot: np.zeros_like(option.weights[slot]) for slot in extra}
        expected, errors = [*self._expected(option), *self._setting.reference.arrays], [np.inf]
        for weights in (option.weights, option.weights | zeros)[: 1 + bool(extra)]:
            self._setting.advance(1)
            for output in call.outputs(call.run(weights))[:1]:
                self.output_size = output.size
                # Zeros prove nothing, as at the first step of a recurrent layer. Nor does the
                # input, which a residual block gives back if a matrix of it is zero.
                if output.array.any() and all(map(output.sorted_error, self.inputs)):
                    errors += map(output.sorted_error, expected)
        return min(errors)

    def _expected(self, option: Option) -> Iterator[Values]:
        """What the reference gave for fused layers: outputs that are joined, or a part of one."""
        outputs, port = (
            [y for x in option.calls for y in x.outputs[:1]],
            option.ports[self.slots[0]],
        )
        if outputs[1:]:
            yield Values.joined(outputs)
        elif outputs and port.part:
            source = self._setting.reference.runner.weight(port.sources[0])
            axis = next(n for n, axes in enumerate(port.layout.before) if PART in axes)
            whole, count = outputs[0].array, source.size // port.layout.unit
            for n in (n for n, length in enumerate(whole.shape) if length == source.shape[axis]):
                stride = port.layout.stride(port.layout.before[axis : axis + 1])
                parts = whole.reshape(-1, count, stride * math.prod(whole.shape[n + 1 :]))
                yield Values(parts[:, port.part.start : port.part.stop])
