"""Finding the removed leaves that came back, with the same value, under another path.

Equal arrays whose elements vary are proof of a move. Constant arrays, such as fresh biases, can be
equal by chance, so they count only if their siblings moved too. So does a single value, such as a
layer's counter, whose path must also keep its last word.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from .._arrays.dispatch import cell_of, is_abstract, is_array, reader, spec_of
from .._arrays.grid import Box, Shape, cells
from .._arrays.lazy import is_deferred
from .._arrays.memory import as_bytes, contiguous, same_bytes
from .._arrays.spec import Array, Spec
from .._tree.path_text import unquoted
from .array_distance import stored_identity
from .reduce import Reduction, reduce_all
from .stats import recorded_stats

_MOST_SHARED_WORDS = 16
_MOST_DESTINATIONS = 8
"""A prefix that has moved to more places than this is no evidence for further moves."""

Words = tuple[str, ...]
Leaves = Mapping[str, object]


class _Value(NamedTuple):
    """A key that is equal for leaves with the same value. `size` is 1 for a non-array leaf."""

    size: int
    identity: Hashable


def _form(spec: Spec) -> tuple[Shape, str]:
    return spec.shape, spec.shown_dtype


def _hash_block(box: Box, values: Array) -> int:
    found = hashlib.sha256(repr(box).encode())
    found.update(as_bytes(contiguous(values)).data)
    return int.from_bytes(found.digest())


def _unknown(leaves: object) -> None:
    return None


def _fingerprint(specs: Sequence[Spec], hashes: Hashable) -> _Value:
    return _Value(specs[0].size, (_form(specs[0]), hashes))


_FINGERPRINTS = Reduction[int, _Value](_unknown, _hash_block, sum, _fingerprint, any_grid=False)


def _is_constant(leaf: object) -> bool:
    """Whether all elements are equal. Reading stops at the first block that varies."""
    if (known := recorded_stats(leaf)) and not known.nan + known.inf:
        return known.min == known.max
    read, spec, firsts = reader(leaf), spec_of(leaf), set()
    width = spec.dtype.itemsize
    for _, box in cells(spec.shape, cell_of(leaf)):
        data = as_bytes(contiguous(read(box)))
        firsts.add(data[:width].tobytes())
        if len(firsts) > 1 or not same_bytes(data[width:], data[: len(data) - width]):
            return False
    return True


def _is_large(leaf: object) -> bool:
    return is_array(leaf) and (is_deferred(leaf) or spec_of(leaf).size > 1)


def _pair_by_ending(olds: Mapping[str, Words], news: Mapping[str, Words]) -> dict[str, str]:
    """Pair the names that share most words at their ends, and at least one."""
    pairs: dict[str, str] = {}
    longest = max(map(len, (*olds.values(), *news.values())))
    for shared in range(min(longest, _MOST_SHARED_WORDS), 0, -1):
        taken = set(pairs.values())
        waiting = defaultdict(list)
        for new in reversed([*news]):
            if new not in taken:
                waiting[news[new][-shared:]].append(new)
        for old, words in olds.items():
            if old not in pairs and (candidates := waiting.get(words[-shared:])):
                pairs[old] = candidates.pop()
    return pairs


def _grouped(
    olds: Mapping[str, Hashable], news: Mapping[str, Hashable]
) -> list[tuple[list[str], list[str]]]:
    """Group the old and the new names by value, keeping the groups that have both."""
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate((olds, news)):
        for name, value in values.items():
            groups[value][side].append(name)
    return [group for group in groups.values() if all(group)]


class _RenameSearch:
    """The renames found so far, and the moves of prefixes that they prove."""

    def __init__(self, removed: Leaves, added: Leaves) -> None:
        self.found: dict[str, str] = {}
        self.arrived: set[str] = set()
        self._removed, self._added = removed, added
        self._words = {
            path: tuple(re.split(r"[/.]", unquoted(path))) for path in (*removed, *added)
        }
        self._values: dict[str, _Value] = {}
        self._moves: dict[Words, set[Words]] = defaultdict(set)
        self._new_at = {self._words[path]: path for path in added}

    def take(self, values: Mapping[str, _Value]) -> None:
        """Pair what can be paired, now that the values of these paths are known."""
        self._values |= values
        olds, news = (
            {p: values[p] for p in side if p in values} for side in (self._removed, self._added)
        )
        constants = []
        # Large arrays first: they are seldom constant, and their moves save reading their siblings.
        for old, new in sorted(_grouped(olds, news), key=lambda x: -values[x[0][0]].size):
            if values[old[0]].size <= 1:
                continue
            old, new = self._follow_moves(old, new)
            if old and new and _is_constant(self._removed[old[0]]):
                constants.append((old, new))
            elif old and new:
                self._prove(old, new)
        for old, new in constants:
            self._join_siblings(*self._follow_moves(old, new))
        if constants:
            self._move_families()

    def pair_single_values(self) -> None:
        """Pair the single values, except those beside an array that is gone or new."""
        sides = []
        for leaves, paired in ((self._removed, self.found), (self._added, self.arrived)):
            left = [path for path in leaves if path not in paired]
            apart = {self._words[p][:-1] for p in left if _is_large(leaves[p])}
            known = (p for p in left if p in self._values and self._words[p][:-1] not in apart)
            sides.append({p: self._values[p] for p in known if self._values[p].size <= 1})
        for old, new in _grouped(*sides):
            self._note(self._by_ending(old, new))

    def _note(self, pairs: Mapping[str, str]) -> None:
        self.found |= pairs
        self.arrived.update(pairs.values())

    def _left(self, old: Iterable[str], new: Iterable[str]) -> tuple[list[str], list[str]]:
        return [p for p in old if p not in self.found], [p for p in new if p not in self.arrived]

    def _by_ending(self, old: Iterable[str], new: Iterable[str]) -> dict[str, str]:
        return _pair_by_ending({p: self._words[p] for p in old}, {p: self._words[p] for p in new})

    def _prove(self, old: list[str], new: list[str]) -> None:
        """Pair equal arrays that vary, and take note of how their prefixes moved."""
        self._note(self._by_ending(old, new))
        if len(old) == len(new):
            self._note(dict(zip(*self._left(old, new), strict=True)))
        for path in filter(self.found.__contains__, old):
            before, after = self._words[path][:-1], self._words[self.found[path]][:-1]
            self._moves[before].add(after)
            kept = self._words[path][-1] == self._words[self.found[path]][-1]
            while kept and before and after and before[-1] == after[-1]:
                before, after = before[:-1], after[:-1]
                self._moves[before].add(after)

    def _destinations(self, prefix: Words) -> set[Words]:
        found = self._moves.get(prefix, set())
        return found if len(found) <= _MOST_DESTINATIONS else set()

    def _follow_moves(self, old: list[str], new: list[str]) -> tuple[list[str], list[str]]:
        """Pair the paths whose nearest prefix is known to have moved, and return the others."""
        free = set(new)
        for path in old:
            words = self._words[path]
            cut = next((n for n in reversed(range(len(words))) if words[:n] in self._moves), 0)
            goals = {self._new_at.get(x + words[cut:], "") for x in self._destinations(words[:cut])}
            if len(goals := goals & free) == 1:
                free -= goals
                self._note({path: goals.pop()})
        return self._left(old, new)

    def _join_siblings(self, old: list[str], new: list[str]) -> None:
        """Pair constants whose last word changed, if no sibling has the same value."""
        olds, news = self._by_parent(old), self._by_parent(new)
        for parent, paths in olds.items():
            goals = [path for x in self._destinations(parent) for path in news.get(x, [])[:2]]
            if len(paths) == len(goals) == 1 and goals[0] not in self.arrived:
                self._note({paths[0]: goals[0]})

    def _by_parent(self, paths: Iterable[str]) -> dict[Words, list[str]]:
        found = defaultdict(list)
        for path in paths:
            found[self._words[path][:-1]].append(path)
        return found

    def _move_families(self) -> None:
        """Pair groups of constant siblings that moved together, such as a new norm's weights."""
        sides = self._by_parent(self._removed), self._by_parent(self._added)
        parents = [{paths[0]: parent for parent, paths in side.items()} for side in sides]
        contents = [
            {
                paths[0]: frozenset((self._words[p][-1], self._values[p]) for p in paths)
                for paths in side.values()
                if len(paths) > 1 and all(path in self._values for path in paths)
            }
            for side in sides
        ]
        for old, new in _grouped(*contents):
            pairs = _pair_by_ending(
                {p: parents[0][p] for p in old}, {p: parents[1][p] for p in new}
            )
            for a, b in ({old[0]: new[0]} if len(old) == len(new) == 1 else pairs).items():
                left = self._left(sides[0][parents[0][a]], sides[1][parents[1][b]])
                self._note(self._by_ending(*left) if all(left) else {})


def find_renames(
    removed: Leaves,
    added: Leaves,
    value_key: Callable[[object], Hashable | None],
    executor: Executor | None,
) -> dict[str, str]:
    """Map old paths to new ones. `value_key` gives equal keys for equal non-array leaves."""
    if not removed or not added:
        return {}
    search, known = _RenameSearch(removed, added), {}
    for path, leaf in (*removed.items(), *added.items()):
        if not is_array(leaf):
            if (key := value_key(leaf)) is not None:
                known[path] = _Value(1, key)
        elif not is_deferred(leaf) and (identity := stored_identity(leaf)) is not None:
            known[path] = _fingerprint([spec_of(leaf)], identity)
    search.take(known)
    search.pair_single_values()
    olds, news = _readable(removed, search.found), _readable(added, search.arrived)
    jobs = {path: (x,) for path, x in (_matchable(olds, news) | _matchable(news, olds)).items()}
    search.take(reduce_all(_FINGERPRINTS, jobs, "finding renames", executor))
    search.pair_single_values()
    return {old: search.found[old] for old in removed if old in search.found}


def _readable(leaves: Leaves, taken: Container[str]) -> Leaves:
    return {
        p: x for p, x in leaves.items() if p not in taken and is_array(x) and not is_abstract(x)
    }


def _matchable(leaves: Leaves, others: Leaves) -> dict[str, object]:
    """The leaves whose shape and dtype one of `others` has, or may have."""
    forms = {None if is_deferred(leaf) else _form(spec_of(leaf)) for leaf in others.values()}
    return {
        path: leaf
        for path, leaf in leaves.items()
        if None in forms or (forms and (is_deferred(leaf) or _form(spec_of(leaf)) in forms))
    }
