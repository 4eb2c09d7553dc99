"""Finding the change of prefix that would pair the unpaired paths of two trees.

Restore, diff and export use it only to word their advice. They never apply it.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from .._runtime.text import plural
from .._tree.path_text import dotted, unquoted
from .name_heuristics import optimizer_slot

_SAMPLES = 16
_CANDIDATES = 5


class Prefix(NamedTuple):
    """A prefix in one tree, its counterpart in the other, and how many paths the change pairs."""

    old: str
    new: str
    paired: int

    def sentence(self, first: str, second: str) -> str:
        """The finding in words, given a name for each tree."""
        old = f"the prefix {self.old!r}" if self.old else "no prefix"
        new = repr(self.new) if self.new else "none"
        return f"In {plural(self.paired, 'path')}, {first} has {old} where {second} has {new}."


def find_prefix(ours: Iterable[str], theirs: Iterable[str]) -> Prefix | None:
    """The change of prefix that pairs the most of our unpaired paths with theirs.

    It is None if the result would be a guess: if another change pairs as many, as with `model/`
    and `ema/`, or if it pairs less than half of either side, or if layers seem to be renumbered.
    It is also None if the change would undo a pair.
    """
    first, second = ({dotted(path): unquoted(path) for path in side} for side in (ours, theirs))
    lone_ours = {path for name, path in first.items() if name not in second}
    lone_theirs = {path for name, path in second.items() if name not in first}
    if not lone_ours or not lone_theirs:
        return None
    olds, news = _without_moments(lone_ours, lone_theirs)
    wanted = set(map(dotted, news))
    scores = Counter(
        {pair: len(_moved(olds, *pair) & wanted) for pair in _candidates(olds, news)}
    ).most_common(2)
    if not scores:
        return None
    (old, new), score = scores[0]
    is_rivalled = len(scores) > 1 and scores[1][1] == score
    if is_rivalled or 2 * score < min(len(olds), len(news)):
        return None
    moved = _moved(lone_ours, old, new)
    paired = [path for path in first.values() if path not in lone_ours]
    if any(path.startswith(old) or dotted(path) in moved for path in paired):
        return None
    if _differ_in_numbers([old], [new]) or _differ_in_numbers(moved - wanted, wanted - moved):
        return None
    return Prefix(old, new, len(moved & second.keys()))


def _without_moments(*sides: set[str]) -> list[list[str]]:
    """Drop optimizer moments, which repeat their weights' names, unless both sides have some."""
    weights = [[path for path in side if not optimizer_slot(path, side)] for side in sides]
    both_have_moments = all(len(x) < len(side) for x, side in zip(weights, sides, strict=True))
    return [sorted(paths) for paths in (sides if both_have_moments else weights)]


def _moved(paths: Iterable[str], old: str, new: str) -> set[str]:
    return {dotted(new + path[len(old) :]) for path in paths if path.startswith(old)}


def _candidates(olds: list[str], news: list[str]) -> list[tuple[str, str]]:
    """The pairs of prefixes that most often precede the same ending, in a sample of the paths."""
    if len(olds) > len(news):
        return [(old, new) for new, old in _candidates(news, olds)]
    sampled = defaultdict(list)
    for path in olds[:: len(olds) // _SAMPLES + 1]:
        for start, ending in _splits(path):
            sampled[ending].append(start)
    votes = Counter(
        (old, new) for path in news for new, end in _splits(path) for old in sampled.get(end, ())
    )
    # `a/x/` to `b/x/` is only a part of `a/` to `b/`.
    shortest = (pair for pair, _ in votes.most_common() if len(set(map(_last_word, pair))) == 2)
    return list(itertools.islice(shortest, _CANDIDATES))


def _splits(path: str) -> Iterator[tuple[str, str]]:
    """Each prefix of a path that is empty or ends in a separator, with the rest in dots."""
    name, cut = path.replace("/", "."), 0
    yield "", name
    while cut := name.find(".", cut) + 1:
        yield path[:cut], name[cut:]


def _last_word(prefix: str) -> str:
    return re.split("[/.]", prefix[:-1])[-1]


def _differ_in_numbers(olds: Collection[str], news: Collection[str]) -> bool:
    """Whether one of `olds` would be one of `news` if its layer had another number."""
    first, second = ({re.sub(r"\d+", "0", name) for name in side} for side in (olds, news))
    return not first.isdisjoint(second)
