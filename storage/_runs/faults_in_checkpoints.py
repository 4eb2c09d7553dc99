"""The faults of training that show in a run's checkpoints alone."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ...core._analysis import name_heuristics as roles
from ...core._analysis.check import Fault
from ...core._analysis.faults import drifting_statistics, fault, is_narrow
from ...core._analysis.oddities import is_matrix
from ...core._analysis.stats import LeafStats
from ...core._arrays.grid import Shape
from ...core._tree.path_text import heads

_FEWEST_STILL = 3
"""The steps in which no weight may change for that to be a fault. A schedule may end at zero."""

Moments = Counter[tuple[Shape, bool]]
"""The parameters for which an optimizer has a state, by their shape and whether that is narrow.

A state in float32 for weights in 16 bits means that the optimizer trains a float32 copy of them.
"""


class SavedLeaf(NamedTuple):
    """A leaf of the last step, and whether it has changed since the first."""

    stats: LeafStats
    has_changed: bool


def _key(leaf: LeafStats) -> tuple[Shape, bool]:
    return leaf.shape, is_narrow(leaf.dtype)


def count_moments(arrays: Mapping[str, tuple[Shape, bool]]) -> Moments:
    """Count the arrays of an optimizer's state, by path. Adam has two for each parameter."""
    slots: dict[str | None, Moments] = {}
    for path, key in arrays.items():
        slots.setdefault(roles.optimizer_slot(path, arrays), Counter())[key] += 1
    found: Moments = Counter()
    for slot, counts in slots.items():
        if slot not in (None, "optimizer"):
            found |= counts
    return found


def _is_among_moving(path: str, matrices: Mapping[str, list[bool]]) -> bool:
    """Whether all the matrices have changed in the smallest part around a leaf that has some."""
    return all(next((matrices[x] for x in reversed(["", *heads(path)]) if x in matrices), [False]))


def _unmoved(weights: Mapping[str, SavedLeaf], moments: Moments) -> list[str]:
    """The weights that never changed, though they were trained. A frozen one has no moments."""
    still = {k: x.stats for k, x in weights.items() if not x.has_changed and not roles.is_expert(k)}
    counts = Counter(_key(x.stats) for x in weights.values())
    moving = Counter(_key(x.stats) for x in weights.values() if x.has_changed)
    matrices: dict[str, list[bool]] = {}
    for path, x in weights.items():
        for head in ["", *heads(path)] if is_matrix(x.stats.shape) else ():
            matrices.setdefault(head, []).append(x.has_changed)

    def is_trained(path: str, leaf: LeafStats) -> bool:
        key = _key(leaf)
        if moments and not moving[key] < moments[key] < counts[key]:
            return moments[key] >= counts[key]
        is_norm = roles.is_scale(path) and not is_matrix(leaf.shape)
        return is_norm and _is_among_moving(path, matrices)

    return [path for path, leaf in still.items() if is_trained(path, leaf)]


def faults_in_checkpoints(
    leaves: Mapping[str, SavedLeaf], steps: list[int], beside: Callable[[], Moments]
) -> Iterator[Fault]:
    """`leaves` are those that all the `steps` have. `beside` counts in an optimizer's own file."""
    if len(steps) < 2:
        return
    floats = {k: x for k, x in leaves.items() if "float" in x.stats.dtype}
    own = {k: x for k, x in floats.items() if not roles.optimizer_slot(k, leaves)}
    span = f"in the {len(steps):,} checkpoints from step {steps[0]:,} to step {steps[-1]:,}"
    if names := drifting_statistics({path: x.has_changed for path, x in own.items()}):
        seen = f"it changed, and its layer's weights did not, {span}"
        yield fault("frozen_drifts", names, own, seen, steps[0])
    weights = {k: x for k, x in own.items() if roles.is_parameter(k) or roles.name(k) == "scale"}
    is_stopped = len(steps) >= _FEWEST_STILL and not any(x.has_changed for x in weights.values())
    if is_stopped or any(is_narrow(x.stats.dtype) and not x.has_changed for x in weights.values()):
        moving = {k: _key(x.stats) for k, x in floats.items() if k not in own and x.has_changed}
        names = _unmoved(weights, count_moments(moving) or beside())
        if names := [x for x in names if is_stopped or is_narrow(weights[x].stats.dtype)]:
            kind = "not_updated" if is_stopped else "rounded_away"
            seen = f"in {weights[names[0]].stats.dtype}, it is the same {span}"
            yield fault(kind, names, weights, seen, steps[0])


def optimizer_count(found: Mapping[str, LeafStats]) -> float | None:
    """The highest of the counts of steps that a checkpoint's optimizers keep."""
    counters = (k for k, x in found.items() if x.size == 1 and roles.name(k) in ("step", "count"))
    return max((found[k].max or 0 for k in counters if roles.optimizer_slot(k, ())), default=None)


def resets(counts: Mapping[int, float | None]) -> Iterator[Fault]:
    """The first step at which the optimizer has counted fewer steps than at the one before."""
    known = [(step, count) for step, count in counts.items() if count is not None]
    for (_, before), (step, now) in itertools.pairwise(known):
        if now < before:
            seen = f"the optimizer's count of steps fell from {before:,.0f} to {now:,.0f}"
            yield fault("optimizer_reset", (), (), seen, step)
            return
