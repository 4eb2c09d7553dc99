"""A run's log: one line for each step."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from ...core._analysis.nonfinite import troubling_paths
from ...core._analysis.stats import MOST_DOWNLOAD, download_for_stats, stats
from ...core._analysis.table import Column, Table
from ...core._runtime.text import format_bytes, format_count, format_number, plural
from ...core._state.flat import Flat
from ...core._state.selector import Selector
from .._errors import CheckpointError
from .protocol import BaseRun, StepSummary
from .refs import open_listed


def _local_time(moment: datetime) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment.timestamp()))


def _metric_text(value: object) -> str:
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


def moment_of(seconds: float | None) -> datetime | None:
    try:
        return datetime.fromtimestamp(seconds, UTC) if seconds else None
    except (OverflowError, OSError, ValueError):  # a manifest may hold any number
        return None


def log(run: BaseRun) -> Table:
    """One row per step, oldest first, with a key for each metric."""
    return _table({"": with_records(run, summaries(run))}, f"in {run.path}")


def logs(runs: Mapping[str, BaseRun]) -> Table:
    """The logs of one or more runs, one after another. Each row names its run."""
    if len(runs) == 1:
        ((name, run),) = runs.items()
        table = log(run)
        table[:] = [{_RUN.key: name, **row} for row in table]
        return table
    found = {name: with_records(run, summaries(run)) for name, run in runs.items()}
    return _table(found, f"of {plural(len(runs), 'run')}")


def _table(by_run: Mapping[str, list[StepSummary]], whose: str) -> Table:
    steps = [summary for found in by_run.values() for summary in found]
    several, named = any(by_run), any(summary.name for summary in steps)
    mixed = any(summary.kind != "checkpoint" for summary in steps)
    restarted = any((summary.attempt or 1) > 1 for summary in steps)
    apart = any(summary.monitor_step for summary in steps)
    optional = (_NAME, named), (_KIND, mixed), (_ATTEMPT, restarted), (_MONITOR_STEP, apart)
    start = (*([_RUN] if several else []), *_LOG_START, *(x for x, shown in optional if shown))
    fixed = {column.key for column in (_RUN, *start, *_LOG_END)}
    keys = {name: name for summary in steps for name in summary.metrics}
    for name in sorted(fixed & keys.keys()):
        while keys[name] in fixed or (keys[name] != name and keys[name] in keys):
            keys[name] = f"metrics/{keys[name]}"
    rows = [
        {
            **({_RUN.key: name_of_run} if several else {}),
            "step": summary.step,
            "time": moment_of(summary.time),
            **({_NAME.key: summary.name} if named else {}),
            **({_KIND.key: summary.kind} if mixed else {}),
            **({_ATTEMPT.key: summary.attempt} if restarted else {}),
            **({_MONITOR_STEP.key: summary.monitor_step} if apart else {}),
            **{key: summary.metrics.get(name) for name, key in keys.items()},
            "nbytes": summary.nbytes,
            "new_bytes": summary.new_bytes,
            "best": summary.best,
            "tags": list(summary.tags),
            "nonfinite": summary.nonfinite,
            "error": summary.error,
        }
        for name_of_run, found in by_run.items()
        for summary in found
    ]
    metrics = [Column(key, _metric_text) for key in keys.values()]
    title = f"{plural(len(rows), 'step')} {whose}"
    uncounted = sum(summary.nonfinite is None and not summary.error for summary in steps)
    note = (
        f"NaN and Inf are not counted in {plural(uncounted, 'step')}, to spare a large download. "
        "check, history and first_nonfinite fetch what they need."
    )
    return Table([*start, *metrics, *_LOG_END], rows, title, [note] if uncounted else [])


def with_counts(summary: StepSummary, flat: Flat) -> StepSummary:
    """A step's summary, with its size and its count of leaves with NaN or Inf."""
    found = stats(flat)
    nonfinite = len(troubling_paths(flat, Selector(None), found))
    return replace(summary, nonfinite=nonfinite, nbytes=summary.nbytes or found.nbytes)


def summaries(run: BaseRun) -> list[StepSummary]:
    """The run's summaries, with a count of the leaves that hold NaN or Inf where that is missing.

    Counting stops if the remaining steps seem to need a large download.
    """
    found = {x.step: x for x in run.summaries()}
    steps = [x.step for x in found.values() if x.nonfinite is None and not x.error]
    for done, step in enumerate(steps):
        try:
            flat = Flat.of(open_listed(run, step))
            if download_for_stats(flat.leaves) * (len(steps) - done) > MOST_DOWNLOAD:
                break
            found[step] = with_counts(found[step], flat)
        except (CheckpointError, OSError) as error:
            found[step] = replace(found[step], error=str(error))
            if step not in run.steps():
                del found[step]
    return list(found.values())


def with_records(run: BaseRun, checkpoints: list[StepSummary]) -> list[StepSummary]:
    """The checkpoints' summaries, merged with those of the steps that have records."""
    records = run.records()
    heads, metrics = records.heads()
    found = {step: StepSummary(step, nonfinite=0, kind="metrics") for step in metrics}
    for step, head in heads.items():
        found[step] = StepSummary(step, head.time, nonfinite=head.nonfinite, kind="record")
    # A checkpoint that is numbered by epoch, say, gets a row apart from the monitor's step.
    apart = [x for x in checkpoints if x.monitor_step]
    for x in (x for x in checkpoints if not x.monitor_step):
        more = heads[x.step].nonfinite if x.step in heads else 0
        found[x.step] = replace(x, nonfinite=(x.nonfinite or 0) + more) if more else x
    for step, values in metrics.items():
        found[step] = replace(found[step], metrics=values | found[step].metrics)
    for step, reason in records.unread.items():
        found[step] = replace(found.get(step) or StepSummary(step, kind="record"), error=reason)
    return sorted([*found.values(), *apart], key=lambda x: x.step)
