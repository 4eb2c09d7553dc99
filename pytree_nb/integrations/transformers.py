"""A monitor for Hugging Face's Trainer."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Literal

from transformers import TrainerCallback

from .._training.callback import CallbackBase
from .._training.context import MonitorOptions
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
        ignore: str | Iterable[str] = (),
        on_finding: Literal["warn", "raise"] = "warn",
    ) -> None:
        self._base = CallbackBase(
            store, MonitorOptions(every, where, activations, ignore, on_finding)
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._base.begin(given["model"], given["optimizer"], state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._base.follow(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._base.end_step(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._base.log(state.global_step, given.get("logs") or {})

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._base.flush(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._base.end()
