"""The faults of training that show in records alone, such as those of a JAX program."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...core._analysis import name_heuristics as roles
from ...core._analysis.check import Fault
from ...core._analysis.faults import drifting_statistics, fault, is_mostly_dead, is_narrow
from ...core._analysis.stats import leaf_stats
from ...core._arrays.spec import Array
from ...core._state.selector import Selector
from .._native.record_file import FIGURES, is_whole
from .records import Records

T = TypeVar("T")

_FEWEST, _MOST = 3, 32
"""The fewest records that show a fault, and the most that are read, spread over the run."""

_OUTPUTS = ("activations", "intermediates")
_FLOAT32_SPACING = 2.0**-23


class _Course(NamedTuple):
    """One leaf's figures at the steps that have it."""

    dtype: str
    steps: list[int]
    figures: Array

    @property
    def is_still(self) -> bool:
        return bool((self.figures == self.figures[0]).all())

    @property
    def is_zero(self) -> bool:
        return bool((self.figures["zeros"] == self.figures["size"]).all())

    @property
    def span(self) -> str:
        return f"from step {self.steps[0]:,} to step {self.steps[-1]:,}"


def _courses(records: Records, selector: Selector) -> dict[str, _Course]:
    steps = [*records.with_statistics]
    spread = {*steps[:: len(steps) // _MOST + 1], *steps[-_FEWEST:]}
    found: dict[tuple[str, str], dict[int, Any]] = {}
    for step, names, _, table in records.whole_sheets(sorted(spread)):
        for path, dtype, row in zip(names.paths, names.dtypes, table.tolist(), strict=True):
            found.setdefault((path, dtype), {})[step] = row
    return {
        path: _Course(dtype, [*rows], np.array([*rows.values()], FIGURES))
        for (path, dtype), rows in found.items()
        if len(rows) >= _FEWEST
        and not is_whole(dtype)
        and (selector.everything or path in records.taken)
    }


def _below(courses: Mapping[str, T], *tops: str) -> dict[str, T]:
    """The leaves under any of these keys, by the rest of their paths."""
    parts = ((path.partition("/"), x) for path, x in courses.items())
    return {name: x for (top, _, name), x in parts if top in tops and name}


def _dead(
    records: Records, outputs: Mapping[str, _Course], grads: Mapping[str, _Course]
) -> dict[str, int]:
    """The layers of which most units gave zero in the last records, and since which step."""
    found = {}
    shapes = functools.cache(lambda step: _below(records.arrays(step), *_OUTPUTS))
    for name, x in outputs.items():
        last = x.figures[-_FEWEST:]
        if (2 * last["zeros"] > last["size"]).all() and len(
            shape := shapes(x.steps[-1])[name].shape
        ) > 1:
            alive = int((last["size"] - last["zeros"]).max())  # at most
            if shape[-1] and is_mostly_dead(shape[-1] - alive, shape[-1]):
                found[name] = x.steps[-_FEWEST]
    for name, x in grads.items():
        last = x.figures[-_FEWEST:]
        zeros, size = int(last["zeros"].min()), int(last["size"].max())
        # A bias has one value for each unit. If all are zero, the cause may lie in a later layer.
        if not found.keys() & outputs.keys() and roles.is_bias(name) and 0 < zeros < size:
            found |= {name: x.steps[-_FEWEST]} if is_mostly_dead(zeros, size) else {}
    for name, x in () if found else grads.items():
        # A layer's kernel has no gradient while its bias has one only if its input is all zero.
        bias = grads.get(re.sub("(kernel|weight)$", "bias", name), x).figures[-_FEWEST:]
        if not x.figures["l2"][-_FEWEST:].any() and bias["l2"].all():
            found[name] = x.steps[-_FEWEST]
    return {name: step for name, step in found.items() if not roles.is_expert(name)}


def _is_lost(update: _Course, weight: _Course) -> bool:
    """Whether updates that have stopped growing, as after a warm-up, should have shown."""
    sizes = update.figures["l2"]
    least = 0 if is_narrow(weight.dtype) else 4 * _FLOAT32_SPACING * weight.figures["l2"][0]
    return bool(least < sizes[:-1].max() and sizes[-1] <= 1.2 * sizes[:-1].max())


def _is_too_coarse(records: Records, path: str, update: _Course, weight: _Course) -> bool:
    """Whether most of a weight's values are too large for any recorded update to move."""
    largest = max(-update.figures["min"].min(), update.figures["max"].max())
    least = largest * (2**9 if weight.dtype == "bfloat16" else 2**12)
    found = leaf_stats(records.leaf(weight.steps[-1], path)) if is_narrow(weight.dtype) else None
    if not found or not (bins := found.histogram):
        return False
    spans = zip(itertools.pairwise(bins.edges), bins.counts, strict=True)
    return 2 * sum(n for (low, high), n in spans if low > least or high < -least) > found.size


def faults_in_records(records: Records, selector: Selector) -> Iterator[Fault]:
    """Call it after `records.sheets`, which tells what the selector takes."""
    courses = _courses(records, selector)
    grads, outputs = _below(courses, "grads", "gradients"), _below(courses, *_OUTPUTS)
    weights, updates = _below(courses, "weights", "params"), _below(courses, "updates")

    def of(kind: str, names: list[str], among: Mapping[str, _Course], seen: str) -> Iterator[Fault]:
        if names:
            first = among[names[0]]
            yield fault(kind, names, among, f"{seen} {first.span}", first.steps[0])

    if dead := _dead(records, outputs, grads):
        seen = f"most of its units, or all its inputs, were zero in each of {_FEWEST} records"
        yield fault("dead_units", dead, outputs | grads, seen, min(dead.values()))
    else:
        names = [k for k, x in grads.items() if x.is_zero and not roles.is_expert(k)]
        yield from of("no_gradient", names, grads, "its gradient is zero")
    pushed = [k for k, x in weights.items() if x.is_still and k in grads and not grads[k].is_zero]
    # An update of zero is how optax freezes a part. It is a fault only if all are so.
    if all(x.is_still for x in weights.values()) and all(x.is_zero for x in updates.values()):
        yield from of("not_updated", pushed, weights, "it has gradients, and is the same")
    else:
        lost = [
            k
            for k, x in weights.items()
            if k in updates
            and _is_lost(updates[k], x)
            and (x.is_still or _is_too_coarse(records, f"weights/{k}", updates[k], x))
        ]
        is_coarse = all(is_narrow(weights[k].dtype) for k in lost)
        kind = "rounded_away" if is_coarse else "not_updated"
        yield from of(kind, lost, weights, "it has updates, and most of it stays the same")
    state = weights | _below(courses, "buffers", "batch_stats")
    if names := drifting_statistics({name: not x.is_still for name, x in state.items()}):
        yield from of("frozen_drifts", names, state, "it changed, and its layer's weights did not,")
