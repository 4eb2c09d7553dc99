"""The metrics that `record` and monitors have given to a store's checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from ...core._runtime.threads import run_all
from .._errors import CheckpointError, Damage
from .._native.lineage import Lineage
from .._native.record_file import Metrics, RecordFile
from .._native.store_files import RecordEntry, StoreFiles


class _Logged(NamedTuple):
    """Of one record: the wanted metrics, and the names of all."""

    metrics: Metrics
    names: frozenset[str]
    by_monitor: bool


@functools.lru_cache(32)
def _cache(store: str, wanted: frozenset[str]) -> dict[str, _Logged]:
    """By file. A record is never written again under the same name."""
    return {}


class RecordedMetrics:
    """The values of the `wanted` metrics, or with None of all, in a store's records.

    Attributes:
        names: Every metric that the records have, wanted or not.
        unread: By the step of its file, why a record cannot be read.
    """

    def __init__(self, files: StoreFiles, wanted: frozenset[str] | None) -> None:
        self._place, self._wanted = files.place, wanted
        self.unread: dict[int, str] = {}
        entries = files.record_entries()
        self._marks = [x for x in entries if x.is_mark]
        cache = {} if wanted is None else _cache(self._place.identity(), wanted)
        new = [x for x in entries if not x.is_mark and x.key not in cache]
        tasks = (functools.partial(self._read, x) for x in new)
        for entry, logged in zip(new, run_all(tasks, self._place.threads or 1), strict=True):
            if logged:
                cache[entry.key] = logged
        oldest_first = sorted(entries, key=lambda x: x.stamp)
        self._files = [(x.stamp, cache[x.key]) for x in oldest_first if x.key in cache]
        # A monitor's file holds the metrics of the steps since its previous one.
        self._monitored = [x.step for x in entries if x.key in cache and cache[x.key].by_monitor]
        self.names = set[str]().union(*{logged.names for _, logged in self._files})

    def _read(self, entry: RecordEntry) -> _Logged | None:
        try:
            with closing(self._place.open(entry.key)) as blob:
                file = RecordFile(blob)
        except FileNotFoundError:  # a rewind has taken it
            return None
        except (Damage, CheckpointError, OSError) as error:
            self.unread[entry.step] = f"{self._place.child(entry.key)}: {error}."
            return None
        metrics = {
            step: {name: values[name] for name in names}
            for step, values in file.metrics.items()
            if (names := values.keys() if self._wanted is None else self._wanted & values.keys())
        }
        return _Logged(metrics, frozenset().union(*file.metrics.values()), file.by_monitor)

    def of(self, checkpoints: Mapping[int, Lineage]) -> Metrics:
        """The wanted metrics of these checkpoints. Of two values, the later counts."""
        at: dict[int, list[int]] = {}
        for step, lineage in checkpoints.items():
            for number in {step, lineage.monitor_step or step}:
                at.setdefault(number, []).append(step)
        found: Metrics = {}
        for stamp, logged in self._files:
            for number in logged.metrics.keys() & at.keys():
                for step in at[number]:
                    if self._describes(logged, stamp, number, checkpoints[step]):
                        found.setdefault(step, {}).update(logged.metrics[number])
        return found

    def _describes(self, logged: _Logged, stamp: int, number: int, checkpoint: Lineage) -> bool:
        """Whether what was logged for step `number` is about this checkpoint's weights."""
        if logged.by_monitor and checkpoint.monitor_step not in (None, number):
            return False
        # Where training went back to an earlier step, it passed this one twice.
        return not any(
            stamp <= mark.stamp < checkpoint.stamp
            or (logged.by_monitor and checkpoint.stamp <= mark.stamp < stamp)
            for mark in self._marks
            if mark.step < number
        )

    def doubt(self, step: int, checkpoint: Lineage) -> str | None:
        """Why a record that may hold a metric of this checkpoint cannot be read, if one cannot."""
        for last, reason in self.unread.items():
            earlier = max((n for n in self._monitored if n < last), default=-1)
            number = checkpoint.monitor_step or step
            if last in (step, number) or (self._monitored and earlier <= number <= last):
                return reason
        return None
