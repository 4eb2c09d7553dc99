"""Checks of the steps themselves: that they are taken, and that each builds on the last."""

from __future__ import annotations

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...core._runtime.text import format_number
from ...core._state.torch_parameters import trained_by
from ..reporter import Reporter
from ..samples import is_plain, local
from .view import STEPS, Check, View, instances, nn, number

_LOWEST_SCALE = 2**-6
"""Below this scale, a gradient overflows in float16 only if it is in the millions."""

_FEWEST_FALL = 2**7
"""The factor by which the scale must have fallen with no step taken."""

_MOST_DROPPED = 100
"""How often gradients may be thrown away before the first step, as in an adversarial attack."""

_LOOK_EVERY, _FEWEST_PASSES = 4, 3


class Stall:
    """The backward passes since an optimizer's last step. No hook tells of a step that is skipped.

    Attributes:
        dropped: How often in this time the gradients were thrown away.
    """

    def __init__(self, reporter: Reporter, count: Callable[[], int]) -> None:
        self._reporter, self._count = reporter, count
        self._scalers: list[weakref.ref[Any]] | None = None
        self._gradients: dict[int, weakref.ref[Any]] = {}
        self.end()

    def pattern(self) -> frozenset[tuple[int, bool]]:
        """The watched parameters that got a gradient, and whether into that of the last step."""
        return frozenset(
            (k, k in self._last and self._last[k]() is x()) for k, x in self._gradients.items()
        )

    def end(self) -> None:
        self._passes, self._drops, self.dropped = Counter[int](), Counter[int](), 0
        self._last, self._gradients = self._gradients, {}
        self._scales: dict[int, float] = {}

    def see_pass(self, parameter: Any, *, has_stepped: bool) -> None:
        key = id(parameter)
        self._passes[key] += 1
        if key in self._gradients and self._gradients[key]() is not parameter.grad:
            self._drops[key] += 1
            self.dropped = max(self._drops.values())
        if parameter.grad is not None:
            self._gradients[key] = weakref.ref(parameter.grad)
        if self._passes[key] >= 2 * _LOOK_EVERY and not self._passes[key] % _LOOK_EVERY:
            self._see_scalers()
        if self.dropped == _MOST_DROPPED and not has_stepped:
            self.report_no_step()

    def _see_scalers(self) -> None:
        if self._scalers is None:
            self._scalers = [*map(weakref.ref, instances(sys.modules["torch"].amp.GradScaler))]
        for i, reference in enumerate(self._scalers):
            if (scaler := reference()) is not None:
                first = self._scales.setdefault(i, scale := scaler.get_scale())
                if scale < _LOWEST_SCALE and scale * _FEWEST_FALL < first:
                    fall = f"its scale has fallen to {format_number(scale)}"
                    self._report(f"the scaler skips step after step, and {fall}")

    def report_no_step(self) -> None:
        if (passes := max(self._passes.values(), default=0)) >= _FEWEST_PASSES:
            self._report(
                f"the optimizer has taken no step in {passes:,} backward passes",
                "optimizer.step() is missing, or a scaler skips every step",
            )

    def _report(self, seen: str, cause: str = "") -> None:
        self._reporter.report_whole("steps_skipped", seen, self._count() + 1, cause)


def _gradient_norm(view: View) -> float:
    """The norm of all the optimizer's gradients. A fused optimizer has yet to unscale them."""
    gradients = [local(x.grad) for x in view.trained().values() if is_plain(x.grad)]
    scale = getattr(view.optimizer, "grad_scale", None)
    norm = float(nn().utils.get_total_norm(gradients))
    return norm if scale is None else norm / float(scale)


def clipped_scaled(view: View) -> Check:
    """Gradients that are clipped before they are unscaled all have one tiny norm."""
    step, first = view.step, _gradient_norm(view)
    for _ in range(STEPS if 0 < first < 0.01 else 0):
        yield
        if not math.isclose(_gradient_norm(view), first, rel_tol=0.01):
            break
        if view.step == step + STEPS:
            scales = (x.get_scale() for x in instances(sys.modules["torch"].amp.GradScaler))
            if scale := next((x for x in scales if x >= 256 and 0.01 <= first * x <= 11), None):
                seen = (
                    f"the gradients' norm is {format_number(first)} at each step, which is "
                    f"{first * scale:.2g} divided by the scaler's scale"
                )
                view.reporter.report_whole("clipped_scaled", seen, step)
    while True:
        yield


def is_fresh(optimizer: Any) -> bool:
    """Whether an optimizer has no memory of a step. Plain SGD never has one."""
    state = next(filter(None, optimizer.state.values()), None)
    count = state.get("step") if isinstance(state, dict) else None
    return state is None or number(count) == 0


class Memory:
    """Follows an optimizer's state from step to step, and into any optimizer that replaces it.

    Attributes:
        strangers: The steps in a row that other optimizers have taken on all of its parameters.
    """

    def __init__(self, optimizer: Any, reporter: Reporter, is_resumed: Callable[[], bool]) -> None:
        self._optimizer, self._reporter, self._is_resumed = optimizer, reporter, is_resumed
        self._had_state: bool | None = None
        self._was_fresh, self.strangers, self._step = False, 0, 0
        self._replaced_at: int | None = None
        self._overlaps = weakref.WeakKeyDictionary[Any, tuple[bool, bool]]()

    def _overlap(self, other: Any) -> tuple[bool, bool]:
        """Whether another optimizer has all the parameters of ours, and whether it is its twin."""
        if other not in self._overlaps:
            ours, theirs = ({*map(id, trained_by(x))} for x in (self._optimizer, other))
            is_twin = type(other) is type(self._optimizer) and ours == theirs
            self._overlaps[other] = ours <= theirs, is_twin
        return self._overlaps[other]

    def is_covered_by(self, other: Any) -> bool:
        return self._overlap(other)[0]

    def before_step(self, optimizer: Any) -> None:
        if optimizer is self._optimizer or self._overlap(optimizer)[1]:
            self._was_fresh = is_fresh(optimizer)

    def after_step(self, step: int) -> None:
        has_state, has_gone_back = not is_fresh(self._optimizer), step < self._step
        if self._was_fresh and has_state and not has_gone_back:
            if self._had_state:
                self._report("the optimizer's state was emptied", step)
            elif self._had_state is None and self._is_resumed():
                self._report(f"training goes on from step {step - 1:,} with a new optimizer", step)
        self._had_state, self._step, self.strangers, self._replaced_at = has_state, step, 0, None

    def after_other_step(self, other: Any, count: Callable[[], int]) -> None:
        self.strangers += 1
        if self._overlap(other)[1]:
            if self._was_fresh and self._had_state and self._replaced_at is None:
                self._replaced_at = count() + self.strangers
            self._had_state = not is_fresh(other)
        # Two optimizers may also take turns on the same parameters.
        if self._replaced_at is not None and self.strangers >= _FEWEST_PASSES:
            self._report("a new optimizer, without its state, has replaced it", self._replaced_at)

    def _report(self, seen: str, step: int) -> None:
        self._reporter.report_whole("optimizer_reset", seen, step)
