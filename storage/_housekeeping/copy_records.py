"""Copying all of a run but its checkpoints: its records, and every value that it has logged."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from ...core._analysis.curves import Curve
from ...core._runtime.threads import run_all
from .._errors import CorruptCheckpointError
from .._native.record_file import Metrics, encode
from .._native.record_folder import RecordEntry, record_key
from .._native.store_files import MAX_STEP
from .._runs.native import NativeRun
from .._runs.verify_run import verify_record

_STEPS_IN_A_FILE = 50_000


def copy_record_files(source: NativeRun, store: NativeRun) -> tuple[int, list[str]]:
    """Copy the files that the store lacks. Gives their number, and what is wrong with any."""
    held = {x.key for x in store.files.records.entries()}
    new = [x for x in source.files.record_entries(pruned=True) if x.key not in held]
    damage: list[str] = []

    def copy(entry: RecordEntry) -> bool:
        try:
            with suppress(FileNotFoundError):  # a rewind has deleted it
                if not entry.is_mark:
                    verify_record(source.place, entry.key)
                _publish(store, entry.key, source.files.records.read(entry))
                return True
        except CorruptCheckpointError as error:
            damage.append(str(error))
        return False

    count = 0
    for marks in (True, False):  # what a mark hides must never show
        tasks = (functools.partial(copy, x) for x in new if x.is_mark == marks)
        count += sum(run_all(tasks, store.place.threads or 1))
    return count, damage


def copy_values(
    curves: Mapping[str, Curve], held: Mapping[str, Curve], steps: list[int], store: NativeRun
) -> int:
    """Record the values of `curves` that are not `held`, and give their number."""
    metrics: Metrics = {}
    for name, curve in curves.items():
        new = _not_in(curve, held[name]) if name in held else curve
        for step, value in zip(new.steps.tolist(), new.values.tolist(), strict=True):
            metrics.setdefault(step, {})[name] = value
    for batch in _batches(sorted(metrics), steps):
        key = record_key(min(max(batch[-1], 0), MAX_STEP), "metrics")
        _publish(store, key, encode({}, {step: metrics[step] for step in batch}))
    return sum(map(len, metrics.values()))


def _not_in(curve: Curve, held: Curve) -> Curve:
    places = np.minimum(np.searchsorted(held.steps, curve.steps), len(held) - 1)
    old = held[places]
    is_equal = (old.values == curve.values) | (np.isnan(old.values) & np.isnan(curve.values))
    return curve[~((old.steps == curve.steps) & is_equal)]


def _batches(logged: list[int], checkpoints: list[int]) -> Iterator[list[int]]:
    """The steps for each file. One ends at each checkpoint, since a rewind deletes whole files."""
    start = 0
    for end in [*(bisect.bisect(logged, step) for step in checkpoints), len(logged)]:
        for first in range(start, end, _STEPS_IN_A_FILE):
            yield logged[first : min(first + _STEPS_IN_A_FILE, end)]
        start = end


def _publish(store: NativeRun, key: str, data: bytes) -> None:
    store.place.publish(key, data)
    if store.place.read(key, 2 * len(data) + 1024) != data:
        store.place.remove(key)
        raise CorruptCheckpointError(f"{store.place.child(key)} did not read back as written.")
