"""Reading from a bucket."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from .._limits import require_depth
from .bucket_client import Client, ObjectMeta
from .bucket_failures import NO_CREDENTIALS, PutConflict
from .bucket_lease import Lease
from .protocol import (
    UNFINISHED,
    CommitMarker,
    OutBuffer,
    PlaceKind,
    Readable,
    Version,
    past_limit,
    wrong_size,
)
from .read_ahead import SMALL_READ, ReadAhead

_WITHOUT_LISTING = (
    "If you may read but not list the bucket, give the exact URL of a file or of one step, "
    "as in run/step-00000100.zarr"
)


class ReadableBucket(Readable):
    """An object in a bucket, or the objects under a prefix.

    Args:
        marker: The file that tells a committed folder from a partial write.
        held: The lease under which it may be written. It is not pickled.
    """

    def __init__(
        self, client: Client, key: str, marker: CommitMarker, held: Lease | None = None
    ) -> None:
        self.client, self.key, self.marker, self.held = client, key, marker, held

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.client, self.key, self.marker)

    @property
    def path(self) -> str:
        return f"{self.client.root}/{self.key}".rstrip("/")

    def at(self, key: str) -> str:
        """The bucket's full key for a key in this place."""
        return f"{self.key}/{key}".strip("/")

    def _relative(self, key: str) -> str:
        return key[len(self.key) :].lstrip("/")

    def beside(self, prefix: str) -> str:
        """The key of a sibling whose name is `prefix` and this one's name."""
        parent, slash, name = self.key.rpartition("/")
        return f"{parent}{slash}{prefix}{name}"

    def child(self, key: str) -> Self:
        return type(self)(self.client, self.at(key), self.marker, self.held)

    def parent(self) -> Self:
        return type(self)(self.client, self.key.rpartition("/")[0], self.marker)

    def is_unfinished(self) -> bool:
        return self.client.head(self.beside(UNFINISHED)) is not None

    def require_lease(self) -> None:
        if self.held is not None:
            self.held.require()

    def kind(self) -> PlaceKind | None:
        try:
            if self.key and self.client.head(self.key):
                return "file"
        except PermissionError as denied:  # S3's reply for a missing key, if we may not list
            with suppress(PermissionError):
                if self.has(self.marker.key):
                    return "folder"
            if denied.strerror == NO_CREDENTIALS:
                raise
            raise PermissionError(errno.EACCES, f"{denied.strerror}. {_WITHOUT_LISTING}") from None
        if self.has(self.marker.key):
            return "folder"
        if not self.client.has_objects(self.key) or self.is_unfinished():
            # The write may have ended since its marker was looked for.
            return "folder" if self.has(self.marker.key) else None
        return "folder"

    def names(self) -> list[str]:
        return self.client.names(self.key)

    def version(self, key: str = "") -> Version | None:
        meta = self.client.head(self.at(key))
        return None if meta is None else _version(meta)

    def walk(self) -> Iterator[tuple[str, Version | None]]:
        for meta in self.client.objects(self.key):
            key = self._relative(meta["path"])
            require_depth(key.count("/"))
            yield key, _version(meta)

    def open(self, key: str = "", version: Version | None = None) -> _BucketObject:
        if (version := version or self.version(key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object")
        return _BucketObject(self.client, self.at(key), version)

    def read(self, key: str, limit: int) -> bytes:
        meta, data = self.client.get(self.at(key), limit)
        if data is None:
            raise past_limit(key, meta["size"], limit)
        return bytes(data)

    def read_into(self, key: str, buffer: OutBuffer, size: int) -> None:
        meta, data = self.client.get(self.at(key), size)
        if data is None or len(data) != size:
            raise wrong_size(meta["size"], size)
        memoryview(buffer)[:] = data[: len(buffer)]


def _version(meta: ObjectMeta) -> Version:
    return Version(meta["size"], meta["e_tag"])


class _BucketObject:
    """One version of an object, read in ranges. Each request is conditional on its ETag."""

    def __init__(self, client: Client, key: str, version: Version) -> None:
        self._client, self._key, self._version, self.size = client, key, version, version.size
        self._was_read = self._gone = False
        self._ahead = ReadAhead(SMALL_READ)  # HDF5's own structures and small arrays lie close

    def _fill(self, out: memoryview, start: int) -> None:
        span, self._was_read = (start, start + len(out)), True
        try:
            data = self._client.get(self._key, len(out), range=span, if_match=self._version.tag)[1]
        except (PutConflict, FileNotFoundError):
            self._gone = True
            raise FileNotFoundError(errno.ENOENT, "The object was replaced") from None
        if data is None or len(data) != len(out):
            raise OSError(errno.EPROTO, "The server sent other bytes than were asked for")
        out[:] = data

    def read_into(self, buffer: OutBuffer, offset: int) -> int:
        return self._ahead.read(buffer, offset, self.size, self._fill)

    def has_changed(self) -> bool:
        if self._was_read:
            return self._gone
        meta = self._client.head(self._key)
        return meta is None or _unquoted(_version(meta)) != _unquoted(self._version)

    def close(self) -> None:
        """There is nothing to close."""


def _unquoted(version: Version) -> Version:
    """The version without quotes, which a service may put around an ETag in a header only."""
    return version._replace(tag=str(version.tag).strip('"'))
