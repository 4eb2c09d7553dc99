"""The members of a zip archive, which .npz, PyTorch and .keras files all are."""

from __future__ import annotations

import struct
import zipfile

from .._errors import Damage, Refusal
from .._limits import MAX_RATIO, require_count
from .._places.file_range import FileRange
from .byte_runs import Deflated, Plain

Members = dict[str, Plain | Deflated]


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
        members: Members = {}
        for info in infos:
            stream.seek(info.header_offset)
            mark, *lengths = struct.unpack("<4s22xHH", stream.read(30))
            name = stream.read(lengths[0]).decode("utf-8" if info.flag_bits & 0x800 else "cp437")
            if mark != b"PK\3\4" or name != info.orig_filename or info.filename in members:
                raise Damage(f"the header of its member {info.filename!r} is malformed")
            stored = source.part(info.header_offset + 30 + sum(lengths), info.compress_size)
            members[info.filename] = _member(info, stored)
        return members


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
