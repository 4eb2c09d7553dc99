"""The values that a run has logged, as a curve for each name."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...core._analysis.curves import Curve
from ...core._runtime.text import listing
from .._errors import UsageError


class Unread(NamedTuple):
    """Why a part of a log cannot be read. `step` is the step that it belongs to, if any."""

    reason: str
    step: int | None = None


@dataclass(frozen=True)
class Logged:
    """Curves by name.

    Attributes:
        unread: The damage that may hide values.
        notes: What else a reader should know, such as that a library is missing.
    """

    curves: Mapping[str, Curve] = field(default_factory=dict)
    unread: Sequence[Unread] = ()
    notes: Sequence[str] = ()

    @staticmethod
    def of(rows: Iterable[tuple[int, Mapping[str, float]]]) -> Logged:
        """The curves of some steps' values. Of two values for a step, the later counts."""
        columns: dict[str, list[float]] = defaultdict(list)
        for step, values in rows:
            for name, value in values.items():
                columns[name] += step, value
        steps = {name: np.array(x[::2], np.int64) for name, x in columns.items()}
        return Logged({name: Curve.of(steps[name], x[1::2]) for name, x in columns.items()})

    def __or__(self, later: Logged) -> Logged:
        """The values of both. Where they overlap, those of `later` count."""
        curves = dict(self.curves)
        for name, curve in later.curves.items():
            curves[name] = Curve.joined([curves[name], curve]) if name in curves else curve
        return Logged(curves, [*self.unread, *later.unread], [*self.notes, *later.notes])

    def with_curves(self, curves: Mapping[str, Curve]) -> Logged:
        return replace(self, curves={name: curve for name, curve in curves.items() if curve})

    @property
    def caveats(self) -> list[str]:
        """The lines to show beside its curves."""
        return [*self.notes, *(x.reason for x in self.unread)]

    def at(self, step: int) -> dict[str, float]:
        values = ((name, curve.at(step)) for name, curve in self.curves.items())
        return {name: value for name, value in values if value is not None}

    def apart(self, names: Iterable[str], reason: str) -> Logged:
        """The same, with a prefix on the curves whose steps are not those of the checkpoints."""
        if not (moved := set(names)):
            return self
        curves = {f"logger/{k}" if k in moved else k: x for k, x in self.curves.items()}
        note = f"The metrics under logger/ go by the logger's own steps, since {reason}."
        return replace(self, curves=curves, notes=[*self.notes, note])


def metric_named(pattern: str, names: Iterable[str], run: object) -> str | None:
    """The one of a run's metrics that `pattern` is or matches. Tools differ in their names.

    In `a|b`, the first part that matches counts.
    """
    if pattern in (known := list(names)):
        return pattern
    for part in pattern.split("|"):
        if len(found := [x for x in known if fnmatch.fnmatchcase(x, part)]) > 1:
            raise UsageError(f"{part!r} matches several metrics of {run}: {listing(found)}.")
        if found:
            return found[0]
    return None


def losses_first(names: Iterable[str]) -> list[str]:
    """Metrics in the order to show them, since a narrow view has room for only the first few."""
    return sorted(names, key=lambda name: (not name.endswith("loss"), name == "epoch"))
