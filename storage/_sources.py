"""Sources: a live tree, a path or URL, an open checkpoint, a run, or one of its steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import GeneratorType
from typing import Any, TypeGuard, TypeVar

from ..core._remedies import Message, message_of
from ..core._state.leaving_out import within
from ..core._state.selector import Where
from ..core._tree.class_names import is_uncalled
from ._errors import (
    MissingError,
    ReplacedError,
    UnknownFolderError,
    UsageError,
)
from ._native.layouts import source_place
from ._open.checkpoint import Checkpoint
from ._open.contents import read_contents
from ._other_runs.finding import run_in, run_matching, run_of_paths
from ._places.protocol import Options
from ._run_names import InRun, exists, hint, in_run, in_store, named, step_of_other_run
from ._runs.protocol import HasRun, Run
from ._runs.refs import open_step

T = TypeVar("T")
_TRIES = 20
_RUNS = (
    "Other runs are the output folder of a Trainer, of Lightning, of an Orbax manager or of "
    "distributed checkpoints, a pattern such as ckpt-*.pt, and a repository of revisions by step."
)


def is_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike)


def run_of(source: object, options: Options = None, *, wait: bool = True) -> Run | None:
    """The run that `source` is or names as a whole; else None.

    With `wait`, a background save to it ends first, and its failure is raised.
    """
    if isinstance(source, HasRun):
        run = source._run
    elif is_path(source) and (found := in_run(os.fsdecode(source), options)) and found.ref is None:
        run = found.run
    else:
        return None
    if wait:
        run.wait()
    return run


def _lists_paths(source: object) -> TypeGuard[list[str] | Mapping[int, str]]:
    items = [*source.values()] if isinstance(source, dict) else source
    return isinstance(items, list | tuple) and bool(items) and all(map(is_path, items))


def require_run(source: object, options: Options = None) -> Run:
    """The run that `source` is, names or lists."""
    if isinstance(source, HasRun):
        run = source._run
    elif _lists_paths(source):
        run = run_of_paths(source, options)
    elif not is_path(source):
        raise UsageError(f"A {type(source).__name__} is not a store or another run. {_RUNS}")
    elif found := in_run(text := os.fsdecode(source), options, asked=True):
        if found.ref is not None:
            raise UsageError(f"A run has all the steps of {found.run}. Leave out @{found.ref}")
        run = found.run
    elif exists(place := source_place(text, options)):
        raise UsageError(f"{place} is not a store or another run. {_RUNS}")
    else:
        raise MissingError(f"There is no store or other run at {place}.{hint(text)}")
    run.wait()
    return run


def open_source(source: object, options: Options = None, *, wait: bool = True) -> Checkpoint:
    """The checkpoint that `source` is or names. A whole run means its latest step."""
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, HasRun):
        return _step_of(source._run, None, wait)
    if not is_path(source):
        raise UsageError(
            f"Expected a checkpoint's path, a store or an open checkpoint; "
            f"got {type(source).__name__}."
        )
    if found := in_store(text := os.fsdecode(source), options):
        return _step_of(found.run, found.ref, wait)
    place = source_place(text, options)
    try:
        return Checkpoint(read_contents(place))
    except UnknownFolderError:
        if (run := run_in(place, asked=True)) is None:
            raise
        found = InRun(run, text)
    except MissingError as error:
        found = step_of_other_run(text, options) or named(run_matching(text, options), text)
        if found is None:
            raise MissingError(Message(message_of(error), hint(text))) from None
    return _step_of(found.run, found.ref, wait)


def _step_of(run: Run, ref: str | None, wait: bool) -> Checkpoint:
    if wait:
        run.wait()
    return open_step(run, "latest" if ref is None else ref)


def is_saved(source: object) -> bool:
    """Whether `source` names something to open."""
    return is_path(source) or isinstance(source, HasRun)


def _live(source: Any) -> object:
    """Refuse what would pass for a tree of one leaf, though the user means a model's arrays."""
    if isinstance(source, GeneratorType) or is_uncalled(source):
        what = "a generator" if isinstance(source, GeneratorType) else "a method"
        raise UsageError(
            f"Expected a tree; got {what}, {source.__name__}. "
            "Pass the model itself, or a dict or list of its arrays."
        )
    return source


def as_tree(source: object, options: Options = None) -> Any:
    """A live tree as it is; anything else as an open checkpoint."""
    return open_source(source, options) if is_saved(source) else _live(source)


def retrying(action: Callable[[], T]) -> T:
    """Call `action`, which opens a checkpoint, again if a writer replaces that meanwhile."""
    for _ in range(_TRIES):
        with suppress(ReplacedError):
            return action()
    return action()


def reading(
    source: object, action: Callable[[Any], T], options: Options = None, where: Where = None
) -> T:
    """Call `action` on a source's tree, of which it reads what `where` selects."""
    with within(where):
        if is_saved(source):
            return retrying(lambda: action(open_source(source, options)))
        return action(_live(source))
