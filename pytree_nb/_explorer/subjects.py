"""What is being browsed, and the Python that names it. Here: checkpoints and steps of stores."""

from __future__ import annotations

import os
from typing import Protocol

from ..core._runtime.text import printable
from ..storage._open.checkpoint import Checkpoint
from ..storage._places.schemes import is_url
from ..storage._sources import is_store, open_source, split_ref
from ..storage._store import Store
from .python_text import literal
from .weak_leaves import WeakLeaves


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

    @property
    def tree_code(self) -> str:
        """The Python that gives its tree."""

    def tree(self) -> object:
        """What `tree_code` gives."""

    def expression(self, index: int) -> str:
        """The Python that gives one leaf."""

    def reload(self) -> Subject:
        """The same source as it is now."""


class SavedSubject:
    """A checkpoint, or a step of a store. Its `place` is absolute, so `%cd` does it no harm."""

    def __init__(
        self, typed: str, place: str, store: Store | None, ref: int | str | None = None
    ) -> None:
        self._typed, self.place, self.store, self._ref = typed, place, store, ref
        self.step: int | None = None
        if store is not None:
            self.step = store.resolve("latest" if ref is None else ref)
            self._opened = store._checkpoint(self.step)
        else:
            self._opened = open_source(place)
        self.leaves = WeakLeaves(self._opened)
        self.title = printable(self.location)
        self.kind = str(self._opened.format) + " store" * (store is not None)

    @property
    def location(self) -> str:
        """Its path and step as one would type them in the working directory."""
        path = self._typed if absolute(self._typed) == self.place else self.place
        return path if self.step is None else f"{path}@{self.step}"

    @property
    def code(self) -> str:
        return literal(self.location)

    @property
    def tree_code(self) -> str:
        return f"pt.open({self.code})"

    def tree(self) -> Checkpoint:
        return self._opened

    def at(self, ref: int | str | None) -> SavedSubject:
        """Another step of the same store."""
        return SavedSubject(self._typed, self.place, self.store, ref)

    def reload(self) -> SavedSubject:
        kept = self.store is None or self._ref is None or self.step in self.store.steps()
        return self.at(self._ref if kept else None)

    def expression(self, index: int) -> str:
        return f"{self.tree_code}[{literal(self.leaves.paths[index])}]"


def absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def open_saved(source: Store | str | os.PathLike[str]) -> SavedSubject:
    """The subject for a store, or for a path or URL, which may end in `@ref`."""
    if isinstance(source, Store):
        place = source.directory
        return SavedSubject(place.removeprefix(os.path.join(os.getcwd(), "")), place, source)
    typed, ref = split_ref(os.fspath(source))
    place = absolute(typed)
    return SavedSubject(typed, place, Store(place) if is_store(place) else None, ref)


def store_behind(subject: Subject) -> Store | None:
    return subject.store if isinstance(subject, SavedSubject) else None


def saved_place(subject: Subject | None) -> str | None:
    """The absolute path or URL of a saved subject."""
    return subject.place if isinstance(subject, SavedSubject) else None
