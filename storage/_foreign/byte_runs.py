"""Runs of bytes in a file: plain, deflated or in several pieces. A zip's members are such runs."""

from __future__ import annotations

import functools
import operator
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ...core._arrays.grid import BLOCK_BYTES
from ...core._arrays.spec import Array
from ...core._runtime.threads import core_count
from .._errors import Damage, Refusal
from .._limits import MAX_RATIO, require_count
from .._places.file_range import FileRange
from .._places.neighbours import read_spans
from .._places.protocol import Blob, map_requests

Fetch = Callable[[int, int], Array]
"""Gives, from any thread, a new array of the bytes at an offset and of a length."""

_BAD_CRC = "its CRC-32 does not match"
_POLYNOMIAL = 0xEDB88320  # CRC-32's, with x^0 in the top bit
_INPUT_BYTES = 256 << 10

_ZIP_HEADER = struct.Struct("<4s22xHH")


class Bytes(Protocol):
    """A run of bytes, however it is stored."""

    @property
    def size(self) -> int: ...
    def fetcher(self) -> Fetch: ...


@dataclass(frozen=True)
class Plain:
    """Uncompressed bytes. `crc` is checked once a fetcher has read all but the first `skip`."""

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
                    done, crc = done + length, _multiply(_x_to_the_bits(length), crc) ^ part
                if done == self.size and crc != self.crc:
                    raise Damage(_BAD_CRC)
            return data

        return fetch


def read_parts(
    runs: Sequence[Plain], offsets: Sequence[int], sizes: Sequence[int]
) -> list[memoryview | None]:
    """A part of each of several runs in one file, or None where it is short or fails its CRC.

    The part of a run that has a CRC must be all of it, but for its `skip`.
    """
    skips = [0 if run.crc is None else run.skip for run in runs]
    starts = [run.source.start + x - n for run, x, n in zip(runs, offsets, skips, strict=True)]
    with runs[0].source.opened() as blob:
        found = read_spans(blob, starts, [*map(operator.add, sizes, skips)])
    for n, run in enumerate(runs):
        if run.crc is not None and (data := found[n]) is not None:
            found[n] = data[run.skip :] if zlib.crc32(data) == run.crc else None
    return found


# Threads finish in any order, so the CRCs of their parts are combined afterwards:
# crc(A + B) = crc(A) * x^(bits of B) + crc(B), as polynomials over GF(2).
def _multiply(a: int, b: int) -> int:
    product = 0
    while b:
        if b & 1 << 31:
            product ^= a
        b = b << 1 & 0xFFFFFFFF
        a = a >> 1 ^ _POLYNOMIAL if a & 1 else a >> 1
    return product


@functools.lru_cache(maxsize=1024)
def _x_to_the_bits(length: int) -> int:
    if length < 2:
        return 1 << 31 - 8 * length
    half = _x_to_the_bits(length // 2)
    return _multiply(_multiply(half, half), _x_to_the_bits(length % 2))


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
    """Random access to a deflate stream, which can itself be unpacked only in order.

    Threads read roughly in order, so the last few blocks are cached until all their bytes were
    read. The decompressor's state is saved at each block, so going back costs only one block.
    """

    def __init__(self, packed: Deflated) -> None:
        self._packed = packed
        self._lock = threading.Lock()
        self._states: list[tuple[zlib._Decompress, int, int]] = []
        self._blocks: dict[int, Array] = {}
        self._unread: dict[int, int] = {}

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
                self._unread[number] -= len(piece)
                if self._unread[number] <= 0:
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
        self._unread[number] = done - (0 if number else packed.skip)
        if len(self._blocks) > core_count() + 2:
            del self._blocks[next(iter(self._blocks))]


Members = dict[str, Plain | Deflated]


def members_of(source: FileRange) -> Members:
    """The members of a zip archive, which .npz, PyTorch and .keras files all are."""
    with source.stream() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
        except zipfile.BadZipFile:
            raise Damage(
                "it starts as a zip archive, as .pt, .npz and .keras files do, but has no sound "
                "directory at its end; the download or copy may have been cut short"
            ) from None
        require_count(len(infos))
        if sum(info.compress_size for info in infos) > source.size:
            raise Damage("its members declare more bytes than the archive has")
    with source.opened() as blob:  # each member's header takes a request of its own
        runs = map_requests(source.place, lambda info: _member_range(source, blob, info), infos)
    members = {x.filename: _member(x, run) for x, run in zip(infos, runs, strict=True)}
    if len(members) < len(infos):
        raise Damage("two of its members have the same name")
    return members


def _member_range(source: FileRange, blob: Blob, info: zipfile.ZipInfo) -> FileRange:
    """A member's bytes, which start after its own header."""
    name = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
    header = bytearray(_ZIP_HEADER.size + len(name))
    blob.read_into(header, source.part(info.header_offset, len(header)).start)
    mark, *lengths = _ZIP_HEADER.unpack_from(header)
    if mark != b"PK\3\4" or lengths[0] != len(name) or header[_ZIP_HEADER.size :] != name:
        raise Damage(f"the header of its member {info.filename!r} is malformed")
    return source.part(info.header_offset + _ZIP_HEADER.size + sum(lengths), info.compress_size)


def _member(info: zipfile.ZipInfo, stored: FileRange) -> Plain | Deflated:
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Refusal(
            "is a zip archive that is encrypted, or compressed otherwise than by deflate."
        )
    if info.compress_type == zipfile.ZIP_STORED and info.file_size == stored.size:
        return Plain(stored, info.CRC)
    if info.compress_type == zipfile.ZIP_STORED or info.file_size > stored.size * MAX_RATIO:
        raise Damage(f"its member {info.filename!r} declares more or fewer bytes than it stores")
    return Deflated(stored, info.file_size, info.CRC)


def read_member(member: Plain | Deflated) -> bytes:
    return member.fetcher()(0, member.size).tobytes()
