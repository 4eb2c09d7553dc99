"""Rows, leaves and steps as the page draws them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._display.outline import notable_kind
from ..core._analysis.pooling import pooled_counts, tightened
from ..core._analysis.stats import LeafStats, leaf_stats
from ..core._arrays.dispatch import is_abstract
from ..core._arrays.dtypes import is_numeric
from ..core._arrays.lazy import has_values
from ..core._arrays.spec import Array, Spec
from ..core._runtime.text import listing, shorten
from . import messages as m
from .diff_table import DiffTable
from .heatmap_tiles import values_text
from .leaf_table import Columns, LeafTable, members
from .visible_rows import VisibleRow
from .weak_leaves import NonArray, as_stored, describe
from .wire import explain, figure, number, text

_SPIKE_BINS = 31
_MOST_BLENDED = 1000
"""A group of more leaves shows no dtype or histogram, which take a pass over them all."""


def sums_at(sums: Columns, i: int) -> m.Sums:
    """The figures of the group `i` of a rollup."""
    return {
        "count": int(sums["count"][i]),
        "size": int(sums["size"][i]),
        "bytes": int(sums["bytes"][i]),
        "nan": int(sums["nan"][i]),
        "inf": int(sums["inf"][i]),
        "tied": int(sums["tied"][i]),
        "pending": int(sums["pending"][i]),
        "failed": int(sums["failed"][i]),
        "differing": int(sums["differing"][i]),
        "broke": int(sums["broke"][i]),
        "mean": figure(float(sums["mean"][i])),
        "std": figure(float(sums["std"][i])),
        "min": figure(float(sums["min"][i])),
        "max": figure(float(sums["max"][i])),
        "change": figure(float(sums["change"][i])),
        "delta": figure(float(sums["delta"][i])),
        "cosine": figure(float(sums["cosine"][i])),
    }


def tick_state(ticked: Array, entries: Sequence[int] | Array) -> m.Ticked:
    found = ticked[members([entries])]
    return "false" if not found.any() else "true" if found.all() else "mixed"


def rows(
    table: LeafTable, shown: list[VisibleRow], ticked: Array, whole_bytes: int
) -> list[m.PageRow]:
    sums = table.rollup([row.entries for row in shown])
    found = []
    for i, row in enumerate(shown):
        own = sums_at(sums, i)
        one: m.PageRow = {
            **m.RowFacts(),
            **own,
            "id": row.id,
            "name": shorten(row.name, 300),
            "depth": row.depth,
            "parent": row.parent,
            "tick": tick_state(ticked, row.entries),
            "share": own["bytes"] / max(whole_bytes, 1),
        }
        if row.leaf is not None:
            _add_leaf(one, table, row.leaf)
        elif row.open is None:
            one["value"] = "None" if row.kind == "NoneType" else f"empty {row.kind}"
        else:
            if one["count"] <= _MOST_BLENDED:
                dtypes = {_dtype(table.specs[j]) for j in row.entries} - {None}
                one["dtype"] = "mixed" if len(dtypes) > 1 else next(iter(dtypes), None)
                one["histogram"] = None if one["pending"] else table.histogram_of(row.entries)
            one["open"], one["kind"] = row.open, notable_kind(row.kind)
        if row.about:
            one["about"] = shorten(row.about, 300)
        if isinstance(table, DiffTable):
            one["same"] = not (one["differing"] or one["pending"] or one["failed"])
        found.append(one)
    return found


def _dtype(spec: Spec | NonArray) -> str | None:
    return as_stored(spec).name if isinstance(spec, Spec) else None


def _add_leaf(row: m.PageRow, table: LeafTable, i: int) -> None:
    spec, found = table.specs[i], table.stats[i]
    row["path"], row["error"] = table.paths[i], table.errors.get(i)
    if isinstance(spec, Spec):
        row["shape"], row["dtype"] = list(spec.shown_shape), _dtype(spec)
        if found and (bins := _bins(found)):
            row["histogram"] = bins["counts"]
        if found and (ends := _whole_ends(found)):
            row["ends"] = ends
    else:
        row["value"] = shorten(" ".join(spec.text.split("\n")), 120)
    if table.columns["tied"][i]:
        twins = np.flatnonzero(table.ties == table.ties[i])[:5].tolist()
        row["twins"] = listing([table.paths[j] for j in twins if j != i], 3)
    if isinstance(table, DiffTable) and (status := table.statuses.get(i, "same")) != "same":
        # A figure in the row says "changed" better than a badge on every row would.
        plain = status == "changed" and not np.isnan(table.columns["change"][i])
        if not plain:
            row["status"], row["detail"] = status, table.details.get(i)
        if i in table.shifts:
            row["value"] = table.shifts[i]


def _whole_ends(found: LeafStats) -> tuple[str, str] | None:
    return (str(found.min), str(found.max)) if type(found.min) is int else None


def _bins(found: LeafStats) -> m.Bins | None:
    if found.histogram is None or found.size < 2:
        return None
    bins = tightened(found.histogram, found.min, found.max)
    edges, counts = list(bins.edges), list(bins.counts)
    if edges[0] == edges[-1] and (spike := pooled_counts([bins], _SPIKE_BINS)) is not None:
        edges, counts = edges[:1] * (_SPIKE_BINS + 1), list(map(int, spike))
    return {
        "edges": list(map(number, edges)),
        "counts": counts,
        "below": bins.below,
        "above": bins.above,
    }


def figures(found: LeafStats) -> m.Figures:
    low, high, mean, std = (
        None if x is None else number(x) for x in (found.min, found.max, found.mean, found.std)
    )
    return {
        "nan": found.nan,
        "inf": found.inf,
        "zeros": found.zeros,
        "min": low,
        "max": high,
        "mean": mean,
        "std": std,
        "l2": number(found.l2),
    }


def _side(spec: Spec | NonArray, found: LeafStats | None) -> m.LeafSide:
    if not isinstance(spec, Spec):
        return {"dtype": spec.kind, "value": spec.text}
    dtype, nbytes = as_stored(spec)
    side = m.LeafSide(dtype=dtype, shape=list(spec.shown_shape), bytes=nbytes)
    if found:
        side["stats"] = figures(found)
    if found and (bins := _bins(found)):
        side["histogram"] = bins
    if found and (ends := _whole_ends(found)):
        side["ends"] = ends
    return side


def side_of(leaf: object) -> m.LeafSide:
    """One leaf in full."""
    found = leaf_stats(leaf)
    return _side(describe(leaf), found)


def leaf(table: LeafTable, entry: int) -> m.LeafReply:
    """The pane for an entry: each tree's leaf there, and the heatmaps to choose from."""
    table.measure([entry])
    present = table.sides(entry)
    sides = []
    drawn: dict[m.Side, list[int]] = {}
    for label, leaves, i in present:
        try:
            (value,) = leaves.get([i])
            known = table.stats[entry] if label == present[-1][0] else None
            found = known or leaf_stats(value)
            spec = describe(value)
            side = _side(spec, found)
            if isinstance(spec, Spec) and is_abstract(value):
                side["value"] = "A shape and a dtype, with no values."
            elif not has_values(value):
                side["value"] = "Only its statistics were recorded."
            elif isinstance(spec, Spec) and is_numeric(spec) and spec.size and spec.shape:
                drawn[label] = list(spec.shape)
            elif isinstance(spec, Spec) and (spec.size <= 1000 or not spec.shape):
                side["value"] = text(values_text(value))
        except Exception as error:
            side = {**_side(leaves.specs[i], None), "error": explain(error)}
        side["label"] = label
        sides.append(side)
    views = [(label, label.capitalize(), shape) for label, shape in drawn.items()]
    if len(drawn) == 2 and drawn["before"] == drawn["after"]:
        views.insert(0, ("difference", "Difference", drawn["after"]))
    if isinstance(table, DiffTable):
        detail = table.details.get(entry)
    elif scheme := table.leaves.schemes.get(table.paths[entry]):
        detail = f"These are codes of {scheme}. pt.dequantize gives the weights."
    else:
        detail = None
    return {"sides": sides, "views": views, "detail": detail}
