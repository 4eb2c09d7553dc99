"""What is being browsed, and the Python that names it. Here: checkpoints and steps of runs."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Protocol

from ..core._runtime.text import printable
from ..core._url_secrets import without_secrets
from ..storage._errors import CheckpointError, MissingError
from ..storage._native.layouts import layout_of, source_place
from ..storage._native.record_folder import FOLDER
from ..storage._open.checkpoint import Checkpoint
from ..storage._places.protocol import Readable
from ..storage._places.schemes import is_on_web, is_url
from ..storage._run_names import in_run
from ..storage._runs.native import NativeRun
from ..storage._runs.protocol import HasRun, Run
from ..storage._runs.records_run import RecordsRun
from ..storage._runs.refs import open_step, resolve_with_records
from ..storage._sources import open_source
from .python_text import literal, location_code
from .weak_leaves import WeakLeaves
from .wire import explain

_UNREADABLE = (CheckpointError, OSError)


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
    """A checkpoint, or a step of a run. Its `place` is absolute, so `%cd` does it no harm.

    Its `place` and its `whole_location` may hold secrets, and are never for the page.

    Args:
        spell: Gives the Python for a location, without its secrets.

    Attributes:
        notice: What the user must know of how its source has changed, such as that it is gone.
    """

    def __init__(
        self,
        typed: str,
        place: str,
        run: Run | None,
        ref: int | str | None = None,
        *,
        record: bool = False,
        spell: Callable[[str], str],
    ) -> None:
        self._typed, self.place, self.run, self._ref = typed, place, run, ref
        self._spell = spell
        self.step: int | None = None
        self.notice: str | None = None
        # A store's own methods would wait for a background save, and take its failure from the
        # code that started it.
        if run is not None:
            self.step = resolve_with_records(run, "latest" if ref is None else ref)
        self._source = run
        if isinstance(run, NativeRun) and (record or self.step not in run.steps()):
            self._source = RecordsRun(run)
        self._version, self._lost = self._version_now(), False
        if self._source is not None and self.step is not None:
            self._opened = open_step(self._source, self.step)
        else:
            self._opened = open_source(place)
        self.leaves = WeakLeaves(self._opened)
        self.title = printable(self.location)
        kinds = self._opened._whence or [self._opened.format]
        self.kind = printable(_kind_of(self._source, kinds))

    @property
    def location(self) -> str:
        return without_secrets(self.whole_location)

    @property
    def whole_location(self) -> str:
        """Its path and step as one would type them in the working directory."""
        if self.run is not None and not self.run.has_path:
            place = self._opened._contents.place
            return place.identity() if is_on_web(place.path) else str(place)
        path = self._typed if absolute(self._typed) == self.place else self.place
        path = path if self._source is self.run else f"{path.rstrip('/')}/{FOLDER}"
        return path if self.step is None else f"{path}@{self.step}"

    @property
    def code(self) -> str:
        return self._spell(self.whole_location)

    def tree_code(self, library: str) -> str:
        return f"{library}.open({self.code})"

    def tree(self) -> Checkpoint:
        return self._opened

    def at(self, ref: int | str | None, *, record: bool = False) -> SavedSubject:
        """Another step of the same run: its checkpoint, unless that is lacking or not wanted."""
        return SavedSubject(
            self._typed, self.place, self.run, ref, record=record, spell=self._spell
        )

    @property
    def run_title(self) -> str:
        title = self.title.removesuffix(f"@{self.step}")
        return title.removesuffix(f"/{FOLDER}") if self.is_record else title

    @property
    def is_record(self) -> bool:
        return self._source is not self.run

    def reload(self) -> SavedSubject:
        """Its source as it is now. Only a name, such as "best", can lead to another step."""
        try:
            fresh = self.at(self._ref, record=self.is_record and self._ref is not None)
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

    def checked(self) -> SavedSubject:
        """Itself or, if it has been saved again, the new checkpoint. The step stays the same."""
        if not self._lost and self._version_now() == self._version:
            return self
        if (fresh := self._reopened())._version != self._version:
            fresh.notice = f"{self.title} was written again. This is what it holds now."
        return fresh

    def _reopened(self) -> SavedSubject:
        """The same file or step, opened again. If that fails, itself with a notice."""
        try:
            fresh = self.at(self.step, record=self.is_record)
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
        """A value that changes when it is written again, or None. No manifest is read."""
        try:
            if self._source is not None and self.step is not None:
                return _version_of(self._source.step_place(self.step))
            if self.place.startswith("hf://"):  # its commit is pinned
                return True
            return _version_of(source_place(self.place))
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
        if isinstance(tree, Checkpoint):
            self.title, self.kind = printable(tree._name), tree.format

    def tree_code(self, library: str) -> str:
        return self.code

    def tree(self) -> object:
        return self._tree

    def expression(self, index: int, library: str) -> str:
        return f'{library}.select({self.code}, "*")[{literal(self.leaves.paths[index])}]'

    def reload(self) -> HeldSubject:
        return self


def _kind_of(run: Run | None, kinds: list[str]) -> str:
    if run is None or isinstance(run, RecordsRun):
        return " · ".join(kinds) + ", statistics only" * (run is not None)
    return f"{kinds[0]} store" if isinstance(run, NativeRun) else " · ".join([run.title, *kinds])


def _version_of(target: Readable) -> object:
    place = target.readable()
    if (kind := place.kind()) != "folder":
        return kind and place.version()
    manifest = place.version(layout_of(kind).manifest_key)
    if manifest or not place.is_local:
        return [manifest]
    return {name: place.version(name) for name in place.names() if not name.startswith(".")}


def absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def open_saved(
    source: HasRun | str | os.PathLike[str], spell: Callable[[str], str] = location_code
) -> SavedSubject:
    """The subject for a run, or for a path or URL, which may end in `@ref`."""
    if isinstance(source, HasRun):
        source._run.wait()
        place = source._run.path
        typed = place.removeprefix(os.path.join(os.getcwd(), ""))
        return SavedSubject(typed, place, source._run, spell=spell)
    run, typed, ref = in_run(os.fspath(source)) or (None, os.fspath(source), None)
    if run is not None:
        run.wait()
    return SavedSubject(typed, absolute(typed), run, ref, spell=spell)


def run_behind(subject: Subject) -> Run | None:
    return subject.run if isinstance(subject, SavedSubject) else None


def saved_place(subject: Subject | None) -> str | None:
    """The absolute path or URL of a saved subject."""
    return subject.place if isinstance(subject, SavedSubject) else None
