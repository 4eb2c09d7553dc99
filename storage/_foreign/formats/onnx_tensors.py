"""ONNX's `TensorProto` and `SparseTensorProto`, as lazy arrays. The numbers are onnx.proto's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ....core._arrays.dtypes import dtype_from_json
from ....core._arrays.spec import Spec
from ..._errors import Damage
from ..._limits import require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import Unreadable
from ..byte_runs import Bytes, Plain
from ..files import file_in
from ..strided_array import Strided
from .onnx_values import MISFIT, Bits, Held, Scattered, Varints
from .onnx_wire import Field, Wire
from .plain_strings import Allowance, Unsupported, nested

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


@dataclass
class _Tensor:
    """A tensor's fields.

    Attributes:
        runs: The first field of values under each number.
        joined: The bytes of all, where there are several.
    """

    name: str = ""
    kind: int = 0
    dims: list[int] = field(default_factory=list)
    external: dict[str, str] = field(default_factory=dict)
    is_external: bool = False
    is_segment: bool = False
    runs: dict[int, Field] = field(default_factory=dict)
    joined: dict[int, bytearray] = field(default_factory=dict)


class Tensors:
    """Reads the tensors of one model."""

    def __init__(self, wire: Wire) -> None:
        self._wire, self._place = wire, wire.source.place
        self._files: dict[str, FileRange] = {}
        self._strings, self._declared = Allowance(), 0

    def external_files(self) -> tuple[Readable, ...]:
        return tuple(file.place for file in self._files.values())

    def require_proportion(self) -> None:
        """Sparse arrays, and those that share external bytes, can declare any size."""
        files = {file.place.path: file.size for file in self._files.values()}
        require_proportion(self._declared, self._wire.source.size + sum(files.values()))

    def dense(self, message: Field) -> tuple[str, object]:
        tensor = self._parsed(message)
        try:
            return tensor.name, self._leaf(tensor, message)
        except Unsupported as reason:
            return tensor.name, Unreadable(self._place, str(reason))

    def sparse(self, message: Field) -> tuple[str, object]:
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
        return name, Strided(self._place, spec, Scattered(values, indices, spec))

    def _counted(self, spec: Spec) -> Spec:
        self._declared += spec.nbytes
        return spec

    def _parsed(self, message: Field) -> _Tensor:
        wire, tensor = self._wire, _Tensor()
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
                if first is not part and number not in tensor.joined:
                    tensor.joined[number] = bytearray(wire.data(first))
                if first is not part:
                    tensor.joined[number] += wire.data(part)
        return tensor

    def _leaf(self, tensor: _Tensor, message: Field) -> object:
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

    def _values(self, tensor: _Tensor, name: str, spec: Spec) -> Bytes:
        bits = _BITS.get(name)
        size = -(-spec.size * bits // 8) if bits else spec.nbytes
        number = _RAW if _RAW in tensor.runs else _TYPED_FIELD.get(name, _INT32S)
        stored: Bytes
        if tensor.is_external:
            stored = Plain(self._external(tensor.external, size))
        elif number in tensor.runs and number not in tensor.joined:
            stored = Plain(self._wire.range(tensor.runs[number]))
        else:
            stored = Held(bytes(tensor.joined.get(number, b"")))
        if not tensor.is_external and number in (_INT32S, _INT64S, _UINT64S):
            if bits == 6:  # as varints, these alone are not packed
                bits, size = None, spec.size
            if size // spec.dtype.itemsize > stored.size:
                raise Damage(MISFIT)
            stored = Varints(stored, spec.dtype.itemsize, size)
        if stored.size != size:
            raise Damage(MISFIT)
        return Bits(stored, bits, spec.size) if bits else stored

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
