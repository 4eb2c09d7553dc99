"""A monitor for Hugging Face's Trainer."""

from __future__ import annotations

import os
from typing import Any

from transformers import TrainerCallback

from .._training.monitor import CallbackBase
from ..core._state.selector import Where
from ..storage._store import Store

__all__ = ["MonitorCallback"]


class MonitorCallback(TrainerCallback):  # type: ignore[misc]
    """Runs `pt.monitor` with the Trainer's own step numbers, and records what the Trainer logs.

    The options are those of `pt.monitor`.
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        *,
        every: int = 50,
        where: Where = None,
        activations: bool = False,
    ) -> None:
        self._base = CallbackBase(store, every, where, activations)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._base.begin(given["model"], given["optimizer"], state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._base.follow(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._base.log(state.global_step, given.get("logs") or {})

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._base.flush(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._base.end()
