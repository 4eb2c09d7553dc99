"""NumPy's .npz: a zip archive of .npy files."""

from __future__ import annotations

import io
import zlib
from dataclasses import replace

from numpy.lib import format as npy

from ....core._arrays.spec import Spec
from ..._errors import Damage
from ..base import Foreign, ForeignArray, Source, Unreadable
from ..byte_runs import Deflated, Plain
from ..strided_array import Strided, c_strides
from ..zip_members import Members

_HEAD = 10_240  # NumPy refuses longer headers


def open_npz(source: Source, members: Members) -> Foreign:
    tree = {name.removesuffix(".npy"): _array(source.shown, x) for name, x in members.items()}
    if len(tree) < len(members):
        raise Damage("two of its members have the same name")
    return Foreign(tree, "npz")


def _array(shown: str, member: Plain | Deflated) -> ForeignArray:
    try:
        head = member.source.read(0, _HEAD).tobytes()
        if isinstance(member, Deflated):
            head = zlib.decompressobj(-15).decompress(head, _HEAD)
        return _described(shown, member, head)
    except (Damage, ValueError, SyntaxError, zlib.error) as error:
        return Unreadable(shown, f"it is no sound .npy file ({error})", damage=True)


def _described(shown: str, member: Plain | Deflated, head: bytes) -> ForeignArray:
    stream = io.BytesIO(head)
    major, _ = npy.read_magic(stream)
    if major == 1:
        shape, fortran, dtype = npy.read_array_header_1_0(stream)
    else:  # version 3 is version 2 in UTF-8, which only the names of fields need
        text = stream.read(int.from_bytes(stream.read(4), "little"))
        text = text.decode("utf-8" if major == 3 else "latin-1").encode("ascii", "backslashreplace")
        escaped = io.BytesIO(len(text).to_bytes(4, "little") + text)
        shape, fortran, dtype = npy.read_array_header_2_0(escaped)
    if dtype.hasobject:
        return Unreadable(shown, "it holds pickled Python objects, which could run code")
    spec, start = Spec(shape, dtype), stream.tell()
    if start + spec.nbytes != member.size:
        raise Damage("its shape does not fit its size")
    strides = c_strides(shape[::-1], dtype.itemsize)[::-1] if fortran else None
    return Strided(shown, spec, replace(member, skip=start), start, strides)
