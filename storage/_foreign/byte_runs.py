"""Runs of bytes in a file: plain, checksummed, deflated, or in several pieces."""

from __future__ import annotations

import functools
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ...core._arrays.grid import BLOCK_BYTES
from ...core._arrays.spec import Array
from ...core._runtime.threads import core_count
from .._errors import Damage
from .._places.file_range import FileRange

Fetch = Callable[[int, int], Array]
"""Gives, from any thread, a new array of the bytes at an offset and of a length."""

_BAD_CRC = "its CRC-32 does not match"
_POLYNOMIAL = 0xEDB88320  # CRC-32's, with x^0 in the top bit
_INPUT_BYTES = 256 << 10


class Bytes(Protocol):
    """A run of bytes, however it is stored."""

    @property
    def size(self) -> int: ...
    def fetcher(self) -> Fetch: ...


@dataclass(frozen=True)
class Plain:
    """Bytes as they are. `crc` is checked once one fetcher has given all but the first `skip`."""

    source: FileRange
    crc: int | None = None
    skip: int = 0

    @property
    def size(self) -> int:
        return self.source.size

    def fetcher(self) -> Fetch:
        if self.crc is None:
            return self.source.read
        lock = threading.Lock()
        waiting: dict[int, tuple[int, int]] = {}
        done, crc = self.skip, zlib.crc32(self.source.read(0, self.skip).data) if self.skip else 0

        def fetch(start: int, size: int) -> Array:
            nonlocal done, crc
            data = self.source.read(start, size)
            own = zlib.crc32(data.data)
            with lock:
                waiting[start] = size, own
                while done in waiting:
                    length, part = waiting.pop(done)
                    done, crc = done + length, _times(_shift(length), crc) ^ part
                if done == self.size and crc != self.crc:
                    raise Damage(_BAD_CRC)
            return data

        return fetch


# Threads finish in any order, so the CRCs of their parts are joined afterwards. That of A + B
# is crc(A) * x^(bits of B) + crc(B), as polynomials over two elements.
def _times(a: int, b: int) -> int:
    product = 0
    while b:
        if b & 1 << 31:
            product ^= a
        b = b << 1 & 0xFFFFFFFF
        a = a >> 1 ^ _POLYNOMIAL if a & 1 else a >> 1
    return product


@functools.lru_cache(maxsize=1024)
def _shift(length: int) -> int:
    if length < 2:
        return 1 << 31 - 8 * length
    half = _shift(length // 2)
    return _times(_times(half, half), _shift(length % 2))


@dataclass(frozen=True)
class Joined:
    """Several runs, one after another."""

    parts: tuple[FileRange, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def fetcher(self) -> Fetch:
        def fetch(start: int, size: int) -> Array:
            pieces = []
            for part in self.parts:
                if start < part.size and start + size > 0:
                    pieces.append(part.read(max(start, 0), size + min(start, 0)))
                start -= part.size
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        return fetch


@dataclass(frozen=True)
class Deflated:
    """A deflate stream that unpacks to `size` bytes, of which the first `skip` are not wanted."""

    source: FileRange
    size: int
    crc: int | None
    skip: int = 0

    def fetcher(self) -> Fetch:
        return _Inflater(self).fetch


class _Inflater:
    """Gives any part of a deflate stream, which itself unpacks only in order.

    Threads ask roughly in order, so the last few blocks are kept until all their bytes were taken.
    The unpacker's state is kept at each block, so a step back costs one block and not the stream.
    """

    def __init__(self, packed: Deflated) -> None:
        self._packed = packed
        self._lock = threading.Lock()
        self._states: list[tuple[zlib._Decompress, int, int]] = []
        self._blocks: dict[int, Array] = {}
        self._untaken: dict[int, int] = {}

    def fetch(self, start: int, size: int) -> Array:
        out = np.empty(size, np.uint8)
        with self._lock:
            for number in range(start // BLOCK_BYTES, -(-(start + size) // BLOCK_BYTES)):
                if number not in self._blocks:
                    for step in range(min(number, len(self._states)), number + 1):
                        self._unpack(step)
                at = number * BLOCK_BYTES - start
                piece = self._blocks[number][max(-at, 0) : size - at]
                out[max(at, 0) :][: len(piece)] = piece
                self._untaken[number] -= len(piece)
                if self._untaken[number] <= 0:
                    del self._blocks[number]
        return out

    def _unpack(self, number: int) -> None:
        packed = self._packed
        unpacker, at, crc = self._states[number - 1] if number else (zlib.decompressobj(-15), 0, 0)
        unpacker = unpacker.copy()
        block, done = np.empty(min(BLOCK_BYTES, packed.size - number * BLOCK_BYTES), np.uint8), 0
        while done < len(block):
            data = packed.source.read(at, _INPUT_BYTES).data
            piece = unpacker.decompress(data, len(block) - done)
            at += len(data) - len(unpacker.unconsumed_tail)
            if not piece and (unpacker.eof or not len(data)):
                raise Damage("its compressed data ends early")
            block[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
            done += len(piece)
        crc = zlib.crc32(block.data, crc)
        if number * BLOCK_BYTES + done < packed.size:
            self._states[number : number + 1] = [(unpacker, at, crc)]
        elif packed.crc not in (None, crc):
            raise Damage(_BAD_CRC)
        self._blocks[number] = block
        self._untaken[number] = done - (0 if number else packed.skip)
        if len(self._blocks) > core_count() + 2:
            del self._blocks[next(iter(self._blocks))]
