"""A monitor's side of its store: the step to count on from, and the metrics that wait."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..core._analysis.measures import Measure
from ..core._arrays.torch_adapter import is_tensor
from ..core._warnings import warn
from ..storage._errors import CheckpointError, explained
from ..storage._runs.arguments import checked_metrics
from ..storage._runs.native import NativeRun
from ..storage._runs.record_step import add_record, create
from ..storage._save.claims import claim
from .resuming import Past
from .shards import is_distributed, is_first_process

_MONITOR = "the monitor"


class Journal:
    """Writes one monitor's records.

    Attributes:
        step: The last step that its monitor has counted.
        is_writer: Whether this process writes to the store. None until its first record.
    """

    def __init__(self, run: NativeRun, model: Any, start: int | None) -> None:
        run.wait()
        self.run, self._model, self._start, self._past = run, model, start, Past(run)
        self.step: int | None = None
        self._waiting: dict[int, dict[str, object]] = {}
        self._written: int | None = None
        self._is_closed, self._has_hidden = False, False
        self._own, self._suffix = (-1, set[str]()), ""
        run.use.monitors.add(self)
        self.is_writer: bool | None = None
        if is_distributed() and is_first_process():
            # Now, since the others ask only after a step, which they cannot finish without it.
            with suppress(CheckpointError):  # the first record will tell
                self._ask_to_write()

    def _ask_to_write(self) -> bool:
        """Of the processes that share a store, one writes: the first, if it is among them."""
        if self.is_writer is None:
            create(self.run)
            self.is_writer = claim(self.run.place, [_MONITOR]) is None
        return self.is_writer

    def start(self, optimizer: Any) -> int:
        """The steps taken so far. It is asked late, when the optimizer's state is surely loaded."""
        if self._start is None:
            self._start = self._past.steps_taken(self._model, optimizer)
        return self._start

    def count(self, step: int) -> None:
        self.step = self.run.use.monitor_step = step
        self.run.use.has_monitored = True

    def note(self, step: int, metrics: Mapping[str, object]) -> None:
        """A tensor is read only when it is written, so that its device need not be waited for."""
        tensors = {k: x for k, x in metrics.items() if is_tensor(x) and x.numel() == 1}
        plain = checked_metrics({k: x for k, x in metrics.items() if k not in tensors})
        own = plain | {name: x.detach().clone() for name, x in tensors.items()}
        self._waiting.setdefault(step, {}).update({name: own[name] for name in metrics})

    def write(self, step: int, leaves: Mapping[str, Measure]) -> None:
        said = ""
        if self._ask_to_write():
            said = self._hide_abandoned()
            due = {n: checked_metrics(x) for n, x in self._waiting.items() if n <= step}
            suffix = self._suffix_for(step, leaves)
            figures = {path + suffix: x.final() for path, x in leaves.items()}
            add_record(self.run, step, figures, due, by_monitor=True)
        self._waiting = {n: x for n, x in self._waiting.items() if n > step}
        self._written, self.run.use.restores = step, []
        if said:
            warn(said)

    def _suffix_for(self, step: int, leaves: Mapping[str, Measure]) -> str:
        """A second model with the same names as the first gets "#2" after its paths."""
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
        if step is not None and any(n <= step for n in self._waiting):
            self.write(step, {})

    def _hide_abandoned(self) -> str:
        """Records of an attempt that was given up would pass for this one's. Says what it did."""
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
        """The last file also tells the next monitor how far training has come."""
        last = max([*self._waiting, step or 0])
        is_new = last != self._written and last != self._start and step is not None
        if not self._is_closed and (self._waiting or is_new):
            self.write(last, {})
        self._is_closed = True
        self.run.use.monitors.discard(self)
