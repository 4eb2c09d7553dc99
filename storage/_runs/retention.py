"""Which steps are the best, and which a store keeps."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import CheckpointError, UsageError
from .._native.layouts import manifest_at
from .._native.manifest import About, parse_about, parsing
from .._native.store_files import MAX_STEP
from .._places.protocol import Place

Best = tuple[str, str]


@dataclass(frozen=True)
class StepSummary:
    """One line of a store's log. `error` says why a step cannot be read."""

    step: int
    time: float | None
    metrics: dict[str, float]
    tags: list[str]
    best: bool
    nbytes: int | None
    new_bytes: int | None
    nonfinite: int | None
    error: str | None


def read_about(target: Place) -> About | str | None:
    """The start of a step's manifest, or why it cannot be read, or None if it is gone."""
    for _ in range(3):  # a swap by two renames may pass between any two calls
        place = target.readable()
        try:
            kind = place.kind()
            text = manifest_at(place, kind)[1] if kind else None
            if text is not None:
                with parsing(place):
                    return parse_about(text, place)
        except FileNotFoundError:
            continue
        except (CheckpointError, OSError) as error:
            return str(error)
    return f"{target} is not a checkpoint of pytree-nb." if target.kind() else None


def ranked(abouts: Mapping[int, About | str], best: Best | None) -> list[int]:
    """The steps that have the metric, best first. Of equal ones, the earlier wins."""
    if best is None:
        return []
    name, sign = best[0], 1 if best[1] == "min" else -1
    scores = {step: x.metrics.get(name) for step, x in abouts.items() if isinstance(x, About)}
    order = sorted((sign * x, step) for step, x in scores.items() if x is not None and x == x)
    return [step for _, step in order]


@dataclass(frozen=True)
class Retention:
    keep_last: int | None
    keep_every: int | None
    keep_best: int | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and whole_number(value, name) < 1:
                raise UsageError(f"{name} must be at least 1, or None to keep every step.")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def kept(self, steps: list[int], ranking: list[int]) -> set[int]:
        every = [step for step in steps if self.keep_every and step % self.keep_every == 0]
        return {*steps[-(self.keep_last or 1) :], *every, *ranking[: self.keep_best or 1]}


def whole_number(value: Any, name: str) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        plain = isinstance(value, int | float | str | None)  # the rest may be a whole model
        got = repr(value) if plain else f"a {type(value).__name__}"
        raise UsageError(f"{name} must be a whole number; got {got}.") from None
    if not 0 <= number <= MAX_STEP:
        raise UsageError(f"{name} must be from 0 to {MAX_STEP:,}.")
    return number


def checked_best(best: Any) -> Best | None:
    match best:
        case None:
            return None
        case [str(name), "min" | "max" as mode] if len(name) <= 1000:
            return name, mode
    raise UsageError(
        f"best= is a metric's name and 'min' or 'max', as ('loss', 'min'); got {best!r}."
    )


def checked_metrics(metrics: Any) -> dict[str, float]:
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
