"""One version of a file on a web server, read in ranges."""

from __future__ import annotations

import errno
import functools
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

import xxhash

from ...core._runtime.text import format_bytes
from ...core._url_secrets import without_secrets
from ...core._warnings import warn
from .._errors import UsageError
from .http_client import Response, Server, TransientError, with_retries
from .protocol import OutBuffer, Version, file_replaced
from .read_ahead import SMALL_READ, ReadAhead

_FIRST_DOWNLOAD = 1 << 20
"""The bytes first downloaded of a file that is not read in ranges. Most headers fit in them."""


@dataclass
class SeenPrefix:
    """The length and hash of what has been read of a file with no ETag and no date."""

    length: int = 0
    digest: int = xxhash.xxh3_128_intdigest(b"")

    def extend(self, copy: IO[bytes], length: int) -> bool:
        """Record a new download of the first `length` bytes. False if it contradicts the last."""
        if length < self.length or _digest(copy, self.length) != self.digest:
            return False
        if length > self.length:
            self.length, self.digest = length, _digest(copy, length)
        return True


def _digest(file: IO[bytes], length: int) -> int:
    state = xxhash.xxh3_128()
    file.seek(0)
    for start in range(0, length, _FIRST_DOWNLOAD):
        state.update(file.read(min(_FIRST_DOWNLOAD, length - start)))
    return state.intdigest()


Untagged = dict[tuple[str, int | None], SeenPrefix]
"""The files that came with no ETag and no date, by URL and size."""


class WebFile:
    """A `Blob` that holds no connection, so that every reader of the file can share it.

    Ranges of a file with no tag could come from different versions. Such a file, like one whose
    server sends no ranges, is downloaded to a temporary copy in one request. Each download must
    agree with all that was read before.

    Args:
        version_only: Whether the first request asks for one byte, and not for the file's head.
        pinned: The version of a file that cannot change. Otherwise the version is fetched now,
            and each later response must match it.
    """

    def __init__(
        self,
        server: Server,
        untagged: Untagged,
        version_only: bool,
        url: str,
        shown: str,
        pinned: Version | None,
    ) -> None:
        self._server, self._url, self._shown, self._pinned = server, url, shown, pinned
        self._moved_to, self._untagged = url, untagged
        self._changed = self._uses_copy = False
        self._ahead, self._copying = ReadAhead(), threading.Lock()
        self._copy: IO[bytes] | None = None
        self._copied = 0
        known = pinned or (with_retries(self._fetch_version) if version_only else None)
        self.version = known or with_retries(self._fetch_head)

    @property
    def size(self) -> int:
        return self.version.size

    def has_changed(self) -> bool:
        return self._changed

    def close(self) -> None:
        """There is nothing to close."""

    @contextmanager
    def _get(self, start: int, stop: int) -> Iterator[Response]:
        headers = {} if self._uses_copy else {"Range": f"bytes={start}-{stop - 1}"}
        with ExitStack() as stack:
            target = self._moved_to
            try:
                response = stack.enter_context(self._server.get(self._url, target, headers))
            except OSError:
                if target == self._url:
                    raise
                # A redirect often leads to a signed URL, which expires.
                response = stack.enter_context(self._server.get(self._url, self._url, headers))
            self._moved_to = response.url
            yield response

    def _fetch_version(self) -> Version | None:
        """The version, from a request for one byte. None if the server sends no range or tag."""
        with self._get(0, 1) as response:
            size, tag = _size_in(response), _tag_in(response)
            if response.status != 206 or size is None or tag is None:
                return None
            # Read the body, so that the connection can be used again.
            sum(_copy_range(response, memoryview(bytearray(1)), 0))
        return Version(size, tag)

    def _fetch_head(self) -> Version:
        with self._get(0, SMALL_READ) as response:
            size, tag = _size_in(response), _tag_in(response)
            self._uses_copy = response.status == 200
            if response.status == 416:
                return Version(0, tag)
            if size is None and self._uses_copy:
                return Version(self._download(response, None), tag)
            if size is None:
                raise OSError(errno.EPROTO, "the server does not tell the file's size")
            if self._uses_copy:
                self._download(response, min(size, _FIRST_DOWNLOAD))
            elif tag is None:
                self._uses_copy = True
            else:
                head = memoryview(bytearray(min(size, SMALL_READ)))
                self._ahead.keep(0, head[: sum(_copy_range(response, head, 0))])
        return Version(size, tag)

    @contextmanager
    def _get_same_version(self, start: int, stop: int) -> Iterator[Response]:
        try:
            with self._get(start, stop) as response:
                same_tag = self._pinned or _tag_in(response) == self.version.tag
                same_size = _size_in(response) in (self.size, None) and response.status != 416
                if not (same_tag and same_size):
                    raise file_replaced()
                yield response
        except FileNotFoundError:
            self._changed = True
            raise

    def read_into(self, buffer: OutBuffer, offset: int) -> int:
        return self._ahead.read(buffer, offset, self.size, self._fill)

    def _fill(self, out: memoryview, start: int) -> None:
        done = 0

        def attempt() -> None:
            nonlocal done
            while done < len(out) and not self._uses_copy:
                with self._get_same_version(start + done, start + len(out)) as response:
                    if response.status == 200:
                        self._uses_copy = True
                        break
                    for count in _copy_range(response, out[done:], start + done):
                        done += count
            if done < len(out):
                self._fill_from_copy(out, start)

        with_retries(attempt, lambda: done)

    def _fill_from_copy(self, out: memoryview, start: int) -> None:
        with self._copying:
            if self._copied < start + len(out):
                wanted = (
                    min(self.size, _FIRST_DOWNLOAD)
                    if start + len(out) <= _FIRST_DOWNLOAD
                    else self.size
                )
                if wanted > _FIRST_DOWNLOAD:
                    lacking = "ranges" if self.version.tag else "ETag or date"
                    warn(
                        f"The server of {self._shown} sends no {lacking}, so all "
                        f"{format_bytes(self.size)} of it are downloaded to a temporary file."
                    )
                with self._get_same_version(0, self.size) as response:
                    self._download(response, wanted)
            assert self._copy is not None
            self._copy.seek(start)
            out[:] = self._copy.read(len(out))

    def _download(self, response: Response, wanted: int | None) -> int:
        """Copy at least `wanted` bytes of a response, or all if None. Returns their number."""
        if self._copy is None:
            self._copy = tempfile.TemporaryFile(prefix="pytree-nb-")  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
        seen = None
        if self._pinned is None and _tag_in(response) is None:
            seen = self._untagged.setdefault((self._url, _size_in(response)), SeenPrefix())
            wanted = wanted and max(wanted, seen.length)
        self._copied = count = self._copy.seek(0)
        for chunk in response.chunks:
            count += self._copy.write(chunk)
            if wanted is not None and count >= wanted:
                break
        if count < (wanted or 0):
            raise TransientError("the connection ended early")
        if seen is not None and not seen.extend(self._copy, count):
            raise file_replaced()
        self._copied = count
        return count


def _copy_range(response: Response, out: memoryview, start: int) -> Iterator[int]:
    """Copy a range response into `out`, yielding each piece's size. It may not fill `out`."""
    found = re.match(r"bytes (\d+)-(\d+)/", response.headers.get("content-range", ""))
    if not found or int(found[1]) != start or _is_encoded(response):
        raise OSError(errno.EPROTO, "the server sends other bytes than those that were asked for")
    length, done = int(found[2]) - start + 1, 0
    for chunk in response.chunks:
        piece = memoryview(chunk)[: max(min(length, len(out)) - done, 0)]
        out[done : done + len(piece)] = piece
        done += len(piece)
        yield len(piece)
        if len(piece) < len(chunk):
            return
    if done < max(min(length, len(out)), 1):
        raise TransientError("the connection ended early")


def _is_encoded(response: Response) -> bool:
    return response.headers.get("content-encoding", "identity").lower() != "identity"


def _size_in(response: Response) -> int | None:
    if response.status == 200:
        text = "" if _is_encoded(response) else response.headers.get("content-length", "")
    else:
        text = response.headers.get("content-range", "").rpartition("/")[2]
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _tag_in(response: Response) -> str | None:
    return response.headers.get("etag") or response.headers.get("last-modified")


class WebFiles:
    """An LRU cache of `WebFile`s, shared by related places. It is pickled empty."""

    def __init__(
        self, server: Server, version_only: bool = False, untagged: Untagged | None = None
    ) -> None:
        self._server, self._untagged = server, untagged or {}
        self._open = functools.lru_cache(64)(
            functools.partial(WebFile, server, self._untagged, version_only)
        )

    def __reduce__(self) -> tuple[object, ...]:
        for (url, size), seen in list(self._untagged.items()):
            if seen.length < (size or 0):
                raise UsageError(
                    f"{without_secrets(url)} comes with no ETag or date, so other processes could "
                    "read other versions of it. Download it first."
                )
        return WebFiles, (self._server, False, self._untagged)

    def afresh(self) -> WebFiles:
        """An empty cache, mostly for asking whether files have changed."""
        return WebFiles(self._server, version_only=True)

    def get(self, url: str, shown: str, pinned: Version | None = None) -> WebFile:
        if self._open(url, shown, pinned).has_changed():
            self._open.cache_clear()
        return self._open(url, shown, pinned)
