"""Runs with a numbered folder for each step: Orbax's, and PyTorch's distributed checkpoints."""

from __future__ import annotations

import functools
import math
import re
from contextlib import suppress
from dataclasses import replace

from .._errors import CheckpointError, Damage, Refusal
from .._foreign.files import read_json
from .._foreign.formats import orbax
from .._logs.home import home_of
from .._places.file_range import FileRange
from .._places.protocol import Readable, map_requests
from .steps import (
    LABEL,
    NUMBER,
    OtherStep,
    RunKind,
    RunListing,
    UnreadableStep,
    add_step,
    checkpoints_in,
    follow_inside,
    labelled_step,
    numbers_in,
    size_of,
)

_NUMBERED = re.compile(
    rf"(?i)(?:[a-z_-]*?(?:step|iter|iteration|checkpoint|ckpt|epoch)[-_=]?)?{NUMBER}"
)
_PREFIXED = re.compile(rf".*_{NUMBER}")  # Orbax takes any `step_prefix`

_COMMITTED = "commit_success.txt"
_COMMIT_FILES = {
    # A manager renames a step's folder once it is whole, or else adds `_COMMITTED` to it.
    "Orbax": (orbax.STEP, "_METADATA", "default/_METADATA", "default/checkpoint", "checkpoint"),
    # The index is written last, by a rename.
    "distributed checkpoint": (".metadata", "model/.metadata", "pytorch_model_fsdp_0/.metadata"),
}


def _number(name: str) -> int | None:
    if orbax.TEMPORARY in name or name.startswith("."):
        return None
    found = _NUMBERED.fullmatch(name) or (not LABEL.search(name) and _PREFIXED.fullmatch(name))
    return int(found[1]) if found else labelled_step(name)


class StepFolders(RunKind):
    def __init__(self, folder: Readable, title: str) -> None:
        self._folder, self.title, self.home = folder, title, home_of(folder)

    @staticmethod
    def within(folder: Readable, names: list[str]) -> StepFolders | None:
        numbered = sorted((n, name) for name in names if (n := _number(name)) is not None)
        for _, name in numbered[::-1][: None if folder.is_local else 3]:
            for title, marks in _COMMIT_FILES.items():
                if any(folder.version(f"{name}/{mark}") for mark in marks):
                    return StepFolders(folder, title)
        return None

    def listing(self) -> RunListing:
        numbers = {x: n for x in self._folder.names() if (n := _number(x)) is not None}
        unlisted: list[UnreadableStep] = []
        found = map_requests(self._folder, lambda name: self._step(name, unlisted), numbers)
        steps: dict[int, OtherStep] = {}
        for step in filter(None, found):
            add_step(steps, numbers[step.name], step)
        return RunListing(_committed(steps) if self.title == "Orbax" else steps, unlisted=unlisted)

    def _step(self, name: str, unlisted: list[UnreadableStep]) -> OtherStep | None:
        if (place := follow_inside(self._folder, name, unlisted, _number(name))) is None:
            return None
        for mark in _COMMIT_FILES[self.title]:
            if version := place.version(mark):
                about = _json(place, orbax.STEP) if mark == orbax.STEP else {}
                if about.get("commit_timestamp_nsecs", 0) is None and not place.has(_COMMITTED):
                    return None
                metrics = numbers_in(about.get("metrics") or _json(place, "metrics/metrics"))
                nanoseconds = numbers_in(about).get("commit_timestamp_nsecs")
                time = nanoseconds / 1e9 if nanoseconds else place.written_at(mark)
                is_current = functools.partial(lambda x, v: place.version(x) == v, mark, version)
                weights = place.child(mark.removesuffix("/.metadata")) if "/." in mark else place
                step = OtherStep(weights, name, time, metrics, is_current=is_current)
                others = functools.partial(checkpoints_in, place)
                size = functools.partial(size_of, place)
                return step if weights is place else replace(step, beside=others, size=size)
        return None


def _committed(steps: dict[int, OtherStep]) -> dict[int, OtherStep]:
    """Orbax's steps without the unfinished ones.

    Older releases write no commit file on a disk. So one is asked for only after the first that is.
    """
    marked = {number for number, step in steps.items() if step.place.has(_COMMITTED)}
    first = min(marked, default=math.inf)
    return {number: step for number, step in steps.items() if number in marked or number < first}


def _json(folder: Readable, key: str) -> dict[str, object]:
    """A JSON file that only adds to the log. If it cannot be read, the step opens without it."""
    with suppress(CheckpointError, Damage, Refusal, ValueError, RecursionError):
        file = FileRange.whole(folder.follow(key))
        if file and isinstance(found := read_json(file), dict):
            return found
    return {}
