"""Finding where trouble began in a store's records: NaN, Inf, lasting rises and dead leaves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...core._analysis import name_heuristics as roles
from ...core._analysis.check import Finding, count_phrase
from ...core._analysis.nonfinite import troubling
from ...core._arrays.spec import Array
from ...core._runtime.text import format_number
from ...core._state.selector import Selector
from .._native.record_file import is_whole
from .records import Records

_WINDOW, _FEWEST = 10, 3
"""The most and the fewest preceding records with which a norm is compared."""

_JUMP, _GRADIENT_JUMP = 10, 100
"""The factor by which a norm must exceed that window's maximum. Healthy gradients swing more."""

_RISE, _GRADIENT_RISE = 4, 20
"""The factor by which it must exceed the window's median, if NaN or Inf follows soon."""

_FORWARD, _BACKWARD, _UPDATE, _WEIGHTS = range(4)
_STAGES = {
    "activations": _FORWARD,
    "intermediates": _FORWARD,
    "grads": _BACKWARD,
    "gradients": _BACKWARD,
    "updates": _UPDATE,
}


def _stage(path: str) -> int:
    """The stage of a training step that computes this leaf."""
    return _STAGES.get(path.partition("/")[0], _WEIGHTS)


class ScaleSeries(NamedTuple):
    """The scale of each float array at each step.

    Attributes:
        scales: By step and path, the root mean square; NaN where there is none.
        broken: The first NaN or Inf of each path that has one.
    """

    steps: list[int]
    paths: list[str]
    scales: Array
    broken: list[Finding]


def _series(records: Records, selector: Selector) -> ScaleSeries:
    steps, columns = {step: i for i, step in enumerate(records.with_statistics)}, dict[str, int]()
    places: dict[int, tuple[Array, Array]] = {}
    found, broken = [], dict[int, dict[str, Finding]]()
    for step, names, rows, table in records.sheets(selector):
        if id(names) not in places:
            at = [columns.setdefault(names.paths[i], len(columns)) for i in rows]
            whole = [is_whole(names.dtypes[i]) for i in rows]
            places[id(names)] = np.array(at, np.intp), np.array(whole, bool)
        own, is_count = places[id(names)]
        is_broken = (table["nan"] > 0) | (table["inf"] > 0)
        scale = table["l2"] / np.sqrt(np.maximum(table["size"], 1))
        scale[is_broken | is_count | (table["size"] < 2)] = np.nan
        found.append((steps[step], own, scale.astype(np.float64), np.flatnonzero(is_broken)))
        # A later file of the step replaces what an earlier one said of its paths.
        now = broken.setdefault(step, {})
        if now:
            for i in rows:
                now.pop(names.paths[i], None)
        for i in found[-1][3].tolist():
            path, (size, nan, inf) = names.paths[rows[i]], table[i].tolist()[:3]
            nan, inf = troubling(path, nan, inf, scalar=size == 1)
            if nan or inf:
                text = count_phrase(nan or inf, size, "NaN" if nan else "infinite")
                now[path] = Finding(path, "nan" if nan else "inf", text, step)
    scales = np.full((len(steps), len(columns)), np.nan)
    for row, own, scale, _ in found:
        scales[row, own] = scale
    firsts: dict[str, Finding] = {}
    for now in broken.values():
        for path in in_order_of_computation(list(now)):
            firsts.setdefault(path, now[path])
    return ScaleSeries(list(steps), list(columns), scales, list(firsts.values()))


def in_order_of_computation(paths: list[str]) -> list[str]:
    """Sort paths by stage, with gradients in reverse, as the backward pass meets the layers."""
    place = {path: -i if _stage(path) == _BACKWARD else i for i, path in enumerate(paths)}
    return sorted(paths, key=lambda path: (_stage(path), place[path]))


def first_in_records(records: Records, selector: Selector) -> tuple[int, list[str]] | None:
    """The first recorded step with NaN or Inf, and the paths that hold them."""
    broken = _series(records, selector).broken
    if not broken or (step := broken[0].step) is None:
        return None
    return step, [x.path for x in broken if x.step == step]


def _rise(path: str, scales: Array, ends_in_nan: bool) -> tuple[int, int] | None:
    """The indices just before and after the start of a lasting rise in `scales`, if any."""
    is_gradient = _stage(path) == _BACKWARD
    if len(scales) <= _FEWEST:
        return None
    windows = sliding_window_view(np.pad(scales, (_WINDOW, 0), constant_values=np.nan), _WINDOW)
    before, lasting = windows[_FEWEST:-1], np.minimum.accumulate(scales[::-1])[::-1][_FEWEST:]
    # What starts at zero grows by any factor while it is near there.
    floor = 1 if _stage(path) == _WEIGHTS and (roles.is_bias(path) or scales[0] < 1e-3) else 0
    highest = np.fmax.reduce(before, 1)
    factor = _GRADIENT_JUMP if is_gradient else _JUMP
    starts = np.flatnonzero((lasting > factor * highest) & (highest > 0) & (lasting > floor))[:1]
    found = starts.tolist()
    if ends_in_nan:
        skipped = max(len(before) - 3 * _WINDOW, 0)
        usual, factor = np.nanmedian(before[skipped:], 1), _GRADIENT_RISE if is_gradient else _RISE
        high = (lasting[skipped:] > factor * usual) & (usual > 0) & (lasting[skipped:] > floor)
        if high[-1]:  # a rise that has levelled off since is more likely to be learning
            found.append(skipped + max(np.flatnonzero(~high), default=-1) + 1)
    rises = [(max(x + _FEWEST - _WINDOW, 0), x + _FEWEST) for x in found]
    if _stage(path) == _WEIGHTS:
        # Steady compound growth shows in no window. A healthy weight grows ever more slowly.
        halves = np.arange(_FEWEST, len(scales)) // 2
        earlier = np.maximum.accumulate(scales)[halves]
        grown = np.flatnonzero((lasting > _JUMP * earlier) & (earlier > 0) & (lasting > floor))
        rises += [(int(halves[x]), int(x) + _FEWEST) for x in grown[:1]]
    if not rises:
        return None
    since, start = min(rises, key=lambda rise: rise[1])
    return since + int(np.argmin(scales[since:start])), start


def _trends(found: ScaleSeries) -> Iterator[Finding]:
    """The findings for lasting rises, and for leaves that have stayed at zero."""
    steps = np.array(found.steps)
    nan_step = found.broken[0].step if found.broken else None
    until = len(steps) if nan_step is None else int(np.searchsorted(steps, nan_step))
    for path, column in zip(found.paths, found.scales[:until].T, strict=True):
        at = np.flatnonzero(np.isfinite(column))
        own, scales = steps[at].tolist(), column[at]
        # The learning rate sets the size of an update, and a buffer may have any size.
        if _stage(path) == _UPDATE or roles.is_buffer(path) or path.startswith("buffers/"):
            continue
        if _stage(path) == _WEIGHTS and roles.optimizer_slot(path, ()):
            continue
        if rise := _rise(path, scales, nan_step is not None):
            low, high = (f"{format_number(scales[i])} at step {own[i]}" for i in rise)
            text = f"its root mean square rose from {low} to {high}, and stayed up"
            yield Finding(path, "norm_jump", text, own[rise[1]])
        zeros = len(scales) - 1 - max(np.flatnonzero(scales), default=-1)
        if _stage(path) < _UPDATE and zeros >= _FEWEST and not roles.is_expert(path):
            text = f"it has been zero in the {zeros:,} records from step {own[-zeros]}"
            yield Finding(path, "all_zero", text, own[-zeros])


def findings_in_series(found: ScaleSeries) -> list[Finding]:
    """The findings, ordered so that within a step causes come before their effects."""
    order = {path: i for i, path in enumerate(in_order_of_computation(found.paths))}
    # A weight that has grown since the last record is the cause of what this step computed.
    slow = sorted(_trends(found), key=lambda x: (_stage(x.path) != _WEIGHTS, order[x.path]))
    return slow + found.broken


def findings_in_records(records: Records, selector: Selector) -> tuple[list[Finding], list[str]]:
    """The findings, and the paths that were checked."""
    return findings_in_series(found := _series(records, selector)), found.paths
