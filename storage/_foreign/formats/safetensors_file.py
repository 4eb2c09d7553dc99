"""safetensors: eight bytes of length, a JSON header, then the arrays' bytes."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypedDict

import numpy as np

from ....core._arrays.dtypes import dtype_from_json
from ....core._arrays.memory import as_bytes
from ....core._arrays.spec import Spec
from ....core._runtime.text import listing, natural_key
from ..._errors import Refusal, UnstorableError
from ..._limits import require_count
from ..._places.file_range import FileRange
from ..._places.local_files import File
from ..base import Foreign, ForeignArray, Unreadable
from ..byte_runs import Plain
from ..files import read_json
from ..protocol import Blocks, Candidate
from ..strided_array import Strided

_MAX_HEADER = 100_000_000  # the library's own limit
_METADATA = "__metadata__"
_PACKED = "float4_e2m1fn_x2"  # two values a byte: the header counts values, PyTorch bytes
_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": _PACKED,
}
_CODES = {name: code for code, name in _NAMES.items()}


class _HeaderEntry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


def fits(candidate: Candidate) -> bool:
    head = candidate.head
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER


def read(candidate: Candidate) -> Foreign:
    from safetensors import SafetensorError, safe_open

    source = candidate.file
    length = int.from_bytes(source.read(0, 8).data, "little")
    header = read_json(source.part(8, length))
    header.pop(_METADATA, None)
    require_count(len(header))
    source.part(8 + length, max((x["data_offsets"][1] for x in header.values()), default=0))
    # The library judges the file. We read the bytes, since without a framework it cannot give
    # the 8-bit floats, and its memory map would crash us if the file were cut while in use.
    try:
        with _local_path(source, 8 + length) as path, safe_open(path, "numpy") as file:
            metadata = dict(sorted((file.metadata() or {}).items()))
    except SafetensorError as error:
        if dtype := re.search(r"unknown variant `(\w{1,32})`", str(error)):
            raise Refusal(
                f"has the dtype {dtype[1]}, which the installed safetensors does not know. "
                "A newer one may."
            ) from None
        raise
    tree = {
        name: _array(source, 8 + length, header[name]) for name in sorted(header, key=natural_key)
    }
    return Foreign(tree, "safetensors", metadata)


@contextmanager
def _local_path(source: FileRange, header_end: int) -> Iterator[str]:
    """A path for the library, which looks only at a file's header and its size."""
    if source.place.is_local:
        with source.opened():
            yield source.place.path
        return
    with tempfile.TemporaryDirectory(prefix="pytree-nb-") as folder:
        with File.create(path := os.path.join(folder, "header")) as file:
            file.write(source.read(0, header_end).data, 0)
            os.ftruncate(file.fd, source.size)  # the arrays are a hole, which takes no room
        yield path


def _array(source: FileRange, base: int, entry: _HeaderEntry) -> ForeignArray:
    name, shape, (start, stop) = _NAMES.get(entry["dtype"]), entry["shape"], entry["data_offsets"]
    if name is None or (name == _PACKED and shape[-1] % 2):
        return Unreadable(source.place, f"NumPy has no dtype for {entry['dtype']}")
    if name == _PACKED:
        spec = Spec((*shape[:-1], shape[-1] // 2), np.dtype("u1"), "torch", {"torch_dtype": name})
    else:
        spec = Spec(tuple(shape), dtype_from_json(name))
    return Strided(source.place, spec, Plain(source.part(base + start, stop - start)))


def _code_of(spec: Spec) -> str | None:
    code = _CODES.get(spec.traits.get("torch_dtype", spec.dtype.name))
    return None if code == "F4" and not spec.shape else code


def _header_for(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The start of a file, and the order in which the arrays' bytes must follow.

    The library's own writer needs every array in memory at once.
    """
    order = sorted(specs, key=lambda name: -specs[name].dtype.itemsize)  # keeps each one aligned
    entries: dict[str, object] = {}
    at = 0
    for name in order:
        spec = specs[name]
        code, shape = _code_of(spec), list(spec.shape)
        if code == "F4":
            shape[-1] *= 2
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [at, at + spec.nbytes]}
        at += spec.nbytes
    header = ({_METADATA: metadata} if metadata else {}) | entries
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, order


def holds(spec: Spec) -> bool:
    return _code_of(spec) is not None


def allows_key(name: str) -> bool:
    return name != _METADATA


def losses(specs: Mapping[str, Spec], metadata: Mapping[str, object]) -> list[str]:
    texts, found = _texts(metadata), []
    if changed := [repr(key) for key in texts if not isinstance(metadata[key], str)]:
        found.append(f"metadata becomes JSON text ({listing(changed, 3)})")
    if swapped := [name for name, spec in specs.items() if not spec.dtype.isnative]:
        found.append(f"big-endian arrays become little-endian ({listing(swapped, 3)})")
    return found


def write(
    path: str, specs: Mapping[str, Spec], metadata: Mapping[str, object], blocks: Blocks
) -> None:
    texts = _texts(metadata)
    if specs and all(spec.library == "torch" for spec in specs.values()):
        texts.setdefault("format", "pt")  # Hugging Face's loaders ask for it
    header, order = _header_for(specs, texts)
    if len(header) > _MAX_HEADER:
        raise UnstorableError("The keys and metadata pass safetensors' limit of 100 MB.")
    with File.create(path) as file:
        file.write(header, 0)
        at = len(header)
        for name in order:
            for block in blocks(name):
                file.write(as_bytes(block if block.dtype.isnative else block.byteswap()).data, at)
                at += block.nbytes


def _texts(metadata: Mapping[str, object]) -> dict[str, str]:
    texts = {}
    for key, value in metadata.items():
        try:
            texts[key] = value if isinstance(value, str) else json.dumps(value)
            (key + texts[key]).encode()
        except (TypeError, ValueError):
            raise UnstorableError(
                f"A .safetensors file cannot hold the metadata {key!r}: it takes only text."
            ) from None
    return texts
