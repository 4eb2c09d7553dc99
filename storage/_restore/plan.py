"""What a restore would do, and how that is put to people."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...core._remedies import InPython, Message
from ...core._runtime.text import plural, printable

_SHOWN = 50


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
        self._hint, self._solved, self._refused = "", False, False
        self._doubts: list[str] = []
        self._offered: set[str] = set()  # problems that a module's own loading code may solve

    @property
    def _troubled(self) -> bool:
        return bool(self.missing or self.unexpected or self.mismatched)

    @property
    def _surely_troubled(self) -> bool:
        return not self._offered.issuperset([*self.missing, *self.unexpected, *self.mismatched])

    def _settle(self, offered: Iterable[str], accepted: Iterable[str]) -> None:
        """Take note of what a module has made of the problems that were left to it."""
        self._offered.difference_update(offered)
        solved = set(accepted)
        for paths in (self.missing, self.unexpected, self.mismatched):
            paths[:] = [path for path in paths if path not in solved]

    def _problems(self, attribute: str = "") -> Message:
        """Every problem, on lines of their own."""
        lines: list[str] = []
        for name, meaning in (
            ("missing", "missing from the checkpoint"),
            ("unexpected", "unexpected: not in the template"),
            ("mismatched", "mismatched"),
        ):
            paths: list[str] = getattr(self, name)
            lines += [f"  {len(paths):,} {meaning}:"] * bool(paths)
            for path in paths[:_SHOWN]:
                reason = Message(self._reasons.get(path, "")).edited(printable)
                lines.append(Message.joined(": ", [f"    {path or '(root)'}", reason]))
            if len(paths) > _SHOWN:
                listed = InPython(f", in {attribute}.{name}")
                lines.append(Message(f"    and {len(paths) - _SHOWN:,} more", listed))
        return _below([*lines, self._hint])

    def _message(self) -> Message:
        count = len(self.loaded)
        head = f"{plural(count, 'leaf', 'leaves')} would be loaded."
        remarks: list[str] = [Message(doubt).edited(printable) for doubt in self._doubts]
        if self._refused:
            head = f"The restore would fail. {plural(count, 'leaf fits', 'leaves fit')}."
        elif self._offered:
            remarks.append(
                f"The module has loading code of its own, which may accept "
                f"{len(self._offered):,} of these. Only a restore can tell."
            )
        problems = self._problems() or " Nothing is missing, unexpected or mismatched."
        return Message(head, problems, _below(remarks))

    def __repr__(self) -> str:
        return str(self._message())


def _below(lines: Iterable[str]) -> Message:
    return Message(*(Message("\n", line) for line in lines if line))
