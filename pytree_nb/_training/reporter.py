"""Saying each fault once, and storing it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from ..core._analysis.check import Fault, Finding
from ..core._analysis.faults import CAUSES, fault
from ..core._analysis.repeated_layers import role_of
from ..core._runtime.text import did_you_mean, printable
from ..core._state.selector import Selector, SelectorError, parts_of
from ..storage._errors import UsageError

T = TypeVar("T")


class TrainingError(RuntimeError):
    """A monitor with `on_finding="raise"` has found a fault. Its `finding` says which.

    >>> import torch, pytree_nb as pt
    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with pt.monitor(model, optimizer, "runs/unzeroed", on_finding="raise"):
    ...     for _ in range(10):
    ...         model(torch.randn(2)).sum().backward()
    ...         optimizer.step()
    Traceback (most recent call last):
    pytree_nb.TrainingError: not_zeroed at step 2, in *: ...
    """

    __module__ = "pytree_nb"

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return self.finding._sentence()


class Reporter:
    """The faults that one monitor has found.

    Attributes:
        new: Those that are yet to be said and stored.
        withdrawn: Those that were disproved, and are yet to be stored as such.
    """

    def __init__(self, ignore: str | Iterable[str], on_finding: str, names: list[str]) -> None:
        if on_finding not in ("warn", "raise"):
            raise UsageError(f'on_finding is "warn" or "raise"; got {on_finding!r}.')
        parts: list[Any] = parts_of(ignore)
        if not all(isinstance(x, str) for x in parts):
            raise UsageError("ignore takes kinds of finding and selectors, as text.")
        self.ignored_kinds = {x for x in parts if x in CAUSES}
        patterns = [x for x in parts if x not in CAUSES]
        for pattern in patterns:
            try:
                Selector(pattern).require_matches(names)
            except SelectorError as error:
                hint = did_you_mean(pattern, CAUSES) or f" {error}"
                raise UsageError(
                    f"ignore={printable(pattern)!r} is no kind of finding, and names no part of "
                    f"the model.{hint}"
                ) from None
        self._ignored = Selector(patterns) if patterns else None
        self.raises = on_finding == "raise"
        self.found: list[Fault] = []
        self.new: list[Fault] = []
        self.withdrawn: list[Fault] = []

    def has(self, kind: str) -> bool:
        return any(x.kind == kind for x in self.found)

    def wants(self, kind: str) -> bool:
        """Whether a fault of this kind would be the first, and is not ignored."""
        return kind not in self.ignored_kinds and not self.has(kind)

    def unsaid(self, kind: str, named: Mapping[str, T]) -> dict[str, T]:
        """Those of `named` that are not ignored, and whose role has had no such fault yet."""
        if kind in self.ignored_kinds:
            return {}
        said = {role_of(path) for x in self.found if x.kind == kind for path in x.paths}
        ignored = self._ignored
        return {
            name: x
            for name, x in named.items()
            if not (ignored and ignored.takes(name, x)) and not (said and role_of(name) in said)
        }

    def report(
        self, kind: str, seen: str, step: int, names: Collection[str], among: Iterable[str]
    ) -> Fault | None:
        """Add a fault of some parameters or layers, unless it is ignored or said already."""
        own = [*self.unsaid(kind, dict.fromkeys(names))]
        return self._add(fault(kind, own, among, seen, step)) if own else None

    def report_whole(self, kind: str, seen: str, step: int, cause: str = "") -> Fault | None:
        """Add a fault that belongs to no part of the model."""
        return self._add(fault(kind, (), (), seen, step, cause)) if self.wants(kind) else None

    def _add(self, found: Fault) -> Fault:
        self.found.append(found)
        self.new.append(found)
        return found

    def withdraw(self, found: Fault | None) -> None:
        """Take back a fault that later steps have disproved. Its like may be found again."""
        if found in self.found:
            self.found.remove(found)
            self.withdrawn.append(found)
