"""Hashes of trees, which tell whether one has changed without keeping it alive."""

from __future__ import annotations

import functools
import weakref

import xxhash

from ..core._arrays.dispatch import cell_of, is_abstract, library_of, reader, spec_of
from ..core._arrays.grid import Box, cells
from ..core._arrays.lazy import Reader
from ..core._arrays.memory import as_bytes, contiguous
from ..core._json.encode import Encoder
from ..core._runtime.threads import run_all
from ..core._tree.branch import expand

_Digest = tuple[str, list[int]]
Known = dict[int, tuple[weakref.ref[object], _Digest]]
"""The hashes of immutable arrays, by their ids."""


def _hash_block(read: Reader, box: Box) -> int:
    return xxhash.xxh3_128_intdigest(as_bytes(contiguous(read(box))).data)


def fingerprint(tree: object, known: Known) -> int:
    """A hash of all that a save would store. Arrays change in place, so their bytes are hashed.

    JAX's cannot, and would have to leave their device: `known` remembers their hashes.
    """
    earlier = dict(known)
    known.clear()

    def of_array(leaf: object) -> _Digest | str | None:
        library = library_of(leaf)
        if library is None:
            return None
        spec = spec_of(leaf)
        if is_abstract(leaf):
            return repr(spec)
        if (seen := earlier.get(id(leaf))) and seen[0]() is leaf:
            digest = seen[1]
        else:
            read, boxes = reader(leaf), cells(spec.shape, cell_of(leaf))
            tasks = [functools.partial(_hash_block, read, box) for _, box in boxes]
            digest = repr(spec), run_all(tasks, 1 if len(tasks) < 2 else None)
        if library == "jax":
            known[id(leaf)] = weakref.ref(leaf), digest
        return digest

    encoder = Encoder(of_array)
    return xxhash.xxh3_128_intdigest(ascii((encoder.tree(expand(tree)), encoder.problems)).encode())
