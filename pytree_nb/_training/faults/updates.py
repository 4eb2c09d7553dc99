"""Checks that the steps do move the parameters."""

from __future__ import annotations

import re
import sys
from typing import Any

from ...core._analysis.check import Fault
from ...core._runtime.text import format_number
from ..samples import is_plain, sample
from .view import STEPS, Check, Rate, View

_SCHEDULED_ZEROS = 10
"""The steps for which a scheduler may hold the learning rate at zero."""

_KEEPS_SMALL_UPDATES = re.compile("kahan|compensat|stochastic|master", re.IGNORECASE)


def zero_rate(view: View) -> Check:
    from_the_start: dict[Rate, Fault | None] = {}
    while True:
        for rate in [x for x in from_the_start if x.value]:  # it was a warm-up after all
            view.reporter.withdraw(from_the_start.pop(rate))
        for rate, group in zip(view.rates, view.optimizer.param_groups, strict=False):
            if rate.zeros and rate.zeros == (
                _SCHEDULED_ZEROS if group.get("initial_lr") else STEPS
            ):
                own = view.trained().items()
                names = [
                    k for k, x in own if x.grad is not None and view.held[id(x)].zeros >= STEPS
                ]
                seen = f"it has gradients, and its learning rate has been 0 for {rate.zeros} steps"
                found = view.report("not_updated", seen, view.step - rate.zeros + 1, names)
                from_the_start |= {} if rate.highest else {rate: found}
        yield


def _keeps_small_updates(optimizer: Any) -> bool:
    """Whether the optimizer says that it adds up, or rounds at random, what a dtype would lose."""
    state = next(iter(optimizer.state.values()), None)
    settings = vars(optimizer) | optimizer.defaults | (state if isinstance(state, dict) else {})
    return any(
        _KEEPS_SMALL_UPDATES.search(str(name)) and x is not None and x is not False
        for name, x in settings.items()
    )


class _Trial:
    """Follows a sample of one parameter's values, to see whether those with a gradient move.

    Attributes:
        steps: The steps in a row that it has seen at the full learning rate.
    """

    def __init__(self, parameter: Any, rate: Rate) -> None:
        self.parameter, self.rate, self.steps = parameter, rate, 0
        self.is_narrow = parameter.element_size() < 4
        self._first = sample(parameter).double()
        self._pushed = self._moved = self._first.new_zeros(self._first.shape).bool()

    def see_gradient(self) -> None:
        self.steps = self.steps + 1 if self.rate.is_full else 0
        if is_plain(gradient := self.parameter.grad):
            # In float32 a gradient may be too small to matter, as that of a key's bias is.
            spacing = 0 if self.is_narrow else sys.modules["torch"].finfo(self.parameter.dtype).eps
            push = sample(gradient).double().abs() * max(self.rate.value or 0, 1e-4)
            # A zero can take any update. If it stays, it is pruned.
            is_pushed = (push > 4 * spacing * self._first.abs()) & (self._first != 0)
            self._pushed = self._pushed | is_pushed

    def see_values(self) -> None:
        self._moved = self._moved | (sample(self.parameter).double() != self._first)

    @property
    def has_moved(self) -> bool:
        return bool(self._moved.any())

    @property
    def share(self) -> float | None:
        """The share that has moved of the values that had a gradient, if any had one."""
        return float(self._moved[self._pushed].double().mean()) if self._pushed.any() else None

    @property
    def is_stuck(self) -> bool:
        return (share := self.share) is not None and share < (0.5 if self.is_narrow else 0.1)


def _report_stuck(view: View, stuck: dict[str, _Trial], step: int) -> None:
    if not any(x.is_narrow or x.has_moved for x in stuck.values()):
        view.report(
            "not_updated", f"it has gradients, and {STEPS} steps left it as it was", step, stuck
        )
    elif not _keeps_small_updates(view.optimizer):
        first = next(iter(stuck.values()))
        share = 1 - sum(x.share or 0 for x in stuck.values()) / len(stuck)
        dtype = str(first.parameter.dtype).removeprefix("torch.")
        seen = (
            f"in {dtype}, {share:.0%} of its values did not move in {STEPS} steps at the learning "
            f"rate {format_number(first.rate.value)}"
        )
        view.report("rounded_away", seen, step, stuck)


def unmoved(view: View) -> Check:
    """Follows each parameter until it is seen to move. None is blamed during warm-up or decay."""
    settled: set[tuple[str, object]] = set()
    while True:
        trials = {
            name: _Trial(x, view.held[id(x)])
            for name, x in view.trained().items()
            if (name, x.dtype) not in settled and is_plain(x) and is_plain(x.grad)
        }
        until = view.step + STEPS
        while trials and (view.step < until or any(0 < x.steps < STEPS for x in trials.values())):
            for trial in trials.values():
                trial.see_gradient()
            yield
            for name, trial in list(trials.items()):
                trial.see_values()
                if trial.has_moved and not trial.is_stuck:
                    settled.add((name, trials.pop(name).parameter.dtype))
        if stuck := {k: x for k, x in trials.items() if x.steps >= STEPS and x.is_stuck}:
            settled.update((name, x.parameter.dtype) for name, x in stuck.items())
            _report_stuck(view, stuck, until - STEPS)
        yield from view.next_survey()
