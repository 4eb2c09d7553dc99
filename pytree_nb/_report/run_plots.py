"""A run in a report: all its steps and metrics, and its map and leaves at as many as fit."""

from __future__ import annotations

import itertools

import numpy as np

from .._explorer import messages as m
from .._explorer.explorer import Explorer
from .._explorer.timeline import Timeline
from ..core._analysis.check import Findings
from ..core._runtime.text import plural
from .messages import ReportedMap, ReportedRun, ReportedSteps

_MAP_CELLS = 300_000
_POINTS, _FEWEST_STEPS = 15_000, 12


def run_plots(explorer: Explorer, findings: Findings, omitted: list[str]) -> ReportedRun:
    timeline = explorer.timeline()
    timeline.most_cells = _MAP_CELLS
    omitted.append(f"The tables of the other steps. This one is of {explorer.main.title}.")
    kinds = {timeline.map_of(x).is_recorded for x in (True, False)}
    maps = [x for recorded in sorted(kinds) for x in _maps(timeline, recorded)]
    if (stride := max(x["slice"]["stride"] for x in maps)) > 1:
        omitted.append(
            f"In the run map, all but one step in {stride:,} and those that add a NaN or Inf."
        )
    first = _steps(timeline, findings, omitted)
    second = _steps(explorer.timeline(True), findings, omitted) if explorer.has_second_run else None
    return {"first": first, "second": second, "maps": maps}


def _maps(timeline: Timeline, recorded: bool) -> list[ReportedMap]:
    run_map = timeline.map_of(recorded)
    run_map.read_all()
    figures, trouble = run_map.figures or ["growth"], run_map.trouble()
    return [{"figure": x, "slice": run_map.whole(x), "trouble": trouble} for x in figures]


def _steps(timeline: Timeline, findings: Findings, omitted: list[str]) -> ReportedSteps:
    listed = timeline.steps(0)
    while any(x["nonfinite"] is None and not x["error"] for x in listed["steps"]):
        timeline.count_some()
        listed = timeline.rows()
    steps = listed["steps"]
    kinds = [
        [x["step"] for x in steps if x["record"]],
        [x["step"] for x in steps if x["checkpoint"]],
    ]
    paths = dict.fromkeys(x.path for x in findings[:100])
    paths |= dict.fromkeys(path for own in kinds if own for path in timeline.points_at(own[-1]))
    kept = set(itertools.islice(paths, _POINTS // _FEWEST_STEPS))
    most = _POINTS // max(len(kept), 1)
    chosen = {own[round(i)] for own in kinds if own for i in np.linspace(0, len(own) - 1, most)}
    series: dict[str, list[m.Point]] = {}
    marked: set[str] = set()  # the leaves plotted with a NaN or Inf since the last chosen step
    for step in sorted(chosen | {x["step"] for x in steps if x["nonfinite"]}):
        points = {path: x for path, x in timeline.points_at(step).items() if path in kept}
        broken = {path for path, x in points.items() if x.get("nonfinite")}
        for path in points if step in chosen else sorted(broken - marked):
            series.setdefault(path, []).append(points[path])
        marked = broken if step in chosen else marked | broken
    if left := len(steps) - len(chosen):
        omitted.append(
            f"In the plots of leaves, {left:,} of {plural(len(steps), 'step')}, "
            "except where they add a NaN or Inf."
        )
    if left := len(paths) - len(kept):
        omitted.append(f"The plots of {plural(left, 'leaf', 'leaves')}.")
    return {"steps": listed, "series": list(series.items())}
