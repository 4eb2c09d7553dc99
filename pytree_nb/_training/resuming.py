"""The step from which a new monitor counts on."""

from __future__ import annotations

from typing import Any

from ..storage._native.lineage import CLOCK, Lineage
from ..storage._native.manifest import About
from ..storage._native.store_files import RecordEntry, visible
from ..storage._runs.native import NativeRun


def _optimizer_count(optimizer: Any) -> int | None:
    """The steps that an optimizer such as Adam has counted. It may be younger than the model."""
    states = (x for x in optimizer.state.values() if isinstance(x, dict))
    return max((int(x["step"]) for x in states if "step" in x), default=None)


class Past:
    """What a store held when a monitor was made. Another monitor may add to it at any time.

    Attributes:
        recorded: The highest step that has a record, or 0.
        fork: If training went back to an earlier step after the restored one was saved, that step.
        hidden: The records that led from there to the restored step.
        stamp: A time after all of those records, and before any of this monitor's.
    """

    def __init__(self, run: NativeRun) -> None:
        steps, entries = run.steps(), run.files.record_entries()
        self._records, self._restores = visible(entries), run.use.restores
        self._entries, self.hidden = entries, list[RecordEntry]()
        self.fork: int | None = None
        self._was_monitored = run.use.has_monitored
        self.recorded = max((x.step for x in self._records), default=0)
        self.stamp = CLOCK.after(max((x.stamp for x in entries), default=0))
        self._saved = max(steps, default=0)
        if isinstance(about := run.abouts(steps[-1:]).get(self._saved), About):
            self._saved = self._step_of(self._saved, about.lineage)

    def _step_of(self, checkpoint: int, lineage: Lineage) -> int:
        """The optimizer's step at a checkpoint, which may be numbered by its epoch."""
        before = (x.step for x in self._records if x.stamp < lineage.stamp)
        return lineage.monitor_step or max(checkpoint, max(before, default=0))

    def _going_on_from(self, step: int, lineage: Lineage) -> int:
        earlier = [x for x in self._entries if x.stamp < lineage.stamp]
        marks = (x for x in self._entries if x.is_mark and x.stamp >= lineage.stamp)
        self.fork = min((x.step for x in marks if x.step < step), default=None)
        if self.fork is not None:
            self.hidden = [x for x in visible(earlier) if self.fork < x.step <= step]
        return step

    def steps_taken(self, model: Any, optimizer: Any) -> int:
        """It goes back below a record only on a sure sign, since that hides the record."""
        count, unplaced = _optimizer_count(optimizer), []
        own = {id(optimizer), *map(id, model.modules())}
        for restored in reversed(self._restores):
            step = self._step_of(restored.step, restored.lineage)
            holders = [reference() for reference in restored.holders]
            if step == count or any(_holds(holder, model, own) for holder in holders):
                return self._going_on_from(step, restored.lineage)
            if not holders:  # the program may have loaded it by itself
                unplaced.append((step, restored.lineage))
        if unplaced and not self._was_monitored:
            return self._going_on_from(*max(unplaced, key=lambda x: x[0]))
        highest = max(self._saved, self.recorded)
        return count if count and (count == self._saved or count > highest > 0) else highest


def _holds(holder: Any, model: Any, own: set[int]) -> bool:
    """Whether `holder` is the optimizer, the model, one of its layers, or a wrapper around it."""
    return id(holder) in own or any(x is model for x in getattr(holder, "modules", tuple)())
