"""Which other tool's run a folder, a pattern or a list is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from ...core._runtime.text import listing, plural
from .._errors import MissingError, SeveralRunsError, UsageError, explained
from .._foreign.detect import folder_format
from .._formats import has_checkpoint_suffix
from .._logs.home import CHECKPOINT_FOLDERS
from .._native.layouts import layout_of, source_place
from .._native.store_files import holds_store
from .._places.hub import HubPlace
from .._places.protocol import Options, Readable
from .._places.schemes import is_http, is_on_web
from .._runs.arguments import whole_number
from .files import WILDCARD, FilePattern, ListedFiles
from .hub_revisions import Revisions
from .lightning import LightningFolder
from .plain_folders import LogsAlone, NumberedFiles
from .run import OtherRun
from .step_folders import StepFolders
from .steps import RunKind
from .trainer import TrainerFolder

Path = str | os.PathLike[str]
_KINDS = (TrainerFolder, StepFolders, LightningFolder, NumberedFiles)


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
        found: RunKind | None = TrainerFolder.within(folder, names)
        if not found and (asked or not model):
            found = _kind_in(folder, names)
    return OtherRun(found, str(folder), folder.path, folder) if found else None


def _kind_in(folder: Readable, names: list[str]) -> RunKind | None:
    """The run whose checkpoints are in a folder or its usual subfolder, or that has only logs."""
    inner = [folder.child(name) for name in CHECKPOINT_FOLDERS if name in names]
    if any(map(holds_store, inner)):
        return None
    for place, own in [(folder, names), *((x, x.names()) for x in inner)]:
        for kind in _KINDS:
            if found := kind.within(place, own):
                return found
    return TrainerFolder.without_steps(folder, names) or LogsAlone.within(folder, names)


def has_other_steps(folder: Readable) -> bool:
    """Whether a folder holds the checkpoints of another tool's run, and not just logs."""
    try:
        return (run := run_in(folder, asked=False)) is not None and bool(run.steps())
    except UsageError:  # they are of several runs
        return True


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


def file_pattern(pattern: str, options: Options) -> FilePattern | None:
    """None if `pattern` is no pattern."""
    if not is_pattern(pattern):
        return None
    parts = pattern.replace(os.sep, "/").rstrip("/").split("/")
    fixed = next((i for i, part in enumerate(parts) if WILDCARD.search(part)), None)
    if fixed is None or (is_on_web(pattern) and fixed < 4):
        return None
    top = "/".join(parts[:fixed]) or ("/" if fixed else ".")
    return FilePattern(source_place(top, options), [part for part in parts[fixed:] if part])


def run_matching(pattern: str, options: Options) -> OtherRun | None:
    """The run of the files that match a pattern. None if it is no pattern, or nothing matches."""
    if (files := file_pattern(pattern, options)) is None:
        return None
    folder, parts = files.folder, files.parts
    kind: RunKind = files
    with explained("open", folder):
        if not (matches := files.matches()):
            return None
        # In a bucket each look is several requests, so a few must do.
        unsure = [x for name, x in matches.items() if not has_checkpoint_suffix(name)]
        if runs := [str(x) for x in unsure[: None if folder.is_local else 3] if _is_run(x)]:
            raise SeveralRunsError(
                f"{pattern} matches whole runs, such as {listing(runs, 3)}, and not the steps of "
                "one. Name one of them. `runs` lists them all, and `browse` shows them."
            )
        if parts == ["*.ckpt"]:  # Lightning's files know their steps, `last.ckpt` too
            kind = LightningFolder.within(folder, folder.names()) or kind
    return OtherRun(kind, pattern, "/".join([folder.path.rstrip("/"), *parts]))


def _is_run(folder: Readable) -> bool:
    try:
        return holds_store(folder) or run_in(folder, asked=False) is not None
    except SeveralRunsError:
        return True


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
