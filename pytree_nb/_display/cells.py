"""The text of each cell of `show`'s table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..core._analysis.pooling import pooled_counts, pooled_moments, tightened
from ..core._analysis.stats import Histogram
from ..core._runtime.text import format_bytes, format_path, format_shape, plural, shorten
from .fold_layers import Group
from .leaf_facts import Fact

_BARS = " ▁▂▃▄▅▆▇█"
_BINS = 11
_NAME_WIDTH = 56
_MOST_GUIDES = 16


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


def rows_below(group: Group, facts: Mapping[int, Fact], indent: str | None = None) -> Iterator[Row]:
    for child in group.below:
        last = child is group.below[-1]
        guide = "" if indent is None else indent + ("└ " if last else "├ ")
        yield make_row(child, facts, guide[-2 * _MOST_GUIDES :])
        yield from rows_below(
            child, facts, "" if indent is None else indent + ("  " if last else "│ ")
        )


def make_row(group: Group, facts: Mapping[int, Fact], guide: str = "") -> Row:
    node, held = group.nodes[0], [facts[i] for i in group.leaves()]
    own = [fact for fact in held if fact.tied_to is None]
    is_leaf = node.leaf is not None and not group.left_out
    row = Row(guide, shorten(format_path(group.label), _NAME_WIDTH), alarm=alarm(own or held))
    tags = [f"×{group.repeats:,}"] * (group.repeats > 1)
    if any(fact.shape is not None for fact in own):
        row.size = compact(sum(fact.size for fact in own))
        row.nbytes = format_bytes(sum(fact.nbytes for fact in own))
    if is_leaf:
        _describe_leaves(row, held)
    elif not node.children and not group.left_out:
        row.remark = "None" if node.kind == "NoneType" else f"empty {shorten(node.kind, 32)}"
    else:
        row.is_parent = not group.left_out
        tags += [shorten(group.kind, 32)] * bool(group.kind)
        if not group.below:
            dtypes = {fact.dtype for fact in held}
            row.dtype = shorten(dtypes.pop(), 24) if len(dtypes) == 1 else ""
            tied = f" ({len(held) - len(own):,} tied)" if len(own) < len(held) else ""
            row.remark = plural(len(held), "leaf", "leaves") + tied
    row.tag = " ".join([*tags, *_about(group)])
    return row


def _about(group: Group) -> list[str]:
    """The parameters that a row of an optimizer's state belongs to."""
    more = ", …" if len(group.about) > 1 else ""
    return [f"({shorten(name, _NAME_WIDTH)}{more})" for name in group.about[:1]]


def _describe_leaves(row: Row, held: list[Fact]) -> None:
    first = held[0]
    row.dtype, row.shape = shorten(first.dtype, 24), shorten(format_shape(first.shape), 32)
    scalar = first.shape == () and first.figures is not None and "complex" not in first.dtype
    if first.tied_to is not None:
        others = ", …" if any(fact.tied_to != first.tied_to for fact in held) else ""
        row.remark = f"tied to {shorten(first.tied_to, _NAME_WIDTH)}{others}"
    elif first.absent:
        row.remark = first.absent
    elif first.shape is None or scalar:
        same = all((x.value, x.figures) == (first.value, first.figures) for x in held[1:])
        shown = [fact.value_text for fact in held[: 1 if same else 4]]
        if not same and len(held) > 4:
            shown[-1] = f"…, {held[-1].value_text}"
        row.remark = shorten("= " + ", ".join(shown), 64)
    elif pooled := _pooled(held):
        row.figures = tuple(map(figure, pooled))
        finite = [x.figures for x in held if x.figures and x.figures.min is not None]
        histograms = [x.histogram and tightened(x.histogram, x.min, x.max) for x in finite]
        if all(histograms) and pooled[2] != pooled[3] and sum(x.size for x in held) >= _BINS:
            row.bars = _bars([histogram for histogram in histograms if histogram])


def _pooled(held: Sequence[Fact]) -> tuple[float, float, float, float] | None:
    """Mean, deviation, minimum and maximum of the finite values of all these leaves together."""
    parts = [
        (fact.size - x.nan - x.inf, x.mean, x.std or 0.0, x.min or 0, x.max or 0)
        for fact in held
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


def alarm(held: Sequence[Fact]) -> str:
    """Such as `3 NaN, 1 Inf`, or nothing."""
    found = [counts for fact in held if (counts := fact.nonfinite) != (0, 0)]
    totals = zip(map(sum, zip(*found, strict=True)), ("NaN", "Inf"), strict=False)
    return ", ".join(f"{count:,} {name}" for count, name in totals if count)
