"""What the callbacks of all trainers do."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Real

from ..core._arrays.torch_adapter import is_tensor
from ..core._state.selector import Where
from ..storage._store import Store
from .monitor import Monitor, monitor


class CallbackBase:
    """A monitor from the start of a training to its end, which goes by the trainer's steps."""

    def __init__(
        self, store: Store | str | os.PathLike[str], every: int, where: Where, activations: bool
    ) -> None:
        self._store, self._every, self._where, self._activations = store, every, where, activations
        self._monitor: Monitor | None = None

    def begin(self, model: object, optimizers: object, step: int) -> None:
        self.end()  # a training that was interrupted has not called it
        self._monitor = monitor(
            model,
            optimizers,
            self._store,
            every=self._every,
            where=self._where,
            activations=self._activations,
            start=step,
        )

    def follow(self, step: int) -> None:
        """A trainer also counts the steps that a `GradScaler` skips."""
        if self._monitor:
            self._monitor._follow(step)

    def log(self, step: int, values: Mapping[str, object]) -> None:
        """Trainers also log text and arrays, which are no metrics."""
        numbers = {
            name: x
            for name, x in values.items()
            if isinstance(x, Real) or (is_tensor(x) and x.numel() == 1)
        }
        if self._monitor and numbers:
            self._monitor._log(step, numbers, is_taken=True)

    def flush(self, step: int) -> None:
        """With a checkpoint, so that a training that resumes there lacks no metric."""
        if self._monitor:
            with self._monitor._scene.guarded():
                self._monitor._scene.journal.flush(step)

    def end(self) -> None:
        if self._monitor:
            self._monitor.close()
        self._monitor = None
