"""ONNX's `TensorProto` and `SparseTensorProto`, as lazy arrays. The numbers are onnx.proto's."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ....core._arrays.dtypes import dtype_from_json
from ....core._arrays.memory import as_bytes, as_opaque
from ....core._arrays.spec import Array, Spec
from ..._errors import Damage
from ..._limits import require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import Unreadable
from ..byte_runs import Bytes, Fetch, Plain
from ..files import file_in
from ..strided_array import Strided
from .onnx_wire import WireField, WireReader, varints
from .plain_strings import StringBudget, Unsupported, nested

_DIMS, _TYPE, _SEGMENT, _NAME, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 8, 9, 13, 14
_FLOATS, _INT32S, _STRINGS, _INT64S, _DOUBLES, _UINT64S = 4, 5, 6, 7, 10, 11
_DTYPES = dict(
    enumerate(
        (
            *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
            *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
            *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
            *("uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
            *("float6_e2m3fn", "float6_e3m2fn"),
        ),
        1,
    )
)
_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}
_BITS |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}
_TYPED_FIELD = {"float32": _FLOATS, "complex64": _FLOATS, "float64": _DOUBLES, "int64": _INT64S}
_TYPED_FIELD |= {"complex128": _DOUBLES, "uint32": _UINT64S, "uint64": _UINT64S}
_MISFIT = "its shape does not fit its size"


@dataclass
class _TensorFields:
    """A tensor's fields.

    Attributes:
        runs: The first field of values for each field number.
        joined: The joined bytes, for a number that has several fields.
    """

    name: str = ""
    kind: int = 0
    dims: list[int] = field(default_factory=list)
    external: dict[str, str] = field(default_factory=dict)
    is_external: bool = False
    is_segment: bool = False
    runs: dict[int, WireField] = field(default_factory=dict)
    joined: dict[int, bytearray] = field(default_factory=dict)


class OnnxTensors:
    """Reads the tensors of one model."""

    def __init__(self, wire: WireReader) -> None:
        self._wire, self._place = wire, wire.source.place
        self._files: dict[str, FileRange] = {}
        self._strings, self._declared = StringBudget(), 0

    def external_files(self) -> tuple[Readable, ...]:
        return tuple(file.place for file in self._files.values())

    def require_proportion(self) -> None:
        """Limit the declared bytes: sparse tensors and shared external data can be any size."""
        files = {file.place.path: file.size for file in self._files.values()}
        require_proportion(self._declared, self._wire.source.size + sum(files.values()))

    def dense(self, message: WireField) -> tuple[str, object]:
        tensor = self._parsed(message)
        try:
            return tensor.name, self._leaf(tensor, message)
        except Unsupported as reason:
            return tensor.name, Unreadable(self._place, str(reason))

    def sparse(self, message: WireField) -> tuple[str, object]:
        parts: dict[int, tuple[str, object]] = {}
        dims: list[int] = []
        for part in self._wire.fields(message):
            if part.number in (1, 2):
                parts[part.number] = self.dense(part)
            elif part.number == 3:
                dims += self._wire.numbers(part)
        (name, values), (_, indices) = parts.get(1, ("", None)), parts.get(2, ("", None))
        if not isinstance(values, Strided) or not isinstance(indices, Strided):
            return name, Unreadable(self._place, "it is sparse, and its parts are not both numbers")
        spec = self._counted(Spec(_shape(dims), values.dtype))
        return name, Strided(self._place, spec, _Scattered(values, indices, spec))

    def _counted(self, spec: Spec) -> Spec:
        self._declared += spec.nbytes
        return spec

    def _parsed(self, message: WireField) -> _TensorFields:
        wire, tensor = self._wire, _TensorFields()
        for part in wire.fields(message):
            number = part.number
            if number == _DIMS:
                tensor.dims += wire.numbers(part)
            elif number == _TYPE:
                tensor.kind = part.value
            elif number == _NAME:
                tensor.name = wire.text(part)
            elif number == _EXTERNAL:
                tensor.external.update([wire.pair(part)])
            elif number == _LOCATION:
                tensor.is_external = part.value == 1
            elif number == _SEGMENT:
                tensor.is_segment = True
            elif number == _RAW:
                tensor.runs[number] = part
            elif number in (_FLOATS, _INT32S, _INT64S, _DOUBLES, _UINT64S):
                # Values in fields of their own have the same bytes as when they are packed.
                first = tensor.runs.setdefault(number, part)
                if first is not part:
                    if number not in tensor.joined:
                        tensor.joined[number] = bytearray(wire.data(first))
                    tensor.joined[number] += wire.data(part)
        return tensor

    def _leaf(self, tensor: _TensorFields, message: WireField) -> object:
        shape, name = _shape(tensor.dims), _DTYPES.get(tensor.kind, "")
        if tensor.is_segment:
            raise Unsupported("it is one segment of a larger tensor")
        if name == "string":
            self._strings.take_strings(shape)
            parts = (part for part in self._wire.fields(message) if part.number == _STRINGS)
            texts = [self._wire.text(part) for part in parts]
            if len(texts) != math.prod(shape):
                raise Damage(f"the shape of {tensor.name!r} does not fit its size")
            return nested(texts, shape)
        try:
            spec = self._counted(Spec(shape, dtype_from_json(name)))
        except TypeError:
            raise Unsupported(f"its data type {name or tensor.kind} is unknown") from None
        try:
            return Strided(self._place, spec, self._values(tensor, name, spec))
        except Damage as damage:
            raise Damage(f"at {tensor.name!r}, {damage}") from None

    def _values(self, tensor: _TensorFields, name: str, spec: Spec) -> Bytes:
        bits = _BITS.get(name)
        size = -(-spec.size * bits // 8) if bits else spec.nbytes
        number = _RAW if _RAW in tensor.runs else _TYPED_FIELD.get(name, _INT32S)
        stored: Bytes
        if tensor.is_external:
            stored = Plain(self._external(tensor.external, size))
        elif number in tensor.runs and number not in tensor.joined:
            stored = Plain(self._wire.range(tensor.runs[number]))
        else:
            stored = _InMemory(bytes(tensor.joined.get(number, b"")))
        if not tensor.is_external and number in (_INT32S, _INT64S, _UINT64S):
            if bits == 6:  # as varints, these alone are not packed
                bits, size = None, spec.size
            if size // spec.dtype.itemsize > stored.size:
                raise Damage(_MISFIT)
            stored = _Varints(stored, spec.dtype.itemsize, size)
        if stored.size != size:
            raise Damage(_MISFIT)
        return _PackedBits(stored, bits, spec.size) if bits else stored

    def _external(self, about: dict[str, str], size: int) -> FileRange:
        name = about.get("location", "").removeprefix("./")
        if name not in self._files:
            self._files[name] = file_in(self._wire.source.place.parent(), name)
        try:
            return self._files[name].part(
                int(about.get("offset", 0)), int(about.get("length", 0)) or size
            )
        except Damage as damage:
            raise Damage(f"{name}: {damage}") from None


def _shape(dims: list[int]) -> tuple[int, ...]:
    if len(dims) > 64 or min(dims, default=0) < 0:
        raise Damage("an array's shape is malformed")
    return tuple(dims)


@dataclass(frozen=True)
class _InMemory:
    """Bytes that were scattered over the file, and are now in memory."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def fetcher(self) -> Fetch:
        return lambda start, size: np.frombuffer(self.data, np.uint8, size, start).copy()


def _decoded_once(decode: Callable[[], Array]) -> Fetch:
    """A fetcher that decodes everything on first use, for encodings with no random access."""
    lock, whole = threading.Lock(), functools.cache(decode)

    def fetch(start: int, size: int) -> Array:
        with lock:
            data = as_bytes(whole())
        return data[start : start + size].copy()

    return fetch


@dataclass(frozen=True)
class _Varints:
    """Numbers of `width` bytes, each stored as a varint."""

    stored: Bytes
    width: int
    size: int

    def fetcher(self) -> Fetch:
        return _decoded_once(self._decode)

    def _decode(self) -> Array:
        values = varints(self.stored.fetcher()(0, self.stored.size), np.dtype(f"<u{self.width}"))
        if values.nbytes != self.size:
            raise Damage(_MISFIT)
        return values


@dataclass(frozen=True)
class _PackedBits:
    """`size` values of under a byte, packed from the lowest bit up. Each becomes one byte."""

    stored: Bytes
    bits: int
    size: int

    def fetcher(self) -> Fetch:
        stored = self.stored.fetcher()
        group = 8 // math.gcd(8, self.bits)  # values that fill whole bytes
        width = group * self.bits // 8

        def fetch(start: int, size: int) -> Array:
            first, groups = start // group * width, -(-(start % group + size) // group)
            packed = np.zeros(groups * width, np.uint8)
            data = stored(first, min(len(packed), self.stored.size - first))
            packed[: len(data)] = data
            words = sum(packed[i::width].astype(np.uint32) << 8 * i for i in range(width))
            out = np.empty(groups * group, np.uint8)
            for i in range(group):
                out[i::group] = words >> i * self.bits & (1 << self.bits) - 1
            return out[start % group :][:size]

        return fetch


@dataclass(frozen=True)
class _Scattered:
    """A sparse array. `indices` has a row of coordinates, or a flat index, for each value."""

    values: Strided
    indices: Strided
    spec: Spec

    @property
    def size(self) -> int:
        return self.spec.nbytes

    def fetcher(self) -> Fetch:
        return _decoded_once(self._decode)

    def _decode(self) -> Array:
        indices, out = np.asarray(self.indices), np.zeros(self.spec.size, self.spec.dtype)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), self.spec.shape)
        if indices.shape != self.values.shape or indices.min(initial=0) < 0:
            raise Damage("its indices do not fit its values")
        as_opaque(out)[indices] = as_opaque(np.asarray(self.values))
        return out
