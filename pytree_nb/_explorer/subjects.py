"""Subjects: the sources that are being browsed, each with the Python that names it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Protocol

from ..core._runtime.text import printable
from ..core._url_secrets import without_secrets
from ..storage._errors import CheckpointError, MissingError
from ..storage._look_again import look_again
from ..storage._native.layouts import source_place
from ..storage._open.checkpoint import Checkpoint
from ..storage._places.protocol import Options
from ..storage._places.schemes import is_on_web, is_url
from ..storage._runs.native import NativeRun
from ..storage._runs.protocol import BaseRun
from ..storage._runs.refs import open_record, open_step, resolve_with_records
from ..storage._source.locations import Location
from ..storage._source.source import Source, resolve
from .python_text import literal, location_code
from .versions import version_of
from .weak_leaves import WeakLeaves
from .wire import explain

_UNREADABLE = (CheckpointError, OSError)
Spell = Callable[[str, Options], str]
"""Gives the Python for a location and its storage options, without their secrets."""


class Subject(Protocol):
    """A source that is open for browsing: a saved one, or a notebook's live tree.

    Attributes:
        kind: Its format or class, for the header.
    """

    title: str
    kind: str
    leaves: WeakLeaves

    @property
    def code(self) -> str:
        """The Python that names it where a source is expected."""

    def tree_code(self, library: str) -> str:
        """The Python that gives its tree, where this package is called `library`."""

    def tree(self) -> object:
        """What `tree_code` gives."""

    def expression(self, index: int, library: str) -> str:
        """The Python that gives one leaf."""

    def reload(self) -> Subject:
        """The same source as it is now."""


class SavedSubject:
    """A checkpoint, or a step of a run.

    Attributes:
        place: Its absolute path or URL, which `%cd` does not affect. Like `whole_location`, it may
            hold secrets, and must never reach the page.
        notice: A message on how the source has changed, such as that it is gone.
    """

    def __init__(self, source: Source, named: Location, place: str, spell: Spell) -> None:
        self.source, self._named, self.place, self._spell = source, named, place, spell
        self.run, self._ref = named.run, named.ref
        self.notice: str | None = None
        self.step: int | None = None
        self.is_record, self._lost = named.is_record, False
        self._opened = look_again(self._open)
        self._last_seen = self._version
        self.leaves = WeakLeaves(self._opened)
        self.title = printable(self.location)
        self.kind = printable(self._kind())

    def _open(self) -> Checkpoint:
        # It waits for no background save, whose failure belongs to the code that started it.
        if self.run is None:
            self._version = self._version_now()
            return resolve(self.place, self.source.options).require_checkpoint()
        ref = "latest" if self._ref is None else self._ref
        if self._named.is_record and ref == "latest":
            ref = max(self.run.records().with_statistics, default=ref)
        self.step = resolve_with_records(self.run, ref)
        self.is_record = self._named.is_record or self.step not in self.run.steps()
        self._version = self._version_now()
        return (open_record if self.is_record else open_step)(self.run, self.step)

    def _kind(self) -> str:
        kinds = self._opened._whence or [self._opened.format]
        if self.is_record:
            return f"{' · '.join(kinds)}, statistics only"
        if isinstance(self.run, NativeRun):
            return f"{kinds[0]} store"
        return " · ".join([self.run.title, *kinds] if self.run else kinds)

    @property
    def _path(self) -> str:
        """The path as it was typed, or absolute if the working directory has changed since."""
        return self._named.path if absolute(self._named.path) == self.place else self.place

    def location_of(self, ref: int | str) -> str:
        """Another step of its run, as one would type it."""
        return str(Location(self._path, ref=ref))

    @property
    def location(self) -> str:
        return without_secrets(self.whole_location)

    @property
    def whole_location(self) -> str:
        """Its path and step as one would type them in the working directory."""
        if self.run is not None and not self.run.has_path:
            place = self._opened._contents.place
            return place.identity() if is_on_web(place.path) else str(place)
        return str(Location(self._path, ref=self.step, is_record=self.is_record))

    @property
    def code(self) -> str:
        return self._spell(self.whole_location, self.source.options)

    def tree_code(self, library: str) -> str:
        return f"{library}.open({self.code})"

    def tree(self) -> Checkpoint:
        return self._opened

    def at(self, ref: int | str | None, *, record: bool = False) -> SavedSubject:
        """Another step of the same run: its record if `record` or if it has no checkpoint."""
        named = self._named._replace(ref=ref, is_record=record)
        return SavedSubject(self.source, named, self.place, self._spell)

    def _again(self, ref: int | str | None, *, record: bool) -> SavedSubject:
        """As `at`, but the record of a deleted checkpoint does not pass for that checkpoint."""
        fresh = self.at(ref, record=record)
        if fresh.step == self.step and fresh.is_record and not self.is_record:
            raise MissingError(f"{self.title} was deleted.")
        return fresh

    @property
    def run_title(self) -> str:
        return printable(without_secrets(self._path))

    def reload(self) -> SavedSubject:
        """Its source as it is now. Only a name, such as "best", can lead to another step."""
        try:
            fresh = self._again(self._ref, record=self.is_record and self._ref is not None)
        except _UNREADABLE:  # a tag may be gone while its step is there
            return self._reopened()
        if fresh.step != self.step:
            name = printable(str(self._ref or "latest"))
            moved = f"“{name}” is now step {fresh.step:,}"
            if not self._version_now():
                fresh.notice = f"{self.title} was deleted, and {moved}."
            elif name != "latest":  # a new latest step is what one reads a run again for
                fresh.notice = f"{moved}. It was step {self.step:,}."
        return fresh

    def has_changed(self) -> bool:
        """Whether it was written again or deleted since it was opened or last `checked`."""
        return self._version_now() != self._last_seen

    def checked(self) -> SavedSubject:
        """This subject, or a new one if the same file or step has been saved again."""
        self._last_seen = self._version_now()
        if not self._lost and self._last_seen == self._version:
            return self
        if (fresh := self._reopened())._version != self._version:
            fresh.notice = f"{self.title} was written again. This is what it holds now."
        return fresh

    def _reopened(self) -> SavedSubject:
        """The same file or step, opened again. If that fails, this subject with a notice."""
        try:
            fresh = self._again(self.step, record=self.is_record)
        except MissingError:
            self.notice = f"{self.title} was deleted. Its figures are from before that."
        except _UNREADABLE as error:
            self.notice = (
                f"{self.title} cannot be read now, so its figures are old. {explain(error)}"
            )
        else:
            fresh._ref = self._ref
            return fresh
        self._lost = True
        return self

    def _version_now(self) -> object:
        """A value that changes when the source is written again, or None. No manifest is read."""
        try:
            if self.run is not None and self.step is not None:
                if self.is_record:  # its files are never written again
                    return self.run.records().with_statistics.get(self.step)
                return version_of(self.run.step_place(self.step))
            if self.place.startswith("hf://"):  # its commit is pinned
                return True
            return version_of(source_place(self.place, self.source.options))
        except _UNREADABLE:
            return None

    def expression(self, index: int, library: str) -> str:
        return f"{self.tree_code(library)}[{literal(self.leaves.paths[index])}]"


class HeldSubject:
    """A tree or an open checkpoint that nothing names, and that is kept as it is."""

    code = "tree"

    def __init__(self, tree: object) -> None:
        self._tree, self.leaves = tree, WeakLeaves(tree)
        self.title, self.kind = self.leaves.kind, "in memory"
        if (opened := self.leaves.checkpoint) is not None:
            self.title, self.kind = printable(opened._name), opened.format

    def tree_code(self, library: str) -> str:
        return self.code

    def tree(self) -> object:
        return self._tree

    def expression(self, index: int, library: str) -> str:
        return f'{library}.select({self.code}, "*")[{literal(self.leaves.paths[index])}]'

    def reload(self) -> HeldSubject:
        return self


def absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def open_saved(named: object, spell: Spell = lambda text, _: location_code(text)) -> SavedSubject:
    """The subject for a run, or for a path or URL, which may name a step."""
    location = (source := resolve(named)).location
    place = absolute(location.path)
    if source.text is None:
        location = location._replace(path=place.removeprefix(os.path.join(os.getcwd(), "")))
    if location.run is not None:
        location.run.wait()
    return SavedSubject(source, location, place, spell)


def subject_of(source: Source) -> Subject:
    """The subject for any source, outside a notebook."""
    return open_saved(source) if source.is_saved else HeldSubject(source.single_tree)


def run_behind(subject: Subject) -> BaseRun | None:
    return subject.run if isinstance(subject, SavedSubject) else None


def saved_place(subject: Subject | None) -> str | None:
    """The absolute path or URL of a saved subject."""
    return subject.place if isinstance(subject, SavedSubject) else None
