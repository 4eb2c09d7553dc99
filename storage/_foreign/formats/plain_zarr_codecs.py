"""An array's Zarr metadata, made safe to hand to zarr-python.

Otherwise zarr-python imports the codecs that a store names, pickle among them, and unpacks a
chunk to whatever size the chunk claims.
"""

from __future__ import annotations

import asyncio
import bz2
import functools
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

from ....core._arrays.grid import BLOCK_BYTES
from ..._errors import Damage
from ..._places.protocol import Buffer
from .plain_strings import StringBudget, Unsupported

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
_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
_CHECKSUM_OPTIONS = ("location", "initval")
_CHECKSUM_BYTES = 4
STRINGS = ("vlen-utf8", "vlen-bytes")

_Decode = Callable[[Buffer], object]
"""Undoes one codec. It must pickle."""


def _unsupported(name: object) -> Unsupported:
    return Unsupported(f"it needs the codec {name!r}, which is not among those known to be safe")


def _claimed_size(name: str, data: memoryview) -> int | None:
    """The size that a chunk's header gives, if it gives one."""
    if name == "lz4":
        return int.from_bytes(data[:4], "little")
    if name == "blosc":
        size, block, stored = struct.unpack_from("<III", data, 4)
        return int(size) if stored <= len(data) and 0 < block <= size else -1
    flags = data[4]  # of a Zstandard frame: RFC 8878, section 3.1.1.1
    single = flags >> 5 & 1
    width, start = (single, 2, 4, 8)[flags >> 6], 6 - single + (0, 1, 2, 4)[flags & 3]
    if not width:
        return None
    size = int.from_bytes(data[start : start + width], "little")
    return size + 256 if width == 2 else size


def _unpack(name: str, packed: Buffer, size: int) -> object:
    data = memoryview(packed).cast("B")
    if name in _STREAMS:
        unpacker = _STREAMS[name]()
        out = unpacker.decompress(data, size + 1)
        if len(out) == size and unpacker.eof:
            return out
    elif _claimed_size(name, data) in (size, None):
        return numcodecs.get_codec({"id": name}).decode(data, np.empty(size, np.uint8))
    raise Damage("a chunk does not unpack to the size of its shape")


def _unpack_strings(name: str, packed: Buffer, budget: StringBudget) -> object:
    """Decompress a chunk of strings. Its size is not known, so only the budget bounds it."""
    data = memoryview(packed).cast("B")
    if name not in _STREAMS:
        if (size := _claimed_size(name, data)) is None:
            raise Unsupported("a chunk of its strings does not declare its size")
        budget.require_bytes(size)
        return _unpack(name, data, max(size, 0))
    unpacker, pieces, size = _STREAMS[name](), [], 0
    while not unpacker.eof:
        pieces.append(unpacker.decompress(data, BLOCK_BYTES))
        data = memoryview(getattr(unpacker, "unconsumed_tail", b""))  # the others keep theirs
        budget.require_bytes(size := size + len(pieces[-1]))
        if not pieces[-1] and not unpacker.eof:
            raise Damage("a chunk ends early")
    return b"".join(pieces)


def _checked_count(data: Buffer, count: int, budget: StringBudget) -> object:
    """Check a chunk's count of strings, since numcodecs allocates as many as it claims."""
    view = memoryview(data).cast("B")
    if int.from_bytes(view[:4], "little") != count or len(view) < 4 + 4 * count:
        raise Damage("a chunk does not unpack to the size of its shape")
    budget.take_bytes(len(view))
    return view


def _verified(data: Buffer, name: str, options: dict[str, object]) -> object:
    view = np.frombuffer(data, np.uint8)
    if len(view) <= _CHECKSUM_BYTES:
        raise Damage("a chunk ends early")
    try:
        return bytes(numcodecs.get_codec(options | {"id": name}).decode(view))
    except RuntimeError:
        raise Damage(f"the {name} checksum of a chunk does not match") from None


class _BoundedCodecV2(Codec):  # type: ignore[misc]
    codec_id = "bounded"

    def __init__(self, step: _Decode) -> None:
        self.step = step

    def encode(self, buf: Buffer) -> object:
        raise NotImplementedError

    def decode(self, buf: Buffer, out: object = None) -> object:
        return self.step(buf)


@dataclass(frozen=True)
class _BoundedCodecV3(BytesBytesCodec):  # type: ignore[misc]
    step: _Decode
    is_fixed_size = False

    async def _decode_single(self, chunk_bytes: Any, chunk_spec: Any) -> object:
        data = await asyncio.to_thread(self.step, chunk_bytes.as_numpy_array())
        return chunk_spec.prototype.buffer.from_bytes(data)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: object) -> int:
        raise NotImplementedError


class _Pipeline:
    """Tracks a chunk's size through its codecs in writing order, to bound each one's decoding.

    Attributes:
        size: The chunk's size so far, or the budget for strings. None once it is compressed.
    """

    def __init__(self, chunk: list[int], itemsize: int, strings: StringBudget | None) -> None:
        self._count, self._strings = math.prod(chunk), strings
        self.size: int | StringBudget | None = None if strings else self._count * itemsize

    def counting(self, name: str) -> _Decode:
        """The step that comes after a codec of strings."""
        if self._strings is None:
            raise _unsupported(name)
        self.size, self._strings = self._strings, None
        return functools.partial(_checked_count, count=self._count, budget=self.size)

    def step(self, name: str, options: dict[str, object]) -> _Decode:
        """The step for a checksum or a compressor."""
        size = self.size
        if name in _CHECKSUMS and options.get("prefix") is None:
            self.size = size + _CHECKSUM_BYTES if isinstance(size, int) else size
            known = {key: x for key, x in options.items() if key in _CHECKSUM_OPTIONS}
            return functools.partial(_verified, name=name, options=known)
        if name not in _COMPRESSORS or size is None:
            raise _unsupported(name)
        self.size = None
        if isinstance(size, int):
            return functools.partial(_unpack, name, size=size)
        return functools.partial(_unpack_strings, name, budget=size)


def safe_v2(
    metadata: dict[str, Any], itemsize: int, strings: StringBudget | None = None
) -> dict[str, object]:
    pipeline, safe = _Pipeline(metadata["chunks"], itemsize, strings), list[object]()
    last = metadata.get("compressor")
    for codec in [*(metadata.get("filters") or ()), *([] if last is None else [last])]:
        name = codec["id"]
        if name in STRINGS:
            safe += [{"id": name}, _BoundedCodecV2(pipeline.counting(name))]
        elif name in _FILTERS:
            kinds = [np.dtype(codec[key]) for key in ("dtype", "astype") if codec.get(key)]
            if not isinstance(pipeline.size, int) or any(x.kind not in "iuf" for x in kinds):
                raise _unsupported(name)
            if kinds:
                pipeline.size = pipeline.size // kinds[0].itemsize * kinds[-1].itemsize
            safe.append(codec)
        else:
            safe.append(_BoundedCodecV2(pipeline.step(name, codec)))
    return metadata | {"filters": safe or None, "compressor": None}


def safe_v3(
    codecs: list[Any], chunk: list[int], itemsize: int, strings: StringBudget | None = None
) -> tuple[list[object], list[int]]:
    """The codecs to use, and the shape of the smallest piece that can be read alone."""
    pipeline, safe = _Pipeline(chunk, itemsize, strings), list[object]()
    for codec in codecs:
        name, options = codec["name"], codec.get("configuration", {})
        if name == "sharding_indexed":
            if any(step["name"] not in ("bytes", "crc32c") for step in options["index_codecs"]):
                raise _unsupported(name)
            inner, chunk = safe_v3(options["codecs"], options["chunk_shape"], itemsize, strings)
            safe.append(codec | {"configuration": options | {"codecs": inner}})
            pipeline.size = None
        elif name in STRINGS:
            safe += [codec, _BoundedCodecV3(pipeline.counting(name))]
        elif name == "transpose" or (name == "bytes" and not strings):
            safe.append(codec)
        else:
            safe.append(_BoundedCodecV3(pipeline.step(name.removeprefix("numcodecs."), options)))
    return safe, chunk
