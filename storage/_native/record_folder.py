"""The folder of a store's records: the names of its files, and which of them count."""

from __future__ import annotations

import re
import secrets
from typing import NamedTuple

from .._places.protocol import Writable
from .lineage import CLOCK
from .manifest import checksum

FOLDER = "records"
_MAX_RECORD_BYTES = 1 << 30
_RECORD_FILE = re.compile(
    r"([0-9]{8}|[1-9][0-9]{8,17})-([0-9a-f]{16})[0-9a-f]{4}\.(stats|metrics|resumed|pruned)"
)


class RecordEntry(NamedTuple):
    """One file in the records folder."""

    step: int
    stamp: int
    key: str

    @property
    def is_mark(self) -> bool:
        """Whether training resumed here. That hides the earlier records of higher steps."""
        return self.key.endswith(".resumed")

    @property
    def is_pruned(self) -> bool:
        """Whether it has the metrics of a pruned checkpoint, whose stamp it then has too."""
        return self.key.endswith(".pruned")


class Cut(NamedTuple):
    """Selects the records that are both above `step` and written after `stamp`."""

    step: int
    stamp: int

    def takes(self, entry: RecordEntry) -> bool:
        return entry.step > self.step and entry.stamp > self.stamp


def visible(entries: list[RecordEntry]) -> list[RecordEntry]:
    """The records that no mark hides. `entries` must be sorted."""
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
    """The folder of a store's records. Writers only add files to it, so they need no lock.

    A step may have several files. If two hold the same path or metric, the later one counts.
    """

    def __init__(self, place: Writable) -> None:
        self.place = place

    def entries(self) -> list[RecordEntry]:
        """Its files, by step and then in the order of their writing."""
        found = filter(None, map(_RECORD_FILE.fullmatch, self.place.child(FOLDER).names()))
        return sorted(RecordEntry(int(x[1]), int(x[2], 16), f"{FOLDER}/{x[0]}") for x in found)

    def read(self, entry: RecordEntry) -> bytes:
        return bytes(self.place.read(entry.key, _MAX_RECORD_BYTES))

    def add(self, step: int, data: bytes, *, has_statistics: bool) -> None:
        self.place.publish(record_key(step, "stats" if has_statistics else "metrics"), data)

    def add_again(self, entry: RecordEntry) -> None:
        """Copy a record under a new stamp, so that no existing mark hides the copy."""
        self.add(entry.step, self.read(entry), has_statistics=entry.key.endswith(".stats"))

    def set_aside(self, step: int, stamp: int) -> str:
        """Add a mark that hides later steps' records older than `stamp`. Returns its key."""
        self.place.publish(key := record_key(step, "resumed", stamp), b"")
        return key

    def delete(self, cut: Cut) -> None:
        entries = self.entries()
        last = max((x.step for x in entries if not x.is_mark and not cut.takes(x)), default=-1)
        gone = [x for x in entries if cut.takes(x) and not (x.is_mark and x.step < last)]
        # Last first, so that a mark outlasts what it hides.
        self.place.remove(*(x.key for x in reversed(gone)))


def record_key(step: int, suffix: str, stamp: int | None = None, digits: str = "") -> str:
    stamp = CLOCK.after() if stamp is None else stamp
    return f"{FOLDER}/{step:08d}-{stamp:016x}{digits or secrets.token_hex(2)}.{suffix}"


def pruned_key(step: int, stamp: int, metrics: object) -> str:
    """The file for a pruned checkpoint's metrics. A prune that is repeated writes the same one."""
    return record_key(step, "pruned", stamp, checksum(ascii(metrics).encode())[:4])
