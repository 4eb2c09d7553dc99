"""A monitor's side of its store: the step to count on from, its records, and pending metrics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..core._analysis.check import Fault
from ..core._analysis.measures import Measure
from ..core._arrays.dispatch import library_of
from ..core._arrays.torch_adapter import is_tensor
from ..core._warnings import warn
from ..storage._errors import CheckpointError, explained
from ..storage._native.inspection import Inspection
from ..storage._native.lineage import CLOCK, Lineage
from ..storage._native.manifest import About
from ..storage._native.record_folder import RecordEntry, visible
from ..storage._runs.arguments import checked_metrics
from ..storage._runs.native import NativeRun
from ..storage._runs.record_step import add_record, create
from ..storage._save.claims import claim
from .shards import is_distributed, is_first_process

_MONITOR = "the monitor"


class Journal:
    """Writes one monitor's records.

    Attributes:
        step: The last step that its monitor has counted.
        is_writer: Whether this process writes to the store. None until its first record.
        inspection: What each record is to say, if its monitor looks for faults.
        has_statistics: Whether it has written any.
        is_resumed: Whether training surely goes on from earlier steps.
        followers: Each sets the count of one optimizer's hooks.
    """

    def __init__(self, run: NativeRun, model: Any, start: int | None) -> None:
        run.wait()
        self.run, self._model, self._start, self._past = run, model, start, _EarlierTraining(run)
        self.step: int | None = None
        self.inspection: Inspection | None = None
        self.is_resumed, self.has_statistics = bool(start), False
        self._pending: dict[int, dict[str, object]] = {}
        self._written: int | None = None
        self._is_closed, self._has_hidden = False, False
        self._own, self._suffix = (-1, set[str]()), ""
        self.followers: list[Callable[[int], object]] = []
        run.use.monitors.add(self)
        self.is_writer: bool | None = None
        if is_distributed() and is_first_process():
            # Rank 0 claims first: the others try only after a step, which needs rank 0 too.
            with suppress(CheckpointError):  # the first record will tell
                self._claim_store()

    def _claim_store(self) -> bool:
        """Whether this process is the one that writes to the store. Rank 0 is, if it shares it."""
        if self.is_writer is None:
            create(self.run)
            self.is_writer = claim(self.run.place, [_MONITOR]) is None
        return self.is_writer

    def start(self, optimizer: Any) -> int:
        """The steps taken so far. Call it late, when the optimizer's state is surely loaded."""
        if self._start is None and (loop_step := self.run.use.loop_step):
            self._start, self._has_hidden = loop_step(), True  # the loop has hidden what it must
            self.is_resumed = bool(self._start)
        if self._start is None:
            self._start = self._past.steps_taken(self._model, optimizer)
            self.is_resumed = self._past.is_restored and bool(self._start)
        return self._start

    def count(self, step: int) -> None:
        use = self.run.use
        self.step, use.monitor_step, use.has_monitored = step, step, True

    def restart(self, step: int) -> None:
        """Count on from the step at which a training loop goes on."""
        self._pending = {n: x for n, x in self._pending.items() if n <= step}
        self._start, self._has_hidden, self._own = step, True, (-1, set())
        self.is_resumed = bool(step)
        for follow in self.followers:
            follow(step)

    def note(self, step: int, metrics: Mapping[str, object]) -> None:
        """Queue metrics. A tensor is read only when it is written, to avoid a device sync."""
        own = {name: _kept(name, x) for name, x in metrics.items()}
        self._pending.setdefault(step, {}).update(own)

    def pending(self, step: int) -> dict[str, float]:
        """The metrics of a step that are not written yet."""
        return checked_metrics(self._pending.get(step))

    def add_faults(self, faults: Sequence[Fault], withdrawn: Sequence[Fault]) -> None:
        """Write faults at once, with the step that has been reached."""
        if self.inspection is not None and self._claim_store():
            said = self._hide_abandoned()
            step = max([self.step or 0, *(x.step or 0 for x in (*faults, *withdrawn))])
            news = self.inspection._replace(faults=faults, withdrawn=withdrawn)
            add_record(self.run, step, {}, {}, inspection=news)
            if said:
                warn(said)

    def had_trained(self) -> bool:
        """Whether the training that this one goes on from took a step in training mode."""
        found = self.run.records().last_inspection() if self.is_resumed else None
        return found is not None and found.was_training

    def write(self, step: int, leaves: Mapping[str, Measure]) -> None:
        said = ""
        if self._claim_store():
            said = self._hide_abandoned()
            due = {n: checked_metrics(x) for n, x in self._pending.items() if n <= step}
            self.has_statistics |= bool(leaves)
            suffix = self._suffix_for(step, leaves)
            figures = {path + suffix: x.final() for path, x in leaves.items()}
            add_record(
                self.run,
                step,
                figures,
                due,
                by_monitor=True,
                inspection=self.inspection,
            )
        self._pending = {n: x for n, x in self._pending.items() if n > step}
        self._written, self.run.use.restores = step, []
        if said:
            warn(said)

    def _suffix_for(self, step: int, leaves: Mapping[str, Measure]) -> str:
        """The suffix for paths, such as "#2", if another model records the same names."""
        if not leaves:
            return ""
        paths = [path for path in leaves if path.startswith(("grads/", "updates/"))]
        others = [x._own for x in self.run.use.monitors if x._model is not self._model]
        taken = set[str]().union(*(theirs for n, theirs in others if n == step))
        for number in range(2, len(others) + 2):
            if not taken.isdisjoint(path + self._suffix for path in paths):
                self._suffix = f"#{number}"
        self._own = step, {path + self._suffix for path in paths}
        return self._suffix

    def flush(self, step: int | None = None) -> None:
        """Write the metrics up to `step`, or else up to the last step that was counted."""
        step = self.step if step is None else step
        if step is not None and any(n <= step for n in self._pending):
            self.write(step, {})

    def _hide_abandoned(self) -> str:
        """Hide the records of an abandoned attempt, which would pass for this one's.

        Gives a warning's text if it hid any.
        """
        past, folder = self._past, self.run.files.records
        if self._start is None or self._has_hidden:
            return ""
        self._has_hidden = True
        last = self._start if past.fork is None else past.fork
        if past.recorded <= last and not past.hidden:
            return ""
        with explained("write to", self.run.place):
            mark = folder.set_aside(last, past.stamp)
            for entry in past.hidden:
                folder.add_again(entry)
        return (
            f"{self.run} has records up to step {past.recorded}, and training goes on from step "
            f"{self._start}. Those that did not lead there are hidden from now on; "
            f"deleting {mark} in the store brings them back."
        )

    def close(self, step: int | None) -> None:
        """Write a last record, which also tells the next monitor how far training has come."""
        last = max([*self._pending, step or 0])
        is_new = last != self._written and last != self._start and step is not None
        if not self._is_closed and (self._pending or is_new):
            self.write(last, {})
        self._is_closed = True
        self.run.use.monitors.discard(self)


def _kept(name: str, metric: Any) -> object:
    """A metric in a form that later steps cannot change."""
    if is_tensor(metric) and metric.numel() == 1:
        return metric.item() if metric.is_cpu else metric.detach().clone()
    if library_of(metric) == "jax" and metric.shape == ():
        return metric.addressable_data(0).copy()
    return checked_metrics({name: metric})[name]


def _optimizer_count(optimizer: Any) -> int | None:
    """The step count of an optimizer such as Adam, which may have been made after the model."""
    states = (x for x in optimizer.state.values() if isinstance(x, dict))
    return max((int(x["step"]) for x in states if "step" in x), default=None)


class _EarlierTraining:
    """What a store held when a monitor was made. Another monitor may add to it at any time.

    Attributes:
        recorded: The highest step that has a record, or 0.
        fork: If training went back to an earlier step after the restored one was saved, that step.
        is_restored: Whether `steps_taken` has found a step that was restored.
        hidden: The records that led from there to the restored step.
        stamp: A time after all of those records, and before any of this monitor's.
    """

    def __init__(self, run: NativeRun) -> None:
        steps, entries = run.steps(), run.files.record_entries()
        self._records, self._restores = visible(entries), run.use.restores
        self._entries, self.hidden = entries, list[RecordEntry]()
        self.fork: int | None = None
        self.is_restored = False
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
        self.is_restored = True
        earlier = [x for x in self._entries if x.stamp < lineage.stamp]
        marks = (x for x in self._entries if x.is_mark and x.stamp >= lineage.stamp)
        self.fork = min((x.step for x in marks if x.step < step), default=None)
        if self.fork is not None:
            self.hidden = [x for x in visible(earlier) if self.fork < x.step <= step]
        return step

    def steps_taken(self, model: Any, optimizer: Any) -> int:
        """The step from which to count on.

        It is below the highest record only on a sure sign, since that hides the record.
        """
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
