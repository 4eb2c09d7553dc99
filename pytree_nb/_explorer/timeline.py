"""A store's steps as the page lists them, and a leaf's statistics over those same steps."""

from __future__ import annotations

import math
import time

from ..core._analysis.nonfinite import troubling_in
from ..core._analysis.stats import leaf_stats
from ..storage._errors import CheckpointError
from ..storage._open.checkpoint import Checkpoint
from ..storage._runs.history import summaries
from ..storage._runs.native import NativeRun
from ..storage._runs.protocol import StepSummary
from . import messages as m
from .leaf_table import as_array
from .replies import figures
from .wire import number, text

_SERIES_SECONDS = 0.15


class Timeline:
    """The steps of a run as they were last listed. A step is known by the time of its save."""

    def __init__(self, run: NativeRun) -> None:
        self._run = run
        self._listed: dict[int, StepSummary] | None = None
        self._signs: object = None
        self._path: str | None = None
        self._points: dict[tuple[int, float | None], m.Point] = {}

    def steps(self, edition: int) -> m.StepsReply:
        """List the steps again. In a bucket, that is spared while they seem the same."""
        run = self._run
        signs = None if run.place.is_local else (edition, run.steps(), run.tags(), run.best)
        if self._listed is None or signs is None or signs != self._signs:
            self._listed, self._signs = {x.step: x for x in summaries(run)}, signs
        best = run.best and (text(run.best[0]), run.best[1] == "min")
        return {"steps": list(map(_row, self._listed.values())), "best": best}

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
            opened = Checkpoint(self._run.contents(listed.step))
            if opened.time != listed.time:
                return None
            found = leaf_stats(as_array(opened._flat.by_path.get(path)))
        except (CheckpointError, OSError):
            return None
        if found is None:
            return {"step": listed.step}
        nonfinite = sum(troubling_in(path, found))
        return {"step": listed.step, "nonfinite": nonfinite, **figures(found)}


def _row(step: StepSummary) -> m.StepRow:
    return {
        "step": step.step,
        "time": step.time if step.time and math.isfinite(step.time) else None,
        "metrics": [(text(name), _metric(value)) for name, value in step.metrics.items()],
        "tags": list(map(text, step.tags)),
        "best": step.best,
        "bytes": step.nbytes,
        "nonfinite": step.nonfinite,
        "error": step.error and text(step.error),
    }


def _metric(value: object) -> float | str:
    return number(value) if isinstance(value, int | float) else text(value, 200)
