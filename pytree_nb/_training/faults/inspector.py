"""Running the checks on one optimizer's steps."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ...core._state.torch_parameters import watching_backward
from ..context import MONITORED, MonitorContext
from ..shards import is_distributed
from . import gradients, inputs, layers, updates
from .replicas import Replicas
from .steps import Memory, Stall, clipped_scaled
from .view import Check, View

_MOST_BETWEEN_SURVEYS = 100
_STRANGERS = 10

MakeCheck = Callable[[View], Check]

# Causes come before what may follow from them.
_OF_THE_MODEL: tuple[MakeCheck, ...] = (
    inputs.same_input,
    gradients.not_optimized,
    layers.frozen_drifts,
    layers.broken_buffers,
)
_OF_EACH_OPTIMIZER: tuple[MakeCheck, ...] = (
    layers.dead_units,
    layers.eval_mode,
    gradients.no_gradient,
    gradients.only_zeros,
    clipped_scaled,
    updates.zero_rate,
    updates.unmoved,
)
_AFTER_THE_STEP: tuple[MakeCheck, ...] = (gradients.not_zeroed,)


class Inspector:
    """Looks for faults in one optimizer's steps. The first of a monitor also checks the model.

    `count` gives the number of steps taken so far.
    """

    def __init__(
        self, context: MonitorContext, optimizer: Any, count: Callable[[], int], *, first: bool
    ) -> None:
        self._context, self._optimizer, self._count = context, optimizer, count
        self.view = View(context, optimizer)
        self._before = [*(_OF_THE_MODEL if first else ()), *_OF_EACH_OPTIMIZER]
        self._replicas: Replicas | None = None
        if first and is_distributed():
            self._replicas = replicas = Replicas(self.view, context.journal.run.path)
            self._before.append(replicas.replicas_differ)
        self._running: dict[MakeCheck, Check] = {}
        self._failed: set[MakeCheck] = set()
        self._stall = Stall(context.reporter, count)
        self._memory = Memory(optimizer, context.reporter, lambda: context.journal.is_resumed)
        self._steps, self._surveyed, self._dropped = 0, -_MOST_BETWEEN_SURVEYS, 0
        self._requirements: list[bool] = []
        self._patterns: set[object] = set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        home, uncompiled = (
            sys.modules["torch.optim.optimizer"],
            sys.modules["torch"].compiler.disable,
        )
        with ExitStack() as stack:
            stack.callback(self._stop)
            stack.enter_context(watching_backward(self._optimizer, self._after_backward))
            # These see the steps of every optimizer, since a new one may replace ours.
            stack.enter_context(home.register_optimizer_step_pre_hook(uncompiled(self._before_any)))
            stack.enter_context(home.register_optimizer_step_post_hook(uncompiled(self._after_any)))
            yield

    def _stop(self) -> None:
        for check in self._running.values():
            check.close()

    def _after_backward(self, parameter: Any) -> None:
        context = self._context
        with context.guarded():
            self._stall.see_pass(parameter, has_stepped=context.has_stepped)
        context.tell()

    def _before_any(self, optimizer: Any, *_: object) -> None:
        with self._context.guarded():
            self._memory.before_step(optimizer)

    def _after_any(self, optimizer: Any, *_: object) -> None:
        context = self._context
        with context.guarded():
            if optimizer is self._optimizer or not self._memory.is_covered_by(optimizer):
                return
            context.has_stepped = True
            self._stall.end()
            if optimizer not in MONITORED:
                self._memory.after_other_step(optimizer, self._count)
            if self._memory.strangers == _STRANGERS and optimizer not in MONITORED:
                context.note_gap(
                    f"Another optimizer has trained the model since step {self._count():,}, so "
                    "the monitor records nothing. Make a monitor for that one.",
                    self._count() + 1,
                )
        context.tell()

    def see_gradients(self, step: int, *, is_recorded: bool) -> None:
        view = self.view
        self._steps += 1
        view.step, view.has_settled = step, self._steps > 1
        view.see_rates()
        requirements = [x.requires_grad for x in view.named.values()]
        pattern = self._stall.pattern()
        view.is_survey = (
            is_recorded
            or pattern not in self._patterns
            or self._steps - self._surveyed >= _MOST_BETWEEN_SURVEYS
            or requirements != self._requirements
            or any(x.is_full and not x.was_full for x in view.rates)
            or self._stall.dropped > self._dropped == 0  # a scaler may have skipped a step
        )
        if view.is_survey:
            view.survey()
            self._patterns.add(pattern)
            self._surveyed = self._steps
            self._requirements = [x.requires_grad for x in view.named.values()]
        self._advance(self._before)

    def after_step(self, step: int) -> None:
        self._context.has_stepped, self._dropped = True, self._stall.dropped
        self._stall.end()
        self._memory.after_step(step)
        self._advance(_AFTER_THE_STEP)

    def _advance(self, checks: Sequence[MakeCheck]) -> None:
        if _is_capturing_graph():
            return
        for make in checks:
            if self.view.is_survey and make not in self._running and make not in self._failed:
                self._running[make] = make(self.view)
            if check := self._running.get(make):
                try:
                    next(check)
                except StopIteration:
                    del self._running[make]
                except Exception as error:
                    del self._running[make]
                    self._failed.add(make)
                    self._context.note_gap(
                        f"The monitor's check {make.__name__} failed, and is off from now on. "
                        f"Training goes on. {type(error).__name__}: {error}",
                        self.view.step,
                    )

    def check_last(self) -> None:
        """Make the checks for the end of a training."""
        if not self._context.has_stepped:
            self._stall.report_no_step()
        if self._replicas:
            self._replicas.compare()


def _is_capturing_graph() -> bool:
    """Whether a CUDA graph is being recorded. Reading a value would break that."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())
