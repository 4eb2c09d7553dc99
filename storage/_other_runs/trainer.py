"""The output folder of Hugging Face's Trainer: a folder `checkpoint-N` for each step."""

from __future__ import annotations

import functools
import itertools
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ...core._runtime.threads import run_all
from .._errors import CheckpointError, CorruptCheckpointError, Damage, Refusal
from .._foreign.detect import folder_format
from .._foreign.files import read_json
from .._places.file_range import FileRange
from .._places.protocol import Readable, Version
from .steps import (
    NUMBER,
    Kind,
    Listing,
    Step,
    Unlisted,
    add_step,
    checkpoints_in,
    inside,
    last_name,
    numbers_in,
    of_several_runs,
)

_FOLDER = re.compile(f"checkpoint-{NUMBER}")
_STATE = "trainer_state.json"  # the Trainer writes it last
_SHARDED = "pytorch_model_fsdp_0"  # where the weights are under FSDP's sharded state dict


class _State(NamedTuple):
    """What a step's own record says.

    Attributes:
        lines: A hash of each line that was logged up to it. None if the record cannot be read.
    """

    version: Version
    metrics: dict[str, float]
    best: str | None = None
    lines: array[int] | None = None


class TrainerFolder(Kind):
    title = "Trainer"

    def __init__(self, folder: Readable) -> None:
        self._folder = folder
        self._states: dict[str, _State] = {}

    @staticmethod
    def within(folder: Readable, names: list[str]) -> TrainerFolder | None:
        steps = (name for name in names if _FOLDER.fullmatch(name))
        return TrainerFolder(folder) if any(folder.has(f"{x}/{_STATE}") for x in steps) else None

    def listing(self) -> Listing:
        unlisted: list[Unlisted] = []
        return replace(self._listing(unlisted), unlisted=unlisted)

    def _listing(self, unlisted: list[Unlisted]) -> Listing:
        names = [name for name in self._folder.names() if _FOLDER.fullmatch(name)]
        tasks = (functools.partial(self._step, name, unlisted) for name in names)
        steps: dict[int, Step] = {}
        for step in filter(None, run_all(tasks, self._folder.threads or 1)):
            add_step(steps, int(step.name.rpartition("-")[2]), step)
        states = ((steps[n].name, self._states[steps[n].name]) for n in sorted(steps))
        sound = [(name, x.lines, x.best) for name, x in states if x.lines is not None]
        for (earlier, start, _), (later, lines, _) in itertools.pairwise(sound):
            if lines[: len(start)] != start:
                return of_several_runs(self._folder, steps, earlier, later)
        if not sound:
            return Listing(steps, None, f"has no {_STATE} that can be read")
        name, _, best = sound[-1]
        if name != (last := steps[max(steps)].name):  # an earlier record's best may be outdated
            return Listing(steps, None, f"names its best step in {last}/{_STATE}, which is damaged")
        return Listing(steps, best, "names no best step, since metric_for_best_model was not set")

    def _step(self, name: str, unlisted: list[Unlisted]) -> Step | None:
        number = int(name.rpartition("-")[2])
        place = inside(self._folder, name, unlisted, number)
        record = place and inside(place, _STATE, unlisted, number)
        if place is None or record is None or (file := FileRange.whole(record)) is None:
            return None
        state = self._states.get(name)
        if state is None or state.version != file.version:
            try:
                state = _state_in(file, number)
            except (CheckpointError, Damage, Refusal, ValueError, RecursionError):
                # The record is half written or spoilt. The weights before it are whole.
                state = _State(file.version, {})
            self._states[name] = state
        sharded = place.has(f"{_SHARDED}/.metadata") and folder_format(place) is None
        is_current: Callable[[], bool] = functools.partial(_is_at, file)
        weights = place.child(_SHARDED) if sharded else place
        time, beside = file.place.written_at(), functools.partial(_beside, place, state)
        return Step(weights, name, time, state.metrics, is_current=is_current, beside=beside)


def _beside(place: Readable, state: _State) -> Iterator[Readable]:
    yield from checkpoints_in(place)
    if state.lines is None:
        raise CorruptCheckpointError(f"{place.child(_STATE)} is damaged.")


def _is_at(file: FileRange) -> bool:
    return file.place.version() == file.version


def _state_in(file: FileRange, step: int) -> _State:
    state = read_json(file)
    if not isinstance(state, dict) or not isinstance(lines := state.get("log_history"), list):
        raise Damage
    metrics: dict[str, float] = {}
    for line in lines:
        if isinstance(line, dict) and line.get("step") == step:
            metrics |= numbers_in(line)
    metrics.pop("step", None)
    # Losses come first, since the browser shows the first two.
    order = sorted(metrics, key=lambda name: not name.endswith("loss"))
    best = state.get("best_model_checkpoint")
    name = last_name(best) if isinstance(best, str) else None
    hashes = array("q", (hash(repr(line)) for line in lines))
    return _State(file.version, {key: metrics[key] for key in order}, name, hashes)
