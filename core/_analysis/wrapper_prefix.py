"""Noticing that the paths of one tree are those of another within a wrapper, such as `module.`."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator

from .._runtime.text import plural
from .._state.rename import renamed_path
from .._tree.path_text import unquoted

_SAMPLES, _MOST_PARTS = 20, 12


def _cuts(path: str, others: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each start of `path`, and the run of parts after it without which `path` is in `others`."""
    ends = [0, *(found.end() for found in re.finditer(r"[./]", path))][:_MOST_PARTS]
    for n, start in enumerate(ends):
        for stop in ends[n + 1 :]:
            if path[:start] + path[stop:] in others:
                yield path[:start], path[start:stop]


def wrapper_note(first: Collection[str], second: Collection[str], *, advise: bool) -> list[str]:
    """A note, if one prefix pairs at least half of the lone paths of either tree and parts none.

    Args:
        advise: Whether a `rename=` may be offered. It may not if one is in use.
    """
    if all(path in second for path in first):
        return []
    a, b = (dict.fromkeys(map(unquoted, paths)) for paths in (first, second))
    lone = [x for x in a if x not in b], dict.fromkeys(x for x in b if x not in a)
    votes: Counter[tuple[int, str, str]] = Counter()
    for side in (0, 1):
        own, others = [*lone[side]], {*lone[1 - side]}
        for path in own[:: len(own) // _SAMPLES + 1]:
            votes.update((side, *cut) for cut in _cuts(path, others))
    if not votes:
        return []
    (side, start, wrapper), _ = votes.most_common(1)[0]
    old, new = (start, start + wrapper) if side else (start + wrapper, start)
    moved = {path: renamed_path(path, {old: new}) for path in a}
    paired = sum(moved[path] in lone[1] for path in lone[0])
    parted = any(moved[path] != path for path in a if path in b)
    if parted or 2 * paired < min(map(len, lone)):
        return []
    # Between two wrappers around the same paths, such as `model.` and `ema.`, the user chooses.
    inner = {x[len(start + wrapper) :] for x in lone[side] if x.startswith(start + wrapper)}
    rivals = {x[2] for x in votes if x[:2] == (side, start) and x[2] != wrapper}
    advise &= not any(start + rival + rest in (a, b)[side] for rival in rivals for rest in inner)
    has, lacks = ("second", "first") if side else ("first", "second")
    note = f"The {has} has {wrapper!r} in {plural(paired, 'path')} where the {lacks} does not."
    option = (
        f" To pair them, pass rename={ ({old: new})!r} or --rename {shlex.quote(f'{old}={new}')}"
    )
    return [note + option * advise]
