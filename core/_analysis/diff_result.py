"""The result of a diff, and how it shows itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from types import MappingProxyType
from typing import Literal

from .._runtime.gc_pause import collector_paused
from .._runtime.text import (
    format_path,
    listing,
    plural,
    printable,
    shorten,
)
from .array_distance import Change, Distance, pooled
from .change_summary import (
    CHANGE_COLUMNS,
    are_weights,
    grid,
    has_layers,
    percent,
    roles_of,
    table_by,
)
from .name_heuristics import optimizer_slot
from .render import TitledTable
from .table import Column, Record, Table, Tabular

_KINDS = ("changed", "reshaped", "recast", "renamed", "added", "removed", "config")
_COLUMNS = (
    Column("kind", str, left=True),
    Column("path", format_path, left=True),
    Column("label", str, left=True),
    Column("new_path", format_path, left=True, header="new path"),
    Column("before", str, left=True),
    Column("after", str, left=True),
    Column("share", percent),
    *CHANGE_COLUMNS,
)
_EMPTY_ROWS: dict[bool, Record] = {
    with_slices: {x.key: None for x in _COLUMNS if with_slices or x.key not in ("label", "share")}
    for with_slices in (False, True)
}
_FIGURES = [x.key for x in CHANGE_COLUMNS]
_figures_of = attrgetter(*_FIGURES)
_FEWEST_FOR_GRID = 4


class Diff(Tabular):
    """What differs from one tree to another. It is falsy when nothing does.

    Attributes:
        added: Paths in the second tree only.
        removed: Paths in the first tree only.
        reshaped: Paths whose shape differs. Their values are not compared.
        recast: Paths whose dtype differs. If their values do too, they are also in `changed`.
        renamed: Old path to new, for leaves that moved with their value intact.
        changed: Path to `Change`, largest `rel_l2` first. Slices come by their absolute change.
        config: For two models: each setting in which their configurations differ, with both values.
        first: The first path in the first tree's own order that is changed or reshaped, or None.
    """

    config: Mapping[str, tuple[object, object]] = MappingProxyType({})
    _borrowed: Sequence[str] = ()
    _distances: Mapping[str, Distance] = MappingProxyType({})
    _slices: Mapping[str, tuple[str | None, float]] = MappingProxyType({})
    _by_name = 0
    _remark = ""
    _notes: Sequence[str] = ()

    def __init__(self) -> None:
        self.added: list[str] = []
        self.removed: list[str] = []
        self.reshaped: list[str] = []
        self.recast: list[str] = []
        self.renamed: dict[str, str] = {}
        self.changed: dict[str, Change] = {}
        self.first: str | None = None
        self._before: dict[str, str] = {}
        self._after: dict[str, str] = {}
        self._same = self._abstract = 0
        self._tolerant = False

    def __bool__(self) -> bool:
        return any(getattr(self, kind) for kind in _KINDS)

    @property
    def total(self) -> Change:
        """One `Change` over all the paired arrays of numbers, those that are the same included."""
        return pooled(self._distances.values()).change() if self._distances else Change()

    def by(self, key: Literal["role", "layer"]) -> Table:
        """The figures of `total` for each role, such as `h.*.mlp.weight`, or for each layer.

        A row also has its `share` of the squared change. The largest comes first.
        """
        return table_by(self._distances, key)

    def _include(self, other: Diff, whose: str) -> None:
        """Add the changed paths of another comparison, where this one has found none."""
        for path in (*other.reshaped, *other.recast, *other.changed, *other.added, *other.removed):
            if path not in self._before and path not in self._after:
                self.changed[path] = other.changed.get(path, Change())
                self._before[path] = other._before.get(path, "")
                self._after[path] = f"{other._after.get(path, '')} in {whose}"
                self._same, self.first = max(self._same - 1, 0), self.first or path

    def _row(self, kind: str, path: str) -> Record:
        row = dict(_EMPTY_ROWS[bool(self._slices)], kind=kind, path=path)
        row["before"], row["after"] = self._before.get(path), self._after.get(path)
        if path in self._slices:
            row["label"], row["share"] = self._slices[path]
        if kind == "config":
            row["before"], row["after"] = (shorten(ascii(x), 40) for x in self.config[path])
        if kind == "renamed":
            row["new_path"] = self.renamed[path]
        if kind == "changed":
            row.update(zip(_FIGURES, _figures_of(self.changed[path]), strict=True))
        return row

    def records(self) -> list[Record]:
        """Every row as a plain dict, ready for `pandas.DataFrame`."""
        return [self._row(kind, path) for kind in _KINDS for path in getattr(self, kind)]

    @collector_paused()
    def _table(self) -> Table:
        # A changed leaf's row has both dtypes, and a second would crowd out others' figures.
        rows = [x for x in self.records() if x["kind"] != "recast" or x["path"] not in self.changed]
        counts = [
            f"{len(paths):,} {kind}" for kind in _KINDS[:-1] if (paths := getattr(self, kind))
        ]
        counts += [f"{plural(len(self.config), 'setting')} changed"] if self.config else []
        same = "within tolerance" if self._tolerant else "the same"
        title = ", ".join([*counts, f"{self._same:,} {same}"])
        if not counts:
            title = f"No differences: {plural(self._same, 'leaf', 'leaves')} {same}"
        settings = [
            f"{x['path']} {x['before']} → {x['after']}" for x in rows if x["kind"] == "config"
        ]
        rows = rows[: len(rows) - len(settings)]  # as a note, they show however many rows there are
        notes = [f"The configurations differ: {printable(listing(settings))}."] if settings else []
        if self._abstract:
            abstract = plural(self._abstract, "leaf is", "leaves are")
            notes.append(f"{abstract} abstract, and compared by shape and dtype only.")
        if self._by_name:
            named = plural(self._by_name, "leaf is", "leaves are")
            notes.append(f"{named} known by name only, as a saved function is, and compared so.")
        if self._borrowed:
            names = listing(self._borrowed, 3)
            notes.append(f"One tree lacks {names}, so the weight that it is tied to was compared.")
        return Table(_COLUMNS, rows, title + self._remark, [*notes, *self._notes], self._lead())

    def _lead(self) -> TitledTable | None:
        """Of activations, where they first differ. Of weights, the whole change and where it is."""
        count = sum(x.differing > 0 for x in self._distances.values())
        if self._slices or count + len(self.reshaped) < 2:
            return None
        roles = roles_of(self._distances)
        weights = [x for x in roles.values() if not optimizer_slot(x[0], self._distances)]
        has_moments = len(weights) < len(roles)
        if self.first is not None and not has_moments and not are_weights(weights):
            return TitledTable(f"They first differ at {printable(format_path(self.first))}.", [])
        if count < _FEWEST_FOR_GRID or not has_layers(self._distances):
            return None
        total = self.total
        figures = [x for x in CHANGE_COLUMNS if getattr(total, x.key)]
        text = ", ".join(f"{x.key} {x.format(getattr(total, x.key))}" for x in figures)
        whose = " the arrays that pair" if self.added or self.removed or self.reshaped else ""
        remarks = ["That includes an optimizer's state, which a selector can leave out."]
        title = f"In all{whose}: {text}"
        subtitles = remarks if has_moments else ()
        return grid(self._distances, roles)._replace(title=title, subtitles=subtitles)
