"""NumPy's .npy, and several such records in a row, as Equinox's `tree_serialise_leaves` writes."""

from __future__ import annotations

import copy
import io
import json
import re
from typing import NamedTuple

from numpy.lib import format as npy

from ....core._arrays.dtypes import ml_dtype
from ....core._arrays.spec import Spec
from ....core._state.nameless import NpyLeaf
from ..._errors import Damage, Refusal
from ..._limits import require_count
from ..._places.protocol import Readable
from ..base import Foreign
from ..byte_runs import Bytes, Plain
from ..protocol import Candidate
from ..strided_array import Strided, c_strides

HEAD = 10_240  # NumPy refuses longer headers
PICKLED = "holds pickled Python objects, which could run code"
_MAGIC = b"\x93NUMPY"
_PREFIX = 12  # bytes that are enough for the magic, the version and the header's length
_LONGEST_LINE = 1 << 20  # of hyperparameters
_DESCR = re.compile(rb"\{'descr': '([<|](?:V\d+|f1|c4))'")
# Each is written for just one type of ml_dtypes, and NumPy itself does not read it back.
_ML_CODES = {b"<f1": "float8_e5m2", b"<c4": "complex32"}


class NpyHeader(NamedTuple):
    """A record's header. `start` is the offset of its values.

    `lost_type` says that NumPy wrote a dtype of ml_dtypes as raw bytes, without its name.
    """

    spec: Spec
    fortran: bool
    start: int
    lost_type: bool

    @property
    def size(self) -> int:
        return self.start + self.spec.nbytes


def _header_size(head: bytes) -> int:
    width = 2 if head[6:7] == b"\1" else 4
    return 8 + width + int.from_bytes(head[8 : 8 + width], "little")


def header_of(head: bytes) -> NpyHeader:
    """Parse the start of a record."""
    major, _ = npy.read_magic(io.BytesIO(head))
    if major not in (1, 2, 3):
        raise ValueError(f"its version is {major}, and only 1 to 3 are known")
    start = _header_size(head)
    if start > len(head):
        raise Damage("its header is too long, or cut short")
    text = head[10 if major == 1 else 12 : start]
    code = found[1] if (found := _DESCR.match(text)) else b""
    known = ml_dtype(_ML_CODES[code]) if code in _ML_CODES else None
    if known is not None:
        text = text.replace(code, b"|V" + code[2:], 1)
    # Version 3 is version 2 in UTF-8, which only the names of fields need.
    text = text.decode("utf-8" if major == 3 else "latin-1").encode("ascii", "backslashreplace")
    shape, fortran, dtype = npy.read_array_header_2_0(
        io.BytesIO(len(text).to_bytes(4, "little") + text)
    )
    # NumPy's own plain bytes have no byte order, and are written as "|V2".
    return NpyHeader(
        Spec(shape, dtype if known is None else known), fortran, start, code[:2] == b"<V"
    )


class NpyArray(Strided, NpyLeaf):
    """The array of the record in `data`."""

    def __init__(self, place: Readable, header: NpyHeader, data: Bytes) -> None:
        spec = header.spec
        strides = c_strides(spec.shape[::-1], spec.dtype.itemsize)[::-1] if header.fortran else None
        super().__init__(place, spec, data, header.start, strides)
        self._lost_type = header.lost_type

    def _viewed(self, spec: Spec) -> NpyArray:
        other = copy.copy(self)
        other._described, other._lost_type = spec, False
        return other


def _json_line(candidate: Candidate) -> bytes | None:
    """What comes before the first record: nothing, or the JSON line that Equinox's docs suggest."""
    head = candidate.head
    if head.startswith(_MAGIC):
        return b""
    if not head.startswith(b"{"):
        return None
    if b"\n" not in head[: -len(_MAGIC)] and len(head) < candidate.file.size:
        head = candidate.file.read(0, _LONGEST_LINE).tobytes()
    line, _, rest = head.partition(b"\n")
    return line + b"\n" if rest.startswith(_MAGIC) else None


def fits(candidate: Candidate) -> bool:
    return _json_line(candidate) is not None


def read(candidate: Candidate) -> Foreign:
    source, line = candidate.file, _json_line(candidate) or b""
    records: list[NpyArray] = []
    at = len(line)
    with source.stream() as stream:
        while at < source.size:
            require_count(len(records))
            stream.seek(at)
            head = stream.read(_PREFIX)
            if not _MAGIC.startswith(head[: len(_MAGIC)]):
                raise Refusal(
                    f"has bytes that are no .npy record after its first {len(records):,}, at "
                    f"offset {at:,}. If a filter_spec wrote them, load it with Equinox."
                )
            size = source.part(at, max(_header_size(head), _PREFIX)).size
            header = header_of(head + stream.read(min(size, HEAD) - _PREFIX))
            if header.spec.dtype.hasobject:
                raise Refusal(f"{PICKLED}. If you trust it, load it yourself and pass the result.")
            data = source.part(at, header.size)
            records.append(NpyArray(source.place, header, Plain(data)))
            at += header.size
    for number, record in enumerate(records):
        record._position = number, len(records)
    lone = len(records) == 1 and not line and not candidate.name.lower().endswith(".eqx")
    return Foreign(records[0] if lone else records, "npy", json.loads(line or b"{}"))
