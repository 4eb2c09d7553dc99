"""Where a change lies: its figures pooled by role and by layer, and a grid of both."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from html import escape

from .._runtime.text import (
    format_count,
    format_number,
    format_path,
    natural_key,
    printable,
    shorten,
)
from .._tree.path_text import heads
from . import name_heuristics as names
from .array_distance import Distance, pooled
from .exact_sums import quotient
from .render import Cell, TitledTable
from .repeated_layers import first_number, grouped, pieces_of, role_of
from .table import Column, Table

CHANGE_COLUMNS = (
    Column("rel_l2"),
    Column("max_abs"),
    Column("cosine", lambda cosine: f"{cosine:.6f}"),
    Column("differing", format_count),
    Column("nonfinite", lambda count: format_count(count or None)),
)
_MOST_ROLES, _MOST_LAYERS = 8, 12
_WEIGHT = re.compile(r"w\w{0,2}|w_\w+|\w+_w|scale")

Distances = Mapping[str, Distance]


def percent(share: float) -> str:
    """A share as a percentage. One that is neither none nor all never rounds to either."""
    if 0 < share < 0.0005 or 0.9995 <= share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 1 else f"{share:.0%}"


def are_weights(roles: Collection[list[str]]) -> bool:
    """Whether these look like the paths of a model's weights, and not of its layers' outputs."""

    def is_weight(x: str) -> bool:
        return names.is_parameter(x) or names.is_bias(x) or bool(_WEIGHT.fullmatch(names.name(x)))

    return 3 * sum(len(paths) for paths in roles if is_weight(paths[0])) >= sum(map(len, roles))


def has_layers(paths: Iterable[str]) -> bool:
    """Whether the leaves lie within layers, and not side by side in one list or dict."""
    return any(len(heads(path)) > 1 for path in paths)


def _layer(path: str) -> str:
    """The repeated layer that a leaf is in, or else its own layer."""
    pieces = pieces_of(path)
    return "".join(pieces[:2]) if len(pieces) > 1 else heads(path)[-2:][0]


def roles_of(paths: Iterable[str]) -> dict[str, list[str]]:
    """As in the run map, a leaf that is alone in its role keeps its own name."""
    return {k if len(x) > 1 else x[0]: x for k, x in grouped(paths, role_of).items()}


def _by_size(found: Distances) -> dict[str, Distance]:
    return dict(sorted(found.items(), key=lambda x: (not x[1].nonfinite, -x[1].dd)))


def table_by(distances: Distances, key: str) -> Table:
    if key not in ("role", "layer"):
        raise ValueError(f'A change is pooled by "role" or by "layer"; got {key!r}.')
    groups = roles_of(distances) if key == "role" else grouped(distances, _layer)
    totals = {name: pooled(distances[x] for x in paths) for name, paths in groups.items()}
    whole = int(pooled(totals.values()).dd) or 1
    rows = (
        {"path": name, **asdict(x.change()), "share": quotient(int(x.dd), whole)}
        for name, x in _by_size(totals).items()
    )
    columns = [Column("path", format_path, left=True), Column("share", percent), *CHANGE_COLUMNS]
    return Table(columns, rows, f"The change by {key}, with each one's share of its square")


def _spans(numbers: Iterable[str]) -> dict[str, str]:
    """The heading of each layer's column. Neighbours share one if there are many."""
    known = sorted(set(numbers), key=natural_key)
    by = -(-len(known) // _MOST_LAYERS) or 1
    parts = (known[i : i + by] for i in range(0, len(known), by))
    return {n: x[0] if len(x) == 1 else f"{x[0]}-{x[-1]}" for x in parts for n in x}


def _shaded(share: float, largest: float) -> Cell:
    text = f"{100 * share:.1f}" if share >= 0.0005 else "·" if share else "0"
    tint = f"background:rgba(247,107,21,{0.75 * (share / largest) ** 0.5:.2f})"
    return Cell(text, markup=f'<div style="{tint};padding:1px 4px">{escape(text)}</div>')


def grid(distances: Distances, groups: Mapping[str, list[str]]) -> TitledTable:
    """The shares of the squared change, with a row for each main role and a column by layer."""
    by_number = {
        name: grouped(paths, first_number) if paths[1:] else {"": paths}
        for name, paths in groups.items()
    }
    parts = {
        name: {number: pooled(map(distances.__getitem__, x)) for number, x in own.items()}
        for name, own in by_number.items()
    }
    totals = _by_size({name: pooled(own.values()) for name, own in parts.items()})
    whole = int(pooled(totals.values()).dd) or 1
    ranked = [name for name, x in totals.items() if x.differing]
    rows = {name: [name] for name in ranked[:_MOST_ROLES]}
    if rest := ranked[_MOST_ROLES:]:
        rows[f"({len(rest):,} more)"] = rest
    spans = _spans(number for own in parts.values() for number in own if number)
    squares = Counter[tuple[str, str]]()
    for name, roles in rows.items():
        for number, x in (part for role in roles for part in parts[role].items() if part[0]):
            squares[name, spans[number]] += int(x.dd)
    shares = {cell: quotient(square, whole) for cell, square in squares.items()}
    largest, headings = max(shares.values(), default=0) or 1, [*dict.fromkeys(spans.values())]
    lines = [[Cell("role", True), Cell("rel_l2"), Cell("share"), *map(Cell, headings)]]
    for name, roles in rows.items():
        own = pooled(totals[x] for x in roles)
        line = [Cell(shorten(printable(name), 60), True), Cell(format_number(own.change().rel_l2))]
        line.append(Cell(percent(quotient(int(own.dd), whole))))
        cells = (shares.get((name, x)) for x in headings)
        lines.append(line + [Cell("") if x is None else _shaded(x, largest) for x in cells])
    by_layer = ", and by layer in %" if headings else ""
    return TitledTable(
        "", lines, [f"Each role's share of the squared change{by_layer}."], dense=True
    )
