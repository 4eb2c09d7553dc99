"""Finding the runs below a folder, and the room that each takes."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from .._errors import CheckpointError, MissingError, SeveralRunsError, UsageError, explained
from .._foreign.detect import folder_format
from .._logs.tensorboard_logs import event_files
from .._native.layouts import source_place
from .._native.store_files import holds_store, is_part_of_store
from .._other_runs.finding import file_pattern, run_in
from .._other_runs.run import OtherRun
from .._places.protocol import Options, Readable, Version, Writable
from .._places.schemes import is_on_web
from .._runs.native import NativeRun
from .._runs.protocol import BaseRun
from .._source.locations import exists, missing_hint

MOST_LEVELS, MOST_FOLDERS = 8, 50_000
_NEVER_RUNS = re.compile(r"\..*|__pycache__|node_modules|site-packages|wandb|checkpoint-[0-9]+")
_FILE = re.compile(r".*\.[a-z]{2,11}")


class FoundRun(NamedTuple):
    """A run, or why the folder that seems to hold one cannot be opened."""

    folder: Readable
    run: BaseRun | None
    error: str = ""

    @property
    def name(self) -> str:
        """The path that opens it, which starts as the user typed it."""
        return str(self.folder)


def runs_below(paths: Sequence[str], options: Options) -> list[FoundRun]:
    """The runs in and below some folders, each of which may be a pattern."""
    folders: list[Readable] = []
    for path in paths:
        if is_on_web(path):
            raise UsageError("Runs are listed from a folder on a disk or in a bucket.")
        top = source_place(path, options)
        pattern = None if exists(top) else file_pattern(path, options)
        with explained("read", top):
            folders += (named := list(pattern.matches().values()) if pattern else [top])
            # A shell expands `sweep/*` to its files too.
            if not any(x.kind() == "folder" or (x.kind() and len(paths) > 1) for x in named):
                hint = "" if exists(top) else missing_hint(path)
                raise MissingError(f"There is no folder {top}.{hint}")
    return runs_in(folders)


def runs_in(folders: Sequence[Readable]) -> list[FoundRun]:
    search = _Search()
    for folder in folders:
        with explained("read", folder):
            search.visit(folder, 0)
    return [x for x in search.found.values() if not search.is_part_of_another(x)]


class _Search:
    """A walk down some folders.

    Attributes:
        found: Each run by the path of its home.
    """

    def __init__(self) -> None:
        self._visited: set[str] = set()
        self.found: dict[str, FoundRun] = {}

    def visit(self, folder: Readable, level: int) -> None:
        if folder.path in self._visited or folder.kind() != "folder":
            return
        self._visited.add(folder.path)
        if len(self._visited) > MOST_FOLDERS:
            raise UsageError(f"There are over {MOST_FOLDERS:,} folders to search. Name fewer.")
        try:
            with explained("read", folder):
                names = self._note_run(folder)
        except CheckpointError as error:
            self.found[folder.path], names = FoundRun(folder, None, str(error)), []
        for name in sorted(names, key=_by_numbers) if level < MOST_LEVELS else ():
            # In a bucket, asking whether each file is a folder would take requests.
            if not _NEVER_RUNS.fullmatch(name) and (folder.is_local or not _FILE.fullmatch(name)):
                self.visit(folder.named(name), level + 1)

    def _note_run(self, folder: Readable) -> list[str]:
        """Note any run in a folder, and give the names below which there may be others."""
        if holds_store(folder):
            store = NativeRun(cast(Writable, folder))  # a disk or a bucket
            self.found[store.home.path] = FoundRun(folder, store)
            return [name for name in folder.names() if not is_part_of_store(name)]
        if (model := folder_format(folder)) and not model.may_hold_steps:
            return []
        with suppress(SeveralRunsError):
            run = run_in(folder, asked=True)
            # A folder above a run's home may open it too. The walk will come to it.
            if run and run.home and not is_below(run.home.path, folder.path):
                self.found.setdefault(run.home.path, FoundRun(folder, run))
        return folder.names()

    def is_part_of_another(self, found: FoundRun) -> bool:
        """Whether the runs above it read all its logs and all its checkpoints."""
        if not isinstance(found.run, OtherRun):
            return False
        runs = (x.run for x in self.found.values() if x.run and x.run is not found.run)
        above = [run for run in runs if run.home and is_below(found.folder.path, run.home.path)]
        with suppress(CheckpointError), explained("read", found.folder):
            read = {path for run in above for path in _files_read(run, found.run)}
            return bool(read) and read.issuperset(_files_read(found.run, found.run))
        return False


def _files_read(run: BaseRun, like: OtherRun) -> Iterator[str]:
    """A run's event files and, if it is of the same tool as `like`, its checkpoints."""
    if run.home:
        yield from (run.home.child(key).path for key in event_files(run.home))
    for step in run.steps() if run.title == like.title else ():
        yield from (place.path for place in (run.step_place(step), *run.beside(step)))


def _by_numbers(name: str) -> list[str | float]:
    """A key that sorts `lr0.003` before `lr0.01`, and `seed2` before `seed10`."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", name)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def is_below(inner: str, outer: str) -> bool:
    """Whether a path or a URL lies within the folder `outer`."""
    return inner.startswith((f"{outer}/", outer + os.sep))


def disk_bytes(folder: Readable, runs: Container[str]) -> int:
    """The size of a run's files, without those of the `runs` below it. Linked files count once."""
    files = {(x.inode or key): x.size for key, x in _files_below(folder, runs)}
    return sum(files.values())


def _files_below(folder: Readable, runs: Container[str]) -> Iterator[tuple[str, Version]]:
    """A disk is walked with `os.walk`, which allows a writer to delete files meanwhile."""
    if not folder.is_local:
        for key, version in folder.walk():
            above = (key[: slash.start()] for slash in re.finditer("/", key))
            if version and not any(folder.child(x).path in runs for x in above):
                yield key, version
        return
    for parent, folders, names in os.walk(folder.path):
        folders[:] = [name for name in folders if os.path.join(parent, name) not in runs]
        for path in (os.path.join(parent, name) for name in names):
            with suppress(FileNotFoundError):
                info = os.lstat(path)
                yield path, Version(info.st_size, None, info.st_ino)
