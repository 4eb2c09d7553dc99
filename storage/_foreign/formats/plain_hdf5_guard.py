"""Checks on HDF5's strings of variable length, where the library trusts a damaged file.

It loops for ever on a heap whose entries do not add up, and it clears as much memory as a string
claims, up to 4 GiB, before it looks at the heap.
"""

from __future__ import annotations

import io
import re
import struct

from ....core._arrays.spec import Array
from ..._errors import Damage
from ..._places.file_range import BlobStream, FileRange
from ..._places.protocol import OutBuffer

_HEAP_HEADER = 16  # bytes, of a heap and of each entry in it
_REFERENCE = 16  # bytes: a string's length, its heap's address, and its number there
_VARIABLE = 9  # the class of a type, in the low bits of its first byte


def claimed_lengths(references: Array, source: FileRange, width: int = _REFERENCE) -> int:
    """The bytes that the strings with these references claim together."""
    lengths = references.reshape(-1, width)[:, :4].copy().view("<u4")
    if lengths.max(initial=0) > source.size:
        raise Damage("a string declares more bytes than the file has")
    return int(lengths.sum(dtype="u8"))


class Guard:
    """The file object to give to h5py. It sees whatever the library reads."""

    def __init__(self, stream: io.BufferedReader[BlobStream], source: FileRange) -> None:
        self._stream, self._source = stream, source
        self.seek, self.tell, self.read = stream.seek, stream.tell, stream.read
        self._reads: list[tuple[int, int]] = []
        self._searched: dict[str, int] = {}

    def readinto(self, buffer: OutBuffer) -> int:
        start, count = self.tell(), self._stream.readinto(buffer)
        self._reads.append((start, count))
        if bytes(memoryview(buffer).cast("B")[:4]) == b"GCOL":
            self._check_heap(start)
        return count

    def _check_heap(self, start: int) -> None:
        size = int.from_bytes(self._source.read(start + 8, 8).data, "little")
        heap, at = self._source.part(start, size).read(0, size).data, _HEAP_HEADER
        while at + _HEAP_HEADER <= size:
            number, length = struct.unpack_from("<H6xQ", heap, at)
            # Entry 0 is the free space, whose length counts its header.
            at += _HEAP_HEADER + length + -length % 8 if number else length
            if at > size or (length < _HEAP_HEADER and not number):
                raise Damage("a heap of strings is malformed")

    def check_attribute(self, name: str) -> None:
        """Check the length of an open attribute that is one string.

        The library does not tell where an attribute lies, so we look for its name in what was read.
        """
        text = name.encode(errors="surrogateescape") + b"\0"
        # A version, flags, and the sizes of the name, the type and the shape that come next.
        sizes = b"." + re.escape(struct.pack("<H", len(text))) + b"(....)"
        message = re.compile(b"(?s)(?:([\1\2])%b|\3%b.)%b" % (sizes, sizes, re.escape(text)))
        reads, self._searched[name] = self._reads[self._searched.get(name, 0) :], len(self._reads)
        for start, count in reads:
            for found in message.finditer(self._source.read(start, count + len(text) + 9).data):
                parts = len(text), *struct.unpack("<HH", found[2] or found[3])
                padded = [n + -n % 8 if found[1] == b"\1" else n for n in parts]
                at = start + found.end() - len(text)
                if (self._source.read(at + padded[0], 1) & 15 == _VARIABLE).any():
                    run = self._source.part(at + sum(padded), _REFERENCE)
                    claimed_lengths(run.read(0, _REFERENCE), self._source)
