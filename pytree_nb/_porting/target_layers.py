"""When the target needs each of its weights."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from .._training.jax_layers import Place
from ..core._analysis.repeated_layers import role_of
from .runner import Call, Slot, Stop
from .trace import Trace

END = Place("", -1)


class TargetLayers:
    """Which layers can be filled as they are called, and which weights must be there before.

    A loose weight, such as a class token, is used outside any basic layer.

    Attributes:
        due: The loose weights that the input of each basic layer, or the `END`, first depends on.
    """

    def __init__(self, trace: Trace) -> None:
        self._target = trace.runner
        # By role, since other weights may send the example to other experts.
        self._basic = {role_of(x.place.name) for x in trace.basic}
        self.due: dict[Place, list[Slot]] = {}
        inside = {self.tied(slot) for x in trace.basic for slot in x.slots}
        owned = dict.fromkeys(self.tied(slot) for x in trace.calls for slot in x.own)
        if loose := [x for x in owned if x not in inside]:
            self._note_first_use(loose)

    def tied(self, slot: Slot) -> Slot:
        return slot._replace(path=self._target.ties[slot.path])

    def is_basic(self, call: Call) -> bool:
        return role_of(call.place.name) in self._basic

    def _note_first_use(self, loose: list[Slot]) -> None:
        """Fill the weights with NaN, and see where it first arrives."""
        reached = []

        def around(call: Call) -> object:
            result = call.run({})
            if self.is_basic(call) and any(np.isnan(x.array).any() for x in call.inputs):
                reached.append(call.place)
                raise Stop
            return result

        self._target.load({x: np.full_like(self._target.weight(x), np.nan) for x in loose})
        with suppress(Stop):
            if any(np.isnan(x.array).any() for x in self._target.run(around).values()):
                reached.append(END)
        if reached and len(loose) == 1:
            self.due.setdefault(reached[0], []).extend(loose)
        elif reached:
            self._note_first_use(loose[: len(loose) // 2])
            self._note_first_use(loose[len(loose) // 2 :])
