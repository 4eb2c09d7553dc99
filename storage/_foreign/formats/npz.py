"""NumPy's .npz: a zip archive of .npy files."""

from __future__ import annotations

import warnings
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace

from numpy.lib import format as npy

from ....core._arrays.memory import as_bytes
from ....core._arrays.spec import Spec
from ..._errors import Damage
from ..._places.protocol import Readable
from ..base import Foreign, ForeignArray, Unreadable
from ..byte_runs import Deflated, Plain
from ..protocol import Blocks, Candidate
from .npy import HEAD, PICKLED, NpyArray, header_of


def fits(candidate: Candidate) -> bool:
    members = candidate.members
    return candidate.is_zip and (not members or any(name.endswith(".npy") for name in members))


def read(candidate: Candidate) -> Foreign:
    source, members = candidate.file, candidate.members
    tree = {name.removesuffix(".npy"): _array(source.place, x) for name, x in members.items()}
    if len(tree) < len(members):
        raise Damage("two of its members have the same name")
    return Foreign(tree, "npz")


def _array(place: Readable, member: Plain | Deflated) -> ForeignArray:
    try:
        head = member.source.read(0, HEAD).tobytes()
        if isinstance(member, Deflated):
            head = zlib.decompressobj(-15).decompress(head, HEAD)
        header = header_of(head)
        if header.spec.dtype.hasobject:
            return Unreadable(place, f"it {PICKLED}")
        if header.size != member.size:
            raise Damage("its shape does not fit its size")
        return NpyArray(place, header, replace(member, skip=header.start))
    except (Damage, ValueError, SyntaxError, zlib.error) as error:
        return Unreadable(place, f"it is no sound .npy file ({error})", damage=True)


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
