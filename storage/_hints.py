"""The `rename=` and `where=` that would make a checkpoint fit. Each is tried first."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ..core._flat import Flat
from ..core._kinds import NONE
from ..core._paths import listing
from ..core._reshape import RenameError
from ..core._select import SelectorError, Where
from ._plan import Plan

_SAMPLE = 200
_MOST_EXCLUDES = 8

Attempt: TypeAlias = Callable[[Mapping[str, str] | None, Where], Plan]


def unfillable(plan: Plan, like: Flat | None) -> str:
    """A sentence on a template's empty containers, where leaving out would lose saved state."""
    empty = {path for path, node in like.empty.items() if node.kind is not NONE} if like else ()
    heads = (path[: cut - 1] for path in plan.unexpected[:_SAMPLE] for cut in _tails(path)[1:])
    found = list(dict.fromkeys(head for head in heads if head in empty))
    if not found:
        return ""
    remedy = f"Restore that part by itself, with where={found!r} and no template"
    if any(path.rpartition("/")[2] == "state" for path in found):
        remedy = "In the template, put the optimizer itself in place of its state_dict()"
    return f"The template is empty at {listing(found)}, where the checkpoint is not. {remedy}."


def hint(
    plan: Plan, rename: Mapping[str, str] | None, where: Where, attempt: Attempt, *, excluding: bool
) -> str:
    """A sentence with the options to pass in place of those that gave `plan`, if any would help."""

    def tried(rules: Mapping[str, str] | None, selector: Where) -> Plan:
        try:
            return attempt(rules, selector)
        except (RenameError, SelectorError):
            return Plan()

    def matched(found: Plan) -> int:
        return len(found.loaded) + len(found.mismatched)

    # A selector that loads nothing was most likely meant to take a subtree out of the checkpoint.
    selector = where if matched(plan) else None
    start = plan if selector is where else tried(rename, None)
    best, rules = start, rename
    for kept in (rename, None) if rename else (None,):
        base = start if kept is rename else tried(None, selector)
        more = _suggest_rename(base.unexpected, base.missing)
        candidate = {**(kept or {}), **more}
        if more and matched(found := tried(candidate, selector)) > matched(best):
            best, rules = found, candidate
    parts: Any = [selector] if isinstance(selector, str) else selector or []
    texts = isinstance(parts, list | tuple) and all(isinstance(x, str) for x in parts)
    if excluding and texts and best.loaded and not best.missing and (excludes := _excludes(best)):
        found = tried(rules, [*parts, *excludes])
        if matched(found) == matched(best) and not found.unexpected:
            selector = [*parts, *excludes]
    selecting = "without where=" if selector is None else f"where={selector!r}"
    if best is not start:
        also = "" if selector is where else f" and {selecting}"
        return f"They would match with rename={rules!r}{also}."
    changed = selector is not where and selector is not None
    return f"Leave the unexpected ones out with {selecting}." if changed else ""


def _excludes(plan: Plan) -> list[str]:
    """The shortest prefixes that leave out the unexpected paths alone, if they are few."""

    def heads(path: str) -> list[str]:
        return [path[: cut - 1] for cut in _tails(path)[1:]] + [path]

    needed = {head for path in (*plan.loaded, *plan.mismatched) for head in heads(path)}
    found = {next((x for x in heads(p) if x not in needed), p): None for p in plan.unexpected}
    return [f"!{head}" for head in found] if len(found) <= _MOST_EXCLUDES else []


def _tails(path: str) -> list[int]:
    return [0, *(cut.end() for cut in re.finditer(r"[/.]", path))]


def _renamed(path: str, old: str, new: str) -> str | None:
    return new + path[len(old) :] if path.startswith(old) else None


def _suggest_rename(unexpected: list[str], missing: list[str]) -> dict[str, str]:
    """A few changes of prefix that would turn most of the unexpected paths into missing ones."""
    rules: dict[str, str] = {}
    spare, wanted = list(unexpected), set(missing)
    while spare and wanted and len(rules) < 4:
        rule = _likeliest(spare, wanted)
        if rule is None or rule[0] in rules:
            break
        moved = {path: new for path in spare if (new := _renamed(path, *rule)) in wanted}
        rules[rule[0]] = rule[1]
        spare = [path for path in spare if path not in moved]
        wanted -= set(moved.values())
    fixed = len(missing) - len(wanted)
    return rules if 2 * fixed > min(len(unexpected), len(missing)) else {}


def _likeliest(spare: list[str], wanted: set[str]) -> tuple[str, str] | None:
    heads: dict[str, list[str]] = {}
    for path in sorted(wanted):
        for cut in _tails(path):
            heads.setdefault(path[cut:], []).append(path[:cut])
    votes: Counter[tuple[str, str]] = Counter()
    for path in spare[:: len(spare) // _SAMPLE + 1]:
        # Only the longest shared ending counts, so that the rule is as short as it can be.
        for cut in [cut for cut in _tails(path) if path[cut:] in heads][:1]:
            votes.update((path[:cut], head) for head in heads[path[cut:]][:_SAMPLE])
    return votes.most_common(1)[0][0] if votes else None
