"""Where each weight of the target is first felt, as a run with NaN in that weight shows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import numpy as np

from .._training.jax_layers import Place
from ..core._analysis.repeated_layers import role_of
from .runner import Call, Slot, Stop
from .step import Step
from .trace import Trace
from .values import Values

END = Place("", -1)
_MOST_OPEN = 16
"""Steps further back than this count as confirmed."""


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
        self._sums = {x.place: _sum(x.inputs) for x in trace.basic[::-1]}
        self._sums[END] = _sum(trace.outputs.values())
        self.due: dict[Place, list[Slot]] = {}
        self._judges: dict[Slot, Place | None] = {}
        inside = {self.tied(slot) for x in trace.basic for slot in x.slots}
        owned = dict.fromkeys(self.tied(slot) for x in trace.calls for slot in x.own)
        self._note_due([x for x in owned if x not in inside])

    def tied(self, slot: Slot) -> Slot:
        return slot._replace(path=self._target.ties[slot.path])

    def is_basic(self, call: Call) -> bool:
        return role_of(call.place.name) in self._basic

    def _note_due(self, loose: list[Slot]) -> None:
        place = self._first_use(loose, of_matrix=False) if loose else None
        if place and len(loose) == 1:
            self.due.setdefault(place, []).extend(loose)
        elif place:
            self._note_due(loose[: len(loose) // 2])
            self._note_due(loose[len(loose) // 2 :])

    def open_steps(self, steps: Sequence[Step]) -> list[Step]:
        """The steps whose output no later matrix has taken as its input, and so confirmed.

        A norm confirms nothing, since that of a query may also pass for that of a key.
        """
        filled = {x.trials.place for x in steps if x.option.calls}
        found = [x for x in steps[-_MOST_OPEN:] if x.has_matrix or not x.is_verified]
        for slot in (x.trials.slots[0] for x in found):
            if slot not in self._judges:
                self._judges[slot] = self._first_use([slot], of_matrix=True) or END
        return [x for x in found if self._judges[x.trials.slots[0]] not in filled]

    def _first_use(self, slots: Collection[Slot], *, of_matrix: bool) -> Place | None:
        """The first basic layer whose input depends on these slots when it is first called."""
        reached, called = [], set[Place]()

        def around(call: Call) -> object:
            has_matrix = any(self._target.weight(x).squeeze().ndim > 1 for x in call.slots)
            if self.is_basic(call) and call.place not in called and (has_matrix or not of_matrix):
                called.add(call.place)
                if self._has_moved(call.place, call.inputs):
                    reached.append(call.place)
                    raise Stop
            return call.run({})

        self._target.load({x: np.full_like(self._target.weight(x), np.nan) for x in slots})
        with suppress(Stop):
            if self._has_moved(END, self._target.run(around).values()):
                reached.append(END)
        return reached[0] if reached else None

    def _has_moved(self, place: Place, found: Iterable[Values]) -> bool:
        """PyTorch's fused attention turns NaN into zeros, so any other change counts too."""
        total = _sum(found)
        return not math.isclose(total, self._sums.get(place, total), rel_tol=1e-5)


def _sum(found: Iterable[Values]) -> float:
    return sum(float(abs(x.array).sum(dtype=np.float64)) for x in found)


def have_heads(steps: Sequence[Step], size: int) -> bool:
    """Whether these layers' outputs are mixed, or cut up, on the way to an input of this size.

    Then the order of their values may matter.
    """
    found = [x for x in steps if x.has_matrix and any(y.is_float for y in x.trials.inputs)]
    return len(found) > 1 or any(x.trials.output_size > size > 0 for x in found)
