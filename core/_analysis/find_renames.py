"""Which removed leaves came back, with the same value, under another path."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from .._arrays.dispatch import is_abstract, is_array, spec_of
from .._arrays.grid import Box
from .._arrays.lazy import digest_of, is_deferred
from .._arrays.memory import as_bytes, contiguous
from .._arrays.spec import Array, Spec
from .._tree.path_text import unquoted
from .reduce import Job, Reduction, reduce_all

_MOST_SHARED_WORDS = 16


def _form(spec: Spec) -> tuple[Any, ...]:
    return spec.size > 1, spec.shape, spec.shown_dtype


def _hash_block(box: Box, values: Array) -> int:
    found = hashlib.sha256(repr(box).encode())
    found.update(as_bytes(contiguous(values)).data)
    return int.from_bytes(found.digest())


def _unknown(job: Job) -> None:
    return None


def _fingerprint(specs: Sequence[Spec], hashes: int) -> tuple[Any, ...]:
    return *_form(specs[0]), hashes


_FINGERPRINTS = Reduction[int, tuple[Any, ...]](
    _unknown, _hash_block, sum, _fingerprint, any_grid=False
)


def _pair_by_ending(olds: list[str], news: list[str]) -> dict[str, str]:
    """Pair the paths that share most words at their ends, and at least one."""
    words = {path: re.split(r"[/.]", unquoted(path)) for path in (*olds, *news)}
    pairs: dict[str, str] = {}
    for shared in range(min(max(map(len, words.values())), _MOST_SHARED_WORDS), 0, -1):
        taken = set(pairs.values())
        waiting = defaultdict(list)
        for new in reversed(news):
            if new not in taken:
                waiting[tuple(words[new][-shared:])].append(new)
        for old in olds:
            if old not in pairs and (candidates := waiting.get(tuple(words[old][-shared:]))):
                pairs[old] = candidates.pop()
    return pairs


def _pairs(
    olds: Mapping[str, tuple[Any, ...]], news: Mapping[str, tuple[Any, ...]]
) -> Iterator[tuple[str, str]]:
    """Pair paths with equal keys. A key starts with whether equality alone is evidence enough."""
    groups: dict[Any, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, keys in enumerate((olds, news)):
        for path, key in keys.items():
            groups[key][side].append(path)
    for key, (old, new) in groups.items():
        if not old or not new:
            continue
        pairs = _pair_by_ending(old, new)
        yield from pairs.items()
        if key[0] and len(old) == len(new):
            taken = set(pairs.values())
            left = (path for path in old if path not in pairs)
            yield from zip(left, (path for path in new if path not in taken), strict=True)


def find_renames(
    removed: Mapping[str, Any],
    added: Mapping[str, Any],
    value_key: Callable[[Any], Hashable | None],
    executor: Executor | None,
) -> dict[str, str]:
    """Old paths to new ones. `value_key` is equal for leaves, not arrays, that are the same.

    Single values are often equal by chance, so they must keep the last word of their path too.
    """

    def without_reading(leaves: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
        keys: dict[str, tuple[Any, ...]] = {}
        for path, leaf in leaves.items():
            if not is_array(leaf):
                if (key := value_key(leaf)) is not None:
                    keys[path] = False, key
            elif not is_deferred(leaf) and (digest := digest_of(leaf)) is not None:
                keys[path] = *_form(spec_of(leaf)), digest
        return keys

    if not removed or not added:
        return {}
    found = dict(_pairs(without_reading(removed), without_reading(added)))
    olds, news = _readable(removed, set(found)), _readable(added, set(found.values()))

    def by_reading(leaves: dict[str, Any], others: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        forms = {None if is_deferred(leaf) else _form(spec_of(leaf)) for leaf in others.values()}
        jobs = {
            path: (leaf,)
            for path, leaf in leaves.items()
            if None in forms or (forms and (is_deferred(leaf) or _form(spec_of(leaf)) in forms))
        }
        return reduce_all(_FINGERPRINTS, jobs, "finding renames", executor)

    found.update(_pairs(by_reading(olds, news), by_reading(news, olds)))
    return {old: found[old] for old in removed if old in found}


def _readable(leaves: Mapping[str, Any], taken: set[str]) -> dict[str, Any]:
    return {
        path: leaf
        for path, leaf in leaves.items()
        if path not in taken and is_array(leaf) and not is_abstract(leaf)
    }
