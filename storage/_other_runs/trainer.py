"""The output folder of Hugging Face's Trainer: a folder `checkpoint-N` for each step."""

from __future__ import annotations

import functools
import itertools
import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from .._errors import CheckpointError, CorruptCheckpointError, Damage, Refusal
from .._foreign.detect import folder_format
from .._foreign.files import read_json
from .._places.file_range import FileRange
from .._places.protocol import Readable, Version, map_requests
from .steps import (
    NUMBER,
    OtherStep,
    RunKind,
    RunListing,
    UnreadableStep,
    add_step,
    checkpoints_in,
    follow_inside,
    last_name,
    mixed_listing,
    numbers_in,
)

_FOLDER = re.compile(f"checkpoint-{NUMBER}")
_STATE = "trainer_state.json"  # the Trainer writes it last
_SHARDED = "pytorch_model_fsdp_0"  # where the weights are under FSDP's sharded state dict


class _TrainerState(NamedTuple):
    """What a step's trainer_state.json says.

    Attributes:
        lines: A hash of each line logged up to this step. None if the file cannot be read.
    """

    version: Version
    metrics: dict[str, float]
    best: str | None = None
    lines: array[int] | None = None


class TrainerFolder(RunKind):
    title = "Trainer"

    def __init__(self, folder: Readable) -> None:
        self._folder = folder
        self._states: dict[str, _TrainerState] = {}

    @staticmethod
    def within(folder: Readable, names: list[str]) -> TrainerFolder | None:
        steps = (name for name in names if _FOLDER.fullmatch(name))
        return TrainerFolder(folder) if any(folder.has(f"{x}/{_STATE}") for x in steps) else None

    def listing(self) -> RunListing:
        unlisted: list[UnreadableStep] = []
        return replace(self._listing(unlisted), unlisted=unlisted)

    def _listing(self, unlisted: list[UnreadableStep]) -> RunListing:
        names = [name for name in self._folder.names() if _FOLDER.fullmatch(name)]
        found = map_requests(self._folder, lambda name: self._step(name, unlisted), names)
        steps: dict[int, OtherStep] = {}
        for step in filter(None, found):
            add_step(steps, int(step.name.rpartition("-")[2]), step)
        states = ((steps[n].name, self._states[steps[n].name]) for n in sorted(steps))
        sound = [(name, x.lines, x.best) for name, x in states if x.lines is not None]
        for (earlier, start, _), (later, lines, _) in itertools.pairwise(sound):
            if lines[: len(start)] != start:
                return mixed_listing(self._folder, steps, earlier, later)
        if not sound:
            return RunListing(steps, None, f"has no {_STATE} that can be read")
        name, _, best = sound[-1]
        if name != (last := steps[max(steps)].name):  # an earlier step's best may be outdated
            return RunListing(
                steps, None, f"names its best step in {last}/{_STATE}, which is damaged"
            )
        return RunListing(
            steps, best, "names no best step, since metric_for_best_model was not set"
        )

    def _step(self, name: str, unlisted: list[UnreadableStep]) -> OtherStep | None:
        number = int(name.rpartition("-")[2])
        place = follow_inside(self._folder, name, unlisted, number)
        state_file = place and follow_inside(place, _STATE, unlisted, number)
        if place is None or state_file is None or (file := FileRange.whole(state_file)) is None:
            return None
        state = self._states.get(name)
        if state is None or state.version != file.version:
            try:
                state = _state_in(file, number)
            except (CheckpointError, Damage, Refusal, ValueError, RecursionError):
                # The file is half written or damaged. The weights, written before it, are whole.
                state = _TrainerState(file.version, {})
            self._states[name] = state
        sharded = place.has(f"{_SHARDED}/.metadata") and folder_format(place) is None
        is_current: Callable[[], bool] = functools.partial(_is_at, file)
        weights = place.child(_SHARDED) if sharded else place
        time, beside = file.place.written_at(), functools.partial(_beside, place, state)
        return OtherStep(weights, name, time, state.metrics, is_current=is_current, beside=beside)


def _beside(place: Readable, state: _TrainerState) -> Iterator[Readable]:
    yield from checkpoints_in(place)
    if state.lines is None:
        raise CorruptCheckpointError(f"{place.child(_STATE)} is damaged.")


def _is_at(file: FileRange) -> bool:
    return file.place.version() == file.version


def _state_in(file: FileRange, step: int) -> _TrainerState:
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
    return _TrainerState(file.version, {key: metrics[key] for key in order}, name, hashes)
