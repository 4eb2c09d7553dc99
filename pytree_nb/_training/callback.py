"""What all trainers' callbacks do: run a monitor by the trainer's own step numbers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Real

from ..core._arrays.torch_adapter import is_tensor
from ..storage._store import Store
from .context import MonitorContext, MonitorOptions
from .monitor import Monitor, can_follow, context_for, optimizers_in


class CallbackBase:
    """A monitor for each training. If its optimizer cannot be followed, only weights are seen."""

    def __init__(self, store: Store | str | os.PathLike[str], options: MonitorOptions) -> None:
        self._store, self._options = store, options
        self._context: MonitorContext | None = None
        self._monitor: Monitor | None = None

    def begin(self, model: object, given: object, step: int, *, has_batches: bool = False) -> None:
        """Start a training. With `has_batches`, the caller will pass each to `see_batch`."""
        self.end(is_complete=False)  # a training that was interrupted has not called it
        self._context = context = context_for(model, self._store, self._options, step)
        if can_follow(optimizers := optimizers_in(given), model):
            self._monitor = Monitor(context, optimizers)
            self._view = self._monitor._optimizer_hooks[0].inspector.view
            self._view.has_trainer_batches = has_batches
        else:
            context.journal.count(step)
            context.warn_once(
                "The optimizer holds none of the model's own parameters, as under DeepSpeed. So "
                "the monitor records only weights, buffers and metrics, and looks for no faults."
            )

    def follow(self, step: int) -> None:
        """Adopt the trainer's count, which includes the steps that a `GradScaler` skips."""
        if self._monitor:
            self._monitor._follow(step)

    def see_batch(self, batch: object) -> None:
        if self._monitor and self._view.on_batch:
            self._view.on_batch(batch)

    def end_step(self, step: int) -> None:
        """Record the weights after a step, unless the optimizer's hooks do that."""
        if (context := self._context) and not self._monitor:
            with context.guarded():
                context.journal.count(step)
                if not step % context.every:
                    context.record_weights(step)

    def log(self, step: int, values: Mapping[str, object]) -> None:
        """Log the numbers among `values`. Trainers also log text and arrays."""
        numbers = {
            name: x
            for name, x in values.items()
            if isinstance(x, Real) or (is_tensor(x) and x.numel() == 1)
        }
        if self._context and numbers:
            self._context.log(step, numbers, is_taken=True)

    def flush(self, step: int) -> None:
        """Write the pending metrics at a checkpoint, so that a run resumed there lacks none."""
        if self._context:
            with self._context.guarded():
                self._context.journal.flush(step)

    def end(self, *, is_complete: bool = True) -> None:
        context, monitor, self._context, self._monitor = self._context, self._monitor, None, None
        if monitor:
            monitor._close(is_complete=is_complete)
        elif context:
            with context.guarded():
                context.journal.close(context.journal.step)
