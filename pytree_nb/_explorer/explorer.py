"""The model behind one page, and the table of read-only operations on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..core._arrays.spec import Array
from ..storage._places.schemes import is_url
from . import heatmap, replies, spectrum
from . import messages as m
from .diff_table import DiffTable, notice_of_empty_nodes
from .leaf_table import LeafTable, members
from .measuring import TIME_SLICE
from .operations import Operation, Reply, dispatch
from .path_search import SearchResult, search
from .run_map import RunMap
from .subjects import SavedSubject, Subject, run_behind, saved_place
from .sweep import SweepSubject
from .timeline import Timeline
from .top_rows import top_rows
from .visible_rows import VisibleRows
from .wire import RefusalError, text

_QUICK_SECONDS = 0.04
_MOST_ROWS = 400
_FIRST_ROWS = 48


class _SecondSource(NamedTuple):
    """The last saved source at another place that was compared with the main subject."""

    subject: SavedSubject
    timeline: Timeline | None
    is_later: bool


class Explorer:
    """What one page shows: a subject or a comparison of two, and which leaves are selected.

    It answers one request at a time.

    Attributes:
        main: The subject that the timeline moves.
        other: The subject that it is compared with.
        ticked: The paths of the selected leaves. They stay selected from one step to another.
        edition: Grows when the steps of the store may have changed.
        library: The name of this package in the Python that the page shows.
    """

    library = "pt"

    def __init__(self, main: Subject, other: Subject | None = None) -> None:
        self.ticked: set[str] = set()
        self.edition = self._epoch = self._ticks = 0
        self._sweep = main if isinstance(main, SweepSubject) else None
        self._run_of_sweep: str | None = None
        self._is_unsent = False  # whether a poll has changed the subject
        self._begin(main, other)

    def _begin(self, main: Subject, other: Subject | None) -> None:
        run = run_behind(main)
        self._timeline = None if run is None else Timeline(run)
        self._second: _SecondSource | None = None
        swapped = _share_a_place(main, other)  # of two steps, the timeline moves the later
        self._main_first = other is not None and not swapped
        self.show(*((other, main) if other and swapped else (main, other)))

    def answer(self, op: object, args: object) -> Reply:
        """The reply to a request for one of `OPERATIONS`.

        Raises:
            RefusalError: If there is no such operation, or `args` are not what it takes.
        """
        return dispatch(OPERATIONS, self, op, args)

    def show(self, main: Subject, other: Subject | None) -> None:
        """Start afresh with these subjects."""
        self.main, self.other = main, other
        if isinstance(other, SavedSubject) and not _share_a_place(main, other):
            same = self._second if self._second and self._second.subject.run is other.run else None
            timeline = same.timeline if same else Timeline(other.run) if other.run else None
            self._second = _SecondSource(other, timeline, self._main_first)
        pair = self._pair()
        self.table = DiffTable(pair[0].leaves, pair[1].leaves) if pair else LeafTable(main.leaves)
        self._empty_nodes_notice = notice_of_empty_nodes(*pair) if pair else None
        self._search = SearchResult("", [])
        self._listed: VisibleRows | None = None
        self._epoch += 1
        self._is_first_page = True  # which comes with the statistics that are quick to measure
        self._mask = np.zeros(len(self.table.paths), bool)
        if self.ticked:
            self._mask[:] = [path in self.ticked for path in self.table.paths]
        for subject in self._saved():
            is_step = _share_a_place(main, subject) and not subject.is_record
            if is_step and self._timeline and self._timeline.contradicts(subject.tree()):
                self.edition += 1

    def _saved(self) -> list[SavedSubject]:
        return [subject for subject in self.subjects if isinstance(subject, SavedSubject)]

    def compare_with(self, before: Subject | None) -> None:
        self._main_first = False
        self.show(self.main, before)

    def _pair(self) -> tuple[Subject, Subject] | None:
        if self.other is None:
            return None
        return (self.main, self.other) if self._main_first else (self.other, self.main)

    @property
    def subjects(self) -> list[Subject]:
        return [self.main] if self.other is None else [self.main, self.other]

    @property
    def selection(self) -> list[str]:
        """The selected leaves that the table has now, in its natural order."""
        order = self.table.natural_order() if self.ticked else np.empty(0, np.intp)
        return [self.table.paths[i] for i in order[self._mask[order]]]

    @selection.setter
    def selection(self, paths: list[str]) -> None:
        self._mask[:] = False
        self._set_ticks(np.array([self.table.find(path) for path in paths], np.intp), True)

    @property
    def has_selection(self) -> bool:
        return bool(self._mask.any())

    @property
    def selection_version(self) -> tuple[int, int]:
        return self._epoch, self._ticks

    def _set_ticks(self, entries: Array, on: bool) -> None:
        self._mask[entries] = on
        self.ticked = {self.table.paths[i] for i in np.flatnonzero(self._mask)}
        self._ticks += 1

    def listed(self, listing: m.Listing) -> VisibleRows:
        if self._search.query != listing["query"]:
            self._search = search(self.table.paths, listing["query"])
        if self._listed is None or self._listed.listing != listing or self._listed.outdated:
            self._listed = VisibleRows(self.table, listing, self._search)
        return self._listed

    def first_request(self) -> m.RowsRequest:
        """The request for the rows that a page opens with."""
        comparing = self.other is not None
        listing = m.Listing(
            query="",
            sort="change" if comparing else None,
            descending=comparing,
            flat=comparing,
            broken=False,
            base="auto",
            folds={},
        )
        return {"listing": listing, "start": 0, "count": _FIRST_ROWS, "visible": (0, _FIRST_ROWS)}

    def rows(self, request: m.RowsRequest) -> m.RowsReply:
        table, count = self.table, max(request["count"], 0)
        self._measure_some(request)
        listed = self.listed(request["listing"])
        start = max(0, min(request["start"], len(listed) - count))
        shown = list(listed.rows(start, start + min(count, _MOST_ROWS)))
        everything = range(len(table.paths))
        sums = table.rollup([everything] if listed.mask is None else [everything, listed.matched])
        total, matched = replies.sums_at(sums, 0), replies.sums_at(sums, -1)
        return {
            "rows": replies.rows(table, shown, self._mask, total["bytes"]),
            "start": start,
            "total": len(listed),
            "found": listed.place_of(request.get("find")),
            "matched": {**matched, "tick": replies.tick_state(self._mask, listed.matched)},
            "note": listed.found.note and text(listed.found.note),
            "problem": None if len(listed) else text(listed.why_empty()),
            "overview": self._overview(total),
        }

    def _measure_some(self, request: m.RowsRequest) -> None:
        table, work = self.table, request.get("work", False)
        quick, self._is_first_page = self._is_first_page and not work, False
        if work or quick:
            seen = self.listed(request["listing"]).rows(*request["visible"])
            first = [row.leaf for row in seen if row.leaf is not None]
            if quick and len(table.paths) <= 1000:
                first += range(len(table.paths))
            table.work(first, _QUICK_SECONDS if quick else TIME_SLICE, quick=quick)

    def _overview(self, total: m.Sums) -> m.PageOverview:
        main, other, pair = self.main, self.other, self._pair()
        saved = main if isinstance(main, SavedSubject) else None
        base = other if isinstance(other, SavedSubject) and _share_a_place(main, other) else None
        second = self._second and self._second.subject
        notices = [*(x.notice for x in self._saved()), self._empty_nodes_notice]
        notices.append(self._sweep.notice if self._sweep else None)
        return {
            "title": main.title,
            "kind": main.kind,
            "other": [subject.title for subject in pair] if pair else None,
            "statuses": self.table.tally() if isinstance(self.table, DiffTable) else [],
            "total": total,
            "pending": total["pending"],
            "selected": int(self._mask.sum()),
            "step": saved.step if saved else None,
            "record": bool(saved and saved.is_record),
            "baseStep": base.step if base else None,
            "second": second.title if second else None,
            "secondRun": second.run_title if second and second.run else None,
            "secondStep": second.step if second else None,
            "sweep": self._sweep is not None,
            "run": self._run_of_sweep,
            "saved": any(x.leaves.checkpoint is not None for x in self.subjects),
            "location": text(saved.location) if saved else None,
            "remote": any(x.leaves.remote or is_url(saved_place(x) or "") for x in self.subjects),
            "notices": list(dict.fromkeys(text(x) for x in notices if x)),
            "epoch": self._epoch,
            "edition": self.edition,
            "ticks": self._ticks,
        }

    def tick(self, request: m.TickRequest) -> m.Nothing:
        listed = self.listed(request["listing"])
        groups = [listed.matched]
        # Rows go by id, since those sorted by a statistic move while it is being measured.
        if (ids := request["ids"]) is not None:
            places = [place for place in map(listed.place_of, ids) if place is not None]
            rows = list(listed.rows(min(places), max(places) + 1)) if places else []
            # A range that ends inside a group takes only the rows it reaches.
            groups = [row.entries for row in rows if not row.open or len(rows) == 1]
        self._set_ticks(members(groups), request["on"])
        return {}

    def untick(self, _: m.Nothing) -> m.Nothing:
        self.selection = []
        return {}

    def find(self, path: str) -> int | None:
        """The entry at a path, which may be the name that a record or a checkpoint has for it."""
        if (entry := self.table.find(path)) is None and self._timeline:
            return self.table.find(self._timeline.twins.get(path, path))
        return entry

    def _entry(self, path: str) -> int:
        if (entry := self.find(path)) is None:
            raise RefusalError("There is no leaf at this path now.")
        return entry

    def leaf(self, request: m.LeafRequest) -> m.LeafReply:
        if (entry := self.find(request["path"])) is None:
            return {"sides": [], "views": []}
        return {**replies.leaf(self.table, entry), **self.expression(request)}

    def expression(self, request: m.LeafRequest) -> m.ExpressionReply:
        _, leaves, index = self.table.sides(self._entry(request["path"]))[-1]
        subject = next(subject for subject in self.subjects if subject.leaves is leaves)
        return {"expression": subject.expression(index, self.library)}

    def _drawable(self, request: m.SideRequest) -> heatmap.Drawable:
        return heatmap.Drawable(self._leaves(request["path"], request["side"]))

    def _leaves(self, path: str, side: str) -> list[object]:
        present = self.table.sides(self._entry(path))
        sides = [x for x in present if side in (x[0], "difference")]
        if not sides:
            raise RefusalError("There is no such leaf now.")
        return [leaves.get([i])[0] for _, leaves, i in sides]

    def tile(self, request: m.TileRequest) -> m.Tile:
        return heatmap.tile(self._drawable(request), request)

    def locate(self, request: m.LocateRequest) -> m.LocateReply:
        return heatmap.locate(self._drawable(request), request.get("after"))

    def main_at(self, ref: int | str, *, record: bool = False) -> SavedSubject:
        """Another step of the main subject's store."""
        if not isinstance(self.main, SavedSubject) or self.main.run is None:
            raise RefusalError("This is not a store.")
        return self.main.at(ref, record=record)

    @property
    def has_second_run(self) -> bool:
        return bool(self._second and self._second.timeline)

    def timeline(self, second: bool = False) -> Timeline:
        of_second = self._second.timeline if self._second else None
        if found := of_second if second else self._timeline:
            return found
        raise RefusalError("This is not a run.")

    def steps(self, request: m.StepsRequest) -> m.StepsReply:
        if self._timeline is None:
            return {"steps": [], "best": None, "curves": [], "notes": []}
        return self.timeline(request.get("second", False)).steps(self.edition)

    @property
    def sweep(self) -> SweepSubject:
        if self._sweep is None:
            raise RefusalError("This is not a folder of runs.")
        return self._sweep

    def open_run(self, request: m.OpenRequest) -> m.Nothing:
        name = request["run"]
        main = self.sweep if name is None else self.sweep.open(name)
        self._run_of_sweep = name
        self._begin(main, None)
        self.edition += 1
        return {}

    def count(self, _: m.Nothing) -> m.StepsReply:
        """The steps, after one time slice of counting NaN in the steps that have no count."""
        self.timeline().count_some()
        return self.timeline().rows()

    def poll(self, _: m.Nothing) -> m.PollReply:
        timelines = self._timeline, self._second and self._second.timeline
        if self._sweep and (first := self._sweep.first_step()):
            self._sweep = self._run_of_sweep = None
            self._begin(first, None)
            self.edition += 1
            self._is_unsent = True
        changed = self._is_unsent or any(x.has_changed() for x in (*self._saved(), *timelines) if x)
        return {"changed": changed}

    def series(self, request: m.SeriesRequest) -> m.SeriesReply:
        if self._timeline is None:
            return {"points": [], "more": False, "outdated": False}
        return self.timeline(request.get("second", False)).series(request)

    def _map(self, request: m.MapRequest | m.TroubleRequest) -> RunMap:
        return self.timeline(request.get("second", False)).map_of(request["recorded"])

    def run_map(self, request: m.MapRequest) -> m.MapSlice:
        return self._map(request).slice(request)

    def trouble(self, request: m.TroubleRequest) -> m.TroubleReply:
        return {"trouble": self._map(request).trouble()}

    def map_search(self, request: m.MapSearchRequest) -> m.PathsReply:
        paths = self._map(request).paths
        mask = search(paths, request["query"]).mask
        return {"paths": paths if mask is None else [paths[i] for i in np.flatnonzero(mask)]}

    def treemap(self, request: m.TreemapRequest) -> m.TreemapReply:
        return replies.treemap(self.table, self.listed(request["listing"]), request["weight"])

    def spectrum(self, request: m.SliceRequest) -> m.SpectrumReply:
        return spectrum.spectrum(self._drawable(request), request)

    def top_rows(self, request: m.TopRowsRequest) -> m.TopRowsReply:
        leaves = self._leaves(path := request["path"], "difference")
        return top_rows(path, leaves, request["axis"], (self._pair() or [])[::-1])

    def about(self, _: m.Nothing) -> m.AboutReply:
        opened = [(x.title, x.leaves.checkpoint) for x in self._pair() or [self.main]]
        return {"sources": [replies.about(title, x) for title, x in opened if x is not None]}

    def go(self, request: m.GoRequest) -> m.Nothing:
        self.show(self.main_at(request["step"], record=request.get("record", False)), self.other)
        return {}

    def compare(self, request: m.CompareRequest) -> m.Nothing:
        if request.get("second") and self._second:
            self._main_first = self._second.is_later
            second = self._second.subject
            if "step" in request and second.run is not None:
                second = second.at(request["step"], record=request.get("record", False))
            self.show(self.main, second)
        else:
            self.compare_with(self.main_at(request["step"]) if "step" in request else None)
        return {}

    def check(self, _: m.Nothing) -> m.CheckReply:
        """Reopen the saved subjects that were written again, and note any that are gone."""
        notices = [subject.notice for subject in self._saved()]
        fresh = [x.checked() if isinstance(x, SavedSubject) else x for x in self.subjects]
        if replaced := fresh != self.subjects:
            self.show(fresh[0], fresh[1] if self.other else None)
        replaced, self._is_unsent = replaced or self._is_unsent, False
        return {"changed": replaced or notices != [subject.notice for subject in self._saved()]}

    def refresh(self, _: m.Nothing) -> m.Nothing:
        self.show(self.main.reload(), self.other and self.other.reload())
        self.edition += 1
        return {}


def _share_a_place(main: Subject, other: Subject | None) -> bool:
    return saved_place(main) is not None and saved_place(main) == saved_place(other)


OPERATIONS: Mapping[str, Operation[Explorer]] = {
    "rows": Operation(m.RowsRequest, m.RowsReply, Explorer.rows),
    "tick": Operation(m.TickRequest, m.Nothing, Explorer.tick),
    "untick": Operation(m.Nothing, m.Nothing, Explorer.untick),
    "leaf": Operation(m.LeafRequest, m.LeafReply, Explorer.leaf),
    "expression": Operation(m.LeafRequest, m.ExpressionReply, Explorer.expression),
    "tile": Operation(m.TileRequest, m.Tile, Explorer.tile),
    "locate": Operation(m.LocateRequest, m.LocateReply, Explorer.locate),
    "spectrum": Operation(m.SliceRequest, m.SpectrumReply, Explorer.spectrum),
    "topRows": Operation(m.TopRowsRequest, m.TopRowsReply, Explorer.top_rows),
    "treemap": Operation(m.TreemapRequest, m.TreemapReply, Explorer.treemap),
    "about": Operation(m.Nothing, m.AboutReply, Explorer.about),
    "steps": Operation(m.StepsRequest, m.StepsReply, Explorer.steps),
    "poll": Operation(m.Nothing, m.PollReply, Explorer.poll),
    "map": Operation(m.MapRequest, m.MapSlice, Explorer.run_map),
    "mapSearch": Operation(m.MapSearchRequest, m.PathsReply, Explorer.map_search),
    "trouble": Operation(m.TroubleRequest, m.TroubleReply, Explorer.trouble),
    "count": Operation(m.Nothing, m.StepsReply, Explorer.count),
    "series": Operation(m.SeriesRequest, m.SeriesReply, Explorer.series),
    "sweep": Operation(m.Nothing, m.SweepReply, lambda x, _: x.sweep.listing()),
    "overlay": Operation(m.OverlayRequest, m.OverlayReply, lambda x, ask: x.sweep.overlay(ask)),
    "open": Operation(m.OpenRequest, m.Nothing, Explorer.open_run),
    "go": Operation(m.GoRequest, m.Nothing, Explorer.go),
    "compare": Operation(m.CompareRequest, m.Nothing, Explorer.compare),
    "check": Operation(m.Nothing, m.CheckReply, Explorer.check),
    "refresh": Operation(m.Nothing, m.Nothing, Explorer.refresh),
}
"""All that a page can ask. Whatever runs code, writes or opens a path belongs in `_widget`."""
