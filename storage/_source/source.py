"""A source: a live tree, a path or URL, an open checkpoint, a run, or one of its steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from types import GeneratorType
from typing import Any, TypeGuard, TypeVar

from ...core._arrays.lazy import is_lazy
from ...core._remedies import Message, message_of
from ...core._state.flat import Flat
from ...core._state.path_mapping import Remapped
from ...core._state.rename import Rename
from ...core._tree.class_names import is_uncalled
from ...core._url_secrets import without_secrets
from ...core._warnings import warn
from .._errors import CheckpointError, MissingError, UnknownFolderError, UsageError
from .._look_again import look_again
from .._native.layouts import source_place
from .._open.checkpoint import Checkpoint
from .._open.contents import read_contents
from .._other_runs.finding import run_of_paths
from .._places.protocol import Options
from .._runs.native import NativeRun
from .._runs.protocol import BaseRun, HasRun
from .._runs.refs import open_record, open_step
from . import model_files, stored_models
from .locations import Location, exists, find_other_run, find_store, missing_hint
from .provenance import Provenance, mark, provenance_of

T = TypeVar("T")
_RUNS = (
    "Other runs are the output folder of a Trainer, of Lightning, of an Orbax manager or of "
    "distributed checkpoints, numbered files such as ckpt-100.pt, TensorBoard's logs, and a "
    "repository of revisions by step. For a folder of several runs, use `runs`."
)


def is_path(thing: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(thing, str | os.PathLike)


def resolve(thing: object, options: Options = None, rename: Rename = None) -> Source:
    """The source that `thing` is or names, with its leaves moved by `rename`.

    Nothing is read until the source is asked for something.
    """
    if isinstance(thing, Source):
        return Source(thing, thing.options, rename) if rename else thing
    if isinstance(thing, GeneratorType) or is_uncalled(thing):  # it would pass for one leaf
        what = "a generator" if isinstance(thing, GeneratorType) else "a method"
        raise UsageError(
            f"Expected a tree; got {what}, {getattr(thing, '__name__', '')}. "
            "Pass the model itself, or a dict or list of its arrays."
        )
    return resolve(Source(thing, options), rename=rename)


class Source:
    """What the user named. `resolve` makes one.

    Attributes:
        given: The object that was passed or, if there is a `rename`, the source before that.
        text: The path or URL, if it was named by one. It may hold secrets.
    """

    def __init__(self, given: object, options: Options, rename: Rename = None) -> None:
        self.given, self.rename = given, rename
        self.options = given._options if isinstance(given, HasRun) else options
        self.text = os.fsdecode(given) if is_path(given) else None

    @property
    def is_saved(self) -> bool:
        """Whether this is a path, a URL or a run, which has yet to be opened."""
        return self.text is not None or isinstance(self.given, HasRun)

    @property
    def name(self) -> str | None:
        """The path as it was typed, or an open checkpoint's path. None for a tree in memory."""
        if self.text is not None:
            return without_secrets(self.text)
        return None if self.checkpoint is None else self.checkpoint.path

    def afresh(self) -> Source:
        """A copy of this source with nothing cached."""
        given = self.given.afresh() if isinstance(self.given, Source) else self.given
        return Source(given, self.options, self.rename)

    # Its run

    @cached_property
    def _known_run(self) -> Location | None:
        """The run, for a `Run` object or a store's path. Other paths are first tried as files."""
        if isinstance(self.given, HasRun):
            return Location(self.given._run.path, self.given._run)
        return None if self.text is None else find_store(self.text, self.options)

    @property
    def is_store(self) -> bool:
        return self._known_run is not None and isinstance(self._known_run.run, NativeRun)

    @cached_property
    def location(self) -> Location:
        """The path, and the run and ref that it names. A tree in memory has an empty path."""
        if self._known_run or self.text is None:
            return self._known_run or Location("")
        return find_other_run(self.text, self.options, as_run=False)

    @property
    def whole_run(self) -> BaseRun | None:
        """The run, if this names a run and none of its steps. It waits for any background save."""
        self._refuse_renamed_run()
        _, run, ref, is_record = self.location
        if run is None or ref is not None or is_record:
            return None
        run.wait()
        return run

    def _refuse_renamed_run(self) -> None:
        """Rules apply to one step, so a verb for whole runs would silently see only the latest."""
        if isinstance(self.given, Source) and (run := self.given.whole_run):
            raise UsageError(f"Rules move the leaves of one step. Name one, as in {run}@latest")

    @cached_property
    def run_location(self) -> Location:
        """As `location` for a saved source, but a folder that is also a model counts as a run."""
        return self._known_run or find_other_run(self.text or "", self.options, as_run=True)

    def require_run(self) -> BaseRun:
        """The run that this is, names or lists, even if its folder is also a model."""
        if _lists_paths(self.given):
            return run_of_paths(self.given, self.options)
        if not self.is_saved:
            raise UsageError(
                f"A {type(self.given).__name__} is not a store or another run. {_RUNS}"
            )
        text, found = self.text or "", self.run_location
        if found.run is None and exists(place := source_place(text, self.options)):
            raise UsageError(f"{place} is not a store or another run. {_RUNS}")
        if found.run is None:
            raise MissingError(f"There is no store or other run at {place}.{missing_hint(text)}")
        if found.ref is not None or found.is_record:
            part = str(found).removeprefix(found.path.rstrip("/"))
            raise UsageError(f"A run has all the steps of {found.run}. Leave out {part}")
        found.run.wait()
        return found.run

    # Its tree

    @cached_property
    def tree(self) -> Any:
        """A live tree as it is, and anything else opened. A whole run gives its latest step."""
        return look_again(self.open)

    @property
    def single_tree(self) -> Any:
        """`tree`, for a verb that would otherwise show all the steps of a run."""
        self._refuse_renamed_run()
        return self.tree

    def open(self, *, wait: bool = True) -> Any:
        """The tree as it is now. With `wait`, a background save to its run ends first."""
        if isinstance(self.given, Source):
            self.given.tree = self.given.open(wait=wait)
            moved = Remapped.of(self.given.tree, self.rename)
            return self.given.derive(moved, self.given.provenance.renamed())
        if not self.is_saved:
            return self.given
        text, found = self.text or "", self._known_run
        if found is None:
            try:
                return Checkpoint(read_contents(source_place(text, self.options)))
            except (MissingError, UnknownFolderError) as error:
                if not (found := find_other_run(text, self.options, as_run=True)).run:
                    if isinstance(error, MissingError):
                        raise MissingError(Message(message_of(error), missing_hint(text))) from None
                    raise
        assert found.run is not None
        if wait:
            found.run.wait()
        opener = open_record if found.is_record else open_step
        return opener(found.run, "latest" if found.ref is None else found.ref)

    def read(self, action: Callable[..., T], *others: Source) -> T:
        """Call `action` with the trees of this source and `others`.

        If a writer replaces one meanwhile, all are opened and read again.
        """
        sources = (self, *others)

        def attempt() -> T:
            for source in sources:
                source.tree = source.open()
            return action(*(source.tree for source in sources))

        return look_again(attempt) if any(x._reopens for x in sources) else attempt()

    @property
    def _reopens(self) -> bool:
        return self.given._reopens if isinstance(self.given, Source) else self.is_saved

    @property
    def checkpoint(self) -> Checkpoint | None:
        """`tree`, if that is an open checkpoint."""
        return self.tree if isinstance(self.tree, Checkpoint) else None

    def require_checkpoint(self) -> Checkpoint:
        if (found := self.checkpoint) is None:
            raise UsageError(
                "Expected a checkpoint's path, a store or an open checkpoint; "
                f"got {type(self.tree).__name__}."
            )
        return found

    # What a derived tree keeps of it

    @property
    def provenance(self) -> Provenance:
        return self._provenance(lambda: Flat.of(self.tree))

    def _provenance(self, flat: Callable[[], Flat]) -> Provenance:
        if self.checkpoint is not None:
            return Provenance(self.checkpoint)
        if model_files.may_be_live() and (models := model_files.of_live(flat())):
            return Provenance(own_models=models)
        return provenance_of(self.tree)

    def models_text(self, flat: Flat) -> str:
        """What a manifest keeps of its models. `flat` is its tree, which a save has at hand."""
        try:
            return stored_models.encoded(self._provenance(lambda: flat).to_store())
        except CheckpointError as error:  # no reason not to save the weights
            warn(f"The model's configuration and files are not saved with it. {error}")
            return ""

    @property
    def origin(self) -> Checkpoint | None:
        """The checkpoint that this source is or was derived from. It has the step and metadata."""
        return provenance_of(self.tree).checkpoint if self.checkpoint is None else self.checkpoint

    @property
    def metadata(self) -> Any:
        """The origin's metadata, or None if there is none."""
        metadata = None if (origin := self.origin) is None else origin.metadata
        return None if isinstance(metadata, dict) and not metadata else metadata

    def derive(self, tree: T, provenance: Provenance | None = None) -> T:
        """Give this source's provenance, or a changed one, to `tree`, which was made from it."""
        if provenance := self.provenance if provenance is None else provenance:
            leaves = () if self.checkpoint is not None else Flat.of(self.tree).leaves
            mark(tree, provenance, {id(leaf) for leaf in leaves if not is_lazy(leaf)})
        return tree


def _lists_paths(thing: object) -> TypeGuard[list[str] | Mapping[int, str]]:
    items = [*thing.values()] if isinstance(thing, dict) else thing
    return isinstance(items, list | tuple) and bool(items) and all(map(is_path, items))
