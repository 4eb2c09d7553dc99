"""What a report holds: the explorer's replies to all that its page may ask, as far as they fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import get_args

import numpy as np

from .._explorer import messages as m
from .._explorer import replies
from .._explorer.explorer import Explorer
from .._explorer.subjects import run_behind
from .._explorer.timeline import Timeline
from .._explorer.wire import text
from ..core._analysis.check import Findings
from ..core._analysis.stats import MOST_DOWNLOAD
from ..core._arrays.spec import Array
from ..core._runtime.text import plural
from ..core._tree.path_text import unquoted
from ..storage._errors import CheckpointError, UsageError
from .messages import Contents, FindingRow, ReportedLeaf, ReportedMap, ReportedRun, ReportedSteps

MOST_LEAVES = 200_000
_MOST_FINDINGS = 500
_MOST_PANES = 5000
_HEATMAP_BYTES = 2_400_000
_FEWEST_CELLS, _MOST_CELLS, _MOST_IN_A_ROW = 1024, 32_768, 256
_MAP_CELLS = 300_000
_POINTS, _FEWEST_STEPS = 15_000, 12


def contents(explorer: Explorer, check: Callable[[], Findings], whose: str) -> Contents:
    """All the data of a report. In its verdict, `whose` follows the count of checked arrays."""
    table = explorer.table
    if len(table.paths) > MOST_LEAVES:
        raise UsageError(f"A report may have {MOST_LEAVES:,} leaves; got {len(table.paths):,}.")
    while table.columns["pending"].any():
        table.work([], 60)
    findings, omitted = check(), list[str]()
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
    if (more := len(findings) - _MOST_FINDINGS) > 0:
        omitted.append(f"The last {plural(more, 'finding')}.")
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
        "verdict": text(" ".join([f"{findings._table()._title}{whose}.", *findings._notes])),
        "findings": [
            FindingRow(kind=x.kind, step=x.step, path=x.path, message=text(x.message))
            for x in findings[:_MOST_FINDINGS]
        ],
        "omitted": omitted,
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
    found: list[ReportedLeaf] = []
    for path in (table.paths[i] for i in order[:_MOST_PANES]):
        pane = explorer.leaf({"path": path})
        pane.pop("expression", None)
        views = pane["views"]  # keep the difference, which comes first, or else the later side
        pane["views"] = views[:1] if len(views) > 2 else views[-1:]
        found.append({"path": path, "pane": pane, "tile": None})
    if left := len(order) - len(found):
        omitted.append(f"The histograms and heatmaps of {plural(left, 'leaf', 'leaves')}.")
    _add_heatmaps(explorer, [x for x in found if x["pane"]["views"]], omitted)
    return found


def _add_heatmaps(explorer: Explorer, drawn: list[ReportedLeaf], omitted: list[str]) -> None:
    is_large_download = any(x.leaves.remote for x in explorer.subjects)
    is_large_download &= bool(explorer.table.columns["bytes"].sum() > MOST_DOWNLOAD)
    room = 0 if is_large_download else _HEATMAP_BYTES
    shapes = [x["pane"]["views"][0][2] for x in drawn]
    cells, cell_bytes = _MOST_CELLS, 8 if explorer.other else 4
    while (
        cells > _FEWEST_CELLS
        and sum(math.prod(_bins(x, cells)) for x in shapes) * cell_bytes > room
    ):
        cells = cells * 9 // 10
    for leaf, shape in zip(drawn, shapes, strict=True):
        if room > 0:
            leaf["tile"] = tile = _tile(explorer, leaf, shape, cells)
            room -= len(tile["buffer"]) if tile else 0
        if leaf["tile"] is None:
            leaf["pane"]["views"] = []
    if left := sum(x["tile"] is None for x in drawn):
        why = (
            "to spare a second download"
            if is_large_download
            else "for lack of room or of readable values"
        )
        omitted.append(f"The heatmaps of {plural(left, 'leaf', 'leaves')}, {why}.")
    if left < len(drawn):
        note = f"The values themselves, beyond heatmaps of at most {cells:,} cells each."
        if any(len(x) > 2 for x in shapes):
            note += " Of an array with more than two axes it shows the first slice."
        if explorer.other:
            note += " Where both sides have one shape, it shows their difference."
        omitted.append(note)


def _axes(shape: list[int]) -> tuple[int | None, int]:
    """The two longest axes, as `viewport.js` chooses them."""
    if len(shape) < 2:
        return None, 0
    first, second = sorted(sorted(range(len(shape)), key=lambda axis: (shape[axis], axis))[-2:])
    return first, second


def _size(shape: list[int]) -> tuple[int, int]:
    rows, columns = _axes(shape)
    return 1 if rows is None else shape[rows], shape[columns]


def _bins(shape: list[int], cells: int) -> tuple[int, int]:
    rows, columns = _size(shape)
    down = min(rows, math.isqrt(cells // 2))
    return down, min(columns, cells // down, _MOST_IN_A_ROW)


def _tile(explorer: Explorer, leaf: ReportedLeaf, shape: list[int], cells: int) -> m.Tile | None:
    request = m.TileRequest(
        path=leaf["path"],
        side=leaf["pane"]["views"][0][0],
        axes=_axes(shape),
        index=[0] * len(shape),
        start=(0, 0),
        size=_size(shape),
        bins=_bins(shape, cells),
        pooling="extreme",
    )
    try:
        tile = explorer.tile(request)
    except (CheckpointError, OSError):
        return None
    return tile if math.prod(tile["shape"]) <= _MOST_IN_A_ROW else {**tile, "texts": None}


def run_plots(explorer: Explorer, findings: Findings, omitted: list[str]) -> ReportedRun:
    """A run's steps and metrics, with its map and leaf statistics at as many steps as fit."""
    timeline = explorer.timeline()
    timeline.most_cells = _MAP_CELLS
    omitted.append(f"The tables of the other steps. This one is of {explorer.main.title}.")
    kinds = {timeline.map_of(x).is_recorded for x in (True, False)}
    maps = [x for recorded in sorted(kinds) for x in _maps(timeline, recorded)]
    if (stride := max(x["slice"]["stride"] for x in maps)) > 1:
        omitted.append(
            f"In the run map, all but one step in {stride:,} and those that add a NaN or Inf."
        )
    first = _steps_and_series(timeline, findings, omitted)
    second = (
        _steps_and_series(explorer.timeline(True), findings, omitted)
        if explorer.has_second_run
        else None
    )
    return {"first": first, "second": second, "maps": maps}


def _maps(timeline: Timeline, recorded: bool) -> list[ReportedMap]:
    run_map = timeline.map_of(recorded)
    run_map.read_all()
    figures, trouble = run_map.figures or ["growth"], run_map.trouble()
    return [{"figure": x, "slice": run_map.whole(x), "trouble": trouble} for x in figures]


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
