"""Where checkpoints live: the operations that a local path and a bucket both offer."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._errors import UsageError
from .local import LocalPlace

Options = Mapping[str, Any] | None
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


class Blob(Protocol):
    """One open file or object."""

    size: int

    def read_into(self, buffer: Any, offset: int) -> int: ...
    def close(self) -> None: ...


class Staging(Protocol):
    """A checkpoint being written, which no reader sees until `commit`."""

    @property
    def place(self) -> Place:
        """Where to write its files; for a single file, that file's local path."""

    @property
    def key(self) -> str:
        """The child of the target that is `place`, for other processes to find it by."""

    def commit(self, root: Callable[[str], bytes] | None = None) -> None:
        """Show it. For a folder, `root` gives its zarr.json from the prefix that the keys have."""


class Place(Protocol):
    """A file, or a folder of files named by keys with `/`. Failures are OSErrors."""

    @property
    def threads(self) -> int | None:
        """How many transfers to run at once, if that is not the number of cores."""

    @property
    def path(self) -> str:
        """Its absolute path or URL."""

    def child(self, key: str) -> Place: ...
    def readable(self) -> Place:
        """Itself, or where its contents wait during a replacement."""

    def kind(self) -> str | None:
        """ "file", "folder", or None if there is nothing."""

    def stamp(self, key: str) -> Hashable:
        """Changes when the file is replaced. None where asking would cost a request."""

    def names(self) -> list[str]: ...
    def holding_checkpoints(self, names: list[str]) -> list[str]:
        """Those of `names` that are more than the beginnings of a write."""

    def keys(self) -> list[str]: ...
    def staged_keys(self) -> list[str]:
        """As `keys`, with those of a write that is not committed."""

    def open(self) -> Blob: ...
    def read(self, key: str, limit: int) -> bytes | bytearray: ...
    def read_into(self, key: str, buffer: Any, size: int) -> None:
        """Fill `buffer` from the start of a file that must have `size` bytes."""

    def total_size(self, folder: str, keys: list[str]) -> int | None:
        """The bytes in those files of a folder. None if a lookup would cost more than a read."""

    def write(self, key: str, data: Any, size: int | None = None) -> None:
        """Write a new file while staging, padded with zeros up to `size`."""

    def share(self, key: str, data: Any, size: int, other: Place, other_key: str) -> bool:
        """As `write`, by reusing another file once that is seen to hold the same. Else False."""

    def flush(self) -> None:
        """Make what this object wrote durable."""

    def stage(
        self, *, folder: bool, check: Callable[[], bool], shared: bool = False
    ) -> AbstractContextManager[Staging]:
        """Start a write. `check` raises if it may not go on, and says whether it replaces.

        Other processes write into one that is `shared`, and may go on after it has failed.
        """

    def publish(self, key: str, data: bytes) -> None:
        """Replace a small file, atomically and durably."""

    def remove(self, key: str) -> None:
        """Delete a file or a checkpoint, atomically and durably."""

    def lock(self) -> AbstractContextManager[object]: ...


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def place_of(path: str | os.PathLike[str], options: Options = None) -> Place:
    if not isinstance(path, str | bytes | os.PathLike):
        raise UsageError(f"Expected a path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path.")
    if text.startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(text.removeprefix("file://").removeprefix("localhost"))
    if is_url(text):
        from .bucket import bucket_place

        return bucket_place(text, options)
    if re.match(r"(s3|gs|az):/", text):
        raise UsageError(f"{text!r} is a URL that lost a slash, as in pathlib. Pass it as a str.")
    return LocalPlace(os.path.realpath(os.path.expanduser(text)), text)
