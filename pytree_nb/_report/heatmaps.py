"""The panes of a report's leaves, with heatmaps that fit its room."""

from __future__ import annotations

import math

from .._explorer import messages as m
from .._explorer.explorer import Explorer
from ..core._analysis.stats import MOST_DOWNLOAD
from ..core._runtime.text import plural
from ..storage._errors import CheckpointError
from .messages import ReportedLeaf

_HEATMAP_BYTES = 2_400_000
_FEWEST_CELLS, _MOST_CELLS, _MOST_IN_A_ROW = 1024, 32_768, 256


def pane_of(explorer: Explorer, path: str) -> ReportedLeaf:
    """A leaf's pane, which has no heatmap yet."""
    pane = explorer.leaf({"path": path})
    pane.pop("expression", None)
    views = pane["views"]  # keep the difference, which comes first, or else the later side
    pane["views"] = views[:1] if len(views) > 2 else views[-1:]
    return {"path": path, "pane": pane, "tile": None}


def small_heatmap(explorer: Explorer, path: str) -> ReportedLeaf:
    """A leaf's pane with a heatmap of the fewest cells, unless that takes a download."""
    leaf = pane_of(explorer, path)
    if (views := leaf["pane"]["views"]) and not explorer.main.leaves.remote:
        leaf["tile"] = _tile(explorer, leaf, views[0][2], _FEWEST_CELLS)
    if leaf["tile"] is None:
        views.clear()
    return leaf


def add_heatmaps(explorer: Explorer, drawn: list[ReportedLeaf], omitted: list[str]) -> None:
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
