"""A run's steps as the page lists them, and a leaf's statistics over those same steps."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..core._analysis.nonfinite import troubling_in
from ..core._analysis.pooling import tightened
from ..core._analysis.stats import LeafStats, leaf_stats, stats
from ..storage._errors import CheckpointError
from ..storage._open.checkpoint import Checkpoint
from ..storage._places.schemes import is_url
from ..storage._runs.protocol import BaseRun, StepSummary
from ..storage._runs.records import Records
from ..storage._runs.timeline import Timeline as RunTimeline
from ..storage._runs.timeline import with_counts
from . import messages as m
from .curves import curve_rows
from .leaf_table import as_array
from .measuring import TIME_SLICE, StepMeasurement
from .replies import figures
from .run_map import MOST_CELLS, RunMap, SaveKey
from .wire import number, text


class Timeline:
    """The cached list of a run's steps. The time of its save tells a step from its rewrite."""

    def __init__(self, run: BaseRun) -> None:
        self._run = run
        self._listed: dict[int, StepSummary] | None = None
        self._records: Records | None = None
        self._curves: list[m.CurveRow] = []
        self._notes: list[str] = []
        self._signature: object = None
        self._listed_signature: object = None
        self._maps: dict[bool, RunMap] = {}
        self.most_cells = MOST_CELLS
        self._path: str | None = None
        self._points: dict[SaveKey, m.Point] = {}
        self._counts: dict[SaveKey, dict[str, Any]] = {}
        self._counting: StepMeasurement | None = None

    def _records_and_signature(self) -> tuple[Records, object]:
        """The records, and a value that changes when a step or a metric is added or deleted."""
        records = self._run.records()
        return records, (self._run.steps(), records.keys, self._run.logs_version())

    def has_changed(self) -> bool:
        return self._records_and_signature()[1] != self._signature

    def steps(self, edition: int) -> m.StepsReply:
        """List the steps again. For a bucket, the cached list serves while they seem the same."""
        run = self._run
        self._records, self._signature = self._records_and_signature()
        signature = (edition, self._signature, run.tags(), run.best) if is_url(run.path) else None
        if self._listed is None or signature is None or signature != self._listed_signature:
            whole = RunTimeline(run, records=self._records)
            self._listed, self._listed_signature = {x.step: x for x in whole.steps}, signature
            self._curves = curve_rows(whole.curves)
            self._notes = [
                *map(text, [*whole.logged.notes, *(x.reason for x in whole.logged.unread)])
            ]
        return self.rows()

    def _counted_steps(self) -> list[StepSummary]:
        """The listed steps, with what `count_some` has found."""
        listed = (self._listed or {}).values()
        return [replace(x, **self._counts.get((x.step, x.time), {})) for x in listed]

    def rows(self) -> m.StepsReply:
        rule = self._run.best
        best = rule and (text(rule[0]), rule[1] == "min")
        recorded = self._records.with_statistics if self._records else {}
        steps = [_row(x, x.step in recorded) for x in self._counted_steps()]
        return {"steps": steps, "best": best, "curves": self._curves, "notes": self._notes}

    def count_some(self) -> None:
        """For one time slice, count NaN and Inf in the steps that have no count yet."""
        deadline = time.perf_counter() + TIME_SLICE
        for step in self._counted_steps():
            if step.nonfinite is None and not step.error:
                try:
                    if not self._count(step, deadline):
                        return
                except (CheckpointError, OSError) as error:
                    self._counts[step.step, step.time] = {"error": str(error)}

    def _count(self, step: StepSummary, deadline: float) -> bool:
        """Count in one step, and say whether time is left. If not, the next call goes on."""
        key = step.step, step.time
        if self._counting is None or self._counting.key != key:
            self._counting = StepMeasurement(self._run, *key)
        if not self._counting.advance(deadline):
            return False
        found, self._counting = with_counts(step, self._counting.flat), None
        self._counts[key] = {"nonfinite": found.nonfinite, "nbytes": found.nbytes}
        return time.perf_counter() < deadline

    def map_of(self, recorded: bool) -> RunMap:
        """The map of the checkpoints or, if `recorded` or there are none, of any records."""
        if self._listed is None:
            self.steps(0)
        saves = [(x.step, x.time) for x in (self._listed or {}).values() if x.kind == "checkpoint"]
        files = self._records.with_statistics if self._records else {}
        recorded = bool(files) and (recorded or not saves)
        if recorded not in self._maps:
            self._maps[recorded] = RunMap(self._run, recorded=recorded, most_cells=self.most_cells)
        own = [(step, tuple(keys)) for step, keys in files.items()] if recorded else saves
        listed = () if recorded else (self._listed or {}).values()
        finite = {(x.step, x.time) for x in listed if x.nonfinite == 0}
        self._maps[recorded].follow(own, self._records, finite)
        return self._maps[recorded]

    def contradicts(self, opened: Checkpoint) -> bool:
        """Whether the list lacks this step, or has another save of it."""
        if self._listed is None or opened.step is None:
            return False
        listed = self._listed.get(opened.step)
        return listed is None or listed.time != opened.time

    def series(self, request: m.SeriesRequest) -> m.SeriesReply:
        """A leaf's statistics at the listed steps beyond `after`, for one time slice."""
        path, after = request["path"], request["after"]
        if self._listed is None:
            self.steps(0)
        if path != self._path:
            self._path, self._points = path, {}
        deadline = time.perf_counter() + TIME_SLICE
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
            points.append(self._points.get(key, {"step": step}).copy())
            if not request.get("histograms"):
                points[-1].pop("histogram", None)
        return {"points": points, "more": False, "outdated": outdated}

    def points_at(self, step: int) -> dict[str, m.Point]:
        """Every leaf of a listed step that can be read."""
        found: dict[str, LeafStats] = {}
        with suppress(CheckpointError, OSError):
            if self._listed and self._listed[step].kind == "checkpoint":
                found |= stats(Checkpoint(self._run.contents(step)))
        recorded = self._records.arrays(step) if self._records else {}
        found |= {path: own for path, x in recorded.items() if (own := leaf_stats(x))}
        return {path: _point_of(step, path, x) for path, x in found.items()}

    def _point(self, listed: StepSummary, path: str) -> m.Point | None:
        """A leaf's statistics at a listed step. None if that save cannot be read any more."""
        try:
            leaf: object = self._records.leaf(listed.step, path) if self._records else None
            if leaf is None and listed.kind == "checkpoint":
                opened = Checkpoint(self._run.contents(listed.step))
                if opened.time != listed.time:
                    return None
                leaf = opened._flat.by_path.get(path)
            found = leaf_stats(as_array(leaf))
        except (CheckpointError, OSError):
            return None
        return _point_of(listed.step, path, found) if found else {"step": listed.step}


def _point_of(step: int, path: str, found: LeafStats) -> m.Point:
    point: m.Point = {"step": step, "nonfinite": sum(troubling_in(path, found))}
    point = {**point, **figures(found)}
    if found.histogram:
        bins = tightened(found.histogram, found.min, found.max)
        point["histogram"] = {
            "low": bins.edges[0],
            "high": bins.edges[-1],
            "counts": [*bins.counts],
        }
    return point


def _row(step: StepSummary, has_record: bool) -> m.StepRow:
    return {
        "step": step.step,
        "moment": step.moment,
        "time": step.time if step.time and math.isfinite(step.time) else None,
        "metrics": [(text(name), _metric(value)) for name, value in step.metrics.items()],
        "tags": list(map(text, step.tags)),
        "best": step.best,
        "checkpoint": step.kind == "checkpoint",
        "record": has_record,
        "bytes": step.nbytes,
        "nonfinite": step.nonfinite,
        "error": step.error and text(step.error),
    }


def _metric(value: object) -> float | str:
    return number(value) if isinstance(value, int | float) else text(value, 200)
