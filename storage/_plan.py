"""What a restore would do, and how that is put to people."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from ..core._paths import printable

_SHOWN = 50
_SAMPLE = 200


@dataclass(repr=False)
class Plan:
    """What `restore` would do, as lists of paths.

    Attributes:
        loaded: Taken from the checkpoint.
        missing: In the template only.
        unexpected: In the checkpoint only.
        mismatched: In both, with shapes, dtypes or types that do not fit.
    """

    __module__ = "pytree_nb"

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._reasons: dict[str, str] = {}
        self._rename: dict[str, str] = {}

    def _problems(self, attribute: str = "") -> str:
        """Every problem, on lines of their own."""
        lines = []
        for name, meaning in (
            ("missing", "missing from the checkpoint"),
            ("unexpected", "unexpected: not in the template"),
            ("mismatched", "mismatched"),
        ):
            paths: list[str] = getattr(self, name)
            lines += [f"  {len(paths):,} {meaning}:"] * bool(paths)
            for path in paths[:_SHOWN]:
                reason = self._reasons.get(path)
                lines.append(f"    {path or '(root)'}{f': {printable(reason)}' if reason else ''}")
            if len(paths) > _SHOWN:
                lines.append(f"    and {len(paths) - _SHOWN:,} more, in {attribute}.{name}")
        if self._rename:
            lines.append(f"They would match with rename={self._rename!r}.")
        return "".join(f"\n{line}" for line in lines)

    def __repr__(self) -> str:
        count = len(self.loaded)
        problems = self._problems() or " Nothing is missing, unexpected or mismatched."
        return f"{count:,} {'leaf' if count == 1 else 'leaves'} would be loaded.{problems}"


def _tails(path: str) -> list[int]:
    return [0, *(cut.end() for cut in re.finditer(r"[/.]", path))]


def _renamed(path: str, old: str, new: str) -> str | None:
    return new + path[len(old) :] if path.startswith(old) else None


def suggest_rename(unexpected: list[str], missing: list[str]) -> dict[str, str]:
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
