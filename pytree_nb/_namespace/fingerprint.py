"""Hashes of trees, which tell whether one has changed without keeping it alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container

import xxhash

from ..core._arrays.dispatch import is_abstract, library_of, spec_of
from ..core._json.encode import Encoder
from ..core._json.leaf_types import form_of
from ..core._runtime.json_type import Json
from ..core._state.live_inputs import block_hashes
from ..core._tree.branch import expand
from .variables import outside_objects

_Digest = tuple[str, list[int]]
HashCache = dict[int, tuple[weakref.ref[object], _Digest]]
"""The hashes of immutable arrays, by their ids."""


def _digest(array: object) -> _Digest:
    hashes = [] if is_abstract(array) else block_hashes(array, xxhash.xxh3_128_intdigest)
    return repr(spec_of(array)), hashes


def _hash_tree(root: object, of_leaf: Callable[[object], Json]) -> int:
    encoder = Encoder(of_leaf)
    return xxhash.xxh3_128_intdigest(ascii((encoder.tree(root), encoder.problems)).encode())


def fingerprint(tree: object, cache: HashCache) -> int:
    """A hash of all that a save would store.

    Most arrays can change in place, so their bytes are hashed every time. JAX's are immutable, and
    would have to leave their device, so `cache` keeps their hashes.
    """
    earlier = dict(cache)
    cache.clear()

    def of_array(leaf: object) -> _Digest | None:
        library = library_of(leaf)
        if library is None:
            return None
        seen = earlier.get(id(leaf))
        digest = seen[1] if seen and seen[0]() is leaf else _digest(leaf)
        if library == "jax" and not is_abstract(leaf):
            cache[id(leaf)] = weakref.ref(leaf), digest
        return digest

    return _hash_tree(expand(tree), of_array)


class VariableFingerprint:
    """A hash of a variable's containers, values and arrays, and the identity of its objects.

    It does not look into objects with `load_state_dict`, nor into the arrays whose ids are in
    `shared`. Those and JAX's arrays only have to stay the same objects.
    """

    def __init__(self, tree: object, shared: Container[int] = ()) -> None:
        self._shared = shared
        self._hash, held = self._read(tree)
        refs = [weakref.ref(x) if type(x).__weakrefoffset__ else None for x in held]
        del held  # some nodes make their children anew whenever they are opened
        self._refs = [ref if ref is not None and ref() is not None else None for ref in refs]

    def _read(self, tree: object) -> tuple[int, list[object]]:
        held: list[object] = []

        def of_leaf(leaf: object) -> _Digest | str | None:
            library = library_of(leaf)
            if library in ("numpy", "torch") and id(leaf) not in self._shared:
                return _digest(leaf)
            if library is None and form_of(leaf) is not None:
                return None
            held.append(leaf)
            return type(leaf).__name__

        return _hash_tree(outside_objects(tree), of_leaf), held

    def matches(self, tree: object) -> bool:
        now, held = self._read(tree)
        pairs = zip(self._refs, held, strict=False)
        return now == self._hash and all(ref is None or ref() is x for ref, x in pairs)
