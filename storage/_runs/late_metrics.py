"""The metrics that reach a store's checkpoints apart from their saves: in records, or in logs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from ...core._runtime.threads import run_all
from .._errors import CheckpointError, Damage, explained
from .._logs.logged import Logged
from .._logs.tensorboard_logs import TensorBoardLogs
from .._native.cache_file import FileFacts
from .._native.lineage import Lineage
from .._native.manifest import About
from .._native.record_file import Metrics, RecordFile
from .._native.record_folder import RecordEntry
from .._native.store_files import StoreFiles
from .step_index import StepFacts

_KEY = ".pytree-metrics.json"


class _FileMetrics(NamedTuple):
    """One record file's wanted metrics, and the names of all its metrics."""

    metrics: Metrics
    names: tuple[str, ...]
    by_monitor: bool

    @staticmethod
    def from_json(fields: Any) -> _FileMetrics:
        metrics, names, by_monitor = fields
        return _FileMetrics({int(n): x for n, x in metrics.items()}, tuple(names), by_monitor)


@functools.lru_cache(32)
def _metrics_cache(store: str, wanted: frozenset[str]) -> FileFacts[_FileMetrics]:
    """A store's cache of metrics, by file. A record is never rewritten under the same name."""
    return FileFacts(_KEY, _FileMetrics.from_json, sorted(wanted))


class RecordedMetrics:
    """The `wanted` metrics that `record` and monitors gave a store's checkpoints. None means all.

    Attributes:
        names: Every metric that the records have, wanted or not.
        unread: By the step of its file, why a record cannot be read.
    """

    def __init__(self, files: StoreFiles, wanted: frozenset[str] | None) -> None:
        self._place, self._wanted = files.place, wanted
        self.unread: dict[int, str] = {}
        entries = files.record_entries()
        self._marks = [x for x in entries if x.is_mark]
        self._cache = None if wanted is None else _metrics_cache(self._place.identity(), wanted)
        cache = self._cache.of(self._place, [x.key for x in entries]) if self._cache else {}
        new = [x for x in entries if not x.is_mark and x.key not in cache]
        tasks = (functools.partial(self._read, x) for x in new)
        for entry, logged in zip(new, run_all(tasks, self._place.threads or 1), strict=True):
            if logged:
                cache[entry.key] = logged
            if logged and self._cache:
                self._cache.add(entry.key, logged)
        oldest_first = sorted(entries, key=lambda x: x.stamp)
        self._files = [(x.stamp, cache[x.key]) for x in oldest_first if x.key in cache]
        # A monitor's file holds the metrics of the steps since its previous one.
        self._monitored = [x.step for x in entries if x.key in cache and cache[x.key].by_monitor]
        self.names = set[str]().union(*{logged.names for _, logged in self._files})

    def _read(self, entry: RecordEntry) -> _FileMetrics | None:
        try:
            with closing(self._place.open(entry.key)) as blob:
                file = RecordFile(blob)
        except FileNotFoundError:  # a rewind has deleted it
            return None
        except (Damage, CheckpointError, OSError) as error:
            self.unread[entry.step] = f"{self._place.child(entry.key)}: {error}."
            return None
        metrics = {
            step: {name: values[name] for name in names}
            for step, values in file.metrics.items()
            if (names := values.keys() if self._wanted is None else self._wanted & values.keys())
        }
        every_name = tuple(sorted(set[str]().union(*file.metrics.values())))
        return _FileMetrics(metrics, every_name, file.by_monitor)

    def write_cache(self) -> None:
        if self._cache:
            self._cache.write(self._place)

    def of(self, checkpoints: Mapping[int, Lineage]) -> Metrics:
        """The wanted metrics of these checkpoints. Of two values, the later counts."""
        at: dict[int, list[int]] = {}
        for step, lineage in checkpoints.items():
            for number in {step, lineage.monitor_step or step}:
                at.setdefault(number, []).append(step)
        found: Metrics = {}
        for stamp, logged in self._files:
            for number in sorted(logged.metrics.keys() & at.keys()):
                for step in at[number]:
                    if self._describes(logged, stamp, number, checkpoints[step]):
                        found.setdefault(step, {}).update(logged.metrics[number])
        return found

    def _describes(
        self, logged: _FileMetrics, stamp: int, number: int, checkpoint: Lineage
    ) -> bool:
        """Whether what was logged for step `number` is about this checkpoint's weights."""
        if logged.by_monitor and checkpoint.monitor_step not in (None, number):
            return False
        # If training went back to an earlier step in between, the record is of other weights.
        return not any(
            stamp <= mark.stamp < checkpoint.stamp
            or (logged.by_monitor and checkpoint.stamp <= mark.stamp < stamp)
            for mark in self._marks
            if mark.step < number
        )

    def read_error(self, step: int, checkpoint: Lineage) -> str | None:
        """The error of an unreadable record that may hold a metric of this checkpoint, if any."""
        for last, reason in self.unread.items():
            earlier = max((n for n in self._monitored if n < last), default=-1)
            number = checkpoint.monitor_step or step
            if last in (step, number) or (self._monitored and earlier <= number <= last):
                return reason
        return None


class LateMetrics:
    """Completes checkpoints' metrics with those that they are ranked by. It reads only at need.

    Attributes:
        unknown: For each step whose metric may lie in a file that cannot be read, the reason.
        awaited: The steps whose metric a logger may not have written yet.
    """

    def __init__(self, files: StoreFiles, logs: TensorBoardLogs, names: Iterable[str]) -> None:
        self._files, self._logs, self._names = files, logs, frozenset(names)
        self.unknown: dict[int, str] = {}
        self.awaited: set[int] = set()

    @functools.cached_property
    def recorded(self) -> RecordedMetrics:
        with explained("read", self._files.place):
            return RecordedMetrics(self._files, self._names)

    @functools.cached_property
    def logged(self) -> Logged:
        with explained("read", self._files.place):
            return self._logs.read()

    def complete(self, steps: Mapping[int, StepFacts | About]) -> Metrics:
        """The metrics of these steps. A step's own come first, and then those of the records."""
        metrics = {step: x.metrics for step, x in steps.items()}
        lacking = {n: x.lineage for n, x in steps.items() if self._names - x.metrics.keys()}
        if not lacking:
            return metrics
        for step, values in self.recorded.of(lacking).items():
            metrics[step] = values | metrics[step]
        errors = ((step, self.recorded.read_error(step, x)) for step, x in lacking.items())
        self.unknown |= {step: reason for step, reason in errors if reason}
        for name in self._names.difference(*metrics.values()):
            self._add_logged(name, lacking, metrics)
        return metrics

    def _add_logged(self, name: str, steps: Mapping[int, Lineage], metrics: Metrics) -> None:
        curve = self.logged.curves.get(name)
        for step, lineage in steps.items():
            moment = lineage.monitor_step or step
            if curve and (value := curve.at(moment)) is not None:
                metrics[step] = metrics[step] | {name: value}
            elif self.logged.unread:
                self.unknown[step] = self.logged.unread[0].reason
            elif curve and moment > curve.steps[-1]:
                self.awaited.add(step)

    def write_cache(self, steps: Mapping[int, StepFacts]) -> None:
        """Spare the next process a request for each record, if "best" needs the records."""
        if any(self._names - x.metrics.keys() for x in steps.values()):
            self.recorded.write_cache()
