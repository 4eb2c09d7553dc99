"""Which steps are the best, and the options that say how many a store keeps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .._errors import UsageError
from .arguments import Best, whole_number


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
