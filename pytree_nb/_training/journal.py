"""A monitor's side of its store: the step to count on from, and the metrics that wait."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from ..core._analysis.measures import Measure
from ..core._arrays.torch_adapter import is_tensor
from ..core._warnings import warn
from ..storage._errors import explained
from ..storage._runs.arguments import checked_metrics
from ..storage._runs.native import NativeRun
from ..storage._runs.record_step import add_record
from .shards import is_first_process

_OPEN: weakref.WeakSet[Journal] = weakref.WeakSet()


def _steps_taken(optimizer: Any) -> int | None:
    """As an optimizer such as Adam has counted them."""
    states = (x for x in optimizer.state.values() if isinstance(x, dict))
    return max((int(x["step"]) for x in states if "step" in x), default=None)


class Journal:
    """It looks at the store once, when it is made: another monitor may add to it at any time."""

    def __init__(self, run: NativeRun, start: int | None) -> None:
        run.wait()
        self.run, self._start, self._saved = run, start, run.steps()
        self._recorded = max(records.keys) if (records := run.records()) else 0
        self._stamp = run.files.records.last_stamp() if records else 0
        self._waiting: dict[int, dict[str, object]] = {}
        self._written: int | None = None
        self._is_closed, self._doubt = False, ""
        self._own = -1, set[str]()
        _OPEN.add(self)

    def start(self, optimizer: Any) -> int:
        """The steps taken so far. It is asked late, when the optimizer's state is surely loaded."""
        if self._start is not None:
            return self._start
        saved, taken = max(self._saved, default=0), _steps_taken(optimizer)
        self._start = saved if self._saved else self._recorded
        if taken and (taken in self._saved or taken >= max(saved, self._recorded) > 0):
            self._start = taken
        elif self._saved and self._recorded > saved:
            self._doubt = (
                f"Its last checkpoint is step {saved}, so the monitor counts on from there. "
                "If training goes on from another step, pass that as start=. "
            )
        return self._start

    def note(self, step: int, metrics: Mapping[str, object]) -> None:
        """A tensor is read only when it is written, so that its device need not be waited for."""
        tensors = {k: x for k, x in metrics.items() if is_tensor(x) and x.numel() == 1}
        plain = checked_metrics({k: x for k, x in metrics.items() if k not in tensors})
        if is_first_process():
            copies = {name: x.detach().clone() for name, x in tensors.items()}
            own = plain | copies
            self._waiting.setdefault(step, {}).update({name: own[name] for name in metrics})

    def write(self, step: int, leaves: Mapping[str, Measure]) -> None:
        if not is_first_process():
            return
        said = self._set_aside()
        due = {n: checked_metrics(x) for n, x in self._waiting.items() if n <= step}
        add_record(self.run, step, {path: x.final() for path, x in leaves.items()}, due)
        self._waiting = {n: x for n, x in self._waiting.items() if n > step}
        self._written = step
        if said:
            warn(said)

    def clash(self, step: int, leaves: Mapping[str, Measure]) -> str | None:
        """A gradient that another open journal of the store has just recorded at this step."""
        self._own = step, {path for path in leaves if path.startswith(("grads/", "updates/"))}
        others = (x._own for x in _OPEN if x is not self and x.run.path == self.run.path)
        return min((y for n, x in others if n == step for y in x & self._own[1]), default=None)

    def flush(self, step: int) -> None:
        if any(n <= step for n in self._waiting):
            self.write(step, {})

    def _set_aside(self) -> str:
        """Records of an attempt that was given up would pass for this one's. Says what it did."""
        if self._start is None or self._recorded <= self._start:
            return ""
        with explained("write to", self.run.place):
            mark = self.run.files.records.set_aside(self._start, self._stamp)
        said = (
            f"{self.run} has records up to step {self._recorded}, from an earlier attempt. "
            f"{self._doubt}Those after step {self._start} are hidden from now on; "
            f"deleting {mark} in the store brings them back."
        )
        self._recorded = self._start
        return said

    def close(self, step: int | None) -> None:
        """The last file also tells the next monitor how far training has come."""
        last = max([*self._waiting, step or 0])
        is_new = last != self._written and last != self._start and step is not None
        if not self._is_closed and (self._waiting or is_new):
            self.write(last, {})
        self._is_closed = True
        _OPEN.discard(self)
