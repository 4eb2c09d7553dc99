"""The rows of `show`'s table: the text of each cell, and their layout as a page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from ..core._analysis.pooling import pooled_counts, pooled_moments, tightened
from ..core._analysis.render import FAINT, Cell, TitledTable, styled
from ..core._analysis.stats import Histogram
from ..core._runtime.text import format_bytes, format_path, format_shape, plural, shorten
from .fold_layers import RowGroup
from .leaf_facts import Fact

_BARS = " ▁▂▃▄▅▆▇█"
_BINS = 11
_NAME_WIDTH = 56
_MOST_GUIDES = 16
_HEADS = ("", "dtype", "shape", "size", "bytes", "mean", "std", "min", "max", "histogram")
_LEFT = (0, 1, 2, 9)
_FIRST_FIGURE = 5
"""The column of the mean. A remark spans this column and all that follow."""

_CODE = "background:none;padding:0;color:inherit;font-size:inherit;white-space:pre"


@dataclass(slots=True)
class Row:
    """One line of the table. Every field is printable, and none is escaped for HTML yet.

    Attributes:
        guide: The lines that draw the tree, left of the name.
        tag: A number of repeats and a class name, right of the name.
        figures: Mean, deviation, minimum and maximum, if the row is of numeric arrays.
        remark: What stands in their place otherwise: a value, a tie or a count of leaves.
        alarm: The counts of NaN and Inf.
    """

    guide: str
    name: str
    tag: str = ""
    is_parent: bool = False
    dtype: str = ""
    shape: str = ""
    size: str = ""
    nbytes: str = ""
    figures: tuple[str, ...] = ()
    bars: str = ""
    remark: str = ""
    alarm: str = ""


def rows_below(
    group: RowGroup, facts: Mapping[int, Fact], indent: str | None = None
) -> Iterator[Row]:
    for child in group.below:
        last = child is group.below[-1]
        guide = "" if indent is None else indent + ("└ " if last else "├ ")
        yield make_row(child, facts, guide[-2 * _MOST_GUIDES :])
        yield from rows_below(
            child, facts, "" if indent is None else indent + ("  " if last else "│ ")
        )


def make_row(group: RowGroup, facts: Mapping[int, Fact], guide: str = "") -> Row:
    node, leaves = group.first, [*map(facts.__getitem__, group.leaves())]
    own = [fact for fact in leaves if fact.tied_to is None]
    is_leaf = node.leaf is not None and not group.left_out
    row = Row(guide, shorten(format_path(group.label), _NAME_WIDTH), alarm=alarm(own or leaves))
    tags = [f"×{group.repeats:,}"] if group.repeats > 1 else []
    if any(fact.shape is not None for fact in own):
        row.size = compact(sum([fact.size for fact in own]))
        row.nbytes = format_bytes(sum([fact.nbytes for fact in own]))
    if is_leaf:
        _describe_leaves(row, leaves)
    elif not node.children and not group.left_out:
        row.remark = "None" if node.kind == "NoneType" else f"empty {shorten(node.kind, 32)}"
    else:
        row.is_parent = not group.left_out
        if group.kind:
            tags.append(shorten(group.kind, 32))
        if not group.below:
            dtypes = {fact.dtype for fact in leaves}
            row.dtype = shorten(dtypes.pop(), 24) if len(dtypes) == 1 else ""
            tied = f" ({len(leaves) - len(own):,} tied)" if len(own) < len(leaves) else ""
            row.remark = plural(len(leaves), "leaf", "leaves") + tied
    if group.about:
        more = ", …" if group.about[1] else ""
        tags.append(f"({shorten(group.about[0], _NAME_WIDTH)}{more})")
    row.tag = " ".join(tags)
    return row


def _describe_leaves(row: Row, leaves: list[Fact]) -> None:
    first = leaves[0]
    row.dtype, row.shape = shorten(first.dtype, 24), shorten(format_shape(first.shape), 32)
    scalar = first.shape == () and first.figures is not None and "complex" not in first.dtype
    if first.tied_to is not None:
        others = ", …" if any(fact.tied_to != first.tied_to for fact in leaves) else ""
        row.remark = f"tied to {shorten(first.tied_to, _NAME_WIDTH)}{others}"
    elif first.absent:
        row.remark = first.absent
    elif first.shape is None or scalar:
        same = all((x.value, x.figures) == (first.value, first.figures) for x in leaves[1:])
        shown = [fact.value_text for fact in leaves[: 1 if same else 4]]
        if not same and len(leaves) > 4:
            shown[-1] = f"…, {leaves[-1].value_text}"
        row.remark = shorten("= " + ", ".join(shown), 64)
    elif pooled := _pooled(leaves):
        row.figures = tuple(map(figure, pooled))
        finite = [x.figures for x in leaves if x.figures and x.figures.min is not None]
        histograms = [x.histogram and tightened(x.histogram, x.min, x.max) for x in finite]
        if all(histograms) and pooled[2] != pooled[3] and sum(x.size for x in leaves) >= _BINS:
            row.bars = _bars([histogram for histogram in histograms if histogram])


def _pooled(leaves: Sequence[Fact]) -> tuple[float, float, float, float] | None:
    """Mean, deviation, minimum and maximum of the finite values of all these leaves together."""
    parts = [
        (fact.size - x.nan - x.inf, x.mean, x.std or 0.0, x.min or 0, x.max or 0)
        for fact in leaves
        if (x := fact.figures) and x.mean is not None
    ]
    if not parts:
        return None
    counts, means, stds, lows, highs = zip(*parts, strict=True)
    owners = np.zeros(len(parts), int)
    mean, std = pooled_moments(np.array(counts), np.array(means), np.array(stds), owners, 1)
    return float(mean[0]), float(std[0]), min(lows), max(highs)


def _bars(histograms: Sequence[Histogram]) -> str:
    """The bulk of the values, from its low end to its high end, as a row of block characters."""
    if (counts := pooled_counts(histograms, _BINS)) is None:
        return ""
    return "".join(_BARS[int(height)] for height in np.ceil(counts / counts.max() * 8).clip(0, 8))


def figure(value: float) -> str:
    if isinstance(value, int) and abs(value) < 10**9:
        return str(value)
    return f"{value:.0f}" if 999.5 <= abs(value) < 10**6 else f"{value:.3g}"


def compact(count: int) -> str:
    """A count such as `9,216` or `38.6M`."""
    for unit, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if count >= max(unit * 0.99995, 10**5):
            return f"{count / unit:.1f}{suffix}"
    return f"{count:,}"


def alarm(leaves: Sequence[Fact]) -> str:
    counts = [fact.nonfinite for fact in leaves if fact.nonfinite != (0, 0)]
    return nonfinite_text(sum(nan for nan, _ in counts), sum(inf for _, inf in counts))


def nonfinite_text(nan: int, inf: int) -> str:
    """A text such as `3 NaN, 1 Inf`. It is empty if both counts are 0."""
    return ", ".join(f"{count:,} {name}" for count, name in ((nan, "NaN"), (inf, "Inf")) if count)


def _code(text: str) -> str:
    """Fixed-width text whose spaces survive without styles."""
    return text and f'<code style="{_CODE}">{escape(text).replace(" ", "&nbsp;")}</code>'


def _cells(row: Row) -> list[Cell]:
    name = f"<b>{_code(row.name)}</b>" if row.is_parent else _code(row.name)
    tag = styled(FAINT, row.tag and f"&nbsp;{escape(row.tag)}")
    label = f"{row.guide}{row.name} {row.tag}".rstrip()
    return [
        Cell(label, True, styled("opacity:.4", _code(row.guide)) + name + tag),
        Cell(row.dtype, True, styled(FAINT, escape(row.dtype))),
        Cell(row.shape, True),
        *map(Cell, [row.size, row.nbytes, *(row.figures or [""] * 4)]),
        Cell(row.bars, True, styled("color:#4c8dd6", _code(row.bars))),
    ]


def page_of(title: str, rows: Sequence[Row]) -> TitledTable:
    """The rows as a page, without the columns that are empty."""
    table = [[Cell(head, n in _LEFT) for n, head in enumerate(_HEADS)], *map(_cells, rows)]
    used = [n for n in range(len(_HEADS)) if any(cells[n].text for cells in table[1:])]
    spanned = sum(n >= _FIRST_FIGURE for n in used)
    remarks = ["", *(row.remark for row in rows)]

    def line(cells: list[Cell], remark: str) -> list[Cell]:
        if remark or (any(remarks) and not spanned):
            return [
                *(cells[n] for n in used if n < _FIRST_FIGURE),
                Cell(remark, True, span=spanned or 1),
            ]
        return [cells[n] for n in used]

    alarms = {n: row.alarm for n, row in enumerate(rows, 1) if row.alarm}
    tinted = frozenset(n for n in alarms if not rows[n - 1].is_parent)
    lines = list(map(line, table, remarks)) if rows else []
    return TitledTable(title, lines, row_alarms=alarms, tinted=tinted, dense=True)
