"""safetensors: eight bytes of length, a JSON header, then the arrays' bytes."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from ....core._arrays.dtypes import dtype_from_json, name_of
from ....core._arrays.grid import Shape
from ....core._arrays.memory import as_bytes
from ....core._arrays.spec import Spec
from ....core._runtime.gc_pause import collector_paused
from ....core._runtime.text import listing
from ..._errors import Damage, Refusal, UnstorableError
from ..._limits import require_count
from ..._places.file_range import FileRange
from ..._places.local_files import File
from ..base import Foreign, ForeignArray, Unreadable
from ..byte_runs import Plain
from ..protocol import Blocks, Candidate
from ..strided_array import Strided

RANK_FILE = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")
"""The name of a file of PyTorch's distributed writer: its rank from 1, its number, their count."""
CHUNK_INFO = "DCP_SHARDING_INFO"
_MAX_HEADER = 100_000_000  # the library's own limit
_WRITE_BYTES = 1 << 20
_MAX_AXES = 64  # NumPy's
_METADATA = "__metadata__"
_FIELDS = ("dtype", "shape", "data_offsets")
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
_BITS = {
    code: int(bits[0]) if (bits := re.search(r"\d+", code)) else 8
    for code in (*_NAMES, "F6_E2M3", "F6_E3M2")
}
_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def fits(candidate: Candidate) -> bool:
    head = candidate.head
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER


def read(candidate: Candidate) -> Foreign:
    arrays, metadata = stored_arrays(candidate)
    # The first rank's chunks all start at the origin, so only its file's name gives it away.
    is_named = CHUNK_INFO in metadata and RANK_FILE.fullmatch(os.path.basename(candidate.name))
    if is_named or any(map(any, chunk_corners(metadata).values())):
        raise Refusal(
            "is one rank's file of a distributed checkpoint, and holds only chunks of its tensors. "
            "Open the folder that has the files of all ranks, under the names that they wrote."
        )
    return Foreign(arrays, "safetensors", metadata, is_ordered=False)


def chunk_corners(metadata: Mapping[str, Any]) -> dict[str, Shape]:
    """Where each array starts in its whole tensor, if PyTorch's distributed writer has said so."""
    described = json.loads(metadata.get(CHUNK_INFO, "{}"))
    if type(described) is not dict:
        raise Damage(f"its {CHUNK_INFO} is malformed")
    corners = {name: tuple(entry["saved_offsets"]) for name, entry in described.items()}
    if not all(type(n) is int and 0 <= n < 1 << 62 for x in corners.values() for n in x):
        raise Damage(f"its {CHUNK_INFO} is malformed")
    return corners


@collector_paused()
def stored_arrays(candidate: Candidate) -> tuple[dict[str, ForeignArray], dict[str, object]]:
    """A file's arrays and metadata.

    We parse the header ourselves: the library needs a local path, and a framework for float8.
    """
    source = candidate.file
    length = int.from_bytes(candidate.head[:8], "little")
    text = source.part(8, length).read(0, length).tobytes().decode()
    header = json.loads(text)
    # Each field has a colon. Without other colons, none has replaced another of its name.
    if text.count(":") != len(header) + sum(len(x) for x in header.values() if type(x) is dict):
        json.loads(text, object_pairs_hook=_without_repeated_fields)
    metadata = {} if (given := header.pop(_METADATA, None)) is None else dict(sorted(given.items()))
    require_count(len(header))
    "".join([*header, *metadata, *metadata.values()]).encode()  # raises unless all are sound text
    return _arrays(source, 8 + length, header), metadata


def _without_repeated_fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A JSON object as a dict. A repeated field is damage, since parsers disagree on its value."""
    found = dict(pairs)
    if len(found) < len(pairs):
        names = [name for name, _ in pairs]
        if any(names.count(name) > 1 for name in (_METADATA, *_FIELDS)):
            raise Damage("its header has a field twice")
    return found


def _arrays(source: FileRange, base: int, header: Mapping[str, Any]) -> dict[str, ForeignArray]:
    """The arrays, which must follow each other with no gap and no overlap up to the file's end."""
    codes, shapes, offsets = ([*map(itemgetter(key), header.values())] for key in _FIELDS)
    if not _are_counts([*shapes, *offsets]):
        rows = zip(header, shapes, offsets, strict=True)
        name = next(name for name, *lists in rows if not _are_counts(lists))
        raise Damage(f"the shape or the offsets of {name!r} are malformed")
    arrays, kinds, end = dict[str, ForeignArray](), dict[object, ForeignArray](), 0
    entries = sorted(zip(offsets, header, codes, shapes, strict=True))
    file = Plain(source)
    for (start, stop), name, code, shape in entries:
        if start != end:
            raise Damage(f"{name!r} does not start where the array before it ends")
        # Layers repeat, so each dtype and shape is checked once, and its array is copied.
        if type(first := kinds.get(kind := (code, stop - start, *shape))) is Strided:
            arrays[name] = first._moved(base + start)
        else:
            _require_fit(name, code, shape, stop - start)
            source.part(0, base + entries[-1][0][1])  # raises if the file was cut short
            arrays[name] = kinds[kind] = _array(file, base + start, code, shape)
        end = stop
    if base + end < source.size:
        raise Damage(f"it has {source.size - base - end:,} bytes after its last array")
    return arrays


def _are_counts(lists: list[list[int]]) -> bool:
    """Whether these are all lists of integers that fit in 64 bits without a sign."""
    if not {*map(type, lists)} <= {list}:
        return False
    numbers = [0, *itertools.chain.from_iterable(lists)]
    return {*map(type, numbers)} == {int} and min(numbers) >= 0 and max(numbers) < 1 << 64


def _require_fit(name: str, code: str, shape: list[int], nbytes: int) -> None:
    if code not in _BITS:
        raise Refusal(f"has the dtype {code:.32}, which pytree-nb does not know.")
    if len(shape) > _MAX_AXES or math.prod(shape) * _BITS[code] != 8 * nbytes:
        raise Damage(f"the shape of {name!r} does not fit its bytes")


def _array(file: Plain, offset: int, code: str, shape: list[int]) -> ForeignArray:
    name, place = _NAMES.get(code), file.source.place
    if name is None or (name == _PACKED and shape[-1] % 2):
        return Unreadable(place, f"NumPy has no dtype for {code}")
    if name == _PACKED:
        spec = Spec((*shape[:-1], shape[-1] // 2), np.dtype("u1"), "torch", {"torch_dtype": name})
    else:
        spec = Spec(tuple(shape), dtype_from_json(name))
    return Strided(place, spec, file, offset)


def _code_of(spec: Spec) -> str | None:
    code = _CODES.get(spec.traits.get("torch_dtype") or name_of(spec.dtype))
    return None if code == "F4" and not spec.shape else code


def _header_for(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The start of a file, and the order in which the arrays' bytes must follow.

    The library's own writer needs every array in memory at once.
    """
    order = sorted(specs, key=lambda name: -specs[name].dtype.itemsize)  # keeps each one aligned
    entries = [f'"{_METADATA}":{_json(metadata)}'] if metadata else []
    at, last = 0, None
    for name in order:
        if (spec := specs[name]) != last:  # layers repeat
            code, shape, nbytes, last = _code_of(spec), list(spec.shape), spec.nbytes, spec
            if code == "F4":
                shape[-1] *= 2
            described = f'"dtype":"{code}","shape":[{",".join(map(str, shape))}]'
        entries.append(f'{_json(name)}:{{{described},"data_offsets":[{at},{at + nbytes}]}}')
        at += nbytes
    text = f"{{{','.join(entries)}}}".encode()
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
        at, waiting = 0, bytearray(header)  # small arrays share one write
        for block in itertools.chain.from_iterable(map(blocks, order)):
            stored = block if block.dtype.isnative else block.byteswap()
            if len(waiting) + stored.nbytes <= _WRITE_BYTES:
                waiting += stored.tobytes()
                continue
            file.write(waiting, at)
            file.write(as_bytes(stored).data, at + len(waiting))
            at, waiting = at + len(waiting) + stored.nbytes, bytearray()
        file.write(waiting, at)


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
