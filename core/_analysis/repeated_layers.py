"""Paths that differ only in their layers' numbers, such as `h.0.mlp` and `h.1.mlp`."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from .._runtime.text import listing
from .._tree.path_text import heads

_NUMBER = re.compile(r'([0-9](?<![^./"].)[0-9]*+)(?![^./"])', re.DOTALL)
"""A key that is a number. It starts with the digit, which a search finds several times as fast."""
_NUMBERED_NAME = re.compile(r"(.*?_)([0-9]+)($|[./].*)", re.DOTALL)
_MOST_PATTERNS = 6


def pieces_of(path: str) -> list[str]:
    """A path cut so that every second piece is a layer's number. The run map cuts it alike."""
    if len(pieces := _NUMBER.split(path)) == 1 and (found := _NUMBERED_NAME.fullmatch(path)):
        return [*found.groups()]
    return pieces


def first_number(path: str) -> str:
    """The number of the outermost layer in a path that has one."""
    return found[1] if (found := _NUMBER.search(path)) else pieces_of(path)[1]


def role_of(path: str) -> str:
    """The pattern for the same part of each repeated layer, such as `h.*.mlp.weight`."""
    return "*".join(pieces_of(path)[::2])


def _ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda x: x[1] - x[0])
    ends = ((run[0][1], run[-1][1]) for run in (list(x) for _, x in runs))
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ends)


def grouped(paths: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in paths:
        found.setdefault(key(path), []).append(path)
    return found


def _by_role(paths: Iterable[str]) -> dict[str, list[list[str]]]:
    return {role: [*map(pieces_of, own)] for role, own in grouped(paths, role_of).items()}


def _patterns(members: list[list[str]], others: list[list[str]]) -> list[str]:
    """Patterns for some paths of one role, given in pieces, that take none of the `others`."""
    first = members[0]
    varying = [i for i, piece in enumerate(first) if any(x[i] != piece for x in members)]

    def pattern(pieces: list[str], mark: str = "*") -> str:
        return "".join(mark if i in varying else piece for i, piece in enumerate(pieces))

    if pattern(first) not in map(pattern, others):
        return [pattern(first)]
    if len(varying) == 1:
        return [pattern(first, f"{{{_ranges(int(x[varying[0]]) for x in members)}}}")]
    parts: dict[str, list[list[str]]] = {}
    for x in members:
        parts.setdefault(x[varying[-1]], []).append(x)
    return [found for part in parts.values() for found in _patterns(part, others)]


def folded(paths: Collection[str], among: Iterable[str]) -> str:
    """A short text for some of a model's paths, such as `head, h.*.ln_1, h.{0-2}.mlp.bias`."""
    chosen = set(paths)
    others = {head for path in among if path not in chosen for head in heads(path)}
    if not others and len(chosen) > 1:
        return "*"
    counts = Counter(head for path in paths for head in heads(path))
    wholes = (
        next((x for x in heads(path) if x not in others and counts[x] > 1), path) for path in paths
    )
    own, rest = _by_role(dict.fromkeys(wholes)), _by_role(others)
    patterns = [x for role, members in own.items() for x in _patterns(members, rest.get(role, []))]
    return listing(patterns, _MOST_PATTERNS)
