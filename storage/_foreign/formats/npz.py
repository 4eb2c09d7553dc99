"""NumPy's .npz: a zip archive of .npy files."""

from __future__ import annotations

import io
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace

from numpy.lib import format as npy

from ....core._arrays.memory import as_bytes
from ....core._arrays.spec import Spec
from ..._errors import Damage
from ..base import Foreign, ForeignArray, Unreadable
from ..byte_runs import Deflated, Plain
from ..protocol import Blocks, Candidate
from ..strided_array import Strided, c_strides

_HEAD = 10_240  # NumPy refuses longer headers


def fits(candidate: Candidate) -> bool:
    members = candidate.members
    return candidate.is_zip and (not members or any(name.endswith(".npy") for name in members))


def read(candidate: Candidate) -> Foreign:
    source, members = candidate.file, candidate.members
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


def holds(spec: Spec) -> bool:
    """Whether NumPy reads the dtype back. It turns those of ml_dtypes into plain bytes."""
    if "torch_dtype" in spec.traits or spec.dtype.metadata:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            descr = npy.dtype_to_descr(spec.dtype)
        return bool(npy.descr_to_dtype(descr) == spec.dtype) and ascii(descr) == repr(descr)
    except (TypeError, ValueError):
        return False


def allows_key(name: str) -> bool:
    """zipfile cuts a name at a NUL, and on Windows rewrites backslashes."""
    return zipfile.ZipInfo(name).filename == name and len(name) < 16_000


def losses(specs: Mapping[str, Spec], metadata: Mapping[str, object]) -> list[str]:
    return ["the metadata is left out"] if metadata else []


def write(
    path: str, specs: Mapping[str, Spec], metadata: Mapping[str, object], blocks: Blocks
) -> None:
    """Write as `numpy.savez` does, which itself takes no key "file" and no array in parts."""
    with zipfile.ZipFile(path, "x") as archive:
        for name, spec in specs.items():
            header = {"descr": npy.dtype_to_descr(spec.dtype), "fortran_order": False}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header | {"shape": spec.shape})
                for block in blocks(name):
                    member.write(as_bytes(block).data)
