"""What a restore would do, and how that is put to people."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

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
        lines += [self._hint] * bool(self._hint)
        return "".join(f"\n{line}" for line in lines)

    def __repr__(self) -> str:
        count = len(self.loaded)
        problems = self._problems() or " Nothing is missing, unexpected or mismatched."
        problems += "".join(f"\n{printable(doubt)}" for doubt in self._doubts)
        if self._offered and not self._refused:
            problems += (
                f"\nThe module has loading code of its own, which may accept "
                f"{len(self._offered):,} of these. Only a restore can tell."
            )
        if self._refused:
            return f"The restore would fail. {plural(count, 'leaf fits', 'leaves fit')}.{problems}"
        return f"{plural(count, 'leaf', 'leaves')} would be loaded.{problems}"
