"""The faults of training that raise nothing, and the usual cause of each."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping

from .._tree.path_text import dotted
from . import name_heuristics as roles
from .check import CAUSE, Fault
from .repeated_layers import folded

CAUSES = {
    "not_optimized": "the layer was added, replaced or unfrozen after the optimizer was made, or "
    "is kept in a plain list",
    "no_gradient": "its output is unused or detached, or zero_grad() comes between backward() and "
    "step()",
    "not_updated": "the learning rate is zero, as when a schedule is never stepped or has run out",
    "rounded_away": "the weights are in 16 bits, and the optimizer has no float32 copy of them",
    "not_zeroed": "zero_grad() is missing from the loop",
    "eval_mode": "model.train() is missing after a validation",
    "frozen_drifts": "requires_grad was turned off, but the layer was not put in eval()",
    "dead_units": "too high a learning rate or a bad initialization has pushed a ReLU's inputs "
    "below zero",
    "same_input": "the loop does not fetch a new batch, or restarts its loader at each step",
    "steps_skipped": "the forward pass overflows in float16",
    "clipped_scaled": "scaler.unscale_(optimizer) is missing before the clipping",
    "optimizer_reset": "the optimizer is made anew in the loop, or its state was not loaded on "
    "resuming",
    "replicas_differ": "the model is called past its DistributedDataParallel, or one process "
    "changes the weights by itself",
    "nan": "a step overflowed in float16, and the scaler protects only the weights",
}

_COLLECTION = re.compile(r"\b(?:params|batch_stats)\.")
"""Flax keeps a layer's parameters and its statistics in separate trees."""


def fault(
    kind: str, paths: Collection[str], among: Iterable[str], seen: str, step: int, cause: str = ""
) -> Fault:
    """The finding for what was `seen` of some paths, out of those of their model."""
    path = folded(paths, among) if paths else ""
    return Fault(path, kind, f"{seen}{CAUSE}{cause or CAUSES[kind]}.", step, tuple(paths))


def is_mostly_dead(dead: int, units: int) -> bool:
    """Whether more units are dead than chance explains. Half can be, deep in a sound network."""
    return dead >= units * min(max(0.75, 0.5 + 1.25 / math.sqrt(units)), 1)


def is_narrow(dtype: str) -> bool:
    """Whether a dtype is a float of fewer than 32 bits."""
    return "float16" in dtype or "float8" in dtype


def drifting_statistics(has_changed: Mapping[str, bool]) -> list[str]:
    """The running statistics that have changed, in layers whose own parameters have not."""
    layers: dict[str, dict[str, str]] = {}
    for path in has_changed:
        layer = _COLLECTION.sub("", dotted(path).removesuffix(".value")).rpartition(".")[0]
        layers.setdefault(layer, {})[roles.name(path)] = path
    found: list[str] = []
    for own in layers.values():
        parameters = [own[name] for name in ("weight", "scale", "bias") if name in own]
        if parameters and not any(has_changed[path] for path in parameters):
            statistics = (
                own[x] for x in ("running_mean", "running_var", "mean", "var") if x in own
            )
            found += (path for path in statistics if has_changed[path])
    return found
