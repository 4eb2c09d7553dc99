"""A cache of what pruning needs to know of each step, so that a save need not read them all.

It may be missing, damaged or stale. So pruning rereads each step that it is about to delete, and
each step whose facts justify that.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...core._json.decode import MALFORMED
from .._errors import CheckpointError, Damage
from .._native.lineage import Lineage
from .._native.manifest import About
from .native import NativeRun

_KEY = ".pytree-index.json"
_FEW_STEPS, _MOST_BYTES = 8, 64 << 20


class StepFacts(NamedTuple):
    """Part of a manifest's `About`. The cache keeps only the metrics by which steps are ranked."""

    lineage: Lineage
    nonfinite: int | None
    metrics: dict[str, float]


class StepIndex:
    """The facts of a store's steps. The caller holds the store's lock.

    Attributes:
        facts: By step. One that cannot be read is left out.
    """

    def __init__(self, run: NativeRun, steps: list[int]) -> None:
        self._run, self._names = run, sorted({name for name, _ in run.best_rules})
        cached = self._load() if len(steps) > _FEW_STEPS else {}
        self.facts = {step: cached[step] for step in steps if step in cached}
        self._cached, self._fresh = dict(self.facts), set[int]()
        self.confirm(step for step in steps if step not in cached)

    def confirm(self, steps: Iterable[int]) -> bool:
        """Read any of these steps that has not been read yet. False if there was none."""
        unread = sorted(set(steps) - self._fresh)
        abouts = self._run.abouts(unread)
        for step in unread:
            if isinstance(about := abouts.get(step), About):
                self.facts[step] = StepFacts(about.lineage, about.nonfinite, about.metrics)
            else:
                self.facts.pop(step, None)
        self._fresh.update(unread)
        return bool(unread)

    def _load(self) -> dict[int, StepFacts]:
        with suppress(OSError, Damage, *MALFORMED):
            found = json.loads(self._run.place.read(_KEY, _MOST_BYTES))
            if found["metrics"] == self._names:
                return {
                    int(step): StepFacts(
                        Lineage.from_json(lineage),
                        None if count is None else int(count),
                        {name: float(value) for name, value in metrics.items()},
                    )
                    for step, (lineage, count, metrics) in found["steps"].items()
                }
        return {}

    def write(self, deleted: Iterable[int]) -> None:
        """Write the cache once it lacks several steps: a bucket may allow one write a second."""
        steps = self.facts.keys() - set(deleted)
        if len(steps - self._cached.keys()) <= _FEW_STEPS:
            return
        rows = {
            step: [lineage.to_json(), count, {x: metrics[x] for x in self._names if x in metrics}]
            for step, (lineage, count, metrics) in self.facts.items()
            if step in steps
        }
        with suppress(CheckpointError, OSError):
            text = json.dumps({"metrics": self._names, "steps": rows})
            self._run.place.publish(_KEY, text.encode())


def forget_index(run: NativeRun) -> None:
    """Delete the cache, under the lock, before a step is replaced or its number is freed."""
    if run.place.has(_KEY):
        run.place.remove(_KEY)
