"""What a module in `formats` defines, and what it is given."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import ModuleType
from typing import Protocol

from ...core._arrays.spec import Array, Spec
from .._formats import Format
from .._places.file_range import FileRange
from .._places.protocol import Readable
from .base import Foreign
from .byte_runs import Members, members_of

_HEAD = 4096

Blocks = Callable[[str], Iterator[Array]]
"""Gives the values of the array with a name, in C order and a few MiB at a time."""


class Candidate:
    """A file whose format is not known yet.

    Attributes:
        name: Its name, which may have no suffix or a wrong one.
        head: Its first 4 KiB. It is never empty when a format sees it.
        in_folder: Whether it was found through a folder or an index, and not named by the user.
    """

    def __init__(self, file: FileRange, name: str, *, in_folder: bool) -> None:
        self.file, self.name, self.in_folder = file, name, in_folder
        self.head = file.read(0, _HEAD).tobytes()

    @property
    def is_zip(self) -> bool:
        return self.head.startswith((b"PK\3\4", b"PK\5\6"))

    @cached_property
    def members(self) -> Members:
        """The members of a zip archive; none for any other file."""
        return members_of(self.file) if self.is_zip else {}


class FileFormat(Protocol):
    """The module of a format of single files.

    It is imported just to ask `fits`, so it imports slow libraries within its functions.
    """

    def fits(self, candidate: Candidate, /) -> bool:
        """Whether the file is meant to be of this format, sound or not."""

    def read(self, candidate: Candidate, /) -> Foreign:
        """Open it. Whatever this raises, other than `Refusal`, is reported as damage."""


class FolderFormat(Protocol):
    """The module of a format of folders. Its functions are as those of `FileFormat`."""

    def fits(self, folder: Readable, /) -> bool: ...
    def read(self, folder: Readable, /) -> Foreign: ...


class Exporter(Protocol):
    """The module of a format that we also write, as one file of named arrays."""

    def holds(self, spec: Spec, /) -> bool:
        """Whether it can store an array of this dtype and shape."""

    def allows_key(self, name: str, /) -> bool: ...

    def losses(self, specs: Mapping[str, Spec], metadata: Mapping[str, object], /) -> list[str]:
        """A clause for each thing that it changes or leaves out, beyond the tree's structure."""

    def write(
        self,
        path: str,
        specs: Mapping[str, Spec],
        metadata: Mapping[str, object],
        blocks: Blocks,
        /,
    ) -> None:
        """Write a new local file. The caller syncs it and puts it in its place."""


def module_of(row: Format) -> ModuleType:
    return importlib.import_module(f".formats.{row.module}", __package__)
