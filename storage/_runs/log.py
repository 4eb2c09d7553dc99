"""A run's log: its timeline as a table, with a row for each step."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

import numpy as np

from ...core._analysis.plot import draw, no_such_curve
from ...core._analysis.table import Column, Record, Table
from ...core._arrays.spec import Array
from ...core._runtime.gc_pause import collector_paused
from ...core._runtime.text import format_bytes, format_count, format_number, listing, plural
from ...core._warnings import warn
from .._logs.logged import losses_first, metric_named
from .protocol import BaseRun, StepSummary
from .timeline import Timeline, counted_summaries

_SHORT = 50
"""A log of up to so many rows prints them all."""

_MOST_SUMMARIES = 12


def _local_time(moment: datetime) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment.timestamp()))


def metric_text(value: object) -> str:
    return format_number(value) if isinstance(value, int | float) else str(value)


_LOG_START = (Column("step"), Column("time", _local_time, left=True))
_LOG_END = (
    Column("nbytes", format_bytes, header="size"),
    Column("new_bytes", format_bytes, header="new"),
    Column("best", lambda best: "best" if best else "", left=True),
    Column("tags", ", ".join, left=True),
    Column("nonfinite", lambda count: format_count(count or None), header="leaves with NaN/Inf"),
    Column("error", str, left=True),
)
_RUN, _KIND = Column("run", str, left=True), Column("kind", str, left=True)
_NAME, _ATTEMPT = Column("checkpoint", str, left=True), Column("attempt")
_MONITOR_STEP = Column("monitor_step", header="monitor's step")
_ONLY_METRICS = StepSummary(0, nonfinite=0, kind="metrics")


def moment_of(seconds: float | None) -> datetime | None:
    try:
        return datetime.fromtimestamp(seconds, UTC) if seconds else None
    except (OverflowError, OSError, ValueError):  # a manifest may hold any number
        return None


def log(run: BaseRun) -> Log:
    """One row per step, oldest first, with a key for each metric."""
    return logs({"": run})


def logs(runs: Mapping[str, BaseRun]) -> Log:
    """The logs of one or more runs, one after another. Each row has its run's name, if any."""
    timelines = {name: Timeline(run, counted_summaries(run)) for name, run in runs.items()}
    for timeline in timelines.values():
        for unread in timeline.logged.unread:
            warn(unread.reason)
    first, *others = runs.values()
    return Log(timelines, f"of {plural(len(runs), 'run')}" if others else f"in {first.path}")


class Log(Table):
    """The steps of runs. A long one prints its checkpoints, and a summary of each metric."""

    @collector_paused()
    def __init__(self, timelines: Mapping[str, Timeline], whose: str) -> None:
        self._timelines = timelines
        steps = [summary for x in timelines.values() for summary in x.steps]
        between = {name: _steps_between(x) for name, x in timelines.items()}
        optional = {
            _NAME: any(x.name for x in steps),
            _KIND: any(x.kind != "checkpoint" for x in steps) or any(map(len, between.values())),
            _ATTEMPT: any((x.attempt or 1) > 1 for x in steps),
            _MONITOR_STEP: any(x.monitor_step for x in steps),
        }
        start = [*_LOG_START, *(column for column, shown in optional.items() if shown)]
        self._leading = [x.key for x in ([_RUN] if any(timelines) else []) + start]
        names = losses_first(dict.fromkeys(name for x in timelines.values() for name in x.curves))
        self._keys = _keys_for(names, {x.key for x in (_RUN, *start, *_LOG_END)})
        rows = [row for name in timelines for row in self._rows(name, between[name])]
        metrics = [Column(key, metric_text) for key in self._keys.values()]
        columns = [*([_RUN] if len(timelines) > 1 else []), *start, *metrics, *_LOG_END]
        super().__init__(columns, rows, f"{plural(len(rows), 'step')} {whose}", [*self._caveats()])

    def _row(self, run: str, summary: StepSummary) -> Record:
        leading = {
            "run": run,
            "step": summary.step,
            "time": moment_of(summary.time),
            _NAME.key: summary.name,
            _KIND.key: summary.kind,
            _ATTEMPT.key: summary.attempt,
            _MONITOR_STEP.key: summary.monitor_step,
        }
        return {
            **{key: leading[key] for key in self._leading},
            **{key: summary.metrics.get(name) for name, key in self._keys.items()},
            "nbytes": summary.nbytes,
            "new_bytes": summary.new_bytes,
            "best": summary.best,
            "tags": list(summary.tags),
            "nonfinite": summary.nonfinite,
            "error": summary.error,
        }

    def _rows(self, run: str, between: Array) -> list[Record]:
        """A run's rows. Those `between` may be millions, so they are filled a column at a time."""
        timeline, blank = self._timelines[run], self._row(run, _ONLY_METRICS)
        rows: list[Record] = [dict(blank, step=step, tags=[]) for step in between.tolist()]
        for name, curve in timeline.logged.curves.items():
            own, key = curve[np.isin(curve.steps, between)], self._keys[name]
            places = np.searchsorted(between, own.steps).tolist()
            for place, value in zip(places, own.values.tolist(), strict=True):
                rows[place][key] = value
        return sorted(rows + [self._row(run, x) for x in timeline.steps], key=itemgetter("step"))

    def _caveats(self) -> Iterator[str]:
        steps = [summary for x in self._timelines.values() for summary in x.steps]
        if uncounted := sum(x.nonfinite is None and not x.error for x in steps):
            yield (
                f"NaN and Inf are not counted in {plural(uncounted, 'step')}, to spare a large "
                "download. check, history and first_nonfinite fetch what they need."
            )
        for timeline in self._timelines.values():
            yield from timeline.logged.caveats

    def _table(self) -> Table:
        if len(self) <= _SHORT or _KIND.key not in self._leading:
            return self
        shown, troubled = [], set()
        for row, after in zip(self, [*self[1:], {}], strict=True):
            is_first_trouble = row["nonfinite"] and row.get("run") not in troubled
            is_last = not after or after.get("run") != row.get("run")
            if row["kind"] == "checkpoint" or row["error"] or is_first_trouble or is_last:
                shown.append(row)
            if is_first_trouble:
                troubled.add(row.get("run"))
        hidden = f"{plural(len(self) - len(shown), 'step')} without a checkpoint"
        notes = [*self._summaries(), f"{hidden} not shown; .records() and --json have all."]
        return Table(self._columns, shown, self._title, [*notes, *self._notes])

    def _summaries(self) -> Iterator[str]:
        """A line for each of the first metrics, and for each that has NaN."""
        most = max(_MOST_SUMMARIES // len(self._timelines), 1)
        for run, timeline in self._timelines.items():
            nans = timeline.first_nans()
            for name in dict.fromkeys([*list(timeline.curves)[:most], *nans]):
                curve = timeline.curves[name]
                points = {"lowest": curve.best("min"), "highest": curve.best("max")}
                parts = [plural(len(curve), "value")] + [
                    f"{word} {format_number(point[1])} at step {point[0]}"
                    for word, point in (points | {"last": curve.point(-1)}).items()
                    if point
                ]
                parts += [f"first NaN at step {nans[name]}"] if name in nans else []
                whose = f" of {run}" if len(self._timelines) > 1 else ""
                yield f"{name}{whose}: {', '.join(parts)}."

    def plot(self, column: str, *, ax: Any = None, log: bool = False, **style: Any) -> Any:
        """Draw a metric or another column over the steps. See `Table.plot`."""
        if column not in self._keys.values() and any(x.key == column for x in self._columns):
            return super().plot(column, ax=ax, log=log, **style)
        metric = next((name for name, key in self._keys.items() if key == column), column)
        return plot_runs(self._timelines, metric, ax, log, style)


def plot_runs(
    timelines: Mapping[str, Timeline], metric: str, ax: Any, log: bool, style: Mapping[str, object]
) -> Any:
    """Lay the runs' curves of a metric over each other, and give the Matplotlib axes."""
    names = {run: metric_named(metric, x.curves, run or "the run") for run, x in timelines.items()}
    lines = {run: timelines[run].line(name) for run, name in names.items() if name is not None}
    if not lines:
        raise no_such_curve(metric, (name for x in timelines.values() for name in x.curves))
    if lacking := [run for run in timelines if run not in lines]:
        warn(
            f"The plot leaves out {listing(lacking)}, where no metric is called {metric!r}. "
            "A pattern such as '*val*loss' takes each run's own name for it."
        )
    quantity = " or ".join(dict.fromkeys(filter(None, names.values())))
    if len(timelines) > 1:
        return draw(lines, quantity, "", ax, log, style)
    ((title, line),) = lines.items()
    return draw({"": line}, quantity, title, ax, log, style)


def _steps_between(timeline: Timeline) -> Array:
    """The steps that have metrics and nothing else, as a sorted array."""
    logged = [curve.steps for curve in timeline.logged.curves.values()]
    steps = np.sort(np.concatenate([np.empty(0, np.int64), *logged]), kind="stable")
    others = np.array([x.step for x in timeline.steps if not x.monitor_step], np.int64)
    return steps[(np.diff(steps, prepend=steps[:1] - 1) > 0) & ~np.isin(steps, others)]


def _keys_for(metrics: list[str], columns: set[str]) -> dict[str, str]:
    """The key of each metric in a row: its name, with a prefix if a column has that name."""
    keys = {name: name for name in metrics}
    for name in sorted(columns & keys.keys()):
        while keys[name] in columns or (keys[name] != name and keys[name] in keys):
            keys[name] = f"metrics/{keys[name]}"
    return keys
