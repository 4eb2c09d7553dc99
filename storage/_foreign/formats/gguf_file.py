"""GGUF, the format of llama.cpp: one file, or the numbered parts of a split one.

We parse the header, and the `gguf` package decodes the blocks. Its own reader needs a local path,
has no limits, and is slow over a vocabulary.
"""

from __future__ import annotations

import functools
import math
import re
import struct
from types import ModuleType
from typing import IO, NamedTuple

import numpy as np

from ....core._arrays.grid import Box, Shape, box_shape
from ....core._arrays.lazy import Packing, Reader
from ....core._arrays.spec import Array, Spec
from ....core._runtime.text import listing
from ....core._runtime.threads import TRANSFERS, run_all
from ..._errors import Damage, Refusal
from ..._limits import MAX_BYTES, require_count, require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import Foreign, ForeignArray, Unreadable
from ..byte_runs import Plain
from ..files import file_in
from ..protocol import Candidate
from ..refusals import blaming, need
from ..strided_array import Strided

_NUMBER, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"
_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
# float32 would lose values of all but the first, so these are given as they are stored.
_UNPACKED = {"F32": "<f4", "F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_VALUES_AT_ONCE = 1 << 18  # the decoders make several temporary arrays of this many

_MAGIC = b"GGUF"
MAX_VALUES = 8_000_000
"""The most values in a file's metadata. A vocabulary of 262,144 with its merges has 1.3 million."""
MAX_NESTING = 16
_MAX_AXES = 32
_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    code: np.dtype(f"<{name}")
    for code, name in enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?"))
} | {10: np.dtype("<u8"), 11: np.dtype("<i8"), 12: np.dtype("<f8")}
_LENGTH = struct.Struct("<Q")


def fits(candidate: Candidate) -> bool:
    return candidate.head.startswith(_MAGIC)


def read(candidate: Candidate) -> Foreign:
    _gguf()
    header = _read_header(candidate.file)
    is_split = header.metadata.get(_COUNT, 1) not in (0, 1)  # merging leaves a count of 0
    parts = _all_parts(candidate, header) if is_split else [header]
    tree: dict[str, ForeignArray] = {}
    for part in parts:
        if twice := [name for name in part.tensors if name in tree]:
            raise Refusal(f"has parts of different models: two of them hold {listing(twice, 3)}.")
        with blaming(part.file.shown):
            tree |= {name: _array_of(part.file, name, x) for name, x in part.tensors.items()}
    if is_split and len(tree) != (expected := header.metadata.get(_TENSORS, len(tree))):
        raise Refusal(
            f"has parts of different models: they hold {len(tree):,} tensors, not {expected}."
        )
    require_count(len(tree))
    require_proportion(sum(x.nbytes for x in tree.values()), sum(x.file.size for x in parts))
    return Foreign(tree, "gguf", parts[0].metadata, parts=tuple(x.file.place for x in parts))


def _all_parts(candidate: Candidate, own: _GgufHeader) -> list[_GgufHeader]:
    """The header of each part. A part records its number, but the others are found by name."""
    number, count = own.metadata.get(_NUMBER), own.metadata[_COUNT]
    if type(number) is not int or type(count) is not int or not 0 <= number < count:
        raise Damage("its number among the parts of a split model is malformed")
    named = _PART.fullmatch(re.split(r"[/\\]", candidate.name)[-1])
    if named is None or (int(named[2]), int(named[3])) != (number + 1, count):
        raise Refusal(
            f"is part {number + 1} of {count} of a split model. For the others to be found, "
            f"its name must end in -{number + 1:05}-of-{count:05}.gguf."
        )
    folder = candidate.file.place.parent()
    names = [f"{named[1]}-{i + 1:05}-of-{count:05}{named[4]}" for i in range(count)]
    headers = {number: own}

    def fetch(i: int) -> None:
        if folder.version(names[i]) is not None:
            headers[i] = _part(file_in(folder, names[i]), i, own)

    # In batches, so that a count of thousands does not cost a request for each missing part.
    for start in range(0, count, TRANSFERS):
        wanted = [i for i in range(start, min(start + TRANSFERS, count)) if i != number]
        run_all((functools.partial(fetch, i) for i in wanted), TRANSFERS)
        if missing := [names[i] for i in wanted if i not in headers]:
            raise Refusal(
                f"is one of {count} parts, and its folder lacks {listing(missing)}. "
                "The download or copy may be incomplete."
            )
    return [headers[i] for i in range(count)]


def _part(file: FileRange, number: int, sibling: _GgufHeader) -> _GgufHeader:
    with blaming(file.shown):
        header = _read_header(file)
        expected = {key: sibling.metadata.get(key) for key in (_COUNT, _TENSORS)}
        for key, value in ({_NUMBER: number} | expected).items():
            if (found := header.metadata.get(key)) != value:
                raise Refusal(
                    f"does not belong with {sibling.file.shown}: "
                    f"its {key} is {found!r:.40}, not {value!r:.40}."
                )
    return header


class _BlockType(NamedTuple):
    name: str
    code: int
    values: int
    nbytes: int


def _gguf() -> ModuleType:
    return need("gguf", "gguf", "a GGUF file")


def _decoded(blocks: Array, kind: _BlockType) -> Array:
    """The values of blocks, which are the rows of a matrix of bytes."""
    gguf = _gguf()
    stored_as = gguf.GGMLQuantizationType(kind.code)
    values = np.empty((len(blocks), kind.values), np.float32)
    step = _VALUES_AT_ONCE // kind.values
    with np.errstate(all="ignore"):  # a scale may be NaN or Inf, and then so are its values
        for at in range(0, len(blocks), step):
            run = gguf.quants.dequantize(blocks[at : at + step].reshape(1, -1), stored_as)
            values[at : at + step] = run.reshape(-1, kind.values)
    return values


@functools.cache
def _can_decode(kind: _BlockType) -> bool:
    try:
        _decoded(np.zeros((1, kind.nbytes), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


class _QuantizedArray(ForeignArray):
    """The float32 values of a tensor. `stored` has its bytes, with a row for each of its rows."""

    def __init__(self, place: Readable, shape: Shape, kind: _BlockType, stored: Strided) -> None:
        super().__init__(place, Spec(shape, np.dtype(np.float32)))
        self._kind, self._stored = kind, stored

    @property
    def _packing(self) -> Packing:
        return Packing(self._kind.name, self._stored.nbytes)

    def _open(self) -> Reader:
        kind, fetch = self._kind, self._stored._open()

        def read(box: Box) -> Array:
            *rows, columns = box or (slice(0, 1),)
            first, last = columns.start // kind.values, -(-columns.stop // kind.values)
            data = fetch((*rows, slice(first * kind.nbytes, last * kind.nbytes)))
            values = _decoded(data.reshape(-1, kind.nbytes), kind).reshape(*data.shape[:-1], -1)
            skipped = first * kind.values
            wanted = values[..., columns.start - skipped : columns.stop - skipped]
            return np.ascontiguousarray(wanted).reshape(box_shape(box))

        return read


def _array_of(file: FileRange, name: str, entry: _TensorEntry) -> ForeignArray:
    gguf = _gguf()
    try:
        stored_as = gguf.GGMLQuantizationType(entry.type_code)
    except ValueError:
        reason = f"its GGUF type has the number {entry.type_code}, which the installed gguf lacks"
        return Unreadable(file.place, reason)
    if stored_as.name in _UNPACKED:
        return _run_at(file, entry.start, Spec(entry.shape, np.dtype(_UNPACKED[stored_as.name])))
    kind = _BlockType(stored_as.name, entry.type_code, *gguf.GGML_QUANT_SIZES[stored_as])
    if not _can_decode(kind):
        return Unreadable(file.place, f"the installed gguf does not decode its type, {kind.name}")
    *rows, columns = entry.shape or (1,)
    if columns % kind.values:
        raise Damage(
            f"the rows of {name!r} have {columns:,} values, "
            f"which are no whole blocks of {kind.values} as {kind.name} needs"
        )
    spec = Spec((*rows, columns // kind.values * kind.nbytes), np.dtype(np.uint8))
    return _QuantizedArray(file.place, entry.shape, kind, _run_at(file, entry.start, spec))


def _run_at(file: FileRange, start: int, spec: Spec) -> Strided:
    # An empty tensor may start in padding that the writer has left out.
    data = file.part(start, spec.nbytes) if math.prod(spec.shape) else file.part(0, 0)
    return Strided(file.place, spec, Plain(data))


class _TensorEntry(NamedTuple):
    """A tensor in the header. `shape` is in NumPy's order, and `start` is its file offset."""

    shape: Shape
    type_code: int
    start: int


class _GgufHeader(NamedTuple):
    file: FileRange
    metadata: dict[str, object]
    tensors: dict[str, _TensorEntry]


class _Cursor:
    """Reads a header's values in order, within the limits."""

    def __init__(self, file: FileRange, stream: IO[bytes]) -> None:
        self._file, self._stream, self._end = file, stream, min(file.size, MAX_BYTES)
        self.position = self._values = 0

    def take(self, size: int) -> bytes:
        if self.position + size > self._end:
            self._file.part(self.position, size)  # raises if the file is cut short
            raise Refusal(f"has a header past the limit of {MAX_BYTES:,} bytes.")
        self.position += size
        if len(data := self._stream.read(size)) < size:
            raise Damage("the file ends early")
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self, errors: str = "surrogateescape") -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors=errors)

    def values(self, code: int, count: int, depth: int = 0) -> list[object]:
        """`count` values of one type."""
        self._file.part(self.position, count)  # each takes a byte at least
        self._values += count
        if self._values > MAX_VALUES:
            raise Refusal(f"has more than the limit of {MAX_VALUES:,} values in its metadata.")
        if code == _STRING:
            # Some vocabularies hold pieces that are no UTF-8, and metadata must stay printable.
            return [self.text("backslashreplace") for _ in range(count)]
        if code == _ARRAY:
            if depth >= MAX_NESTING:
                raise Refusal(f"nests its metadata deeper than the limit of {MAX_NESTING} levels.")
            return [self.values(self.integer(4), self.integer(8), depth + 1) for _ in range(count)]
        if code not in _NUMBERS:
            raise Damage(f"its metadata has a value of the unknown type {code}")
        dtype = _NUMBERS[code]
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())


def _read_header(file: FileRange) -> _GgufHeader:
    with file.stream() as stream:
        cursor = _Cursor(file, stream)
        if cursor.take(4) != _MAGIC:
            raise Refusal("is not a GGUF file.")
        _require_version(cursor.take(4))
        tensor_count, key_count = cursor.integer(8), cursor.integer(8)
        file.part(cursor.position, tensor_count + key_count)
        require_count(max(tensor_count, key_count))
        metadata: dict[str, object] = {}
        for _ in range(key_count):
            if (key := cursor.text()) in metadata:
                raise Damage(f"its metadata has the key {key!r} twice")
            (metadata[key],) = cursor.values(cursor.integer(4), 1)
        entries: dict[str, _TensorEntry] = {}
        for _ in range(tensor_count):
            if (name := cursor.text()) in entries:
                raise Damage(f"it has the tensor {name!r} twice")
            entries[name] = _read_entry(cursor, name)
    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise Damage("its alignment is not a positive integer")
    if stray := [name for name, x in entries.items() if x.start % alignment]:
        raise Damage(f"the tensor {stray[0]!r} does not start at a multiple of {alignment} bytes")
    base = cursor.position + -cursor.position % alignment
    tensors = {name: x._replace(start=base + x.start) for name, x in entries.items()}
    return _GgufHeader(file, metadata, tensors)


def _require_version(data: bytes) -> None:
    if int.from_bytes(data, "big") in (1, 2, 3):
        raise Refusal("is a big-endian GGUF file, which is not read. Use a little-endian copy.")
    if (version := int.from_bytes(data, "little")) not in (2, 3):
        raise Refusal(f"is a GGUF file of version {version}. Versions 2 and 3 are read.")


def _read_entry(cursor: _Cursor, name: str) -> _TensorEntry:
    if (axes := cursor.integer(4)) > _MAX_AXES:
        raise Damage(f"the tensor {name!r} has {axes:,} axes")
    fastest_first = struct.unpack(f"<{axes}Q", cursor.take(8 * axes))
    return _TensorEntry(fastest_first[::-1], cursor.integer(4), cursor.integer(8))
