"""The folder of a store's records. Files are only added to it, so their writers need no lock."""

from __future__ import annotations

import re
import secrets
import threading
import time
from typing import NamedTuple

from .._places.protocol import Writable

FOLDER = "records"
_NAME = re.compile(
    r"([0-9]{8}|[1-9][0-9]{8,17})-([0-9a-f]{16})[0-9a-f]{4}\.(stats|metrics|resumed)"
)


class _Entry(NamedTuple):
    step: int
    stamp: int
    key: str
    is_mark: bool


class _Clock:
    """Nanoseconds that never repeat or go back, as the system's may."""

    def __init__(self) -> None:
        self._last, self._lock = 0, threading.RLock()

    def after(self, stamp: int) -> int:
        with self._lock:
            self._last = max(time.time_ns(), self._last + 1, stamp + 1)
            return self._last


_CLOCK = _Clock()


class RecordFolder:
    """A step may have several files. Of two that have one path or metric, the later counts."""

    def __init__(self, place: Writable) -> None:
        self.place = place

    def _entries(self) -> list[_Entry]:
        found = filter(None, map(_NAME.fullmatch, self.place.child(FOLDER).names()))
        return sorted(
            _Entry(int(x[1]), int(x[2], 16), f"{FOLDER}/{x[0]}", x[3] == "resumed") for x in found
        )

    def keys(self, last: int | None = None) -> dict[int, list[str]]:
        """Each step's files in the order of their writing, without those that a mark sets aside."""
        entries, found = self._entries(), dict[int, list[str]]()
        floor = latest_mark = step = -1
        for entry in entries:
            if entry.step > step:
                floor, step = latest_mark, entry.step
            if entry.is_mark:
                latest_mark = max(latest_mark, entry.stamp)
            elif entry.stamp > floor and (last is None or step <= last):
                found.setdefault(step, []).append(entry.key)
        return found

    def last_stamp(self) -> int:
        """A time after all files that are there. Those that this process adds will be later."""
        return _CLOCK.after(max((x.stamp for x in self._entries()), default=0))

    def _publish(self, step: int, stamp: int, suffix: str, data: bytes) -> str:
        key = f"{FOLDER}/{step:08d}-{stamp:016x}{secrets.token_hex(2)}.{suffix}"
        self.place.publish(key, data)
        return key

    def add(self, step: int, data: bytes, *, has_statistics: bool) -> None:
        self._publish(step, _CLOCK.after(0), "stats" if has_statistics else "metrics", data)

    def set_aside(self, step: int, stamp: int) -> str:
        """Hide the records of later steps that are older than `stamp`. Gives the file that does."""
        return self._publish(step, stamp, "resumed", b"")

    def delete_after(self, step: int) -> None:
        # From the last, so that a mark outlasts what it hides.
        self.place.remove(*(x.key for x in reversed(self._entries()) if x.step > step))
