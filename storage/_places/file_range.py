"""Reading part of a file that must not have changed since it was first seen."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...core._arrays.spec import Array
from .._errors import Damage, replaced
from .protocol import Blob, Readable, Version

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


@dataclass(frozen=True, slots=True)
class FileRange:
    """A run of bytes in one version of a file. It holds nothing open, and can be pickled.

    Each read raises `ReplacedError` if the file has changed, before the read or during it.

    Attributes:
        key: The file's key in `place`.
        shown: What messages call the file.
    """

    place: Readable
    key: str
    version: Version
    shown: str
    start: int
    size: int

    @staticmethod
    def whole(place: Readable) -> FileRange | None:
        """All of the file at `place` as it is now; None if there is no file."""
        version = place.version()
        return version and FileRange(place, "", version, str(place), 0, version.size)

    def part(self, start: int, size: int) -> FileRange:
        """A range within this one. Raises `Damage` if it does not fit."""
        if start < 0 or size < 0 or start + size > self.size:
            raise Damage(
                f"it has {self.size:,} bytes where {start + size:,} are needed; "
                "the download or copy may have been cut short"
            )
        return FileRange(self.place, self.key, self.version, self.shown, self.start + start, size)

    @contextmanager
    def opened(self) -> Iterator[Blob]:
        """The whole file, which is checked for changes on entering and on leaving."""
        try:
            blob = self.place.open(self.key, self.version)
        except (FileNotFoundError, NotADirectoryError):
            raise replaced(self.shown) from None
        try:
            yield blob
        finally:
            try:
                if blob.has_changed():  # most tools write over a file in place, even as we read it
                    raise replaced(self.shown) from None
            finally:
                blob.close()

    def read(self, start: int, size: int) -> Array:
        """Up to `size` bytes, in a new array."""
        data = np.empty(max(min(size, self.size - start), 0), np.uint8)
        with self.opened() as blob:
            if blob.read_into(data.data, self.start + start) < len(data):
                raise Damage("the file ends early")
        return data

    @contextmanager
    def stream(self) -> Iterator[io.BufferedReader[BlobStream]]:
        """The range as a file object, for other libraries."""
        with (
            self.opened() as blob,
            io.BufferedReader(BlobStream(blob, self.start, self.size)) as stream,
        ):
            yield stream


class BlobStream(io.RawIOBase):
    """A run of an open file's bytes, as a file object.

    Attributes:
        failure: The last error of the disk or the network, which a library may have hidden.
    """

    def __init__(self, blob: Blob, start: int, size: int) -> None:
        self._blob, self._start, self._size, self._at = blob, start, size, 0
        self.failure: OSError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError(errno.EINVAL, "an offset lies before the start of the file")
        self._at = at
        return at

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._at, 0)]
        try:
            count = self._blob.read_into(view, self._start + self._at)
        except OSError as error:
            self.failure = error
            raise
        self._at += count
        return count
