"""A GGUF tensor as a lazy array. Each of its rows is a run of blocks, which decode one by one."""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ....core._arrays.grid import Box, Shape, box_shape
from ....core._arrays.lazy import Packing, Reader
from ....core._arrays.spec import Array, Spec
from ..._errors import Damage
from ..._places.file_range import FileRange
from ..._places.protocol import Readable
from ..base import ForeignArray, Unreadable
from ..byte_runs import Plain
from ..refusals import need
from ..strided_array import Strided
from .gguf_header import TensorEntry

# float32 would lose values of all but the first, so these are given as they are stored.
_UNPACKED = {"F32": "<f4", "F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_VALUES_AT_ONCE = 1 << 18  # the decoders make several temporary arrays of this many


class _BlockType(NamedTuple):
    name: str
    code: int
    values: int
    nbytes: int


def library() -> ModuleType:
    return need("gguf", "gguf", "a GGUF file")


def _decoded(blocks: Array, kind: _BlockType) -> Array:
    """The values of blocks, which are the rows of a matrix of bytes."""
    gguf = library()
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


class _Packed(ForeignArray):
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


def array_of(file: FileRange, name: str, entry: TensorEntry) -> ForeignArray:
    gguf = library()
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
    return _Packed(file.place, entry.shape, kind, _run_at(file, entry.start, spec))


def _run_at(file: FileRange, start: int, spec: Spec) -> Strided:
    # An empty tensor may start in padding that the writer has left out.
    data = file.part(start, spec.nbytes) if math.prod(spec.shape) else file.part(0, 0)
    return Strided(file.place, spec, Plain(data))
