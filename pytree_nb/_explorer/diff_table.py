"""The entries of two trees side by side."""

from __future__ import annotations

from collections import Counter

from ..core._analysis.diff import diff, value_key
from ..core._analysis.find_renames import find_renames
from ..core._analysis.stats import leaf_stats
from ..core._arrays.dispatch import is_abstract
from ..core._arrays.dtypes import is_numeric
from ..core._arrays.lazy import has_values
from ..core._runtime.text import format_number, quoted_path, shorten
from .heatmap_tiles import values_text
from .joint_outline import joint_outline
from .leaf_table import LeafTable
from .messages import Side
from .weak_leaves import NonArray, WeakLeaves, describe

_STATUSES = ("changed", "reshaped", "recast", "renamed", "added", "removed", "same")
_SIDES: tuple[Side, Side] = ("before", "after")


class DiffTable(LeafTable):
    """An entry for each path of either tree. Shapes and statistics are the later tree's.

    Attributes:
        shifts: For each single value that has changed, what it was and what it is.
    """

    def __init__(self, before: WeakLeaves, after: WeakLeaves) -> None:
        self.before, self.leaves = before, after
        self.outline, self._pairs, paths = joint_outline(before, after)
        shown = [self.sides(entry)[-1] for entry in range(len(self._pairs))]
        firsts: dict[tuple[str, int], int] = {}
        self._begin(
            paths,
            [leaves.specs[i] for _, leaves, i in shown],
            [firsts.setdefault((side, x.ties[i]), n) for n, (side, x, i) in enumerate(shown)],
        )
        self.statuses: dict[int, str] = {}
        self.details: dict[int, str] = {}
        self.shifts: dict[int, str] = {}
        self._lone = [n for n, pair in enumerate(self._pairs) if None in pair]
        for n in self._lone:
            self._mark(n, "added" if self._pairs[n][0] is None else "removed")

    def sides(self, entry: int) -> list[tuple[Side, WeakLeaves, int]]:
        both = zip(_SIDES, (self.before, self.leaves), self._pairs[entry], strict=True)
        return [(label, leaves, i) for label, leaves, i in both if i is not None]

    def tally(self) -> list[tuple[str, int]]:
        counts = Counter(self.statuses.values())
        counts["renamed"] //= 2  # each has a row at its old path and one at its new
        return [(status, counts[status]) for status in _STATUSES if counts[status]]

    def _mark(self, entry: int, status: str) -> None:
        self.statuses[entry] = status
        self.columns["differing"][entry] = status != "same"

    def _values(self, entries: list[int], side: int) -> dict[int, object]:
        present = {n: i for n in entries if (i := self._pairs[n][side]) is not None}
        leaves = self.leaves if side else self.before
        return dict(zip(present, leaves.get(present.values()), strict=True))

    def measure(self, entries: list[int]) -> None:
        super().measure(entries)
        if self._lone and not self.columns["pending"].any():
            lone, self._lone = [n for n in self._lone if n not in self.errors], []
            self._guarded(self._find_renames, lone)

    def _measure(self, entries: list[int]) -> None:
        olds, news = self._values(entries, 0), self._values(entries, 1)
        self._take_stats(entries, [news.get(n, olds.get(n)) for n in entries])
        both = [n for n in entries if n in olds and n in news]
        recorded = {n for n in both if not (has_values(olds[n]) and has_values(news[n]))}
        for n in recorded:
            self._compare_figures(n, olds[n])
        both = [n for n in both if n not in recorded]
        found = diff([olds[n] for n in both], [news[n] for n in both])
        for place, n in enumerate(both):
            kinds = ("reshaped", "recast", "changed")
            self._mark(n, next((x for x in kinds if str(place) in getattr(found, x)), "same"))
            if self.statuses[n] != "same":
                was, now = found._before[str(place)], found._after[str(place)]
                self.details[n] = f"{was} → {now}" if was != now else ""
                if None not in (values := (_single(olds[n]), _single(news[n]))):
                    self.shifts[n] = "{} → {}".format(*values)
            schemes = [x.schemes.get(x.paths[i]) for _, x, i in self.sides(n)]
            if self.statuses[n] != "same" and (scheme := schemes[1] or schemes[0]):
                codes = f"codes of {scheme}, and no weights: compare with pt.dequantize of it"
                self.details[n] = "; ".join(filter(None, [self.details[n], codes]))
            elif change := found.changed.get(str(place)):
                figures = {
                    "change": change.rel_l2,
                    "delta": change.max_abs,
                    "cosine": change.cosine,
                    "broke": change.nonfinite,
                }
                for name, value in figures.items():
                    self.columns[name][n] = value
                if change.differing and (leaf := self.stats[n]) and leaf.size > 1:
                    share = f"{change.differing:,} of {leaf.size:,} values differ"
                    self.details[n] = "; ".join(filter(None, [self.details[n], share]))

    def _compare_figures(self, entry: int, old: object) -> None:
        before, after = leaf_stats(old), self.stats[entry]
        self._mark(entry, "same" if before == after else "changed")
        norms = " → ".join(format_number(x.l2) for x in (before, after) if x)
        self.details[entry] = f"norm {norms}; a record has no values to compare"

    def _find_renames(self, entries: list[int]) -> None:
        removed, added = (
            {
                self.paths[n]: leaf
                for n, leaf in self._values(entries, side).items()
                if has_values(leaf)
            }
            for side in (0, 1)
        )
        at = {self.paths[n]: n for n in entries}
        for old, new in find_renames(removed, added, value_key, None).items():
            for path, detail in (
                (old, f"now {quoted_path(new)}"),
                (new, f"was {quoted_path(old)}"),
            ):
                self._mark(at[path], "renamed")
                self.details[at[path]] = detail


def _single(leaf: object) -> str | None:
    """The text of a number or other plain value. None for an array of several."""
    if isinstance(spec := describe(leaf), NonArray):
        return shorten(" ".join(spec.text.split("\n")), 60)
    return None if spec.shape or is_abstract(leaf) or not is_numeric(spec) else values_text(leaf)
