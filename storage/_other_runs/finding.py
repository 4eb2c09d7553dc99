"""Which other tool's run a folder, a pattern or a list is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from ...core._runtime.text import plural
from .._errors import MissingError, explained
from .._foreign.detect import folder_format
from .._native.layouts import layout_of, source_place
from .._places.hub import HubPlace
from .._places.protocol import Options, Readable
from .._places.schemes import is_http, is_on_web
from .._runs.arguments import whole_number
from .files import WILDCARD, FilePattern, ListedFiles
from .hub_revisions import Revisions
from .lightning import LightningFolder
from .run import OtherRun
from .step_folders import StepFolders
from .steps import RunKind
from .trainer import TrainerFolder

Path = str | os.PathLike[str]
_KINDS = (TrainerFolder, StepFolders, LightningFolder)


def run_in(folder: Readable, *, asked: bool) -> OtherRun | None:
    """The run that a folder holds, if any.

    A folder that is both a run and a model opens as the model, unless `asked` is set. The exception
    is a Trainer's folder outside the Hub, since its final model usually lies beside its steps.
    """
    with explained("open", folder):
        if folder.kind() != "folder" or folder.has(layout_of("folder").manifest_key):
            return None
        model = folder_format(folder)
        if model and (not model.may_hold_steps or (is_on_web(folder.path) and not asked)):
            return None
        names = folder.names()
        for kind in _KINDS if asked or not model else (TrainerFolder,):
            if found := kind.within(folder, names):
                return OtherRun(found, str(folder), folder.path, folder)
    return None


def run_of_revisions(place: Readable) -> OtherRun | None:
    """A Hub repository's revisions as a run. None if `place` names one revision."""
    if not isinstance(place, HubPlace):
        return None
    with explained("open", place):
        found = None if place.repository.revision else Revisions.of(place)
    return OtherRun(found, str(place), place.path) if found else None


def is_pattern(text: str) -> bool:
    """Whether it has wildcards. A web URL has none: its `?` starts the query."""
    return WILDCARD.search(text) is not None and not is_http(text)


def run_matching(pattern: str, options: Options) -> OtherRun | None:
    """The run of the files that match a pattern. None if it is no pattern, or nothing matches."""
    if not is_pattern(pattern):
        return None
    parts = pattern.replace(os.sep, "/").rstrip("/").split("/")
    fixed = next((i for i, part in enumerate(parts) if WILDCARD.search(part)), None)
    if fixed is None or (is_on_web(pattern) and fixed < 4):
        return None
    top = "/".join(parts[:fixed]) or ("/" if fixed else ".")
    folder = source_place(top, options)
    files = FilePattern(folder, [part for part in parts[fixed:] if part])
    kind: RunKind = files
    with explained("open", folder):
        if not files.matches():
            return None
        if parts[fixed:] == ["*.ckpt"]:  # Lightning's files know their steps, `last.ckpt` too
            kind = LightningFolder.within(folder, folder.names()) or kind
    return OtherRun(kind, pattern, "/".join([folder.path.rstrip("/"), *parts[fixed:]]))


def run_of_paths(paths: Iterable[Path] | Mapping[int, Path], options: Options) -> OtherRun:
    given = list(paths.values() if isinstance(paths, Mapping) else paths)
    places = [source_place(path, options) for path in given]
    for place in places:
        with explained("open", place):
            if place.readable().kind() is None:
                raise MissingError(f"There is no checkpoint at {place}.")
    if isinstance(paths, Mapping):
        numbers = [whole_number(step, "A step") for step in paths]
        kind = ListedFiles(dict(zip(numbers, places, strict=True)))
    else:
        kind = ListedFiles.in_order(places)
    return OtherRun(kind, f"a list of {plural(len(places), 'checkpoint')}")
