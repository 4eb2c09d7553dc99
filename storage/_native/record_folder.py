"""The folder of a store's records. Files are only added to it, so their writers need no lock."""

from __future__ import annotations

import re
import secrets
from typing import NamedTuple

from .._places.protocol import Writable
from .lineage import CLOCK

FOLDER = "records"
_MOST_BYTES = 1 << 30
_NAME = re.compile(
    r"([0-9]{8}|[1-9][0-9]{8,17})-([0-9a-f]{16})[0-9a-f]{4}\.(stats|metrics|resumed)"
)


class RecordEntry(NamedTuple):
    """One file. A mark hides the records of higher steps that are not later than its stamp."""

    step: int
    stamp: int
    key: str
    is_mark: bool


class Cut(NamedTuple):
    """The records that are both of a higher step and written later than this."""

    step: int
    stamp: int

    def takes(self, entry: RecordEntry) -> bool:
        return entry.step > self.step and entry.stamp > self.stamp


def visible(entries: list[RecordEntry]) -> list[RecordEntry]:
    """Of sorted entries, the records that no mark hides."""
    found = []
    floor = latest_mark = step = -1
    for entry in entries:
        if entry.step > step:
            floor, step = latest_mark, entry.step
        if entry.is_mark:
            latest_mark = max(latest_mark, entry.stamp)
        elif entry.stamp > floor:
            found.append(entry)
    return found


class RecordFolder:
    """A step may have several files. Of two that have one path or metric, the later counts."""

    def __init__(self, place: Writable) -> None:
        self.place = place

    def entries(self) -> list[RecordEntry]:
        """Its files, by step and then in the order of their writing."""
        found = filter(None, map(_NAME.fullmatch, self.place.child(FOLDER).names()))
        return sorted(
            RecordEntry(int(x[1]), int(x[2], 16), f"{FOLDER}/{x[0]}", x[3] == "resumed")
            for x in found
        )

    def _publish(self, step: int, stamp: int, suffix: str, data: bytes) -> str:
        key = f"{FOLDER}/{step:08d}-{stamp:016x}{secrets.token_hex(2)}.{suffix}"
        self.place.publish(key, data)
        return key

    def add(self, step: int, data: bytes, *, has_statistics: bool) -> None:
        self._publish(step, CLOCK.after(), "stats" if has_statistics else "metrics", data)

    def add_again(self, entry: RecordEntry) -> None:
        """Copy a record, so that no mark that is there hides the copy."""
        data = bytes(self.place.read(entry.key, _MOST_BYTES))
        self.add(entry.step, data, has_statistics=entry.key.endswith(".stats"))

    def set_aside(self, step: int, stamp: int) -> str:
        """Hide the records of later steps that are older than `stamp`. Gives the file that does."""
        return self._publish(step, stamp, "resumed", b"")

    def delete(self, cut: Cut) -> None:
        entries = self.entries()
        last = max((x.step for x in entries if not x.is_mark and not cut.takes(x)), default=-1)
        gone = [x for x in entries if cut.takes(x) and not (x.is_mark and x.step < last)]
        # From the last, so that a mark outlasts what it hides.
        self.place.remove(*(x.key for x in reversed(gone)))
