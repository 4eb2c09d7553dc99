"""What users pass to a store, checked: step numbers, metrics, "best" and the `keep_*` options."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import SupportsIndex

from ...core._remedies import Mention, Message
from .._errors import UsageError
from .._native.store_files import MAX_STEP

Best = tuple[str, str]
"""A metric's name, and "min" or "max"."""


def whole_number(value: object, name: str) -> int:
    try:
        if isinstance(value, bool) or not isinstance(value, SupportsIndex):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        plain = isinstance(value, int | float | str | None)  # the rest may be a whole model
        got = repr(value) if plain else f"a {type(value).__name__}"
        raise UsageError(f"{name} must be a whole number; got {got}.") from None
    if not 0 <= number <= MAX_STEP:
        raise UsageError(f"{name} must be from 0 to {MAX_STEP:,}.")
    return number


def checked_best(best: object) -> Best | None:
    match best:
        case None:
            return None
        case [str(name), "min" | "max" as mode] if len(name) <= 1000:
            return name, mode
    raise UsageError(
        Message(
            Mention("best"),
            " is a metric's name and 'min' or 'max', as in ",
            Mention("best", ("loss", "min")),
            f"; got {best!r}.",
        )
    )


def checked_metrics(metrics: object) -> dict[str, float]:
    """Plain numbers, from the scalars of any library."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UsageError(f"metrics= is a dict from names to numbers; got {type(metrics).__name__}.")
    found = {}
    for name, value in (metrics or {}).items():
        number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
        if (
            not isinstance(name, str)
            or not isinstance(number, int | float)
            or (2**1023 < abs(number) < float("inf") and isinstance(number, int))
        ):
            raise UsageError(
                f"A metric is a name and one real number; got {name!r}: {type(value).__name__}. "
                "Put anything else in metadata=."
            )
        found[str(name)] = int(number) if isinstance(number, int) else float(number)
    return found


def ranked_by(metrics: Mapping[int, Mapping[str, float]], best: Best) -> list[int]:
    """The steps that have the metric, best first. Of equal ones, the earlier wins."""
    name, sign = best[0], 1 if best[1] == "min" else -1
    scores = {step: x.get(name) for step, x in metrics.items()}
    order = sorted((sign * x, step) for step, x in scores.items() if x is not None and x == x)
    return [step for _, step in order]


@dataclass(frozen=True)
class Retention:
    """A store's `keep_*` options. It is false if every step is kept."""

    keep_last: int | None
    keep_every: int | None
    keep_best: int | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and whole_number(value, name) < 1:
                raise UsageError(f"{name} must be at least 1, or None to keep every step.")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def kept(self, steps: list[int]) -> set[int]:
        """Of steps in rising order, those that are kept for their numbers alone."""
        multiples = [x for x in steps if self.keep_every and x % self.keep_every == 0]
        return {*steps[-(self.keep_last or 1) :], *multiples}
