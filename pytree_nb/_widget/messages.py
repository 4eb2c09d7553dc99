"""The requests and replies that a notebook adds to the explorer's.

`static/messages.d.ts` is written from these by `tests/support/declarations.py`.
"""

# Annotations are not postponed here, since `NotRequired` has to be seen at run time.
from typing import Any, Literal, NotRequired, TypedDict

from .._explorer.messages import LeafSide, Listing, RowsReply


class Envelope(TypedDict):
    """A request on its way to the kernel. `view` and `id` come back with the reply."""

    view: str
    id: int
    op: str
    args: object


class NotebookState(TypedDict):
    """What the notebook's controls show.

    Attributes:
        actions: Whether there are forms and Undo. The kernel refuses them if not.
        into: What the forms start with after "into", if the subject itself can be changed.
        undo: A few words for the step that Undo would take back.
        stale: Whether a cell has run since the last read.
    """

    actions: bool
    into: str | None
    undo: str | None
    stale: bool


class NotebookPage(RowsReply):
    """A page of rows in a notebook."""

    notebook: NotebookState


class CompareForm(TypedDict):
    """The fields of Compare."""

    kind: Literal["compare"]
    other: str


class MapForm(TypedDict):
    """The fields of Map."""

    kind: Literal["map"]
    expression: str
    into: str


class SaveForm(TypedDict):
    """The fields of Save."""

    kind: Literal["save"]
    path: str
    step: str


class RestoreForm(TypedDict):
    """The fields of Restore. `like` passes the variable `into` as the template, if it exists."""

    kind: Literal["restore"]
    source: str
    into: str
    like: bool


Form = CompareForm | MapForm | SaveForm | RestoreForm


RetryOptions = dict[str, Any]
"""Keyword arguments that an action takes from a remedy. `where` replaces the chosen leaves."""


class ActionRequest(TypedDict):
    """A form as it is filled in. With no leaf selected, it is for those that `listing` lists."""

    form: Form
    listing: Listing
    options: RetryOptions


class LineReply(TypedDict):
    """The line of Python for a form and the leaves that it is for, or else what is `lacking`."""

    line: str | None
    scope: NotRequired[str | None]
    lacking: NotRequired[str]


class Retry(TypedDict):
    """A button that sends the request again, with these options in place of its own."""

    label: str
    options: RetryOptions


class Notice(TypedDict):
    """A message of the library in the form's words, and the remedies that it offers there."""

    text: str
    retries: list[Retry]


class MappedLeaf(TypedDict):
    """One leaf in the preview of a map."""

    path: str
    before: LeafSide
    after: LeafSide


class MapPreview(TypedDict):
    """The first leaves of a map, and how many `more` it has."""

    leaves: list[MappedLeaf]
    more: int


class Done(TypedDict):
    """What an action did, and the line of Python that does the same."""

    message: str
    line: NotRequired[str]


class Outcome(TypedDict, total=False):
    """What came of previewing or applying an action. It has one of these fields."""

    mapped: MapPreview
    plan: Notice
    done: Done
    failure: Notice
