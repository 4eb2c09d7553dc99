"""Sources: a live tree, a path or URL, an open checkpoint, a run, or one of its steps."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import GeneratorType
from typing import Any, NamedTuple, TypeGuard, TypeVar

from ..core._remedies import Message, message_of
from ..core._state.leaving_out import within
from ..core._state.selector import Where
from ..core._tree.class_names import is_uncalled
from ._errors import (
    CheckpointError,
    MissingError,
    ReplacedError,
    UnknownFolderError,
    UsageError,
    explained,
)
from ._formats import read_suffixes
from ._native.layouts import checkpoint_place, source_place
from ._native.store_files import holds_store
from ._near_paths import near_path
from ._open.checkpoint import Checkpoint
from ._open.contents import read_contents
from ._other_runs.finding import run_in, run_matching, run_of_paths, run_of_revisions
from ._places.hub import could_be_repository
from ._places.hub_repository import NoRevisionError
from ._places.protocol import Options, Readable
from ._places.schemes import is_on_web, is_url
from ._runs.native import NativeRun
from ._runs.protocol import HasRun, Run
from ._runs.refs import open_step, step_number

T = TypeVar("T")
_TRIES = 20
_RUNS = (
    "Other runs are the output folder of a Trainer, of Lightning, of an Orbax manager or of "
    "distributed checkpoints, a pattern such as ckpt-*.pt, and a repository of revisions by step."
)


def is_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike)


def has_checkpoint_suffix(text: str) -> bool:
    return text.rstrip("/" + os.sep).lower().endswith(read_suffixes())


def is_store(path: str | os.PathLike[str], options: Options = None) -> bool:
    if is_on_web(path):
        return False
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


class InRun(NamedTuple):
    """A run, its path as it was typed, and the ref that came after that."""

    run: Run
    path: str
    ref: str | None = None


def _named(run: Run | None, path: str, ref: str | None = None) -> InRun | None:
    return None if run is None else InRun(run, path, ref)


def _in_store(text: str, options: Options) -> InRun | None:
    path, ref = split_ref(text, options)
    if ref is None and not is_store(path, options):
        return None
    return InRun(NativeRun(checkpoint_place(path, options)), path, ref)


def _exists(place: Readable) -> bool:
    try:
        with explained("open", place):
            return place.readable().kind() is not None
    except NoRevisionError:
        return False


def _other_run(text: str, options: Options, *, asked: bool) -> Run | None:
    if not _exists(place := source_place(text, options)):
        return run_matching(text, options)
    return run_in(place, asked=asked) or (run_of_revisions(place) if asked else None)


def _step_of_other_run(text: str, options: Options) -> InRun | None:
    """For a path to nothing. On the Hub, a revision of that name comes before a step."""
    path, at, ref = text.rpartition("@")
    if not at or not path or "/" in ref or re.match("(?i)https?://", text):
        return None
    if is_on_web(text) and step_number(ref) is None and ref not in ("latest", "best"):
        return None
    return _named(_other_run(path, options, asked=True), path, ref)


def in_run(text: str, options: Options = None, *, asked: bool = False) -> InRun | None:
    """The run that a path names, as a whole or by one of its steps; else None.

    Unless a run is `asked` for, what is a model as well counts as a model: see `run_in`.
    """
    if found := _in_store(text, options):
        return found
    if "@" in text and not _exists(source_place(text, options)):
        found = _step_of_other_run(text, options)
    return found or _named(_other_run(text, options, asked=asked), text)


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
    elif _exists(place := source_place(text, options)):
        raise UsageError(f"{place} is not a store or another run. {_RUNS}")
    else:
        raise MissingError(f"There is no store or other run at {place}.{_hint(text)}")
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
    if found := _in_store(text := os.fsdecode(source), options):
        return _step_of(found.run, found.ref, wait)
    place = source_place(text, options)
    try:
        return Checkpoint(read_contents(place))
    except UnknownFolderError:
        if (run := run_in(place, asked=True)) is None:
            raise
        found = InRun(run, text)
    except MissingError as error:
        found = _step_of_other_run(text, options) or _named(run_matching(text, options), text)
        if found is None:
            raise MissingError(Message(message_of(error), _hint(text))) from None
    return _step_of(found.run, found.ref, wait)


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
    if is_on_web(path):
        return ""
    nor = f" Nor is {before!r} a store." if at and "/" not in path[len(before) :] else ""
    return nor + (near_hint(path) or hub_hint(path))


def hub_hint(text: str) -> str:
    """A sentence, after a space, for a path to nothing that could be a model's name on the Hub."""
    if could_be_repository(text) and not has_checkpoint_suffix(text):
        return f" For a model on the Hub, write hf://{text}"
    return ""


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
