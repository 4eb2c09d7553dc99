"""What a restore would do, and the text that describes it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core._arrays.dispatch import is_array
from ...core._arrays.lazy import is_deferred
from ...core._remedies import InPython, Message
from ...core._rules.path_pattern import PathPattern
from ...core._runtime.text import format_path, natural_key, plural, printable
from ...core._state.align import variable_paths
from ...core._state.flat import Flat
from ...core._state.nameless import described
from ...core._tree.path_text import unquoted

_SHOWN = 50
_WIDEST_COLUMN = 64
_NUMBER = re.compile(r"([0-9]+)")
_FIELD_NAMES = "ijklmn"
_LONGEST_LIST = 200
"""The most characters of a pattern that lists its numbers. Past that, it takes any number."""


@dataclass(repr=False)
class Plan:
    """What `restore` would do, as lists of paths. Its text groups them by pattern.

    Attributes:
        loaded: Taken from the checkpoint.
        missing: In the template only.
        unexpected: In the checkpoint only.
        mismatched: In both, with shapes, dtypes or types that do not fit.
        resized: Those of `loaded` that have another shape in the checkpoint, under `resize=True`.
    """

    __module__ = "pytree_nb"

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._reasons: dict[str, str] = {}
        self._hint, self._hint_suffices, self._refused = "", False, False
        self._warnings: list[str] = []
        self._objections: list[str] = []  # reasons to refuse that are in none of the lists
        self._offered: set[str] = set()  # problems that a module's own loading code may solve
        self._forms: dict[str, str] = {}
        self._saved_names: Mapping[str, str] = {}
        self._own_names: Mapping[str, str] = {}

    @property
    def _has_problems(self) -> bool:
        return bool(self.missing or self.unexpected or self.mismatched)

    @property
    def _has_certain_problems(self) -> bool:
        """Whether there is a problem that no module's loading code could resolve."""
        return not self._offered.issuperset([*self.missing, *self.unexpected, *self.mismatched])

    def _settle(self, offered: Iterable[str], accepted: Iterable[str]) -> None:
        """Drop the problems that a module's loading code has resolved."""
        self._offered.difference_update(offered)
        solved = set(accepted)
        for paths in (self.missing, self.unexpected, self.mismatched):
            paths[:] = [path for path in paths if path not in solved]

    def _describe(self, saved: Flat, like: Flat, untouched: Collection[str] | None) -> None:
        """Keep what the text needs of both trees, so that a plan holds no array.

        Args:
            untouched: If rules made `saved`, the paths before that.
        """
        if not (self._has_problems or self.resized):
            return
        self._saved_names, self._own_names = _rule_names(saved), _rule_names(like)
        for flat, paths in ((like, self.missing), (saved, self.unexpected)):
            self._forms |= {p: _form(flat.by_path[p]) for p in paths if p in flat.by_path}
        if untouched is not None:
            for path in self.unexpected:
                if path in self._forms and path not in untouched:
                    self._reasons[path] = "a rule gave it this path"

    def _listed(self, name: str, meaning: str, attribute: str) -> list[str]:
        """One of the lists: a heading, and a line for each pattern."""
        paths: list[str] = getattr(self, name)
        names = self._saved_names if name == "unexpected" else self._own_names

        def details(path: str) -> tuple[str, str]:
            return self._forms.get(path, ""), self._reasons.get(path, "")

        named = ((path, names.get(path, path), details(path)) for path in paths)
        shown = list(itertools.islice(_groups(named, names.values()), _SHOWN))
        heads = [
            printable(format_path(pattern)) + (f" ×{len(members):,}" if len(members) > 1 else "")
            for pattern, members in shown
        ]
        width = max((len(head) for head in heads if len(head) <= _WIDEST_COLUMN), default=0)
        lines: list[str] = [f"  {len(paths):,} {meaning}:"] if paths else []
        for head, group in zip(heads, shown, strict=True):
            form, reason = details(group.paths[0])
            start = f"    {head:{width}}  {printable(form)}" if form else f"    {head}"
            lines.append(Message.joined(": ", [start, Message(reason).edited(printable)]))
        if more := len(paths) - sum(len(group.paths) for group in shown):
            lines.append(Message(f"    and {more:,} more", InPython(f", in {attribute}.{name}")))
        return lines

    def _problems(self, attribute: str = "") -> Message:
        """Every problem, on lines of their own."""
        return _on_new_lines(
            [
                *self._listed("missing", "missing from the checkpoint", attribute),
                *self._listed("unexpected", "unexpected: not in the template", attribute),
                *self._listed("mismatched", "mismatched", attribute),
                *(Message(text).edited(printable) for text in self._objections),
                self._hint,
            ]
        )

    def _message(self) -> Message:
        count = len(self.loaded)
        head = f"{plural(count, 'leaf', 'leaves')} would be loaded."
        remarks: list[str] = [Message(doubt).edited(printable) for doubt in self._warnings]
        if self._refused:
            head = f"The restore would fail. {plural(count, 'leaf fits', 'leaves fit')}."
        elif self._offered:
            remarks.append(
                f"The module has loading code of its own, which may accept "
                f"{len(self._offered):,} of these. Only a restore can tell."
            )
        problems = self._problems()
        sound = "" if problems else " Nothing is missing, unexpected or mismatched."
        resized = _on_new_lines(self._listed("resized", "resized", ""))
        return Message(head, sound, resized, problems, _on_new_lines(remarks))

    def __repr__(self) -> str:
        return str(self._message())


def _rule_names(flat: Flat) -> dict[str, str]:
    """The name by which a rule refers to each leaf, by path."""
    variables = variable_paths(flat.root)
    return {path: unquoted(variables.get(path, path)) for path in flat.paths}


def _form(leaf: object) -> str:
    if is_deferred(leaf):
        return "not computed yet"
    return described(leaf) if is_array(leaf) else type(leaf).__name__


def _on_new_lines(lines: Iterable[str]) -> Message:
    return Message(*(Message("\n", line) for line in lines if line))


class _PathGroup(NamedTuple):
    """A pattern, and the paths for which it stands."""

    pattern: str
    paths: list[str]


class _Member(NamedTuple):
    """A path, and its name split into alternating text and numbers."""

    path: str
    pieces: list[str]


def _groups(
    named: Iterable[tuple[str, str, Hashable]], others: Collection[str]
) -> Iterator[_PathGroup]:
    """Group the paths that differ only in their numbers, under a pattern that a rule can use.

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


def _exact_groups(members: list[_Member], others: Collection[str]) -> Iterator[_PathGroup]:
    """Split the members until each group has a pattern that matches no other leaf."""
    columns = [set(column) for column in zip(*(x.pieces for x in members), strict=True)]
    varying = [n for n, values in enumerate(columns) if len(values) > 1]
    own, first = {"".join(x.pieces) for x in members}, members[0].pieces

    def pattern(listed: Sequence[int]) -> str:
        pieces = [re.sub(r"[{}\\]", r"\g<0>\g<0>", piece) for piece in first]
        for n, name in zip(varying, _FIELD_NAMES, strict=False):
            values = ":" + ",".join(sorted(columns[n], key=natural_key)) if n in listed else ""
            pieces[n] = f"{{{name}{values}}}"
        return "".join(pieces)

    def is_exact(text: str) -> bool:
        parsed = PathPattern(text)
        matches = parsed.matcher(parsed.fields).greedy.fullmatch
        return all(name in own for name in others if matches(name))

    if len(varying) <= len(_FIELD_NAMES):
        for listed in ([], *([n] for n in reversed(varying)), varying):
            text = pattern(listed)
            if not varying or is_exact(text):
                short = text if len(text) <= _LONGEST_LIST else pattern([])
                yield _PathGroup(short, [x.path for x in members])
                return
    parts: dict[str, list[_Member]] = {}
    fewest = min(varying, key=lambda n: len(columns[n]))
    for member in members:
        parts.setdefault(member.pieces[fewest], []).append(member)
    for part in parts.values():
        yield from _exact_groups(part, others)
