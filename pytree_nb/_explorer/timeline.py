"""A run's steps as the page lists them, and a leaf's statistics over those same steps."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any

from ..core._analysis.nonfinite import troubling_in
from ..core._analysis.stats import leaf_stats, stats, unmeasured
from ..core._arrays.lazy import LazyArray
from ..core._state.flat import Flat
from ..storage._errors import CheckpointError
from ..storage._open.checkpoint import Checkpoint
from ..storage._places.schemes import is_url
from ..storage._runs.log import counted, with_records
from ..storage._runs.protocol import Run, StepSummary
from ..storage._runs.records import Records
from ..storage._runs.refs import open_listed
from . import messages as m
from .leaf_table import as_array
from .replies import figures
from .wire import number, text

_SERIES_SECONDS = 0.15
_BATCH_BYTES = 32 << 20

_Save = tuple[int, float | None]


class Timeline:
    """The steps of a run as they were last listed. A step is known by the time of its save."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._listed: dict[int, StepSummary] | None = None
        self._records: Records | None = None
        self._signs: object = None
        self._path: str | None = None
        self._points: dict[_Save, m.Point] = {}
        self._counts: dict[_Save, dict[str, Any]] = {}
        self._counting: tuple[_Save, Flat, list[LazyArray]] | None = None

    def steps(self, edition: int) -> m.StepsReply:
        """List the steps again. In a bucket, that is spared while they seem the same."""
        run = self._run
        records = self._records = run.records()
        keys = records and records.keys
        signs = (edition, run.steps(), run.tags(), run.best, keys) if is_url(run.path) else None
        if self._listed is None or signs is None or signs != self._signs:
            found = (x for x in with_records(run, run.summaries()) if x.kind != "metrics")
            self._listed, self._signs = {x.step: x for x in found}, signs
        return self.rows()

    def _known(self) -> list[StepSummary]:
        """The listed steps, with what `count_some` has found."""
        listed = (self._listed or {}).values()
        return [replace(x, **self._counts.get((x.step, x.time), {})) for x in listed]

    def rows(self) -> m.StepsReply:
        rule = self._run.best
        best = rule and (text(rule[0]), rule[1] == "min")
        recorded = self._records.with_statistics if self._records else {}
        return {"steps": [_row(x, x.step in recorded) for x in self._known()], "best": best}

    def count_some(self) -> None:
        """Search for a moment for NaN and Inf in the steps that have no count of them yet."""
        deadline = time.perf_counter() + _SERIES_SECONDS
        for step in self._known():
            if step.nonfinite is None and not step.error:
                try:
                    if not self._count(step, deadline):
                        return
                except (CheckpointError, OSError) as error:
                    self._counts[step.step, step.time] = {"error": str(error)}

    def _count(self, step: StepSummary, deadline: float) -> bool:
        """Whether it was done in time. If not, the next call goes on with it."""
        key = step.step, step.time
        if self._counting is None or self._counting[0] != key:
            flat = Flat.of(open_listed(self._run, step.step))
            self._counting = key, flat, unmeasured(flat.leaves)
        _, flat, left = self._counting
        while left:
            batch = [left.pop()]
            while (
                left
                and sum(x.nbytes for x in (*batch, left[-1])) <= _BATCH_BYTES
                and len(batch) < 128
            ):
                batch.append(left.pop())
            stats(batch)  # the step's cache keeps them
            if time.perf_counter() > deadline:
                return False
        found, self._counting = counted(step, flat), None
        self._counts[key] = {"nonfinite": found.nonfinite, "nbytes": found.nbytes}
        return time.perf_counter() < deadline

    def contradicts(self, opened: Checkpoint) -> bool:
        """Whether the list lacks this step, or has another save of it."""
        if self._listed is None or opened.step is None:
            return False
        listed = self._listed.get(opened.step)
        return listed is None or listed.time != opened.time

    def series(self, path: str, after: int | None) -> m.SeriesReply:
        """A leaf's statistics at the listed steps beyond `after`, as many as a moment allows."""
        if self._listed is None:
            self.steps(0)
        if path != self._path:
            self._path, self._points = path, {}
        deadline = time.perf_counter() + _SERIES_SECONDS
        points: list[m.Point] = []
        outdated = False
        for step, listed in (self._listed or {}).items():
            if after is not None and step <= after:
                continue
            if points and time.perf_counter() > deadline:
                return {"points": points, "more": True, "outdated": outdated}
            key = step, listed.time
            if key not in self._points and not listed.error:
                if point := self._point(listed, path):
                    self._points[key] = point
                else:
                    outdated = True
            points.append(self._points.get(key, {"step": step}))
        return {"points": points, "more": False, "outdated": outdated}

    def _point(self, listed: StepSummary, path: str) -> m.Point | None:
        """None if the step that was listed cannot be read any more."""
        try:
            recorded = self._records.arrays(listed.step, path) if self._records else {}
            leaf: object = next(iter(recorded.values()), None)
            if leaf is None and listed.kind == "checkpoint":
                opened = Checkpoint(self._run.contents(listed.step))
                if opened.time != listed.time:
                    return None
                leaf = opened._flat.by_path.get(path)
            found = leaf_stats(as_array(leaf))
        except (CheckpointError, OSError):
            return None
        if found is None:
            return {"step": listed.step}
        nonfinite = sum(troubling_in(path, found))
        return {"step": listed.step, "nonfinite": nonfinite, **figures(found)}


def _row(step: StepSummary, has_record: bool) -> m.StepRow:
    return {
        "step": step.step,
        "time": step.time if step.time and math.isfinite(step.time) else None,
        "metrics": [(text(name), _metric(value)) for name, value in step.metrics.items()],
        "tags": list(map(text, step.tags)),
        "best": step.best,
        "record": has_record,
        "bytes": step.nbytes,
        "nonfinite": step.nonfinite,
        "error": step.error and text(step.error),
    }


def _metric(value: object) -> float | str:
    return number(value) if isinstance(value, int | float) else text(value, 200)
