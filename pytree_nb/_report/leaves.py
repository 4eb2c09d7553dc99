"""The panes and heatmaps of a report, the most notable leaves first, as far as there is room."""

from __future__ import annotations

import math

import numpy as np

from .._explorer import messages as m
from .._explorer.explorer import Explorer
from ..core._analysis.check import Findings
from ..core._analysis.stats import MOST_DOWNLOAD
from ..core._runtime.text import plural
from ..storage._errors import CheckpointError
from .messages import ReportedLeaf

_MOST_PANES = 5000
_HEATMAP_BYTES = 2_400_000
_FEWEST_CELLS, _MOST_CELLS, _MOST_IN_A_ROW = 1024, 32_768, 256


def leaves_in_full(
    explorer: Explorer, findings: Findings, omitted: list[str]
) -> list[ReportedLeaf]:
    table, named = explorer.table, {x.path for x in findings}
    columns = table.columns
    is_named = np.array([path in named for path in table.paths], bool)
    order = np.lexsort((columns["bytes"], np.nan_to_num(columns["change"]), is_named))[
        ::-1
    ].tolist()
    found: list[ReportedLeaf] = []
    for path in (table.paths[i] for i in order[:_MOST_PANES]):
        pane = explorer.leaf({"path": path})
        pane.pop("expression", None)
        pane["views"] = pane["views"][:1] if pane["views"][2:] else pane["views"][-1:]
        found.append({"path": path, "pane": pane, "tile": None})
    if left := len(order) - len(found):
        omitted.append(f"The histograms and heatmaps of {plural(left, 'leaf', 'leaves')}.")
    _add_heatmaps(explorer, [x for x in found if x["pane"]["views"]], omitted)
    return found


def _add_heatmaps(explorer: Explorer, drawn: list[ReportedLeaf], omitted: list[str]) -> None:
    is_far = any(x.leaves.remote for x in explorer.subjects)
    is_far &= bool(explorer.table.columns["bytes"].sum() > MOST_DOWNLOAD)
    room = 0 if is_far else _HEATMAP_BYTES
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
        why = "to spare a second download" if is_far else "for lack of room or of readable values"
        omitted.append(f"The heatmaps of {plural(left, 'leaf', 'leaves')}, {why}.")
    if left < len(drawn):
        first = " Of an array with more than two axes it shows the first slice."
        omitted.append(
            f"The values themselves, beyond heatmaps of at most {cells:,} cells each."
            + first * any(len(x) > 2 for x in shapes)
            + " Where both sides have one shape, it shows their difference." * bool(explorer.other)
        )


def _axes(shape: list[int]) -> tuple[int | None, int]:
    """The two longest, as `viewport.js` chooses them."""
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
