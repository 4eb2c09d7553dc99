"""An array's Zarr metadata, made safe to hand to zarr-python.

Left alone it imports the codecs that a store names, pickle among them, and unpacks a chunk to
whatever size the chunk claims.
"""

from __future__ import annotations

import asyncio
import bz2
import lzma
import math
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec

from ..._errors import Damage
from ..._places.protocol import Buffer

_STREAMS: dict[
    str, Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor | zlib._Decompress]
] = {
    "bz2": bz2.BZ2Decompressor,
    "gzip": lambda: zlib.decompressobj(31),
    "lzma": lambda: lzma.LZMADecompressor(memlimit=256 << 20),
    "zlib": zlib.decompressobj,
}
_COMPRESSORS = {*_STREAMS, "blosc", "lz4", "zstd"}
_FILTERS = {"bitround", "delta", "fixedscaleoffset", "quantize", "shuffle"}
_CHECKSUM_BYTES = 4


class Unsupported(Exception):
    """One array needs something that we do not run."""


def _unsupported(name: object) -> Unsupported:
    return Unsupported(f"it needs the codec {name!r}, which is not among those known to be safe")


def _claimed(name: str, data: memoryview) -> int | None:
    """The size that a chunk's header gives, if it gives one."""
    if name == "lz4":
        return int.from_bytes(data[:4], "little")
    if name == "blosc":
        size, block, stored = struct.unpack_from("<III", data, 4)
        return int(size) if stored <= len(data) and 0 < block <= size else -1
    flags = data[4]  # of a Zstandard frame: RFC 8878, section 3.1.1.1
    single = flags >> 5 & 1
    width, start = (single, 2, 4, 8)[flags >> 6], 6 - single + (0, 1, 2, 4)[flags & 3]
    size = int.from_bytes(data[start : start + width], "little") + 256 * (width == 2)
    return size if width else None


def _unpack(name: str, packed: Buffer, size: int) -> object:
    data = memoryview(packed).cast("B")
    if name in _STREAMS:
        unpacker = _STREAMS[name]()
        out = unpacker.decompress(data, size + 1)
        if len(out) == size and unpacker.eof:
            return out
    elif _claimed(name, data) in (size, None):
        return numcodecs.get_codec({"id": name}).decode(data, np.empty(size, np.uint8))
    raise Damage("a chunk does not unpack to the size of its shape")


class _Bounded2(Codec):  # type: ignore[misc]
    codec_id = "bounded"

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size

    def encode(self, buf: Buffer) -> object:
        raise NotImplementedError

    def decode(self, buf: Buffer, out: object = None) -> object:
        return _unpack(self.name, buf, self.size)


@dataclass(frozen=True)
class _Bounded3(BytesBytesCodec):  # type: ignore[misc]
    name: str
    size: int
    is_fixed_size = False

    async def _decode_single(self, chunk_bytes: Any, chunk_spec: Any) -> object:
        data = await asyncio.to_thread(_unpack, self.name, chunk_bytes.as_numpy_array(), self.size)
        return chunk_spec.prototype.buffer.from_bytes(data)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: object) -> int:
        raise NotImplementedError


def safe_v2(metadata: dict[str, Any], itemsize: int) -> dict[str, object]:
    filters = list(metadata.get("filters") or ())
    last = metadata.get("compressor")
    if last is None and filters and filters[-1]["id"] in _COMPRESSORS:
        last = filters.pop()
    for step in filters:
        kinds = [np.dtype(step[key]) for key in ("dtype", "astype") if step.get(key)]
        if step["id"] not in _FILTERS or any(kind.kind not in "iuf" for kind in kinds):
            raise _unsupported(step["id"])
        itemsize = kinds[-1].itemsize if kinds else itemsize
    if last is not None and last["id"] not in _COMPRESSORS:
        raise _unsupported(last["id"])
    compressor = last and _Bounded2(last["id"], math.prod(metadata["chunks"]) * itemsize)
    return metadata | {"filters": filters or None, "compressor": compressor}


def safe_v3(codecs: list[Any], chunk: list[int], itemsize: int) -> tuple[list[object], list[int]]:
    """The codecs to use, and the shape of the smallest piece that can be read alone."""
    safe: list[object] = []
    size: int | None = math.prod(chunk) * itemsize
    for codec in codecs:
        name, options = codec["name"], codec.get("configuration", {})
        if name == "sharding_indexed":
            if any(step["name"] not in ("bytes", "crc32c") for step in options["index_codecs"]):
                raise _unsupported(name)
            inner, chunk = safe_v3(options["codecs"], options["chunk_shape"], itemsize)
            codec, size = codec | {"configuration": options | {"codecs": inner}}, None
        elif name.removeprefix("numcodecs.") in _COMPRESSORS and size is not None:
            codec, size = _Bounded3(name.removeprefix("numcodecs."), size), None
        elif name == "crc32c":
            size = size and size + _CHECKSUM_BYTES
        elif name not in ("bytes", "transpose"):
            raise _unsupported(name)
        safe.append(codec)
    return safe, chunk
