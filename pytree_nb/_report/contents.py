"""What a report holds: the explorer's replies to all that its page may ask, as far as they fit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

import numpy as np

from .._explorer import messages as m
from .._explorer import replies
from .._explorer.explorer import Explorer
from .._explorer.subjects import Subject, run_behind
from .._explorer.timeline import Timeline
from .._explorer.wire import text
from ..core._analysis.check import Findings
from ..core._arrays.spec import Array
from ..core._runtime.gc_pause import collector_paused
from ..core._runtime.text import plural
from ..core._tree.path_text import unquoted
from ..storage._errors import UsageError
from .heatmaps import add_heatmaps, pane_of
from .messages import (
    Contents,
    FindingRow,
    ReportedLeaf,
    ReportedMap,
    ReportedRun,
    ReportedSteps,
    Verdict,
)
from .moments import moments

MOST_LEAVES = 200_000
_MOST_FINDINGS = 500
_MOST_PANES = 5000
_MAP_CELLS = 300_000
_POINTS, _FEWEST_STEPS = 15_000, 12


class Checked(NamedTuple):
    """One source of a report. `name` is what its findings are called by, if there are two."""

    subject: Subject
    name: str
    check: Callable[[], Findings]


@collector_paused()
def contents(explorer: Explorer, sources: Sequence[Checked]) -> Contents:
    """All the data of a report."""
    table = explorer.table
    if len(table.paths) > MOST_LEAVES:
        raise UsageError(f"A report may have {MOST_LEAVES:,} leaves; got {len(table.paths):,}.")
    while table.columns["pending"].any():
        table.work([], 60)
    # What is wrong comes first, so that no all-clear for one source can pass for both.
    checked = sorted(((x, x.check()) for x in sources), key=lambda pair: _soundness(pair[1]))
    findings, omitted = Findings(x for _, found in checked for x in found), list[str]()
    request = explorer.first_request()
    first = explorer.rows(request)
    first["overview"]["location"] = None  # only a notebook's forms use it
    listing: m.Listing = {**request["listing"], "flat": False, "sort": None}
    shown = explorer.listed(listing)
    unfolded = [row.id for row in shown.rows(0, len(shown)) if row.open]
    shown = explorer.listed({**listing, "base": "open"})
    rows = list(shown.rows(0, len(shown)))
    names, groups = [row.name for row in rows], [row.entries for row in rows]
    keys = {sort: shown.sort_keys(sort, names, groups) for sort in get_args(m.SortKey)}
    paths = ["" if row.leaf is None else table.paths[row.leaf] for row in rows]
    keys["path"] = shown.sort_keys("name", paths, groups)
    plots = run_plots(explorer, findings, omitted) if run_behind(explorer.main) else None
    leaves = _panes(explorer, findings, omitted)
    verdicts = [_verdict(explorer, *pair, plots, len(sources), omitted) for pair in checked]
    ticked = np.zeros(len(table.paths), bool)
    mapped = (path for x in (plots["maps"] if plots else ()) for path in x["slice"]["paths"])
    quoted = dict.fromkeys(path for path in (*table.paths, *mapped) if '"' in path)
    return {
        "first": first,
        "rows": replies.rows(table, rows, ticked, first["overview"]["total"]["bytes"]),
        "unfolded": unfolded,
        "unquoted": [(path, unquoted(path)) for path in quoted],
        "ranks": {sort: _ranks(values) for sort, values in keys.items()},
        "treemaps": {
            x: explorer.treemap({"listing": listing, "weight": x}) for x in get_args(m.Weight)
        },
        "about": explorer.about({}),
        "leaves": leaves,
        "run": plots,
        "verdicts": verdicts,
        "omitted": omitted,
    }


def _soundness(findings: Findings) -> tuple[bool, bool]:
    return not any(x.kind in ("nan", "inf") for x in findings), not findings


def _verdict(
    explorer: Explorer,
    source: Checked,
    findings: Findings,
    plots: ReportedRun | None,
    among: int,
    omitted: list[str],
) -> Verdict:
    whose, second = f" of {source.name}" if among > 1 else "", source.subject is not explorer.main
    shown = findings[: _MOST_FINDINGS // among]
    if more := len(findings) - len(shown):
        omitted.append(f"The last {plural(more, 'finding')}{whose}.")
    troubles = (x["trouble"] for x in (plots["maps"] if plots else ()) if x["second"] == second)
    named = [(x["step"], x["path"]) for x in troubles if x]
    named += ((x.step, x.path) for x in shown if x.step is not None and x.path)
    return {
        "text": text(" ".join([f"{findings._table()._title}{whose}.", *findings._notes])),
        "second": second,
        "findings": [
            FindingRow(kind=x.kind, step=x.step, path=x.path, message=text(x.message))
            for x in shown
        ],
        "moments": moments(source.subject, named),
    }


def _ranks(keys: Array) -> list[int | None]:
    ranks = np.unique(keys, return_inverse=True)[1].tolist()
    return [None if missing else rank for rank, missing in zip(ranks, np.isnan(keys), strict=True)]


def _panes(explorer: Explorer, findings: Findings, omitted: list[str]) -> list[ReportedLeaf]:
    """The panes and heatmaps of the leaves, the most notable first."""
    table, named = explorer.table, {x.path for x in findings}
    columns = table.columns
    is_named = np.array([path in named for path in table.paths], bool)
    notability = columns["bytes"], np.nan_to_num(columns["change"]), is_named
    order = np.lexsort(notability)[::-1].tolist()
    found = [pane_of(explorer, table.paths[i]) for i in order[:_MOST_PANES]]
    if left := len(order) - len(found):
        omitted.append(f"The histograms and heatmaps of {plural(left, 'leaf', 'leaves')}.")
    add_heatmaps(explorer, [x for x in found if x["pane"]["views"]], omitted)
    return found


def run_plots(explorer: Explorer, findings: Findings, omitted: list[str]) -> ReportedRun:
    """A run's steps and metrics, with its map and leaf statistics at as many steps as fit."""
    timelines = [explorer.timeline(x) for x in (False, True)[: 1 + explorer.has_second_run]]
    omitted.append(f"The tables of the other steps. This one is of {explorer.main.title}.")
    maps: list[ReportedMap] = []
    for timeline in timelines:
        timeline.most_cells = _MAP_CELLS // len(timelines)
        for recorded in sorted({timeline.map_of(x).is_recorded for x in (True, False)}):
            maps += _maps(timeline, recorded, second=timeline is not timelines[0])
    if (stride := max(x["slice"]["stride"] for x in maps)) > 1:
        omitted.append(
            f"In the run map, all but one step in {stride:,} and those that add a NaN or Inf."
        )
    first, *second = (_steps_and_series(x, findings, omitted) for x in timelines)
    return {"first": first, "second": second[0] if second else None, "maps": maps}


def _maps(timeline: Timeline, recorded: bool, *, second: bool) -> list[ReportedMap]:
    run_map = timeline.map_of(recorded)
    run_map.read_all()
    figures, trouble = run_map.figures or ["growth"], run_map.trouble()
    return [
        {"second": second, "figure": x, "slice": run_map.whole(x), "trouble": trouble}
        for x in figures
    ]


def _steps_and_series(timeline: Timeline, findings: Findings, omitted: list[str]) -> ReportedSteps:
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
