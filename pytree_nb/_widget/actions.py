"""What the forms have in common. Each turns its fields into a line of Python, and does that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .._explorer.python_text import is_name, literal
from .._explorer.subjects import SavedSubject, Subject, absolute
from .._explorer.wire import RefusalError
from .._namespace.variables import Namespace, kinds_of, objects_in
from ..core._remedies import Message
from ..storage._places.protocol import Options
from .chosen_leaves import ChosenLeaves
from .live_subject import LiveSubject
from .messages import MapPreview, RetryOptions


class Setting(NamedTuple):
    """What a form is sent with.

    Attributes:
        options: What its retries have added.
        library: The name that this package has among the variables.
    """

    subject: Subject
    chosen: ChosenLeaves
    options: RetryOptions
    namespace: dict[str, object]
    library: str


class Action(NamedTuple):
    """A form that is ready to run.

    Attributes:
        line: The Python that does the same.
        scope: A few words for the leaves that it is for.
        apply: Does it, and says what it did.
        preview: Shows what it would do, and changes nothing.
        variable: The variable that it sets.
        in_place: Whether it loads objects, which any variable may hold.
        place: The absolute path or URL that it writes to.
    """

    line: str
    scope: str | None
    apply: Callable[[], str]
    preview: Callable[[], MapPreview | Message] | None = None
    variable: str | None = None
    in_place: bool = False
    place: str | None = None


def typed_path(text: str) -> str:
    """A path without the spaces or quotes that were pasted with it."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def keywords(options: Mapping[str, object]) -> str:
    """Options as the end of a call in Python."""
    return "".join(f", {name}={literal(x)}" for name, x in options.items() if x is not None)


def options_for(location: str, subject: Subject) -> Options:
    """The browsed source's storage options, if `location` lies in it. They may hold credentials."""
    if isinstance(subject, SavedSubject) and absolute(location).startswith(subject.place):
        return subject.source.options
    return None


def variable(typed: str) -> str:
    if not is_name(name := typed.strip()):
        raise RefusalError(f"{name!r} is no name for a variable." if name else "Name a variable.")
    return name


def own_name(subject: Subject) -> str | None:
    """What to write after "into" to change the subject itself."""
    if not isinstance(subject, LiveSubject):
        return None
    return subject.code if subject.leaves.has_objects else subject.variable


def spare_objects(name: str, namespace: Namespace, remedy: str) -> None:
    """Refuse to put plain arrays in the place of a model or an optimizer."""
    if objects := objects_in(namespace.get(name)):
        raise RefusalError(
            f"That would replace the {kinds_of(objects)} in {name} with plain arrays. {remedy}"
        )
