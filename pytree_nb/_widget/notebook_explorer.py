"""An explorer in a notebook, and the table of operations that run code, write or undo."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Mapping

from .._explorer.explorer import Explorer
from .._explorer.messages import LeafReply, LeafRequest, Listing, Nothing, RowsRequest
from .._explorer.operations import Operation, Reply, dispatch
from .._explorer.subjects import Subject, run_behind, saved_place
from .._explorer.wire import RefusalError, text
from .._namespace import changes, undo
from .._namespace.variables import provide_library
from ..core._remedies import Message
from ..core._warnings import PytreeWarning
from ..storage._errors import CheckpointError
from .actions import Action, ChosenLeaves, FormContext, choose, own_name
from .compare_action import compare_action
from .follower import Follower
from .live_subject import LiveSubject
from .map_action import map_action
from .messages import ActionRequest, Done, LineReply, NotebookPage, Outcome
from .remedies import FormWording
from .restore_action import restore_action
from .save_action import save_action

_FROM_A_FORM = ("line", "preview", "apply")
"""These operations act on the leaves that the page shows, so nothing is reloaded before them."""


class NotebookExplorer:
    """An explorer that follows the variables of a notebook and, with `actions`, acts on them."""

    def __init__(self, explorer: Explorer, namespace: dict[str, object], *, actions: bool) -> None:
        self.explorer, self._namespace, self._has_actions = explorer, namespace, actions
        self.follower = Follower(explorer)
        self._own_steps: list[object] = []
        self._announcing = False
        self._chosen: tuple[object, ChosenLeaves] | None = None

    def answer(self, op: str, args: object) -> Reply:
        """The reply to a request for one of `OPERATIONS`, or else one of the explorer's."""
        if op in _ACTIONS and not self._has_actions:
            raise RefusalError("This browser's actions are off.")
        self.explorer.library = provide_library(self._namespace)
        if op not in _FROM_A_FORM:
            self.follower.catch_up()
        if op in OPERATIONS:
            return dispatch(OPERATIONS, self, op, args)
        return self.explorer.answer(op, args)

    def first_page(self) -> NotebookPage:
        self.follower.catch_up()
        return self.rows(self.explorer.first_request())

    @property
    def is_measured(self) -> bool:
        return not self.explorer.table.columns["pending"].any()

    def release_shared(self) -> None:
        """Stop keeping alive the arrays that have another owner."""
        for subject in self.explorer.subjects:
            subject.leaves.release_shared()

    def code_ran(self) -> bool:
        """Note a cell, or another browser's action. Gives False for this browser's own action."""
        if not self._announcing:
            self.follower.code_ran()
        return not self._announcing

    def _announce(self) -> list[str]:
        self._announcing = True
        try:
            return changes.announce()
        finally:
            self._announcing = False

    def rows(self, request: RowsRequest) -> NotebookPage:
        page, step = self.explorer.rows(request), self._step_to_undo()
        page["overview"]["notices"] += map(text, self.follower.notices)
        return {
            **page,
            "notebook": {
                "actions": self._has_actions,
                "into": own_name(self.explorer.main),
                "undo": text(step.label, 200) if step else None,
                "stale": self.follower.stale,
            },
        }

    def leaf(self, request: LeafRequest) -> LeafReply:
        return self.follower.leaf(request)

    def refresh(self, request: Nothing) -> Nothing:
        self.explorer.refresh(request)
        self.follower.mark_fresh()
        return {}

    def _step_to_undo(self) -> undo.Latest | None:
        step = undo.latest()
        return step if step and step.token in self._own_steps else None

    def undo(self, _: Nothing) -> Done:
        if self._step_to_undo() is None:
            raise RefusalError("Something else was changed since. %pytree undo takes that back.")
        message = undo.undo()
        told = self._announce()
        self.follower.reload(lambda subject: _is_live(subject) or run_behind(subject) is not None)
        self.explorer.edition += 1
        return {"message": text(" ".join([message, *told]))}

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
        form, explorer, namespace = request["form"], self.explorer, self._namespace
        if form["kind"] == "compare":
            return compare_action(form, explorer, namespace, explorer.library)
        chosen = self._choose(request["listing"])
        context = FormContext(
            explorer.main, chosen, request["options"], namespace, explorer.library
        )
        if form["kind"] == "map":
            return map_action(form, context)
        if form["kind"] == "save":
            return save_action(form, context)
        return restore_action(form, context)

    def line(self, request: ActionRequest) -> LineReply:
        wording = FormWording(request["form"]["kind"], request["options"])
        try:
            action = self._action(request)
        except (RefusalError, CheckpointError) as error:
            return {"line": None, "lacking": wording.failure(error)["text"]}
        whose = f" of {self.explorer.main.title}" if self.explorer.other else ""
        return {"line": action.line, "scope": action.scope and action.scope + whose}

    def preview(self, request: ActionRequest) -> Outcome:
        wording = FormWording(request["form"]["kind"], request["options"])
        try:
            if (preview := self._action(request).preview) is None:
                raise RefusalError("This form has no preview.")
            found = preview()
        except Exception as error:
            return {"failure": wording.failure(error)}
        return {"plan": wording.notice(found)} if isinstance(found, Message) else {"mapped": found}

    def apply(self, request: ActionRequest) -> Outcome:
        wording = FormWording(request["form"]["kind"], request["options"])
        earlier = undo.latest()
        try:
            action = self._action(request)
            # A warning in a widget's handler goes to a log that nobody reads.
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", PytreeWarning)
                message = action.apply()
        except Exception as error:
            return {"failure": wording.failure(error)}
        if (step := undo.latest()) and step != earlier:
            self._own_steps = [*self._own_steps, step.token][-undo.MOST_STEPS :]
        if request["options"].get("overwrite"):  # Undo would seem to be for this
            self._own_steps = []
        notes = [wording.remark(x.message) for x in caught if isinstance(x.message, PytreeWarning)]
        if request["form"]["kind"] == "compare":
            self.follower.mark_fresh()
        else:
            notes += self._announce()
            self._follow(action, request["options"].get("overwrite", False))
        return {"done": {"message": text(" ".join([message, *notes])), "line": action.line}}

    def _follow(self, action: Action, overwrote: bool) -> None:
        """Show what an action has changed."""
        roots = [x.root for x in self.explorer.subjects if isinstance(x, LiveSubject)]
        if action.place is not None:
            self.explorer.edition += 1
            if overwrote:
                self.follower.reload(lambda subject: saved_place(subject) == action.place)
        elif action.in_place or action.variable in roots:
            self.follower.reload(_is_live)


def _is_live(subject: Subject) -> bool:
    return isinstance(subject, LiveSubject)


_ACTIONS: Mapping[str, Operation[NotebookExplorer]] = {
    "line": Operation(ActionRequest, LineReply, NotebookExplorer.line),
    "preview": Operation(ActionRequest, Outcome, NotebookExplorer.preview),
    "apply": Operation(ActionRequest, Outcome, NotebookExplorer.apply),
    "undo": Operation(Nothing, Done, NotebookExplorer.undo),
}
"""All that runs the page's code, writes, or looks at a path or a variable that the page names."""

OPERATIONS: Mapping[str, Operation[NotebookExplorer]] = {
    "rows": Operation(RowsRequest, NotebookPage, NotebookExplorer.rows),
    "leaf": Operation(LeafRequest, LeafReply, NotebookExplorer.leaf),
    "refresh": Operation(Nothing, Nothing, NotebookExplorer.refresh),
    **_ACTIONS,
}
"""What a notebook adds to the explorer's table. The first three extend operations of that."""
