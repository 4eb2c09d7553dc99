"""One browser's state in the kernel, and its answer to each request from the page."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import numpy as np

from .._namespace import undo
from .._widget.actions import ACTIONS, Action, typed_path
from .._widget.chosen_leaves import ChosenLeaves, choose
from ..core._arrays.spec import Array
from ..core._warnings import PytreeWarning
from ..storage._resolve import has_checkpoint_suffix
from . import heatmap_tiles, replies
from .diff_table import DiffTable
from .leaf_table import LeafTable, members
from .subjects import LiveSubject, SavedSubject, Subject, evaluate, open_source, root_variable
from .visible_rows import Search, VisibleRows, search
from .weak_leaves import literal
from .wire import Json, RefusalError, text

_WORK_SECONDS = 0.15
_GLANCE_SECONDS = 0.04
_MOST_ROWS = 400


class Explorer:
    """`main` is what the timeline moves and actions act on. `other` is what it is compared with.

    Attributes:
        stale: Whether a cell has run since the sources were read.
    """

    def __init__(self, main: Subject, other: Subject | None, namespace: undo.Namespace) -> None:
        self._namespace = namespace
        self._ticked: set[str] = set()
        self._epoch = self._edition = self._ticks = 0
        self._undo_token: object = object()
        self.stale = self._unchecked = False
        one_store = (
            isinstance(main, SavedSubject)
            and isinstance(other, SavedSubject)
            and main.place == other.place
        )
        self._main_first = other is not None and not one_store
        self._show(*((other, main) if other and one_store else (main, other)))

    def _show(self, main: Subject, other: Subject | None) -> None:
        self.main, self.other = main, other
        pair = self._pair()
        self.table = DiffTable(pair[0].leaves, pair[1].leaves) if pair else LeafTable(main.leaves)
        self._search = Search("", [])
        self._listing: VisibleRows | None = None
        self._scope: tuple[Any, ChosenLeaves] | None = None
        self._epoch += 1
        self._unseen = True  # so what is quick to measure comes with its first page
        self._mask = np.zeros(len(self.table.paths), bool)
        if self._ticked:
            self._mask[:] = [path in self._ticked for path in self.table.paths]

    def _pair(self) -> tuple[Subject, Subject] | None:
        if self.other is None:
            return None
        return (self.main, self.other) if self._main_first else (self.other, self.main)

    @property
    def _sources(self) -> list[Subject]:
        return [self.main] if self.other is None else [self.main, self.other]

    @property
    def selection(self) -> list[str]:
        order = self.table.natural_order() if self._ticked else np.empty(0, np.intp)
        return [self.table.paths[i] for i in order[self._mask[order]]]

    @selection.setter
    def selection(self, paths: list[str]) -> None:
        self._mask[:] = False
        self._set_ticks(np.array([self.table.find(path) for path in paths], np.intp), True)

    @property
    def selection_version(self) -> tuple[int, int]:
        return self._epoch, self._ticks

    def _set_ticks(self, entries: Array, on: bool) -> None:
        self._mask[entries] = on
        self._ticked = {self.table.paths[i] for i in np.flatnonzero(self._mask)}
        self._ticks += 1

    def settle(self) -> None:
        for source in self._sources:
            source.leaves.settle()

    def cell_ended(self) -> None:
        self.stale = self._unchecked = True

    def answer(self, op: str, args: Json) -> Json:
        if self._unchecked and op != "act":
            self._unchecked = False
            if any(source.was_replaced() for source in self._sources):
                self._reload_live()
        result: Json = getattr(self, f"_on_{op}")(**args)
        return result

    def _reload_live(self, stores: bool = False) -> None:
        """A source that cannot be read again stays as it was last seen."""
        fresh = []
        for source in self._sources:
            with contextlib.suppress(Exception):
                if isinstance(source, LiveSubject) or (stores and source.store):
                    source = source.reload()
            fresh.append(source)
        self._edition += stores
        if fresh != self._sources:
            self.stale = False
            self._show(fresh[0], fresh[1] if self.other else None)

    def _list(self, options: Json) -> VisibleRows:
        if self._search.query != options["query"]:
            self._search = search(self.table.paths, options["query"])
        if self._listing is None or self._listing.options != options or self._listing.outdated:
            self._listing = VisibleRows(self.table, options, self._search)
        return self._listing

    def first_page(self) -> Json:
        comparing = self.other is not None
        options: Json = {"query": "", "broken": False, "base": "auto", "folds": {}}
        options |= {"flat": comparing, "sort": "change" if comparing else None}
        return self._on_rows(options | {"descending": comparing}, 0, 48, [0, 48])

    def _on_rows(
        self,
        listing: Json,
        start: int,
        count: int,
        visible: list[int],
        find: str | None = None,
        work: bool = False,
    ) -> Json:
        table = self.table
        glance, self._unseen = self._unseen and not work, False
        if work or glance:
            seen = list(self._list(listing).rows(*visible))
            first = [row.leaf for row in seen if row.leaf is not None]
            if glance and len(table.paths) <= 1000:
                first += range(len(table.paths))
            table.work(first, _GLANCE_SECONDS if glance else _WORK_SECONDS, quick=glance)
        listed = self._list(listing)
        start = max(0, min(start, len(listed) - count))
        shown = list(listed.rows(start, start + min(count, _MOST_ROWS)))
        sums = table.rollup(
            [range(len(table.paths)), *[listed.matched] * (listed.mask is not None)]
        )
        total, matched = replies.sums_at(sums, 0), replies.sums_at(sums, -1)
        return {
            "rows": replies.rows(table, shown, self._mask, total["bytes"]),
            "start": start,
            "total": len(listed),
            "found": listed.place_of(find),
            "matched": matched | {"tick": replies.tick_state(self._mask, listed.matched)},
            "note": listed.found.note and text(listed.found.note),
            "problem": listed.found.problem and text(listed.found.problem),
            "overview": self._overview(total),
        }

    def _overview(self, total: Json) -> Json:
        main, other, pair = self.main, self.other, self._pair()
        beside = (
            isinstance(main, SavedSubject)
            and isinstance(other, SavedSubject)
            and main.place == other.place
        )
        return {
            "title": main.title,
            "kind": main.kind,
            "other": pair and [source.title for source in pair],
            "statuses": self.table.tally() if isinstance(self.table, DiffTable) else [],
            "total": total,
            "pending": total["pending"],
            "selected": int(self._mask.sum()),
            "step": main.step,
            "baseStep": other.step if other and beside else None,
            "location": main.location and text(main.location),
            "variable": main.variable,
            "mapsInPlace": main.variable is not None and not main.leaves.has_objects,
            "remote": any(source.is_remote for source in self._sources),
            "undo": undo.latest() is self._undo_token,
            "stale": self.stale,
            "epoch": self._epoch,
            "edition": self._edition,
            "ticks": self._ticks,
        }

    def _on_tick(self, listing: Json, ids: list[str] | None, on: bool) -> Json:
        """Rows go by id, since those sorted by a statistic move while it is being measured."""
        listed = self._list(listing)
        groups = [listed.matched]
        if ids is not None:
            places = [place for place in map(listed.place_of, ids) if place is not None]
            rows = list(listed.rows(min(places), max(places) + 1)) if places else []
            # A run that ends inside a group takes only the rows it reaches.
            groups = [row.entries for row in rows if not row.open or len(rows) == 1]
        self._set_ticks(members(groups), on)
        return {}

    def _on_untick(self) -> Json:
        self.selection = []
        return {}

    def _entry(self, path: str) -> int:
        if (entry := self.table.find(path)) is None:
            raise RefusalError("There is no leaf at this path now.")
        return entry

    def _on_leaf(self, path: str) -> Json:
        if (entry := self.table.find(path)) is None:
            return {"sides": [], "views": []}
        return replies.leaf(self.table, entry) | self._on_expression(path)

    def _on_expression(self, path: str) -> Json:
        _, leaves, index = self.table.sides(self._entry(path))[-1]
        source = next(source for source in self._sources if source.leaves is leaves)
        return {"expression": source.expression(index)}

    def _field(self, path: str, side: str) -> heatmap_tiles.Drawable:
        sides = [x for x in self.table.sides(self._entry(path)) if side in (x[0], "difference")]
        if not sides:
            raise RefusalError("There is no such leaf now.")
        return heatmap_tiles.Drawable([leaves.get([i])[0] for _, leaves, i in sides])

    def _on_tile(self, path: str, side: str, **view: Any) -> Json:
        about, values = heatmap_tiles.tile(self._field(path, side), view)
        return about | {"buffer": values.tobytes()}

    def _on_locate(self, path: str, side: str) -> Json:
        return {"index": heatmap_tiles.locate(self._field(path, side))}

    def _stored(self) -> SavedSubject:
        if not isinstance(self.main, SavedSubject) or self.main.store is None:
            raise RefusalError("This is not a store.")
        return self.main

    def _on_steps(self) -> Json:
        return {"steps": replies.steps(store) if (store := self.main.store) else []}

    def _on_series(self, path: str, after: int | None) -> Json:
        store = self.main.store
        return replies.series(store, path, after) if store else {"points": [], "more": False}

    def _on_go(self, step: int) -> Json:
        self._show(self._stored().at(step), self.other)
        return {}

    def _on_compare(self, step: int | None = None) -> Json:
        self._compare_with(None if step is None else self._stored().at(step))
        return {}

    def _compare_with(self, other: Subject | None) -> None:
        self._main_first = False
        self._show(self.main, other)

    def _on_refresh(self) -> Json:
        self._show(self.main.reload(), self.other and self.other.reload())
        self._edition += 1
        self.stale = False
        return {}

    def _on_undo(self) -> Json:
        if undo.latest() is not self._undo_token:
            raise RefusalError("Something else was changed since. %pytree undo takes that back.")
        message = undo.undo()
        self._reload_live(stores=True)
        return {"message": text(message)}

    def _scope_of(self, options: Json) -> ChosenLeaves:
        """The selected leaves, or with none selected those that are listed."""
        listed = self._list(options)
        if self._scope is None or self._scope[0] != (self._ticks, listed):
            paths, words = None, ""
            if self._mask.any():
                paths, words = list(self._ticked), "selected"
            elif listed.mask is not None:
                paths, words = [self.table.paths[i] for i in listed.matched], "listed"
            scope = choose(self.main.leaves, paths, listed.found.where, words)
            self._scope = (self._ticks, listed), scope
        if not self._scope[1].indices:
            raise RefusalError(f"No leaf of {self.main.title} is chosen.")
        return self._scope[1]

    def _comparing(self, fields: Json) -> Action:
        word, main, ref = fields["other"].strip(), self.main, None
        if not word:
            raise RefusalError("Name what to compare with.")
        root = root_variable(word)
        if live := root in self._namespace and (root == word or not has_checkpoint_suffix(word)):
            code = word
        else:
            word = typed_path(word)
            if main.store and (word.isdecimal() or word in ("latest", "best", *main.store.tags())):
                ref, word = word, f"{main.location.rpartition('@')[0]}@{word}"
            code = literal(word)

        def apply() -> str:
            if ref is not None:
                self._compare_with(self._stored().at(ref))
                return ""
            found = evaluate(word, self._namespace) if live else word
            self._compare_with(open_source(found, word, self._namespace))
            return ""

        return Action(f"pt.diff({code}, {main.code})", apply)

    def _on_act(self, kind: str, fields: Json, listing: Json, stage: str) -> Json:
        try:
            scope = None if kind == "compare" else self._scope_of(listing)
            if scope is None:
                action = self._comparing(fields)
            else:
                action = ACTIONS[kind](self.main, scope, fields, self._namespace)
        except RefusalError as error:
            if stage != "line":
                raise
            return {"line": None, "lacking": text(error)}
        if stage == "line":
            return {"line": action.line, "scope": scope and scope.words}
        if stage == "preview":
            return action.preview()
        earlier = undo.latest()
        # A warning in a widget's handler goes to a log that nobody reads.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PytreeWarning)
            message = action.apply()
        if undo.latest() is not earlier:
            self._undo_token = undo.latest()
        if kind == "save":
            self._edition += 1
        elif fields.get("into", "").strip() in [source.root for source in self._sources]:
            self._reload_live()
        notes = [str(warning.message) for warning in caught if warning.category is PytreeWarning]
        return {"message": text(" ".join([message, *notes])), "line": action.line}
