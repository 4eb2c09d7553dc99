"""Questions about a run's steps. Where statistics were recorded, no weights are read."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from ...core._analysis import name_heuristics as roles
from ...core._analysis.check import Finding, Findings, check, is_vector, is_weight
from ...core._analysis.nonfinite import troubling_paths
from ...core._analysis.stats import FIGURE_COLUMNS, LeafStats, figures, stats
from ...core._analysis.table import Column, Record, Table
from ...core._arrays.lazy import digest_of
from ...core._runtime.text import format_bytes, format_count, format_number, format_path, plural
from ...core._state.flat import Flat
from ...core._state.selector import Selector, Where
from ...core._warnings import warn
from .._errors import CheckpointError
from .protocol import Run, StepSummary
from .refs import open_step

_JUMP = 5
"""The factor by which a norm must grow or shrink from one saved step to the next."""

_STILL_STEPS = 3
"""The number of last steps in which a leaf must be the same to have stopped changing."""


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


def _moment(seconds: float | None) -> datetime | None:
    try:
        return datetime.fromtimestamp(seconds, UTC) if seconds else None
    except (OverflowError, OSError, ValueError):  # a manifest may hold any number
        return None


def log(run: Run) -> Table:
    """One record per step, oldest first, with a key for each metric."""
    steps = summaries(run)
    fixed = {column.key for column in (*_LOG_START, *_LOG_END)}
    keys = {name: name for summary in steps for name in summary.metrics}
    for name in sorted(fixed & keys.keys()):
        while keys[name] in fixed or (keys[name] != name and keys[name] in keys):
            keys[name] = f"metrics/{keys[name]}"
    rows = [
        {
            "step": summary.step,
            "time": _moment(summary.time),
            **{key: summary.metrics.get(name) for name, key in keys.items()},
            "nbytes": summary.nbytes,
            "new_bytes": summary.new_bytes,
            "best": summary.best,
            "tags": list(summary.tags),
            "nonfinite": summary.nonfinite,
            "error": summary.error,
        }
        for summary in steps
    ]
    metrics = [Column(key, _metric_text) for key in keys.values()]
    title = f"{plural(len(rows), 'step')} in {run.path}"
    return Table([*_LOG_START, *metrics, *_LOG_END], rows, title)


def _opened(run: Run, steps: list[int], unread: dict[int, str]) -> Iterator[tuple[int, Flat]]:
    """Each step that can be read. One that retention deletes meanwhile is passed over."""
    for step in steps:
        try:
            flat = Flat.of(open_step(run, step))
        except (CheckpointError, OSError) as error:
            if step in run.steps():
                unread[step] = str(error)
        else:
            yield step, flat


def summaries(run: Run) -> list[StepSummary]:
    """The run's summaries, with the leaves that hold NaN or Inf counted where it has no count."""
    found = run.summaries()
    steps = [x.step for x in found if x.nonfinite is None and not x.error]
    opened = _opened(run, steps, {})
    counts = {step: len(troubling_paths(flat, Selector(None))) for step, flat in opened}
    return [replace(x, nonfinite=counts[x.step]) if x.step in counts else x for x in found]


def _selected(run: Run, steps: list[int], selector: Selector) -> Iterator[tuple[int, Flat]]:
    """Each step's tree. A selector need match in only one step, as trees can grow."""
    seen: dict[str, None] = {}
    unread: dict[int, str] = {}
    for step, flat in _opened(run, steps, unread):
        seen |= dict.fromkeys([*flat.paths, *flat.empty])
        _warn_of(unread)
        yield step, flat
    _warn_of(unread)
    if seen:
        selector.require_matches(list(seen))


def _warn_of(unread: dict[int, str]) -> None:
    while unread:
        step, reason = unread.popitem()
        warn(f"Step {step} cannot be read, and is left out: {reason}")


def history(run: Run, where: Where = None) -> Table:
    """One record per leaf and step: each leaf's steps together, oldest first."""
    by_path: dict[str, list[Record]] = {}
    steps, selector = 0, Selector(where)
    for step, flat in _selected(run, run.steps(), selector):
        steps += 1
        for path, leaf in stats(flat, selector.takes).items():
            by_path.setdefault(path, []).append({"path": path, "step": step, **figures(leaf)})
    columns = [Column("path", format_path, left=True), Column("step"), *FIGURE_COLUMNS]
    title = f"{plural(len(by_path), 'array')} over {plural(steps, 'step')} of {run.path}"
    return Table(columns, (row for rows in by_path.values() for row in rows), title)


def first_nonfinite(run: Run, where: Where = None) -> tuple[int, list[str]] | None:
    """The first step in which `check` would find NaN or Inf, and the paths at which it would."""
    if where is None:
        steps = [found.step for found in summaries(run) if found.nonfinite or found.error]
    else:  # any step may be the one in which the selector matches
        steps = run.steps()
    selector = Selector(where)
    for step, flat in _selected(run, steps, selector):
        if paths := troubling_paths(flat, selector):
            return step, paths
    return None


@dataclass
class _Course:
    """What one leaf did over the steps so far."""

    step: int
    stats: LeafStats
    digest: Hashable
    since: int
    started_at_zero: bool
    repeats: int = 1
    has_changed: bool = False
    jump: Finding | None = None

    def advance(self, step: int, now: LeafStats, digest: Hashable) -> None:
        if digest is not None and digest == self.digest:
            self.repeats += 1
        else:
            self.since, self.repeats, self.has_changed = step, 1, True
        self.step, self.stats, self.digest = step, now, digest


def _jump(path: str, course: _Course, step: int, now: LeafStats) -> Finding | None:
    before = course.stats
    if now.shape != before.shape or not is_weight(now) or now.nan or now.inf or not before.l2:
        return None
    if max(now.l2, before.l2) < _JUMP * min(now.l2, before.l2) or now.l2 == before.l2:
        return None
    # A leaf that starts at zero grows by any factor while it is near there.
    from_zero = course.started_at_zero or roles.is_bias(path)
    from_zero |= roles.is_nameless(path) and is_vector(now)
    if from_zero and max(now.l2, before.l2) < math.sqrt(now.size):
        return None
    ends = f"{format_number(before.l2)} at step {course.step} to {format_number(now.l2)}"
    return Finding(path, "norm_jump", f"its norm went from {ends} at step {step}", step)


def check_run(run: Run, where: Where = None) -> Findings:
    """The findings of the last step that can be read, and those that take several steps to see."""
    selector = Selector(where)
    courses: dict[str, _Course] = {}
    unread: dict[int, str] = {}
    bad: dict[str, int] = {}  # the step since which a leaf has held NaN or Inf
    steps, last = run.steps(), None
    for step, last in _opened(run, steps, unread):
        found = stats(last, selector.takes)
        earlier, courses = courses, {}
        for path, now in found.items():
            if path in found._tied:
                continue
            digest = digest_of(last.by_path[path])
            if course := earlier.get(path):
                course.jump = course.jump or _jump(path, course, step, now)
                course.advance(step, now, digest)
            courses[path] = course = course or _Course(step, now, digest, step, not now.l2)
        bad = {path: bad.get(path, step) for path in troubling_paths(last, selector, found)}
    findings = [Finding("", "unreadable", reason, step) for step, reason in unread.items()]
    if last is not None:
        for finding in check(last, where):
            dated = finding.kind in ("nan", "inf")
            findings.append(replace(finding, step=bad.get(finding.path)) if dated else finding)
        findings += _over_time(last, courses)
    checked = f"{plural(len(courses), 'array')} over {plural(len(steps), 'step')}"
    return Findings(findings, checked)


def _over_time(last: Flat, courses: dict[str, _Course]) -> Iterator[Finding]:
    for path, course in courses.items():
        now = course.stats
        if roles.is_buffer(path):
            continue
        # Moments follow the gradients, which swing by large factors in a healthy run.
        if course.jump and roles.optimizer_slot(path, last.by_path) is None:
            yield course.jump
        still = course.has_changed and course.repeats >= _STILL_STEPS
        if still and is_weight(now) and not now.nan and not now.inf:
            message = (
                f"it has been the same in the {course.repeats:,} steps from step {course.since}"
            )
            yield Finding(path, "stopped_changing", message, course.since)
