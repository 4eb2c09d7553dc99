"""The members of a zip archive, which .npz, PyTorch and .keras files all are."""

from __future__ import annotations

import functools
import struct
import zipfile

from ...core._runtime.threads import run_all
from .._errors import Damage, Refusal
from .._limits import MAX_RATIO, require_count
from .._places.file_range import FileRange
from .._places.protocol import Blob
from .byte_runs import Deflated, Plain

Members = dict[str, Plain | Deflated]
_HEADER = struct.Struct("<4s22xHH")


def members_of(source: FileRange) -> Members:
    with source.stream() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
        except zipfile.BadZipFile:
            raise Damage(
                "it starts as a zip archive, as .pt, .npz and .keras files do, but has no sound "
                "directory at its end; the download or copy may have been cut short"
            ) from None
        require_count(len(infos))
        if sum(info.compress_size for info in infos) > source.size:
            raise Damage("its members declare more bytes than the archive has")
    with source.opened() as blob:  # each header lies before its member, a request apart
        tasks = (functools.partial(_stored, source, blob, info) for info in infos)
        runs = run_all(tasks, source.place.threads or 1)
    members = {x.filename: _member(x, run) for x, run in zip(infos, runs, strict=True)}
    if len(members) < len(infos):
        raise Damage("two of its members have the same name")
    return members


def _stored(source: FileRange, blob: Blob, info: zipfile.ZipInfo) -> FileRange:
    """A member's bytes, which start after its own header."""
    name = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
    header = bytearray(_HEADER.size + len(name))
    blob.read_into(header, source.part(info.header_offset, len(header)).start)
    mark, *lengths = _HEADER.unpack_from(header)
    if mark != b"PK\3\4" or lengths[0] != len(name) or header[_HEADER.size :] != name:
        raise Damage(f"the header of its member {info.filename!r} is malformed")
    return source.part(info.header_offset + _HEADER.size + sum(lengths), info.compress_size)


def _member(info: zipfile.ZipInfo, stored: FileRange) -> Plain | Deflated:
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Refusal(
            "is a zip archive that is encrypted, or compressed otherwise than by deflate."
        )
    if info.compress_type == zipfile.ZIP_STORED and info.file_size == stored.size:
        return Plain(stored, info.CRC)
    if info.compress_type == zipfile.ZIP_STORED or info.file_size > stored.size * MAX_RATIO:
        raise Damage(f"its member {info.filename!r} declares more or fewer bytes than it stores")
    return Deflated(stored, info.file_size, info.CRC)


def contents(member: Plain | Deflated) -> bytes:
    return member.fetcher()(0, member.size).tobytes()
