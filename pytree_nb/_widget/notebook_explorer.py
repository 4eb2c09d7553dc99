"""An explorer in a notebook, and the table of operations that run code, write or undo."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Mapping

from .._explorer.explorer import Explorer
from .._explorer.messages import Listing, Nothing, RowsRequest
from .._explorer.operations import Operation, Reply, dispatch
from .._explorer.subjects import Subject, saved_place, store_behind
from .._explorer.wire import RefusalError, text
from .._namespace import undo
from ..core._remedies import Message
from ..core._warnings import PytreeWarning
from ..storage._errors import CheckpointError
from .actions import Action, compare_action, map_action, restore_action
from .chosen_leaves import ChosenLeaves, choose
from .live_subject import LiveSubject
from .messages import ActionRequest, Done, LineReply, NotebookPage, Outcome
from .remedies import Wording
from .save_action import save_action

_FROM_A_FORM = ("line", "preview", "apply")
"""These act on the leaves that the page shows, so no other tree may take their place first."""


class NotebookExplorer:
    """An explorer that follows the variables of a notebook, and acts on them."""

    def __init__(self, explorer: Explorer, namespace: dict[str, object]) -> None:
        self.explorer, self._namespace = explorer, namespace
        self._undo_token: object = object()
        self._stale = self._unchecked = False
        self._chosen: tuple[object, ChosenLeaves] | None = None

    def answer(self, op: str, args: object) -> Reply:
        """The reply to a request for one of `OPERATIONS`, or else one of the explorer's."""
        if self._unchecked and op not in _FROM_A_FORM:
            self._unchecked = False
            if any(_is_replaced(subject) for subject in self.explorer.subjects):
                self._reload(_is_live)
        if op in OPERATIONS:
            return dispatch(OPERATIONS, self, op, args)
        return self.explorer.answer(op, args)

    def settle(self) -> None:
        """Stop keeping alive the arrays that have another owner."""
        for subject in self.explorer.subjects:
            subject.leaves.settle()

    def cell_ended(self) -> None:
        self._stale = self._unchecked = True

    def _reload(self, changed: Callable[[Subject], bool]) -> None:
        """Read those subjects again. One that cannot be read stays as it was last seen."""
        fresh = []
        for subject in self.explorer.subjects:
            with contextlib.suppress(Exception):
                subject = subject.reload() if changed(subject) else subject
            fresh.append(subject)
        if fresh != self.explorer.subjects:
            self._stale = False
            self.explorer.show(fresh[0], fresh[1] if self.explorer.other else None)

    def rows(self, request: RowsRequest) -> NotebookPage:
        main = self.explorer.main
        variable = main.variable if isinstance(main, LiveSubject) else None
        return {
            **self.explorer.rows(request),
            "notebook": {
                "variable": variable,
                "mapsInPlace": variable is not None and not main.leaves.has_objects,
                "undo": undo.latest() is self._undo_token,
                "stale": self._stale,
            },
        }

    def refresh(self, request: Nothing) -> Nothing:
        self.explorer.refresh(request)
        self._stale = False
        return {}

    def undo(self, _: Nothing) -> Done:
        if undo.latest() is not self._undo_token:
            raise RefusalError("Something else was changed since. %pytree undo takes that back.")
        message = undo.undo()
        self._reload(lambda subject: _is_live(subject) or store_behind(subject) is not None)
        self.explorer.edition += 1
        return {"message": text(message)}

    def _choose(self, listing: Listing) -> ChosenLeaves:
        """The selected leaves, or with none selected those that are listed."""
        explorer = self.explorer
        listed = explorer.listed(listing)
        key = explorer.selection_version, weakref.ref(listed)  # the rows would keep a tree alive
        if self._chosen is None or self._chosen[0] != key:
            paths, words = None, ""
            if explorer.has_selection:
                paths, words = list(explorer.ticked), "selected"
            elif listed.mask is not None:
                paths, words = [explorer.table.paths[i] for i in listed.matched], "listed"
            self._chosen = key, choose(explorer.main.leaves, paths, listed.found.where, words)
        if not self._chosen[1].indices:
            raise RefusalError(f"No leaf of {explorer.main.title} is chosen.")
        return self._chosen[1]

    def _action(self, request: ActionRequest) -> Action:
        form, main, namespace = request["form"], self.explorer.main, self._namespace
        if form["kind"] == "compare":
            return compare_action(self.explorer, form, namespace)
        chosen = self._choose(request["listing"])
        if form["kind"] == "map":
            return map_action(main, chosen, form, namespace)
        if form["kind"] == "save":
            return save_action(main, chosen, form, request["options"])
        return restore_action(main, chosen, form, request["options"], namespace)

    def line(self, request: ActionRequest) -> LineReply:
        wording = Wording(request["form"]["kind"], request["options"])
        try:
            action = self._action(request)
        except (RefusalError, CheckpointError) as error:
            return {"line": None, "lacking": wording.failure(error)["text"]}
        return {"line": action.line, "scope": action.scope}

    def preview(self, request: ActionRequest) -> Outcome:
        wording = Wording(request["form"]["kind"], request["options"])
        try:
            if (preview := self._action(request).preview) is None:
                raise RefusalError("This form has no preview.")
            found = preview()
        except Exception as error:
            return {"failure": wording.failure(error)}
        return {"plan": wording.notice(found)} if isinstance(found, Message) else {"mapped": found}

    def apply(self, request: ActionRequest) -> Outcome:
        wording = Wording(request["form"]["kind"], request["options"])
        earlier = undo.latest()
        try:
            action = self._action(request)
            # A warning in a widget's handler goes to a log that nobody reads.
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", PytreeWarning)
                message = action.apply()
        except Exception as error:
            return {"failure": wording.failure(error)}
        if undo.latest() is not earlier:
            self._undo_token = undo.latest()
        elif action.place is not None:  # Undo would seem to be for this save, and be for another
            self._undo_token = object()
        self._follow(action, request["options"].get("overwrite", False))
        notes = [wording.remark(x.message) for x in caught if isinstance(x.message, PytreeWarning)]
        return {"done": {"message": text(" ".join([message, *notes])), "line": action.line}}

    def _follow(self, action: Action, overwrote: bool) -> None:
        """Show what an action has changed."""
        roots = [x.root for x in self.explorer.subjects if isinstance(x, LiveSubject)]
        if action.place is not None:
            self.explorer.edition += 1
            if overwrote:
                self._reload(lambda subject: saved_place(subject) == action.place)
        elif action.variable is not None and action.variable in roots:
            self._reload(_is_live)


def _is_live(subject: Subject) -> bool:
    return isinstance(subject, LiveSubject)


def _is_replaced(subject: Subject) -> bool:
    return isinstance(subject, LiveSubject) and subject.was_replaced()


OPERATIONS: Mapping[str, Operation[NotebookExplorer]] = {
    "rows": Operation(RowsRequest, NotebookPage, NotebookExplorer.rows),
    "refresh": Operation(Nothing, Nothing, NotebookExplorer.refresh),
    "line": Operation(ActionRequest, LineReply, NotebookExplorer.line),
    "preview": Operation(ActionRequest, Outcome, NotebookExplorer.preview),
    "apply": Operation(ActionRequest, Outcome, NotebookExplorer.apply),
    "undo": Operation(Nothing, Done, NotebookExplorer.undo),
}
"""What a notebook adds to the explorer's table. The first two extend operations of that."""
