"""A store's hidden caches, which spare a request for each step. Any of them may be missing."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ...core._json.decode import MALFORMED
from .._errors import CheckpointError, Damage
from .._places.protocol import Readable, Writable
from .manifest import checksum

T = TypeVar("T")

FEW = 8
"""So many files are read without a cache. It is not written sooner, since a bucket may allow one
write of an object each second."""

_MOST_BYTES = 256 << 20


def read_cache(store: Readable, key: str) -> Any:
    """The cached value, or None if it is missing or damaged."""
    with suppress(OSError, Damage, ValueError, RecursionError):
        data = bytes(store.read(key, _MOST_BYTES))
        if data == _framed(text := data[20:-1]):
            return json.loads(text)
    return None


def write_cache(store: Writable, key: str, value: object) -> None:
    store.publish(key, _framed(json.dumps(value, separators=(",", ":")).encode()))


def _framed(text: bytes) -> bytes:
    return b'["%s",%s]' % (checksum(text).encode(), text)


class FileFacts(Generic[T]):
    """What was read from each of many small files, cached in this process and in the store.

    Args:
        decode: Gives a fact from its JSON.
        about: What the facts depend on, beside the files. A cache about anything else is unused.
    """

    def __init__(self, key: str, decode: Callable[[Any], T], about: object = None) -> None:
        self._key, self._decode, self._about = key, decode, about
        self._facts: dict[str, T] = {}
        self._unwritten = 0

    def of(self, store: Readable, files: Collection[str]) -> dict[str, T]:
        """The known facts of these files. Those of all others are forgotten."""
        known = self._facts
        if sum(file not in known for file in files) > FEW:
            with suppress(*MALFORMED, AttributeError):
                about, facts = read_cache(store, self._key)
                if about == self._about:
                    known = {file: self._decode(x) for file, x in facts.items()} | known
        self._facts = known = {file: known[file] for file in files if file in known}
        return dict(known)

    def add(self, file: str, fact: T) -> None:
        self._facts[file] = fact
        self._unwritten += 1

    def write(self, store: Writable) -> None:
        """Write the cache if it lacks several files. A failure only costs later requests."""
        if self._unwritten > FEW:
            with suppress(CheckpointError, OSError):
                write_cache(store, self._key, [self._about, dict(self._facts)])
                self._unwritten = 0
