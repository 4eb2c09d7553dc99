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
from ..storage._errors import CheckpointError, CorruptCheckpointError
from ..storage._native.manifest import checksum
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
from .twins import twins_of
from .versions import step_versions
from .wire import number, text


class Timeline:
    """The cached list of a run's steps. A step's `SaveKey` tells it from its rewrite."""

    def __init__(self, run: BaseRun) -> None:
        self._run = run
        self._listed: dict[int, StepSummary] | None = None
        self._records: Records | None = None
        self._curves: list[m.CurveRow] = []
        self._notes: list[str] = []
        self._versions: dict[int, str | None] = {}
        self._twins: dict[str, str] | None = None
        self._signature: object = None
        self._listed_signature: object = None
        self._maps: dict[bool, RunMap] = {}
        self.most_cells = MOST_CELLS
        self._names: tuple[str, str | None] | None = None
        self._points: dict[SaveKey, m.Point] = {}
        self._counts: dict[SaveKey, dict[str, Any]] = {}
        self._counting: StepMeasurement | None = None

    def _look(self) -> tuple[Records, dict[int, str | None], object]:
        """The records, the steps' versions, and a value that changes with all that is listed."""
        run, records = self._run, self._run.records()
        versions = step_versions(run, steps := run.steps())
        try:
            tags: object = run.tags()
        except CorruptCheckpointError as error:
            tags = str(error)
        known = {step: versions.get(step, self._versions.get(step)) for step in steps}
        return records, known, (known, tags, run.best, records.keys, run.logs_version())

    def has_changed(self) -> bool:
        return self._look()[2] != self._signature

    def _key(self, step: StepSummary) -> SaveKey:
        recorded = self._records.with_statistics.get(step.step, ()) if self._records else ()
        return step.step, (step.time, self._versions.get(step.step), *recorded)

    def steps(self, edition: int) -> m.StepsReply:
        """List the steps again. For a bucket, the cached list serves while they seem the same."""
        run = self._run
        self._records, self._versions, self._signature = self._look()
        signature = (edition, self._signature) if is_url(run.path) else None
        if self._listed is None or signature is None or signature != self._listed_signature:
            self._twins = None
            whole = RunTimeline(run, records=self._records)
            self._listed, self._listed_signature = {x.step: x for x in whole.steps}, signature
            self._curves = curve_rows(whole.curves)
            self._notes = [
                *map(text, (*(x._sentence() for x in whole.faults), *whole.logged.caveats))
            ]
        return self.rows()

    def _counted_steps(self) -> list[StepSummary]:
        """The listed steps, with what `count_some` has found."""
        listed = (self._listed or {}).values()
        return [replace(x, **self._counts.get(self._key(x), {})) for x in listed]

    def rows(self) -> m.StepsReply:
        rule = self._run.best
        best = rule and (text(rule[0]), rule[1] == "min")
        recorded = self._records.with_statistics if self._records else {}
        steps = [_row(x, x.step in recorded, self._key(x)) for x in self._counted_steps()]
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
                    self._counts[self._key(step)] = {"error": str(error)}

    def _count(self, step: StepSummary, deadline: float) -> bool:
        """Count in one step, and say whether time is left. If not, the next call goes on."""
        key = self._key(step)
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
        saves = [self._key(x) for x in (self._listed or {}).values() if x.kind == "checkpoint"]
        files = self._records.with_statistics if self._records else {}
        recorded = bool(files) and (recorded or not saves)
        if recorded not in self._maps:
            self._maps[recorded] = RunMap(self._run, recorded=recorded, most_cells=self.most_cells)
        own = [(step, tuple(keys)) for step, keys in files.items()] if recorded else saves
        listed = () if recorded else (self._listed or {}).values()
        finite = {self._key(x) for x in listed if x.nonfinite == 0}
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
        if (names := (path, self.twins.get(path))) != self._names:
            self._names, self._points = names, {}
        deadline = time.perf_counter() + TIME_SLICE
        points: list[m.Point] = []
        outdated = False
        for step, listed in (self._listed or {}).items():
            if after is not None and step <= after:
                continue
            if points and time.perf_counter() > deadline:
                return {"points": points, "more": True, "outdated": outdated}
            key = self._key(listed)
            if key not in self._points and not listed.error:
                if point := self._point(listed, path):
                    self._points[key] = point
                else:
                    outdated = True
            points.append(self._points.get(key, {"step": step}).copy())
            if not request.get("histograms"):
                points[-1].pop("histogram", None)
        return {"points": points, "more": False, "outdated": outdated}

    @property
    def twins(self) -> dict[str, str]:
        """For a weight that the records and the checkpoints name differently, its other name."""
        if self._listed is None:
            self.steps(0)
        if self._twins is None:
            self._twins, records = {}, self._records
            listed = (self._listed or {}).values()
            saved = [x.step for x in listed if x.kind == "checkpoint" and not x.error]
            if saved and records and records.with_statistics:
                with suppress(CheckpointError, OSError):
                    records.arrays(max(records.with_statistics))
                    paths = Checkpoint(self._run.contents(saved[-1]))._flat.paths
                    self._twins = twins_of(paths, records.paths())
        return self._twins

    def points_at(self, step: int) -> dict[str, m.Point]:
        """Every leaf of a listed step that can be read."""
        found: dict[str, LeafStats] = {}
        with suppress(CheckpointError, OSError):
            if self._listed and self._listed[step].kind == "checkpoint":
                found |= stats(Checkpoint(self._run.contents(step)))
        recorded = self._records.arrays(step) if self._records else {}
        found |= {path: own for path, x in recorded.items() if (own := leaf_stats(x))}
        found = {self.twins[path]: x for path, x in found.items() if path in self.twins} | found
        return {path: _point_of(step, path, x) for path, x in found.items()}

    def _point(self, listed: StepSummary, path: str) -> m.Point | None:
        """A leaf's statistics at a listed step. None if that save cannot be read any more."""
        try:
            names, records = [path, self.twins.get(path, path)], self._records
            recorded = (
                (records.leaf(listed.step, x) for x in dict.fromkeys(names)) if records else ()
            )
            leaf: object = next((x for x in recorded if x is not None), None)
            if leaf is None and listed.kind == "checkpoint":
                opened = Checkpoint(self._run.contents(listed.step))
                if opened.time != listed.time:
                    return None
                leaves = opened._flat.by_path
                leaf = leaves.get(path, leaves.get(names[1]))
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


def _row(step: StepSummary, has_record: bool, key: SaveKey) -> m.StepRow:
    return {
        "step": step.step,
        "moment": step.moment,
        "version": checksum(ascii(key).encode()),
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
