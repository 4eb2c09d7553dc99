"""The steps that a chore changes, and the room that it frees."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from ...core._analysis.table import Column, Record, Table, Tabular
from ...core._runtime.text import format_bytes, listing, plural
from .._places.protocol import Readable

_COLUMNS = (
    Column("step"),
    Column("freed_bytes", format_bytes, header="frees"),
    Column("sent_bytes", format_bytes, header="sent"),
    Column("drops", lambda paths: listing(paths, 5), left=True),
)
_PAST = {"delete": "Deleted", "slim": "Slimmed", "copy": "Copied"}


class AffectedSteps(Tabular, list[int]):
    """The steps that `prune`, `slim` or `copy` has changed, or would change, in rising order.

    It is a list of their numbers, and shows itself as a table.

    Attributes:
        freed_bytes: The room that deleting gives back. A chunk that another step shares gives none.
    """

    __module__ = "pytree_nb"

    def __init__(
        self,
        action: str,
        where: str,
        rows: Sequence[Record],
        notes: Iterable[str] = (),
        carry_out: Callable[[], AffectedSteps] | None = None,
    ) -> None:
        super().__init__(row["step"] for row in rows)
        self._action, self._where, self._rows, self._notes = action, where, rows, [*notes]
        self._carry_out = carry_out
        self.freed_bytes: int = sum(row.get("freed_bytes", 0) for row in rows)

    def apply(self) -> AffectedSteps:
        """Carry out the plan of a dry run. No other step is changed, whatever was saved since."""
        return self._carry_out() if self._carry_out else self

    def _table(self) -> Table:
        done = f"Would {self._action}" if self._carry_out else _PAST[self._action]
        title = f"{done} {plural(len(self), 'step') if self else 'no step'} {self._where}"
        if self and self._action != "copy":
            title += f", which {'frees' if self._carry_out else 'freed'} "
            # A slimmed step's manifest shrinks too, by an amount that only writing it tells.
            title += "at least " if self._action == "slim" else ""
            title += format_bytes(self.freed_bytes)
        return Table(_COLUMNS, self._rows, title, self._notes)


def files_of(step: Readable) -> dict[str, int]:
    """The size of each file of a step, by its key. A step that has just gone has none."""
    with suppress(FileNotFoundError):
        if version := step.version():
            return {"": version.size}
        return {key: version.size for key, version in step.walk() if version}
    return {}


def room_freed(deleted: Iterable[tuple[Readable, Mapping[str, int]]]) -> list[int]:
    """The bytes that deleting these files of each step frees. A linked file counts at the last."""
    found, seen = [], Counter[int]()

    def is_last_link(step: Readable, key: str) -> bool:
        with suppress(FileNotFoundError):
            info = os.lstat(step.child(key).path)
            seen[info.st_ino] += 1
            return info.st_nlink in (1, seen[info.st_ino])
        return False

    for step, files in deleted:
        found.append(sum(n for k, n in files.items() if not step.is_local or is_last_link(step, k)))
    return found
