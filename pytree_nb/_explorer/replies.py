"""The replies that describe a table: its rows, the pane of a leaf, the treemap and the metadata."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .._display.outline import Node, notable_kind
from ..core._analysis.pooling import pooled_counts, tightened
from ..core._analysis.stats import LeafStats, leaf_stats
from ..core._arrays.dispatch import is_abstract
from ..core._arrays.dtypes import is_numeric
from ..core._arrays.lazy import has_values
from ..core._arrays.spec import Array, Spec
from ..core._runtime.text import listing, plural, shorten
from ..storage._errors import CheckpointError
from ..storage._open.checkpoint import Checkpoint
from ..storage._runs.log import moment_of
from . import messages as m
from .diff_table import DiffTable
from .heatmap import values_text
from .leaf_table import Columns, LeafTable, members
from .visible_rows import VisibleRow, VisibleRows
from .weak_leaves import NonArray, as_stored, describe
from .wire import explain, figure, number, text

_SPIKE_BINS = 31
_MOST_POOLED = 1000
"""A group of more leaves shows no dtype or histogram, which take a pass over them all."""
_MOST_BLOCKS = 3000
_MOST_FACTS, _MOST_ITEMS, _MOST_TEXT = 300, 16, 2000


def sums_at(sums: Columns, i: int) -> m.Sums:
    """The totals and statistics of group `i` of a rollup."""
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
            if one["count"] <= _MOST_POOLED:
                dtypes = {_dtype(table.specs[j]) for j in row.entries} - {None}
                one["dtype"] = "mixed" if len(dtypes) > 1 else next(iter(dtypes), None)
                is_whole = not one["pending"] + one["failed"]
                one["histogram"] = table.histogram_of(row.entries) if is_whole else None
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
        if found and (ends := _integer_range(found)):
            row["ends"] = ends
    else:
        row["value"] = shorten(" ".join(spec.text.split("\n")), 120)
    if table.columns["tied"][i]:
        twins = np.flatnonzero(table.ties == table.ties[i])[:5].tolist()
        row["twins"] = listing([table.paths[j] for j in twins if j != i], 3)
    if isinstance(table, DiffTable):
        if status := _status_without_figure(table, i):
            row["status"], row["detail"] = status, table.details.get(i)
        if i in table.shifts:
            row["value"] = table.shifts[i]


def _status_without_figure(table: DiffTable, i: int) -> str | None:
    """How a leaf differs. A figure says "changed" better than a badge on every row would."""
    status = table.statuses.get(i, "same")
    is_plain = status == "changed" and not np.isnan(table.columns["change"][i])
    return None if status == "same" or is_plain else status


def _integer_range(found: LeafStats) -> tuple[str, str] | None:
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


def figures(found: LeafStats) -> m.LeafFigures:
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
    if found and (ends := _integer_range(found)):
        side["ends"] = ends
    return side


def side_of(leaf: object) -> m.LeafSide:
    """The dtype, shape, statistics and histogram of one leaf."""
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
            said = table.errors.get(entry) or explain(error)  # the table's names the leaf
            side = {**_side(leaves.specs[i], None), "error": said}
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


def treemap(table: LeafTable, listed: VisibleRows, weight: m.Weight) -> m.TreemapReply:
    """The tree as blocks, down to the parts that are large enough to be seen.

    A tied array takes its room at the first of its paths.
    """
    matched = members([listed.matched])
    weights = np.zeros(len(table.paths))
    firsts = matched[np.unique(table.ties[matched], return_index=True)[1]]
    weights[firsts] = table.columns[weight][firsts]
    least = weights.sum() / _MOST_BLOCKS if len(matched) > _MOST_BLOCKS else 0
    blocks: list[m.Block] = []
    ends: dict[int, Sequence[int] | Array] = {}

    def weight_of(node: Node) -> float:
        return float(weights[members([node.leaves]) if node.leaf is None else node.leaf].sum())

    def add(name: str, parent: int, amount: float, joint: str = ": ") -> m.Block:
        blocks.append(
            {"name": shorten(name, 300), "joint": joint, "parent": parent, "weight": amount}
        )
        return blocks[-1]

    def descend(top: Node, parent: int) -> None:
        name, node, _ = listed.chain_from(top)
        own = len(blocks)
        block = add(name if top.name else name[1:], parent, weight_of(node), top.joint)
        if node.leaf is not None:
            block["path"] = table.paths[node.leaf]
            if isinstance(table, DiffTable) and (
                status := _status_without_figure(table, node.leaf)
            ):
                block["status"] = status
        else:
            block["selector"] = node.path
        children = [(x, amount) for x in node.children if (amount := weight_of(x))]
        if not (large := [x for x, amount in children if amount > least]):
            ends[own] = listed.entries(node)
            return
        for child in large:
            descend(child, own)
        if small := [(x, amount) for x, amount in children if amount <= least]:
            ends[len(blocks)] = members([listed.entries(x) for x, _ in small])
            add(plural(len(small), "small part"), own, sum(amount for _, amount in small))

    if weights.any():
        descend(table.outline, -1)
    sums = table.rollup(list(ends.values()))
    for i, place in enumerate(ends):
        blocks[place]["sums"] = sums_at(sums, i)
    return {"blocks": blocks}


def about(title: str, opened: Checkpoint) -> m.About:
    """A checkpoint's format, time, metrics and metadata."""
    facts: list[tuple[str, object]] = [("format", opened.format), *opened.metrics.items()]
    if saved := moment_of(opened.time):
        facts.insert(1, ("saved", f"{saved:%F %T} UTC"))
    try:
        own = list(_metadata_entries(opened.metadata))
    except CheckpointError as error:
        own = [("cannot be read", explain(error))]
    return {
        "title": title,
        "facts": [(text(k, 200), text(x)) for k, x in facts[:_MOST_FACTS]],
        "metadata": [(text(k, 200), text(x, _MOST_TEXT)) for k, x in own[:_MOST_FACTS]],
        "more": max(len(own) - _MOST_FACTS, 0),
    }


def _metadata_entries(metadata: object, above: str = "") -> Iterator[tuple[str, object]]:
    """The metadata by path. A list is one entry, since a tokenizer's has 100,000 items."""
    if isinstance(metadata, dict):
        for key, value in metadata.items():
            yield from _metadata_entries(value, f"{above}/{key}" if above else str(key))
    elif isinstance(metadata, list | tuple) and len(metadata) > _MOST_ITEMS:
        yield above, f"{str(metadata[:_MOST_ITEMS])[:-1]}, … {len(metadata):,} in all"
    else:
        yield above, metadata
