"""Paths that differ only in their numbers, as one pattern that a rule can have on its left."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...core._rules.path_pattern import PathPattern
from ...core._runtime.text import natural_key

_NUMBER = re.compile(r"([0-9]+)")
_NAMES = "ijklmn"
_LONGEST_LIST = 200
"""The most characters of a pattern that lists its numbers. Past that, it takes any number."""


class Group(NamedTuple):
    """A pattern, and the paths for which it stands."""

    pattern: str
    paths: list[str]


class _Member(NamedTuple):
    """A path, and its name in pieces: text and numbers by turns."""

    path: str
    pieces: list[str]


def groups(named: Iterable[tuple[str, str, Hashable]], others: Collection[str]) -> Iterator[Group]:
    """Group some of a tree's leaves, in the order of each group's first.

    Args:
        named: For each leaf: its path, what a rule calls it, and what its group must have alike.
        others: What a rule calls each leaf of the tree. A pattern takes none beyond its group.
    """
    alike: dict[Hashable, list[_Member]] = {}
    for path, name, kind in named:
        pieces = _NUMBER.split(name)
        alike.setdefault((kind, *pieces[::2]), []).append(_Member(path, pieces))
    for members in alike.values():
        yield from _exact_groups(members, others)


def _exact_groups(members: list[_Member], others: Collection[str]) -> Iterator[Group]:
    columns = [set(column) for column in zip(*(x.pieces for x in members), strict=True)]
    varying = [n for n, values in enumerate(columns) if len(values) > 1]
    own, first = {"".join(x.pieces) for x in members}, members[0].pieces

    def pattern(listed: Sequence[int]) -> str:
        pieces = [re.sub(r"[{}\\]", r"\g<0>\g<0>", piece) for piece in first]
        for n, name in zip(varying, _NAMES, strict=False):
            values = ":" + ",".join(sorted(columns[n], key=natural_key)) if n in listed else ""
            pieces[n] = f"{{{name}{values}}}"
        return "".join(pieces)

    def is_exact(text: str) -> bool:
        parsed = PathPattern(text)
        matches = parsed.matcher(parsed.fields).greedy.fullmatch
        return all(name in own for name in others if matches(name))

    if len(varying) <= len(_NAMES):
        for listed in ([], *([n] for n in reversed(varying)), varying):
            text = pattern(listed)
            if not varying or is_exact(text):
                short = text if len(text) <= _LONGEST_LIST else pattern([])
                yield Group(short, [x.path for x in members])
                return
    parts: dict[str, list[_Member]] = {}
    fewest = min(varying, key=lambda n: len(columns[n]))
    for member in members:
        parts.setdefault(member.pieces[fewest], []).append(member)
    for part in parts.values():
        yield from _exact_groups(part, others)
