"""Which steps are the best, and which a store keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .._errors import UsageError
from .._native.manifest import About
from .arguments import Best, whole_number


def ranked(abouts: Mapping[int, About | str], best: Best | None) -> list[int]:
    """The steps that have the metric, best first. Of equal ones, the earlier wins."""
    metrics = {step: x.metrics for step, x in abouts.items() if isinstance(x, About)}
    return ranked_by(metrics, best) if best else []


def ranked_by(metrics: Mapping[int, Mapping[str, float]], best: Best) -> list[int]:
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

    def kept(self, steps: list[int], ranking: list[int], *, multiples: bool = True) -> set[int]:
        every = [x for x in steps if multiples and self.keep_every and x % self.keep_every == 0]
        return {*steps[-(self.keep_last or 1) :], *every, *ranking[: self.keep_best or 1]}


class OwnSteps:
    """The steps that one writer has saved, for a writer that must prune no others.

    They are known by their ids, since an overwrite or a rewind gives a number to another step.
    """

    def __init__(self) -> None:
        self._saved: dict[int, About] = {}

    def add(self, abouts: Mapping[int, About | str]) -> None:
        self._saved |= {step: x for step, x in abouts.items() if isinstance(x, About)}

    def confirmed(
        self,
        read: Callable[[list[int]], Mapping[int, About | str]],
        steps: list[int],
        retention: Retention,
        best: Best | None,
        tagged: set[int],
    ) -> dict[int, About | str]:
        """Its own among `steps`. Those that may go, or may cost another its place, are `read`."""
        own: dict[int, About | str] = {x: self._saved[x] for x in steps if x in self._saved}
        seen: set[int] = set()
        while True:
            safe = retention.kept(list(own), []) | tagged
            places = retention.kept(list(own), ranked(own, best), multiples=False)
            if not (unseen := ((own.keys() - safe) | places) - seen):
                return own
            now = read(sorted(unseen))
            for step in unseen:
                if getattr(now.get(step), "id", None) != self._saved[step].id:
                    del own[step]
            seen |= unseen
