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
from .http_client import Answer, Server, TransientError, with_retries
from .protocol import OutBuffer, Version
from .read_ahead import SMALL_READ, ReadAhead

_START = 1 << 20
"""What is taken at first of a file that is not read in ranges. Most headers fit in it."""


@dataclass
class ContentsSeen:
    """The start of a file with no ETag and no date, as far as readers may have seen it."""

    length: int = 0
    digest: int = xxhash.xxh3_128_intdigest(b"")

    def extend(self, copy: IO[bytes], length: int) -> bool:
        """Take note of a new copy of the first `length` bytes. False if it starts otherwise."""
        if length < self.length or _digest(copy, self.length) != self.digest:
            return False
        if length > self.length:
            self.length, self.digest = length, _digest(copy, length)
        return True


def _digest(file: IO[bytes], length: int) -> int:
    state = xxhash.xxh3_128()
    file.seek(0)
    for start in range(0, length, _START):
        state.update(file.read(min(_START, length - start)))
    return state.intdigest()


Untagged = dict[tuple[str, int | None], ContentsSeen]
"""The files that came with no ETag and no date, by URL and size."""


class WebFile:
    """A `Blob` that holds no connection, so that every reader of the file can share it.

    Ranges of a file with no tag could be of different versions. So it is read from one answer, as
    is a file whose server sends no ranges, and that must agree with all that was read before.

    Args:
        pinned: The version of a file that cannot change. Any other is asked for its version now,
            and each later answer must be of that version.
        brief: Whether to ask for the version without the file's head, which may not be wanted.
    """

    def __init__(
        self,
        server: Server,
        untagged: Untagged,
        brief: bool,
        url: str,
        shown: str,
        pinned: Version | None,
    ) -> None:
        self._server, self._url, self._shown, self._pinned = server, url, shown, pinned
        self._moved_to, self._untagged = url, untagged
        self._changed = self._is_copied = False
        self._ahead, self._copying = ReadAhead(), threading.Lock()
        self._copy: IO[bytes] | None = None
        self._copied = 0
        known = pinned or (with_retries(self._glance) if brief else None)
        self.version = known or with_retries(self._probe)

    @property
    def size(self) -> int:
        return self.version.size

    def has_changed(self) -> bool:
        return self._changed

    def close(self) -> None:
        """There is nothing to close."""

    @contextmanager
    def _get(self, start: int, stop: int) -> Iterator[Answer]:
        headers = {} if self._is_copied else {"Range": f"bytes={start}-{stop - 1}"}
        with ExitStack() as stack:
            target = self._moved_to
            try:
                answer = stack.enter_context(self._server.get(self._url, target, headers))
            except OSError:
                if target == self._url:
                    raise
                # A redirect often leads to a signed URL, which expires.
                answer = stack.enter_context(self._server.get(self._url, self._url, headers))
            self._moved_to = answer.url
            yield answer

    def _glance(self) -> Version | None:
        """None if the server sends no ranges or no tag."""
        with self._get(0, 1) as answer:
            size, tag = _size_in(answer), _tag_in(answer)
            if answer.status != 206 or size is None or tag is None:
                return None
            sum(
                _copy_range(answer, memoryview(bytearray(1)), 0)
            )  # so the connection can be used again
        return Version(size, tag)

    def _probe(self) -> Version:
        with self._get(0, SMALL_READ) as answer:
            size, tag = _size_in(answer), _tag_in(answer)
            self._is_copied = answer.status == 200
            if answer.status == 416:
                return Version(0, tag)
            if size is None and self._is_copied:
                return Version(self._take_copy(answer, None), tag)
            if size is None:
                raise OSError(errno.EPROTO, "the server does not tell the file's size")
            if self._is_copied:
                self._take_copy(answer, min(size, _START))
            elif tag is None:
                self._is_copied = True
            else:
                head = memoryview(bytearray(min(size, SMALL_READ)))
                self._ahead.keep(0, head[: sum(_copy_range(answer, head, 0))])
        return Version(size, tag)

    @contextmanager
    def _get_same(self, start: int, stop: int) -> Iterator[Answer]:
        try:
            with self._get(start, stop) as answer:
                same_tag = self._pinned or _tag_in(answer) == self.version.tag
                if (
                    not same_tag
                    or _size_in(answer) not in (self.size, None)
                    or answer.status == 416
                ):
                    raise FileNotFoundError(errno.ENOENT, "The file was replaced")
                yield answer
        except FileNotFoundError:
            self._changed = True
            raise

    def read_into(self, buffer: OutBuffer, offset: int) -> int:
        return self._ahead.read(buffer, offset, self.size, self._fill)

    def _fill(self, out: memoryview, start: int) -> None:
        done = 0

        def attempt() -> None:
            nonlocal done
            while done < len(out) and not self._is_copied:
                with self._get_same(start + done, start + len(out)) as answer:
                    if answer.status == 200:
                        self._is_copied = True
                        break
                    for count in _copy_range(answer, out[done:], start + done):
                        done += count
            if done < len(out):
                self._fill_from_copy(out, start)

        with_retries(attempt, lambda: done)

    def _fill_from_copy(self, out: memoryview, start: int) -> None:
        with self._copying:
            if self._copied < start + len(out):
                wanted = min(self.size, _START) if start + len(out) <= _START else self.size
                if wanted > _START:
                    lacking = "ranges" if self.version.tag else "ETag or date"
                    warn(
                        f"The server of {self._shown} sends no {lacking}, so all "
                        f"{format_bytes(self.size)} of it are downloaded to a temporary file."
                    )
                with self._get_same(0, self.size) as answer:
                    self._take_copy(answer, wanted)
            assert self._copy is not None
            self._copy.seek(start)
            out[:] = self._copy.read(len(out))

    def _take_copy(self, answer: Answer, wanted: int | None) -> int:
        """Keep at least the `wanted` first bytes of a whole file, or all. Gives their count."""
        if self._copy is None:
            self._copy = tempfile.TemporaryFile(prefix="pytree-nb-")  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
        seen = None
        if self._pinned is None and _tag_in(answer) is None:
            seen = self._untagged.setdefault((self._url, _size_in(answer)), ContentsSeen())
            wanted = wanted and max(wanted, seen.length)
        self._copied = count = self._copy.seek(0)
        for chunk in answer.chunks:
            count += self._copy.write(chunk)
            if wanted is not None and count >= wanted:
                break
        if count < (wanted or 0):
            raise TransientError("the connection ended early")
        if seen is not None and not seen.extend(self._copy, count):
            raise FileNotFoundError(errno.ENOENT, "The file was replaced")
        self._copied = count
        return count


def _copy_range(answer: Answer, out: memoryview, start: int) -> Iterator[int]:
    """Put a ranged answer into `out`, and give the count of each piece. It may not fill `out`."""
    found = re.match(r"bytes (\d+)-(\d+)/", answer.headers.get("content-range", ""))
    if not found or int(found[1]) != start or _is_encoded(answer):
        raise OSError(errno.EPROTO, "the server sends other bytes than those that were asked for")
    length, done = int(found[2]) - start + 1, 0
    for chunk in answer.chunks:
        piece = memoryview(chunk)[: max(min(length, len(out)) - done, 0)]
        out[done : done + len(piece)] = piece
        done += len(piece)
        yield len(piece)
        if len(piece) < len(chunk):
            return
    if done < max(min(length, len(out)), 1):
        raise TransientError("the connection ended early")


def _is_encoded(answer: Answer) -> bool:
    return answer.headers.get("content-encoding", "identity").lower() != "identity"


def _size_in(answer: Answer) -> int | None:
    if answer.status == 200:
        text = "" if _is_encoded(answer) else answer.headers.get("content-length", "")
    else:
        text = answer.headers.get("content-range", "").rpartition("/")[2]
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _tag_in(answer: Answer) -> str | None:
    return answer.headers.get("etag") or answer.headers.get("last-modified")


class WebFiles:
    """The files that a place and its relatives used last, by URL. It pickles without them."""

    def __init__(
        self, server: Server, brief: bool = False, untagged: Untagged | None = None
    ) -> None:
        self._server, self._untagged = server, untagged or {}
        self._open = functools.lru_cache(64)(
            functools.partial(WebFile, server, self._untagged, brief)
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
        """An empty one, mostly for asking whether files have changed."""
        return WebFiles(self._server, brief=True)

    def get(self, url: str, shown: str, pinned: Version | None = None) -> WebFile:
        if self._open(url, shown, pinned).has_changed():
            self._open.cache_clear()
        return self._open(url, shown, pinned)
