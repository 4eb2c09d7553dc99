"""Which run, and which step of it, a path names; and what a path to nothing may have meant."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..core._url_secrets import has_secrets
from ._errors import (
    CheckpointError,
    UsageError,
    explained,
)
from ._formats import read_suffixes
from ._native.layouts import checkpoint_place, source_place
from ._native.record_folder import FOLDER
from ._native.store_files import holds_store
from ._near_paths import near_path
from ._other_runs.finding import run_in, run_matching, run_of_revisions
from ._places.hub import could_be_repository
from ._places.hub_repository import NoRevisionError
from ._places.protocol import Options, Readable
from ._places.schemes import is_on_web, is_url
from ._runs.native import NativeRun
from ._runs.protocol import Run
from ._runs.records_run import RecordsRun
from ._runs.refs import step_number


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
    path, at, ref = text.rstrip("/").rpartition("@")
    is_login = is_url(text) and has_secrets(text)
    if not at or not path or is_login or not is_store(path, options):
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


def named(run: Run | None, path: str, ref: str | None = None) -> InRun | None:
    return None if run is None else InRun(run, path, ref)


def _in_records(text: str, options: Options) -> InRun | None:
    found = re.fullmatch(rf"(?s)((.+)[/\\]{FOLDER})(?:@([^/@]+))?/*", text)
    if found is None or not is_store(found[2], options):
        return None
    return InRun(RecordsRun(NativeRun(checkpoint_place(found[2], options))), found[1], found[3])


def in_store(text: str, options: Options) -> InRun | None:
    path, ref = split_ref(text, options)
    if ref is None and not is_store(path, options):
        return _in_records(text, options)
    return InRun(NativeRun(checkpoint_place(path, options)), path, ref)


def exists(place: Readable) -> bool:
    try:
        with explained("open", place):
            return place.readable().kind() is not None
    except NoRevisionError:
        return False


def _other_run(text: str, options: Options, *, asked: bool) -> Run | None:
    if not exists(place := source_place(text, options)):
        return run_matching(text, options)
    return run_in(place, asked=asked) or (run_of_revisions(place) if asked else None)


def step_of_other_run(text: str, options: Options) -> InRun | None:
    """For a path to nothing. On the Hub, a revision of that name comes before a step."""
    path, at, ref = text.rstrip("/").rpartition("@")
    if not at or not path or "/" in ref or re.match("(?i)https?://", text):
        return None
    if is_on_web(text) and step_number(ref) is None and ref not in ("latest", "best"):
        return None
    return named(_other_run(path, options, asked=True), path, ref)


def in_run(text: str, options: Options = None, *, asked: bool = False) -> InRun | None:
    """The run that a path names, as a whole or by one of its steps; else None.

    Unless a run is `asked` for, what is a model as well counts as a model: see `run_in`.
    """
    if found := in_store(text, options):
        return found
    if "@" in text and not exists(source_place(text, options)):
        found = step_of_other_run(text, options)
    return found or named(_other_run(text, options, asked=asked), text)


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


def hint(path: str) -> str:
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
