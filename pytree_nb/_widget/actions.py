"""What the forms have in common. Each turns its fields into a line of Python, and does that."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from .._explorer.python_text import is_name, literal
from .._explorer.subjects import SavedSubject, Subject, absolute
from .._explorer.weak_leaves import WeakLeaves
from .._explorer.wire import RefusalError
from .._namespace.variables import Namespace, kinds_of, objects_in
from ..core._remedies import Message
from ..core._runtime.text import listing
from ..core._state.exact_selectors import MOST_PARTS, including, takes_exactly
from ..core._state.selector import Where
from ..storage._places.protocol import Options
from .live_subject import LiveSubject
from .messages import MapPreview, RetryOptions


class ChosenLeaves(NamedTuple):
    """The leaves that an action is for.

    Attributes:
        where: A selector that takes exactly these.
        code: The Python for `where`. None if it takes everything.
        words: A few words for them, such as "3 selected leaves".
    """

    indices: list[int]
    where: Where
    code: str | None
    words: str

    @property
    def option(self) -> str:
        return "" if self.code is None else f", where={self.code}"

    def unless_retried(self, options: RetryOptions) -> ChosenLeaves:
        """These leaves, or those of a retry's `where`. `indices` stay the same."""
        if "where" not in options:
            return self
        if (where := options["where"]) is None:
            return ChosenLeaves(self.indices, None, None, "all leaves")
        return ChosenLeaves(self.indices, where, literal(where), f"the leaves {listing(where)}")


class FormContext(NamedTuple):
    """What an action needs beside the fields of its form.

    Attributes:
        options: The options that retries have added.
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
        scope: A few words for the leaves that it acts on.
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
    is_quoted = len(text) > 1 and text[0] in "'\"" and text[-1] == text[0]
    return text[1:-1] if is_quoted else text


def keywords(options: Mapping[str, object]) -> str:
    """Options as the end of a call in Python."""
    return "".join(f", {name}={literal(x)}" for name, x in options.items() if x is not None)


def options_for(location: str, subject: Subject) -> Options:
    """The browsed source's storage options, if `location` lies in it. They may hold credentials."""
    if not isinstance(subject, SavedSubject):
        return None
    within = re.match(rf"{re.escape(subject.place.rstrip('/'))}(?:[/@?]|\Z)", absolute(location))
    return subject.source.options if within else None


def variable(typed: str) -> str:
    if not is_name(name := typed.strip()):
        raise RefusalError(f"{name!r} is no name for a variable." if name else "Name a variable.")
    return name


def own_name(subject: Subject) -> str | None:
    """The text for a form's "into" field that changes the subject itself."""
    if not isinstance(subject, LiveSubject):
        return None
    return subject.code if subject.leaves.has_objects else subject.variable


def refuse_to_replace_objects(name: str, namespace: Namespace, remedy: str) -> None:
    """Refuse to put plain arrays in the place of a model or an optimizer."""
    if objects := objects_in(namespace.get(name)):
        raise RefusalError(
            f"That would replace the {kinds_of(objects)} in {name} with plain arrays. {remedy}"
        )


def choose(
    leaves: WeakLeaves, paths: list[str] | None, searched: list[str], words: str
) -> ChosenLeaves:
    """The leaves at `paths`, or all, with a short `where=` that takes exactly those.

    The selectors of the search box, `searched`, are tried first.
    """
    everything = list(range(len(leaves.paths)))
    index = leaves.index
    indices = everything if paths is None else sorted({index[p] for p in paths if p in index})
    noun = "leaf" if len(indices) == 1 else "leaves"
    if len(indices) == len(everything):
        return ChosenLeaves(indices, None, None, f"all {len(indices):,} {noun}")
    words = f"{len(indices):,} {words} {noun}"
    chosen = {leaves.paths[i] for i in indices}
    fits = 0 < len(searched) <= MOST_PARTS and takes_exactly(searched, leaves.paths, chosen)
    if short := searched if fits else including(leaves.paths, chosen):
        listed = ", ".join(map(literal, short))
        return ChosenLeaves(indices, short, listed if len(short) == 1 else f"[{listed}]", words)
    listed = ", ".join(literal(leaves.paths[i]) for i in indices)
    code = f"lambda path, _: path in {{{listed}}}"
    return ChosenLeaves(indices, lambda path, _: path in chosen, code, words)
