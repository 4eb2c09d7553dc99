"""Writing safetensors and .npz files, which hold only named arrays."""

from __future__ import annotations

import functools
import json
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.lib import format as npy

from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import cells, slab_shape
from ...core._arrays.lazy import LazyArray
from ...core._arrays.memory import as_bytes, contiguous
from ...core._arrays.spec import Array, Spec
from ...core._runtime.progress import progress
from ...core._runtime.text import listing
from ...core._state.flat import Flat
from ...core._state.leaving_out import advised
from ...core._tree.branch import Branch
from ...core._tree.keys import bare_key
from ...core._tree.path_text import unquoted
from ...core._warnings import warn
from .._errors import UnstorableError
from .._foreign.formats import safetensors_file
from .._places.local_files import File

_BARE = "array"  # the key of a tree that is one array


def export(
    flat: Flat, path: str, format: str, metadata: Mapping[str, Any] | None
) -> Callable[[], None]:
    """Check that `format` can hold a tree, warn of what it loses, and give the writer."""
    names = [unquoted(text) if text else _BARE for text in flat.paths]
    _refuse(flat, names, format)
    leaves = dict(zip(names, flat.leaves, strict=True))
    specs = {name: arrays.spec_of(leaf) for name, leaf in leaves.items()}
    losses = _losses(flat)
    if format == "npz":
        losses += ["the metadata is left out"] if metadata else []
        write = functools.partial(_write_npz, path, leaves)
    else:
        texts = _texts(metadata or {}, losses)
        if specs and all(spec.library == "torch" for spec in specs.values()):
            texts.setdefault("format", "pt")  # Hugging Face's loaders ask for it
        if swapped := [name for name, spec in specs.items() if not spec.dtype.isnative]:
            losses.append(f"big-endian arrays become little-endian ({listing(swapped, 3)})")
        header, order = safetensors_file.header_for(specs, texts)
        if len(header) > safetensors_file.MAX_HEADER:
            raise UnstorableError("The keys and metadata pass safetensors' limit of 100 MB.")
        write = functools.partial(_write_safetensors, path, header, [leaves[x] for x in order])
    if losses:
        warn(f"In a .{format} file, {'; '.join(losses)}. A .h5 file keeps everything.")

    def run() -> None:
        with progress("save", sum(spec.nbytes for spec in specs.values())) as advance:
            write(advance)

    return run


def _is_text(text: str) -> bool:
    return not any("\ud800" <= c <= "\udfff" for c in text)


def _objection(leaf: Any, name: str, format: str) -> str | None:
    if not arrays.is_array(leaf):
        return f"{type(leaf).__name__}, not a plain array"
    if arrays.is_abstract(leaf):
        return "abstract, with no values"
    if arrays.library_of(leaf) == "jax" and leaf.is_deleted():
        return "deleted or donated"
    if arrays.library_of(leaf) == "jax" and not leaf.is_fully_addressable:
        return "partly on other hosts"
    spec = arrays.spec_of(leaf)
    held = _npz_holds(spec) if format == "npz" else safetensors_file.code_of(spec) is not None
    if spec.is_key or not held:
        return f"dtype {spec.shown_dtype}"
    if format == "npz":  # zipfile cuts a name at a NUL, and on Windows rewrites backslashes
        legal = _is_text(name) and zipfile.ZipInfo(name).filename == name and len(name) < 16_000
    else:
        legal = _is_text(name) and name != safetensors_file.METADATA
    return None if legal else "its key is not allowed"


def _npz_holds(spec: Spec) -> bool:
    """NumPy writes the types of ml_dtypes as plain bytes, and reads them back as that."""
    if "torch_dtype" in spec.traits or spec.dtype.metadata:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            descr = npy.dtype_to_descr(spec.dtype)
        return bool(npy.descr_to_dtype(descr) == spec.dtype) and ascii(descr) == repr(descr)
    except (TypeError, ValueError):
        return False


def _refuse(flat: Flat, names: list[str], format: str) -> None:
    first: dict[str, str] = {}
    reasons = {}
    for path, name, leaf in zip(flat.paths, names, flat.leaves, strict=True):
        reason = _objection(leaf, name, format)
        if reason is None and first.setdefault(name, path) != path:
            reason = f"it would get the same key as {first[name]}"
        if reason is not None:
            reasons[path] = reason
    if reasons:
        shown = listing([f"{path or '(root)'} ({why})" for path, why in reasons.items()], 8)
        error = UnstorableError(f"A .{format} file cannot hold {shown}.")
        raise advised(error, reasons, flat.paths, "save to a .h5 file instead")


def _losses(flat: Flat) -> list[str]:
    losses, root = [], flat.root
    if type(root) is not Branch:
        losses.append(f"the array gets the key {_BARE!r}")
    elif flat.paths and any(
        type(bare_key(key)) is not str or (type(child) is Branch and child.children)
        for key, child in zip(root.keys, root.children, strict=True)
    ):
        example = unquoted(max(flat.paths, key=lambda path: path.count("/")))
        losses.append(f"the structure becomes flat keys such as {example!r}")
    if tied := [flat.paths[i] for i, first in enumerate(flat.ties) if first != i]:
        losses.append(f"ties become copies ({listing(tied, 3)})")
    if empty := [path for path in flat.empty if path]:
        losses.append(f"None and empty containers are left out ({listing(empty, 3)})")
    return losses


def _texts(metadata: Mapping[str, Any], losses: list[str]) -> dict[str, str]:
    texts = {}
    for key, value in metadata.items():
        try:
            texts[key] = value if isinstance(value, str) else json.dumps(value)
            (key + texts[key]).encode()
        except (TypeError, ValueError):
            raise UnstorableError(
                f"A .safetensors file cannot hold the metadata {key!r}: it takes only text."
            ) from None
    if changed := [repr(key) for key, value in metadata.items() if not isinstance(value, str)]:
        losses.append(f"metadata becomes JSON text ({listing(changed, 3)})")
    return texts


def _blocks(leaf: Any) -> Iterator[Array]:
    """A leaf's values in C order, a few MiB at a time unless its own storage cuts across that."""
    spec, read = arrays.spec_of(leaf), arrays.reader(leaf)
    stored = leaf._cell if isinstance(leaf, LazyArray) else None
    cell = (stored[0], *spec.shape[1:]) if stored else slab_shape(spec.shape, spec.dtype.itemsize)
    for _, box in cells(spec.shape, cell):
        yield contiguous(read(box))


def _write_safetensors(
    path: str, header: bytes, leaves: list[Any], advance: Callable[[int], object]
) -> None:
    with File.create(path) as file:
        file.write(header, 0)
        at = len(header)
        for leaf in leaves:
            for block in _blocks(leaf):
                file.write(as_bytes(block if block.dtype.isnative else block.byteswap()), at)
                at += block.nbytes
                advance(block.nbytes)


def _write_npz(path: str, leaves: dict[str, Any], advance: Callable[[int], object]) -> None:
    """As `numpy.savez` does, which takes no key named "file" and no array in parts."""
    with zipfile.ZipFile(path, "x") as archive:
        for name, leaf in leaves.items():
            spec = arrays.spec_of(leaf)
            header = {"descr": npy.dtype_to_descr(spec.dtype), "fortran_order": False}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header | {"shape": spec.shape})
                for block in _blocks(leaf):
                    member.write(as_bytes(block).data)
                    advance(block.nbytes)
