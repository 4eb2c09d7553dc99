"""Parsing a path: which run and step it names, or what a save to it would write."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

from ...core._remedies import Message, Remedy
from ...core._url_secrets import has_secrets
from .._errors import CheckpointError, StorageError, UsageError, explained
from .._formats import has_checkpoint_suffix, suffix_of, written_suffixes, written_suffixes_text
from .._native.layouts import checkpoint_place, source_place
from .._native.record_folder import FOLDER
from .._native.store_files import holds_store
from .._near_paths import near_path
from .._other_runs.finding import run_in, run_matching, run_of_revisions
from .._places.hub import NoRevisionError, could_be_repository
from .._places.protocol import Options, Readable
from .._places.schemes import is_http, is_on_web, is_url
from .._runs.native import NativeRun
from .._runs.protocol import BaseRun
from .._runs.refs import step_number

_FILE_SUFFIX = re.compile(r"\.(7z|h5\w+|[a-z]{2,4}[0-9]?)")
"""Matches suffixes such as `.ckpt` and `.json`, but not the ends of `lr0.01` and `gpt2.large`."""


class Location(NamedTuple):
    """A path as it was typed, without any `@ref`, and the run that it names.

    Attributes:
        is_record: Whether it names a record of the store, as `runs/exp/records@20` does.
    """

    path: str
    run: BaseRun | None = None
    ref: int | str | None = None
    is_record: bool = False

    def __str__(self) -> str:
        path = f"{self.path.rstrip('/')}/{FOLDER}" if self.is_record else self.path
        return path if self.ref is None else f"{path.rstrip('/')}@{self.ref}"


def _split(text: str) -> tuple[str, str | None]:
    """The text before and after the last `@`, unless that is part of a URL's login."""
    path, _, ref = text.rstrip("/").rpartition("@")
    return (path, ref) if path and not (is_url(text) and has_secrets(text)) else (text, None)


def _is_store(path: str, options: Options = None) -> bool:
    if is_on_web(path):
        return False
    try:
        place = checkpoint_place(path, options)
        with explained("open", place):
            return holds_store(place)
    except CheckpointError:
        if is_url(path):
            raise
        return False


def exists(place: Readable) -> bool:
    try:
        with explained("open", place):
            return place.readable().kind() is not None
    except NoRevisionError:
        return False


def find_store(text: str, options: Options) -> Location | None:
    """The store of ours that a path names: as a whole, or by a step or a record."""
    path, ref = _split(text)
    for store, step in dict.fromkeys([(path, ref), (text, None)]):
        is_record = not _is_store(store, options)
        if is_record:
            records = re.fullmatch(rf"(?s)(.+)[/\\]{FOLDER}/*", store)
            if not records or not _is_store(records[1], options):
                continue
            store = records[1]
        if step is not None and not is_url(text) and exists(source_place(text)):
            raise UsageError(
                f"{text!r} is both a path and a step of the store {store!r}. "
                f"Use pt.Store({store!r}).open({step!r}), or rename the other."
            )
        return Location(store, NativeRun(checkpoint_place(store, options)), step, is_record)
    return None


def find_other_run(text: str, options: Options, *, as_run: bool) -> Location:
    """Another tool's run that a path names, as a whole or by a step. Its `run` may be None.

    A folder that is both a run and a model counts as the model, unless `as_run` is set.
    """
    if exists(place := source_place(text, options)):
        found = run_in(place, asked=as_run) or (run_of_revisions(place) if as_run else None)
        return Location(text, found)
    path, ref = _split(text)
    # On the Hub, any other word after the `@` is a revision.
    names_step = (
        ref in ("latest", "best") or not is_on_web(text) or step_number(ref or "") is not None
    )
    if ref and names_step and "/" not in ref and not is_http(text):
        whole = find_other_run(path, options, as_run=True)
        if whole.run and whole.ref is None:
            return whole._replace(ref=ref)
    return Location(text, run_matching(text, options))


def refuse_step(path: str, options: Options) -> Location | None:
    """Raise if a destination names a step or a record. Gives the store there, if one exists."""
    if (found := find_store(path, options)) and (found.ref is not None or found.is_record):
        text = f"{path} names a step. Pass the store's path alone, and number the step with "
        raise UsageError(Message(text, Remedy("step"), "."))
    return found


def saves_to_store(path: str, options: Options = None) -> bool:
    """Whether a save to `path` adds a step to a store. If not, it writes one file.

    A store that exists stays one, whatever its name. Any other name that ends like a file's is
    refused, unless we write that format.
    """
    checkpoint_place(path, options)  # it refuses what cannot be written to, such as a mistyped URL
    if (suffix := suffix_of(path)) in written_suffixes():
        with suppress(StorageError):  # the save will meet it too, and can say more of its cause
            return refuse_step(path, options) is not None
        return False
    if refuse_step(path, options):
        return True
    is_file = has_checkpoint_suffix(path) or _FILE_SUFFIX.fullmatch(suffix)
    if is_file and not path.endswith(("/", os.sep)):
        raise UsageError(
            f"Cannot write {path}: a file's name ends in {written_suffixes_text()}. "
            f"For a store, write {path}/"
        )
    return True


def near_source(text: str) -> str | None:
    """The local checkpoint, store or step that a nonexistent path may have meant."""
    path, ref = _split(text)
    if ref and "/" not in ref and (store := near_path(path)) and _is_store(store):
        return f"{store}@{ref}"
    step = re.fullmatch(r"(.+)[/:]([0-9]+|latest|best)", text)
    if step and os.path.isdir(os.path.expanduser(step[1])) and _is_store(step[1]):
        return f"{step[1]}@{step[2]}"
    return near_path(text)


def hub_hint(text: str) -> str:
    """A sentence to append, for a nonexistent path that could be a model's name on the Hub."""
    if could_be_repository(text) and not has_checkpoint_suffix(text):
        return f" For a model on the Hub, write hf://{text}"
    return ""


def missing_hint(text: str) -> str:
    """Sentences to append to the error for a nonexistent path."""
    if is_on_web(text):
        return ""
    path, ref = _split(text)
    nor = f" Nor is {path!r} a store." if ref is not None and "/" not in ref else ""
    return nor + (f" Did you mean {near!r}?" if (near := near_source(text)) else hub_hint(text))
