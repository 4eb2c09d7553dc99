"""safetensors: eight bytes of length, a JSON header, then the arrays' bytes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....core._arrays.dtypes import dtype_from_json
from ....core._arrays.spec import Spec
from ..base import Foreign, ForeignArray, Refusal, Source, Unreadable, naturally, require_count
from ..byte_runs import Plain
from ..strided_array import Strided

MAX_HEADER = 100_000_000  # the library's own limit
METADATA = "__metadata__"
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


def fits(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER


def open_safetensors(source: Source) -> Foreign:
    from safetensors import SafetensorError, safe_open

    length = int.from_bytes(source.read(0, 8).data, "little")
    header = source.part(8, length).json()
    header.pop(METADATA, None)
    require_count(len(header))
    source.part(8 + length, max((x["data_offsets"][1] for x in header.values()), default=0))
    # The library judges the file. We read the bytes, since without a framework it cannot give
    # the 8-bit floats, and its memory map would crash us if the file were cut while in use.
    try:
        with source.opened(), safe_open(source.path, "numpy") as file:
            metadata = dict(sorted((file.metadata() or {}).items()))
    except SafetensorError as error:
        if dtype := re.search(r"unknown variant `(\w{1,32})`", str(error)):
            raise Refusal(
                f"has the dtype {dtype[1]}, which the installed safetensors does not know. "
                "A newer one may."
            ) from None
        raise
    tree = {
        name: _array(source, 8 + length, header[name]) for name in sorted(header, key=naturally)
    }
    return Foreign(tree, "safetensors", metadata)


def _array(source: Source, base: int, entry: dict[str, Any]) -> ForeignArray:
    name, shape, (start, stop) = _NAMES.get(entry["dtype"]), entry["shape"], entry["data_offsets"]
    if name is None or (name == _PACKED and shape[-1] % 2):
        return Unreadable(source.shown, f"NumPy has no dtype for {entry['dtype']}")
    if name == _PACKED:
        spec = Spec((*shape[:-1], shape[-1] // 2), np.dtype("u1"), "torch", {"torch_dtype": name})
    else:
        spec = Spec(tuple(shape), dtype_from_json(name))
    return Strided(source.shown, spec, Plain(source.part(base + start, stop - start)))


def code_of(spec: Spec) -> str | None:
    code = _CODES.get(spec.traits.get("torch_dtype", spec.dtype.name))
    return None if code == "F4" and not spec.shape else code


def header_for(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The start of a file, and the order in which the arrays' bytes must follow.

    The library's own writer needs every array in memory at once.
    """
    order = sorted(specs, key=lambda name: -specs[name].dtype.itemsize)  # keeps each one aligned
    entries: dict[str, Any] = {}
    at = 0
    for name in order:
        spec = specs[name]
        code, shape = code_of(spec), list(spec.shape)
        if code == "F4":
            shape[-1] *= 2
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [at, at + spec.nbytes]}
        at += spec.nbytes
    header = ({METADATA: metadata} if metadata else {}) | entries
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, order
