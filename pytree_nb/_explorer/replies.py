"""Rows, leaves and steps as the page draws them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core._analysis.nonfinite import troubling_in
from ..core._analysis.stats import FIGURES, LeafStats, leaf_stats
from ..core._arrays.dispatch import is_abstract
from ..core._arrays.dtypes import is_numeric
from ..core._arrays.spec import Array, Spec
from ..core._runtime.text import listing, shorten
from ..storage._errors import CheckpointError
from ..storage._store import Store
from .diff_table import DiffTable
from .leaf_table import Columns, LeafTable, as_array, members
from .visible_rows import VisibleRow
from .weak_leaves import NonArray, describe
from .wire import Json, explain, figure, number, text

_COUNTS = ("count", "size", "bytes", "nan", "inf", "tied", "pending", "failed", "differing")
_FIGURES = ("mean", "std", "min", "max", "change", "delta", "cosine")
_PLAIN_KINDS = ("dict", "OrderedDict", "list", "tuple")
_SERIES_SECONDS = 0.15
_MOST_BLENDED = 1000
"""A group of more leaves shows no dtype or histogram, which take a pass over them all."""


def sums_at(sums: Columns, i: int) -> Json:
    counts: Json = {name: int(sums[name][i]) for name in _COUNTS}
    return counts | {name: figure(float(sums[name][i])) for name in _FIGURES}


def tick_state(ticked: Array, entries: Sequence[int] | Array) -> str:
    """In the words of `aria-checked`."""
    found = ticked[members([entries])]
    return "false" if not found.any() else "true" if found.all() else "mixed"


def rows(table: LeafTable, shown: list[VisibleRow], ticked: Array, whole_bytes: int) -> list[Json]:
    sums = table.rollup([row.entries for row in shown])
    found = []
    for i, row in enumerate(shown):
        one: Json = sums_at(sums, i) | {
            "id": row.id,
            "name": shorten(row.name, 300),
            "depth": row.depth,
        }
        one |= {"parent": row.parent, "tick": tick_state(ticked, row.entries)}
        one["share"] = one["bytes"] / max(whole_bytes, 1)
        if row.leaf is not None:
            one |= _leaf_row(table, row.leaf)
        elif row.open is None:
            one["value"] = "None" if row.kind == "NoneType" else f"empty {row.kind}"
        else:
            if one["count"] <= _MOST_BLENDED:
                dtypes = {_dtype(table.specs[j]) for j in row.entries} - {None}
                one["dtype"] = "mixed" if len(dtypes) > 1 else next(iter(dtypes), None)
                one["histogram"] = None if one["pending"] else table.histogram_of(row.entries)
            one |= {"open": row.open, "kind": "" if row.kind in _PLAIN_KINDS else row.kind}
        if row.about:
            one["about"] = shorten(row.about, 300)
        if isinstance(table, DiffTable):
            one["same"] = not (one["differing"] or one["pending"] or one["failed"])
        found.append(one)
    return found


def _dtype(spec: Spec | NonArray) -> str | None:
    return spec.shown_dtype if isinstance(spec, Spec) else None


def _leaf_row(table: LeafTable, i: int) -> Json:
    spec, found = table.specs[i], table.stats[i]
    row: Json = {"path": table.paths[i], "error": table.errors.get(i)}
    if isinstance(spec, Spec):
        row |= {"shape": list(spec.shown_shape), "dtype": spec.shown_dtype}
        if found and found.histogram and found.size > 1:
            row["histogram"] = list(found.histogram.counts)
    else:
        row["value"] = shorten(" ".join(spec.text.split("\n")), 120)
    if table.columns["tied"][i]:
        twins = np.flatnonzero(table.ties == table.ties[i])[:5].tolist()
        row["twins"] = listing([table.paths[j] for j in twins if j != i], 3)
    if isinstance(table, DiffTable) and (status := table.statuses.get(i, "same")) != "same":
        # A figure in the row says "changed" better than a badge on every row would.
        plain = status == "changed" and not np.isnan(table.columns["change"][i])
        if not plain or "value" in row:
            row |= {"status": status, "detail": table.details.get(i)}
    return row


def side(spec: Spec | NonArray, found: LeafStats | None) -> Json:
    """One leaf in full."""
    if not isinstance(spec, Spec):
        return {"dtype": spec.kind, "value": spec.text}
    about: Json = {"dtype": spec.shown_dtype, "shape": list(spec.shown_shape), "bytes": spec.nbytes}
    if found:
        about["stats"] = {name: number(getattr(found, name)) for name in FIGURES}
    if found and (bins := found.histogram) and found.size > 1:
        about["histogram"] = {"edges": list(map(number, bins.edges)), "counts": list(bins.counts)}
        about["histogram"] |= {"below": bins.below, "above": bins.above}
    return about


def side_of(leaf: Any) -> Json:
    found = leaf_stats(leaf)
    return side(describe(leaf), found)


def leaf(table: LeafTable, entry: int) -> Json:
    """The pane for an entry: each tree's leaf there, and the heatmaps to choose from."""
    table.measure([entry])
    present = table.sides(entry)
    sides, drawn = [], {}
    for label, leaves, i in present:
        try:
            (value,) = leaves.get([i])
            known = table.stats[entry] if label == present[-1][0] else None
            found = known or leaf_stats(value)
            spec = describe(value)
            about = side(spec, found)
            if isinstance(spec, Spec) and is_abstract(value):
                about["value"] = "A shape and a dtype, with no values."
            elif isinstance(spec, Spec) and is_numeric(spec) and spec.size and spec.shape:
                drawn[label] = list(spec.shape)
            elif isinstance(spec, Spec) and (spec.size <= 1000 or not spec.shape):
                about["value"] = text(np.asarray(value) if not spec.traits else value[...])
        except Exception as error:
            about = side(leaves.specs[i], None) | {"error": explain(error)}
        sides.append(about | {"label": label})
    views = [[label, label.capitalize(), shape] for label, shape in drawn.items()]
    if len(drawn) == 2 and drawn["before"] == drawn["after"]:
        views.insert(0, ["difference", "Difference", drawn["after"]])
    detail = table.details.get(entry) if isinstance(table, DiffTable) else None
    return {"sides": sides, "views": views, "detail": detail}


def steps(store: Store) -> list[Json]:
    return [
        {
            "step": step.step,
            "time": figure(float(step.time)) if step.time else None,
            "metrics": [[text(name), _metric(value)] for name, value in step.metrics.items()],
            "tags": list(map(text, step.tags)),
            "best": step.best,
            "bytes": step.nbytes,
            "nonfinite": step.nonfinite,
            "error": step.error and text(step.error),
        }
        for step in store._summaries()
    ]


def _metric(value: Any) -> Any:
    return number(value) if isinstance(value, int | float) else text(value, 200)


def series(store: Store, path: str, after: int | None) -> Json:
    """A leaf's statistics at the steps beyond `after`, for as many as a moment allows."""
    deadline = time.perf_counter() + _SERIES_SECONDS
    points: list[Json] = []
    for step in store.steps():
        if after is not None and step <= after:
            continue
        if points and time.perf_counter() > deadline:
            return {"points": points, "more": True}
        points.append({"step": step})
        try:
            found = leaf_stats(as_array(store._checkpoint(step)._flat.by_path[path]))
        except (KeyError, CheckpointError, OSError):
            continue  # a gap in the plot; the list of steps says which cannot be read
        if found:
            points[-1] |= {name: number(getattr(found, name)) for name in FIGURES}
            points[-1]["nonfinite"] = sum(troubling_in(path, found))
    return {"points": points, "more": False}
