"""A store's records as a run of their own, which `STORE/records` names."""

from __future__ import annotations

from dataclasses import replace

from ...core._state.flat import Flat
from ...core._state.rename import with_leaves_moved
from .._errors import CorruptCheckpointError, MissingError
from .._native.record_folder import FOLDER
from .._open.contents import Contents
from .._places.protocol import Readable
from .log import with_records
from .native import NativeRun
from .protocol import Run, StepSummary
from .records import Records


class RecordsRun(Run):
    """Its steps open as trees of arrays that have statistics and no values."""

    title = "records"

    def __init__(self, store: NativeRun) -> None:
        self._store = store
        self._listed: Records | None = None

    @property
    def path(self) -> str:
        return self._store.place.child(FOLDER).path

    def summaries(self) -> list[StepSummary]:
        found = with_records(self._store, [])
        return [replace(x, kind="checkpoint") for x in found if x.kind == "record"]

    def steps(self) -> list[int]:
        self._listed = Records(self._store.files)
        return list(self._listed.with_statistics)

    def _having(self, step: int) -> Records:
        """The last listing, since one for each step would take time by their square."""
        if self._listed is None or step not in self._listed.keys:
            self.steps()
        if self._listed is None or step not in self._listed.keys:
            raise MissingError(f"{self._store} has no record of step {step}.")
        return self._listed

    def step_place(self, step: int) -> Readable:
        return self._store.place.child(self._having(step).keys[step][-1])

    def contents(self, step: int) -> Contents:
        records, place = self._having(step), self.step_place(step)
        arrays, (heads, metrics) = records.arrays(step), records.heads([step])
        if step in records.unread:
            raise CorruptCheckpointError(records.unread[step])
        flat = Flat(arrays)
        moves = zip(flat.paths, arrays, flat.leaves, strict=True)
        root = with_leaves_moved(flat, flat.by_path, moves).root if arrays else {}
        time, numbers = heads[step].time if heads else None, metrics.get(step, {})
        return Contents(
            place, "record", lambda _: root, dict, True, True, time=time, metrics=numbers
        )
