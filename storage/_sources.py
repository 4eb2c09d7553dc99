"""Sources: a live tree, a path or URL, an open checkpoint, a run, or one of its steps."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from types import GeneratorType
from typing import Any, TypeGuard, TypeVar

from ..core._remedies import Message, message_of
from ..core._state.leaving_out import within
from ..core._state.selector import Where
from ..core._tree.class_names import is_uncalled
from ._errors import CheckpointError, MissingError, ReplacedError, UsageError, explained
from ._formats import read_suffixes
from ._native.layouts import checkpoint_place
from ._native.store_files import holds_store
from ._near_paths import near_path
from ._open.checkpoint import Checkpoint
from ._open.contents import read_contents
from ._places.protocol import Options
from ._places.schemes import is_url
from ._runs.native import NativeRun
from ._runs.other_tools import other_steps
from ._runs.protocol import HasRun, Run
from ._runs.refs import open_step

T = TypeVar("T")
_TRIES = 20


def is_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike)


def has_checkpoint_suffix(text: str) -> bool:
    return text.rstrip("/" + os.sep).lower().endswith(read_suffixes())


def is_store(path: str | os.PathLike[str], options: Options = None) -> bool:
    try:
        place = checkpoint_place(path, options)
        with explained("open", place):
            return holds_store(place)
    except CheckpointError:
        if is_url(os.fspath(path)):
            raise
        return False


def split_ref(text: str, options: Options = None) -> tuple[str, str | None]:
    """A store's path and the ref after its `@`. Anything else is a path as it stands."""
    path, at, ref = text.rpartition("@")
    if not at or not path or not is_store(path, options):
        return text, None
    if not is_url(text) and checkpoint_place(text).kind() is not None:
        raise UsageError(
            f"{text!r} is both a path and a step of the store {path!r}. "
            f"Use pt.Store({path!r}).open({ref!r}), or rename the other."
        )
    return path, ref


def _run_at(path: str | os.PathLike[str], options: Options) -> Run:
    return NativeRun(checkpoint_place(path, options))


def run_of(source: object, options: Options = None, *, wait: bool = True) -> Run | None:
    """The run that `source` is or names as a whole; else None.

    With `wait`, a background save to it ends first, and its failure is raised.
    """
    if isinstance(source, HasRun):
        run = source._run
    elif is_path(source) and is_store(source, options):
        run = _run_at(source, options)
    else:
        return None
    if wait:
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
    path, ref = split_ref(os.fsdecode(source), options)
    if ref is not None or is_store(path, options):
        return _step_of(_run_at(path, options), ref, wait)
    try:
        return Checkpoint(read_contents(checkpoint_place(path, options)))
    except MissingError as error:
        raise MissingError(Message(message_of(error), _hint(path))) from None


def _step_of(run: Run, ref: str | None, wait: bool) -> Checkpoint:
    if wait:
        run.wait()
    return open_step(run, "latest" if ref is None else ref)


def near_source(text: str) -> str | None:
    """The local checkpoint, store or step that a path to nothing may have meant."""
    before, at, ref = text.rpartition("@")
    if at and "/" not in ref and (store := near_path(before)) and is_store(store):
        return f"{store}@{ref}"
    step = re.fullmatch(r"(.+)[/:]([0-9]+|latest|best)", text)
    if step and os.path.isdir(os.path.expanduser(step[1])) and is_store(step[1]):
        return f"{step[1]}@{step[2]}"
    return near_path(text)


def near_hint(text: str) -> str:
    """A question, after a space, that offers `near_source`."""
    return f" Did you mean {near!r}?" if (near := near_source(text)) else ""


def _hint(path: str) -> str:
    before, at, _ = path.rpartition("@")
    if at and "/" not in path[len(before) :]:
        others = other_steps(checkpoint_place(before)) if before and not is_url(before) else ""
        return f" {others}" if others else f" Nor is {before!r} a store.{near_hint(path)}"
    return near_hint(path)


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
