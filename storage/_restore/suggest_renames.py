"""Which saved leaf a template's leaf is under another name, where only one can be."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping

from ...core._analysis.name_heuristics import optimizer_slot
from ...core._arrays import dispatch as arrays
from ...core._tree.path_text import unquoted

Leaves = Mapping[str, object]


def tails(path: str) -> list[str]:
    """The path's endings that start at a word, longest first."""
    plain = unquoted(path)
    return [plain, *(plain[cut.end() :] for cut in re.finditer(r"[/.]", plain))]


def _shape(leaf: object) -> Hashable:
    return arrays.spec_of(leaf).shape if arrays.is_array(leaf) else None


def form(path: str, leaf: object) -> Hashable:
    """Equal for two leaves of which one could be the other under a new prefix."""
    return tails(path)[-1], _shape(leaf)


def _nearest(these: Leaves, those: Leaves) -> dict[str, list[str]]:
    """For each of `these`, those of its shape that share the longest ending with it."""
    endings: dict[Hashable, list[str]] = defaultdict(list)
    for path, leaf in those.items():
        for tail in tails(path):
            endings[tail, _shape(leaf)].append(path)
    keys = ((path, [(tail, _shape(leaf)) for tail in tails(path)]) for path, leaf in these.items())
    return {path: next((endings[x] for x in found if x in endings), []) for path, found in keys}


def without_moments(spare: Leaves, wanted: Leaves) -> Leaves:
    """An optimizer's moments have their parameters' names and shapes, and are not them."""
    if any(optimizer_slot(path, wanted) for path in wanted):
        return spare
    return {path: leaf for path, leaf in spare.items() if not optimizer_slot(path, spare)}


def certain_pairs(spare: Leaves, wanted: Leaves) -> dict[str, str]:
    """Saved paths to wanted ones, where each is the other's only nearest."""
    sources, targets = _nearest(wanted, spare), _nearest(spare, wanted)
    only = {old: found[0] for old, found in targets.items() if len(found) == 1}
    return {old: new for old, new in only.items() if sources[new] == [old]}


def rivals(spare: Leaves, wanted: Leaves) -> tuple[list[str], list[str]]:
    """The saved paths and the wanted ones that have a counterpart of the same form."""
    shared = {form(*x) for x in spare.items()} & {form(*x) for x in wanted.items()}
    old, new = ([p for p, x in side.items() if form(p, x) in shared] for side in (spare, wanted))
    return old, new


def could_fill(spare: Leaves, wanted: Leaves) -> bool:
    """Whether `spare` has a leaf of the same form for each of `wanted`."""
    offered, needed = (Counter(form(*x) for x in side.items()) for side in (spare, wanted))
    return needed <= offered


def prefix_rule(old: str, new: str) -> tuple[str, str]:
    """The shortest change of prefix that turns one path into the other."""
    endings = set(tails(new))
    kept = len(next((tail for tail in tails(old) if tail in endings), ""))
    old, new = unquoted(old), unquoted(new)
    return old[: len(old) - kept], new[: len(new) - kept]


def rests_on_shape(old: str, new: str) -> bool:
    """Whether two paths share no more than a last word, such as "weight"."""
    starts = prefix_rule(old, new)
    return all(starts) and unquoted(old)[len(starts[0]) :] == tails(old)[-1]


def differ_in_numbers(olds: Iterable[str], news: Iterable[str]) -> bool:
    """Whether one of `olds` would be one of `news` if its layer had another number."""
    first, second = ({re.sub(r"\d+", "0", unquoted(x)) for x in side} for side in (olds, news))
    return not first.isdisjoint(second)


def may_be_shifted(pairs: Iterable[tuple[str, str]], spare: Leaves, matched: Leaves) -> bool:
    """Whether a pair changes a layer's number, while layers like it match under theirs.

    After a layer is put in front, those match by chance and hold their neighbours' values.
    """
    forms = {form(*x) for x in matched.items()}
    return any(
        re.findall(r"\d+", old) != re.findall(r"\d+", new) and form(old, spare[old]) in forms
        for old, new in pairs
    )
