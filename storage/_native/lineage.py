"""A step's place in its run's history: its attempt, its time and its monitor's step."""

from __future__ import annotations

import re
import secrets
import threading
import time
from typing import Any, NamedTuple


class _Clock:
    """A strictly increasing clock in nanoseconds. The system's may repeat or go back."""

    def __init__(self) -> None:
        self._last, self._lock = 0, threading.RLock()

    def after(self, stamp: int = 0) -> int:
        with self._lock:
            self._last = max(time.time_ns(), self._last + 1, stamp + 1)
            return self._last


CLOCK = _Clock()
"""Stamps steps and records, so that one can tell which was written first."""


def new_attempt() -> str:
    return secrets.token_hex(8)


class Lineage(NamedTuple):
    """Facts about the save that first wrote a step. Overwriting the step keeps them.

    Attributes:
        attempt: A random name that the steps of one attempt share. Steps that were saved
            without one have "".
        stamp: When `save` was called, by `CLOCK`.
        monitor_step: How many steps a monitor had counted, if more than the step's own number,
            as when checkpoints are numbered by epoch.
    """

    attempt: str
    stamp: int
    monitor_step: int | None = None

    def to_json(self) -> dict[str, object]:
        return self._asdict() | {"stamp": f"{self.stamp:016x}"}

    @classmethod
    def from_json(cls, values: Any) -> Lineage:
        attempt, stamp, step = values["attempt"], values["stamp"], values["monitor_step"]
        named = re.fullmatch("[0-9a-f]{0,32}", attempt) and re.fullmatch("[0-7][0-9a-f]{15}", stamp)
        if not named or not (step is None or (type(step) is int and 0 <= step < 10**18)):
            raise ValueError("its lineage is out of range")
        return cls(attempt, int(stamp, 16), step)
