"""One run of the target, in which each layer is filled as it comes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._training.jax_layers import Place
from ..core._arrays.spec import Array
from .options import Port
from .runner import Call, Slot, Stop, Weights
from .step import Setting, Step, Trials
from .target_layers import END, TargetLayers
from .trace import paired_outputs
from .values import agrees


@dataclass
class Attempt:
    """The steps of one run of the target, as far as it agreed with the reference.

    Attributes:
        stuck_size: The size of the input that the reference never had, or 0.
    """

    steps: list[Step]
    agrees: bool = False
    stuck_size: int = 0

    @property
    def score(self) -> int:
        return sum(x.is_verified for x in self.steps)

    @property
    def ports(self) -> dict[Slot, Port]:
        return {slot: x for step in self.steps for slot, x in step.option.ports.items()}

    @property
    def weights(self) -> dict[Slot, Array]:
        return {slot: x for step in self.steps for slot, x in step.option.weights.items()}


class Change(NamedTuple):
    """Another option for one step."""

    trials: Trials
    rank: int
    widely: bool


class Filling:
    """Makes an attempt from some steps, a change to the next, and the first option of the rest."""

    def __init__(
        self, setting: Setting, layers: TargetLayers, steps: Sequence[Step], change: Change | None
    ) -> None:
        self._setting, self._layers, self._change = setting, layers, change
        self._attempt, self._again = Attempt([]), True
        self._weights: dict[Slot, Array] = {}
        self._loose: dict[Slot, Array] = {}
        self._wholes: set[Place | None] = set()
        for step in steps:
            self._take(step)

    def run(self, borrowed: Weights) -> Attempt | None:
        """None if the change has no such option. `borrowed` is for use outside a weight's layer."""
        target, reference = self._setting.target, self._setting.reference
        while self._again:  # a loose weight has to be in place from the start
            self._again = False
            self._setting.advance(1)
            target.load({**borrowed, **self._loose})
            with suppress(Stop):
                outputs = target.run(self._around)
                self._fill_loose(END)
                errors = (x.error for x in paired_outputs(outputs, reference.outputs))
                self._attempt.agrees = max(errors, default=np.inf) <= self._setting.rtol
        return None if self._change else self._attempt

    def _step(self, slots: list[Slot], call: Call | None) -> Step | None:
        if self._change and set(self._change.trials.slots) == set(slots):
            trials, rank, widely = self._change
            if (step := trials.step(rank, call, widely=widely)) is None:
                raise Stop
            self._change = None
            return step
        return Trials(self._setting, slots, [*self._attempt.steps], call).step(0, call)

    def _take(self, step: Step) -> None:
        self._attempt.steps.append(step)
        self._weights |= {self._layers.tied(slot): x for slot, x in step.option.weights.items()}
        self._wholes.add(step.trials.place)
        if step.trials.place is None:
            self._loose |= step.option.weights

    def _fill_loose(self, place: Place) -> None:
        for slot in (x for x in self._layers.due.get(place, ()) if x not in self._weights):
            if step := self._step([slot], None):
                self._take(step)
                self._again = True
        if self._again:
            raise Stop

    def _around(self, call: Call) -> object:
        tied = self._layers.tied
        if is_basic := self._layers.is_basic(call):
            self._fill_loose(call.place)
        empty = [*{tied(x): x for x in call.slots if tied(x) not in self._weights}.values()]
        if empty and is_basic:
            self._fill_basic(call, empty)
        elif empty == call.slots and self._is_basic_in_reference(call):
            step = self._step(empty, call)
            if step and step.is_verified:
                self._take(step)
        is_filled = is_basic or call.place in self._wholes
        return call.run({x: self._weights[tied(x)] for x in call.slots} if is_filled else {})

    def _is_basic_in_reference(self, call: Call) -> bool:
        """Whether several layers together have one's weights, as attention by hand may have."""
        reference = self._setting.reference
        alike = [x for x in reference.basic if len(x.slots) == len(call.slots) > 2]
        sizes = self._setting.target.sizes(call.slots) if alike else []
        return any(sizes == reference.runner.sizes(x.slots) for x in alike)

    def _fill_basic(self, call: Call, slots: list[Slot]) -> None:
        step = self._step(slots, call)
        given = next((x for x in call.inputs if x.is_float), None)
        is_known = not given or agrees(given, self._setting.reference.arrays, self._setting.rtol)
        # Padding or a slice may give a layer an input of its own. Then its output has to agree.
        if step and (is_known or (step.is_verified and not step.trials.siblings)):
            return self._take(step)
        self._attempt.stuck_size = given.size if given else 0
        raise Stop
