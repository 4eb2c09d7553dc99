"""Flax's msgpack, as `flax.serialization.to_bytes` writes it."""

from __future__ import annotations

import io
from types import ModuleType
from typing import Any

import numpy as np

from ....core._arrays.dtypes import dtype_from_json
from ....core._arrays.spec import Spec
from ....core._tree.branch import MAX_DEPTH
from ..._errors import Damage, Refusal
from ..._limits import MAX_BYTES, MAX_ITEMS
from ..._places.file_range import BlobStream, FileRange
from ..base import Foreign, ForeignArray, Unreadable
from ..byte_runs import Joined, Plain
from ..protocol import Candidate
from ..refusals import describe_unsupported, need
from ..strided_array import Strided

_MAPS = {*range(0x81, 0x90), 0xDE, 0xDF}
_LISTS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_TEXTS = {*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB}
# For extensions and byte strings: how many bytes give the length, or else the length itself.
_LENGTH_BYTES = {0xC7: 1, 0xC8: 2, 0xC9: 4, 0xC4: 1, 0xC5: 2, 0xC6: 4}
_FIXED = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
_EXTENSIONS = {0xC7, 0xC8, 0xC9, *_FIXED}
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"  # marks an array of over 1 GiB, stored in flat pieces


def fits(candidate: Candidate) -> bool:
    """The format has no signature. Nearly always a dict comes first, with text as its key."""
    head, name = candidate.head, candidate.name
    if describe_unsupported(head):
        return False
    key = head[{0xDE: 3, 0xDF: 5}.get(head[0], 1) :][:1]
    if head == b"\x80" or (head[0] in _MAPS and key and key[0] in _TEXTS):
        return True
    return name.lower().endswith(".msgpack") and head[0] in _MAPS | _LISTS | _EXTENSIONS


def read(candidate: Candidate) -> Foreign:
    return Foreign(
        parse_msgpack(candidate.file, need("msgpack", "flax", "a Flax msgpack file")), "flax"
    )


def starts_a_tree(head: bytes) -> bool:
    """Whether these bytes can start a dict, a list or a value that msgpack lacks."""
    return (
        bool(head)
        and not describe_unsupported(head)
        and head[0] in {0x80, *_MAPS, *_LISTS, *_EXTENSIONS}
    )


def parse_msgpack(source: FileRange, msgpack: ModuleType, *, tuples: bool = False) -> object:
    """The tree in a file. With `tuples`, it may use the extension that Orbax added for them."""
    with source.stream() as stream:
        try:
            tree = _MsgpackParser(msgpack, source, stream, tuples).value(0)
        except msgpack.OutOfData:
            raise Damage("it ends early; the download or copy may have been cut short") from None
        if stream.tell() != source.size:
            raise Damage("other bytes follow its msgpack data")
    return tree


class _MsgpackParser:
    """Parses a file value by value, and steps over the arrays, which the library would read."""

    def __init__(
        self,
        msgpack: ModuleType,
        source: FileRange,
        stream: io.BufferedReader[BlobStream],
        tuples: bool,
    ) -> None:
        self._tuples = tuples
        self._msgpack, self._source, self._stream, self._count = msgpack, source, stream, 0

    def _unpack(self, method: str) -> Any:
        start = self._stream.tell()
        unpacker = self._msgpack.Unpacker(self._stream, read_size=256, max_buffer_size=MAX_BYTES)
        answer = getattr(unpacker, method)()
        self._stream.seek(start + unpacker.tell())
        return answer

    def _peek(self) -> int:
        if not (ahead := self._stream.peek(1)):
            raise self._msgpack.OutOfData
        return ahead[0]

    def _length(self) -> int:
        mark = self._stream.read(1)[0]
        return _FIXED.get(mark) or int.from_bytes(self._stream.read(_LENGTH_BYTES[mark]))

    def value(self, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_ITEMS:
            raise Refusal(f"is past the limit of {MAX_DEPTH} levels or {MAX_ITEMS:,} values.")
        mark = self._peek()
        if mark in _MAPS or mark == 0x80:
            count = self._unpack("read_map_header")
            node = {self.value(depth + 1): self.value(depth + 1) for _ in range(count)}
            return self._joined(node) if _CHUNKED in node else node
        if mark in _LISTS:
            return [self.value(depth + 1) for _ in range(self._unpack("read_array_header"))]
        return self._extension(depth) if mark in _EXTENSIONS else self._unpack("unpack")

    def _extension(self, depth: int) -> object:
        length = self._length()
        body = self._source.part(self._stream.tell() + 1, length)
        end, code = self._stream.tell() + 1 + length, self._stream.read(1)[0]
        leaf: object = Unreadable(body.place, f"Flax has no msgpack extension {code}")
        if code == _COMPLEX:
            leaf = complex(*self.value(depth + 1))
        elif code == _TUPLE and self._tuples:
            leaf = tuple(self.value(depth + 1))
        elif code in (_ARRAY, _SCALAR):
            self._unpack("read_array_header")
            shape, name, size = tuple(self.value(depth + 1)), self.value(depth + 1), self._length()
            if self._stream.tell() + size != end:
                raise Damage("an array's length is malformed")
            leaf = self._array(shape, name, self._source.part(end - size, size))
            if code == _SCALAR and isinstance(leaf, Strided):
                leaf = leaf[()]
        self._stream.seek(end)
        return leaf

    def _array(self, shape: tuple[int, ...], name: str, data: FileRange) -> ForeignArray:
        try:
            timed = name.startswith(("datetime64", "timedelta64"))
            spec = Spec(shape, np.dtype(name) if timed else dtype_from_json(name))
        except TypeError:
            return Unreadable(data.place, f"its dtype {name!r} is unknown")
        array = Strided(data.place, spec, Plain(data))
        if spec.nbytes != data.size:
            raise Damage("an array's shape does not fit its size")
        return array

    def _joined(self, node: dict[str, Any]) -> Strided:
        shape = tuple(node["shape"][str(i)] for i in range(len(node["shape"])))
        pieces = [node["chunks"][str(i)] for i in range(len(node["chunks"]))]
        data = Joined(tuple(piece._data.source for piece in pieces))
        array = Strided(self._source.place, Spec(shape, pieces[0].dtype), data)
        if array.nbytes != data.size:
            raise Damage("an array's shape does not fit its size")
        return array
