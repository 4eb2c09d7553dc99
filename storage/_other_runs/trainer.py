"""The output folder of Hugging Face's Trainer: a folder `checkpoint-N` for each step."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...core._runtime.text import natural_key
from .._errors import CheckpointError, CorruptCheckpointError
from .._foreign.detect import folder_format
from .._logs.home import last_name
from .._logs.logged import Logged, Unread
from .._logs.settings import RunSettings, plain_settings, settings_in
from .._open.checkpoint import Checkpoint
from .._open.contents import read_contents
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
    mixed_listing,
    size_of,
)
from .trainer_state import NAME as _STATE  # the Trainer writes it last
from .trainer_state import Digests, TrainerState, read_state, with_hidden_nans

_FOLDER = re.compile(f"checkpoint-{NUMBER}")
_SHARDED = "pytorch_model_fsdp_0"  # where the weights are under FSDP's sharded state dict
_ARGUMENTS = "training_args.bin"
_NO_SETTINGS = ("_", "distributed_state", "output_dir", "logging_dir", "run_name")


class _StepState(NamedTuple):
    """What is kept of each step's state. `digests` is None if the file cannot be read."""

    file: FileRange
    metrics: dict[str, float]
    digests: Digests | None


class TrainerFolder(RunKind):
    title = "Trainer"
    home: Readable

    def __init__(self, folder: Readable) -> None:
        self.home = folder
        self._states: dict[str, _StepState] = {}
        self._last_read: tuple[tuple[str, Version] | None, TrainerState | None] = None, None
        self._latest: TrainerState | None = None

    @staticmethod
    def within(folder: Readable, names: list[str]) -> TrainerFolder | None:
        steps = (name for name in names if _FOLDER.fullmatch(name))
        return TrainerFolder(folder) if any(folder.has(f"{x}/{_STATE}") for x in steps) else None

    @staticmethod
    def without_steps(folder: Readable, names: list[str]) -> TrainerFolder | None:
        """A run of which `save_state` has kept the log."""
        is_step = _FOLDER.fullmatch(last_name(folder.path))
        return TrainerFolder(folder) if _STATE in names and not is_step else None

    def _read(self, file: FileRange) -> TrainerState | None:
        """Each step's state repeats the whole log, so only the last that was read is kept."""
        key, (cached, state) = (file.place.path, file.version), self._last_read
        if key != cached:
            self._last_read = key, (state := read_state(file))
        return state

    def listing(self) -> RunListing:
        unlisted: list[UnreadableStep] = []
        return replace(self._listing(unlisted), unlisted=unlisted)

    def _listing(self, unlisted: list[UnreadableStep]) -> RunListing:
        names = sorted(filter(_FOLDER.fullmatch, self.home.names()), key=natural_key)
        steps: dict[int, OtherStep] = {}
        for step in filter(None, map_requests(self.home, lambda x: self._step(x, unlisted), names)):
            add_step(steps, int(step.name.rpartition("-")[2]), step)
        states = {steps[n].name: self._states[steps[n].name] for n in sorted(steps)}
        sound = [name for name, x in states.items() if x.digests is not None]
        self._latest = state = self._read(states[sound[-1]].file) if sound else None
        if state is None:
            return RunListing(steps, None, f"has no {_STATE} that can be read")
        for name in reversed(sound):
            if not state.continues(states[name].digests or {}):
                return mixed_listing(self.home, steps, name, sound[-1])
        if sound[-1] != (last := steps[max(steps)].name):  # an earlier step's best may be outdated
            return RunListing(
                steps, None, f"names its best step in {last}/{_STATE}, which is damaged"
            )
        no_best = "names no best step, since metric_for_best_model was not set"
        return RunListing(steps, state.best, no_best, state.rule() if state.best else None)

    def _step(self, name: str, unlisted: list[UnreadableStep]) -> OtherStep | None:
        number = int(name.rpartition("-")[2])
        place = follow_inside(self.home, name, unlisted, number)
        state_file = place and follow_inside(place, _STATE, unlisted, number)
        if place is None or state_file is None or (file := FileRange.whole(state_file)) is None:
            return None
        state = self._states.get(name)
        if state is None or state.file.version != file.version:
            # If the file cannot be read, the weights are still whole: they were written before it.
            whole = self._read(file)
            metrics = whole.logged().at(number) if whole else {}
            state = self._states[name] = _StepState(file, metrics, whole and whole.digests())
        sharded = place.has(f"{_SHARDED}/.metadata") and folder_format(place) is None
        is_current: Callable[[], bool] = functools.partial(_is_at, file)
        weights = place.child(_SHARDED) if sharded else place
        step = OtherStep(weights, name, file.place.written_at(), state.metrics, (), is_current)
        beside, size = functools.partial(_beside, place, state), functools.partial(size_of, place)
        return replace(step, beside=beside, size=size)

    def logs_version(self) -> object:
        return [x for x in (super().logs_version(), self.home.version(_STATE)) if x]

    def logged(self, listing: RunListing) -> Logged:
        """The longest log that a state has, and then what TensorBoard has of later steps."""
        states = ((n, self._states[step.name]) for n, step in listing.steps.items())
        unread = [Unread(_damaged(x.file), n) for n, x in states if x.digests is None]
        state, place = self._latest, follow_inside(self.home, _STATE)
        if place and (file := FileRange.whole(place)):
            if (final := read_state(file)) is None:
                unread.append(Unread(_damaged(file)))
            elif state is None or final.continues(state.digests()):
                state = final
        own = state.logged() if state else Logged()
        last = max((curve.steps[-1] for curve in own.curves.values()), default=-1)
        board, curves = super().logged(listing), {}
        for tag, curve in board.curves.items():
            name = re.sub(r"^(eval|test)/", r"\1_", tag.removeprefix("train/"))
            curves[name] = curve[curve.steps > last] if name in own.curves else curve
        return Logged(unread=unread) | own | with_hidden_nans(board.with_curves(curves))

    def settings(self, listing: RunListing) -> RunSettings:
        """The model's configuration, and the Trainer's arguments. Reading those runs no code."""
        last = listing.steps[max(listing.steps)].name if listing.steps else ""
        folder = follow_inside(self.home, last) or self.home
        found = settings_in(folder) | settings_in(self.home)
        found |= self._latest.settings if self._latest else {}
        with suppress(CheckpointError):
            if file := follow_inside(folder, _ARGUMENTS):
                # An enum whose class is not loaded reads as a node with one child.
                leaves = Checkpoint(read_contents(file)).items()
                found |= plain_settings({path.removesuffix("/0"): x for path, x in leaves})
        return {name: x for name, x in found.items() if not name.startswith(_NO_SETTINGS)}


def _damaged(state: FileRange) -> str:
    return f"{state.place} is damaged."


def _beside(place: Readable, state: _StepState) -> Iterator[Readable]:
    yield from checkpoints_in(place)
    if state.digests is None:
        raise CorruptCheckpointError(_damaged(state.file))


def _is_at(file: FileRange) -> bool:
    return file.place.version() == file.version
