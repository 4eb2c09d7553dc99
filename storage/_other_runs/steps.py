"""What each kind of run tells of its steps."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ...core._warnings import warn
from .._errors import CheckpointError, Refusal, UsageError
from .._places.protocol import Readable

_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
NUMBER = r"([0-9]{1,18})"
LABEL = re.compile(r"(?i)(?:steps?|iter(?:ation)?s?)[-_=]?(?=[0-9])")
# Not one that may go on, as in `step1.5`, `step2k` or `step_1_000`.
_LABELLED = re.compile(
    rf"{LABEL.pattern}{NUMBER}(?![0-9]|\.[0-9]|[kmb](?![a-z])|[_,][0-9]{{3}}(?![0-9a-z]))"
)


@dataclass(frozen=True)
class Step:
    """One step of another tool's run.

    Attributes:
        name: Its file, folder or revision, as the log shows it.
        is_current: Whether `place` still holds this step, and these are still its records.
        error: Why it cannot be read, where listing it has shown that.
        beside: Gives the other checkpoints of this step, such as its optimizer's file.
        rivals: Other files that claim to be this step, and may be of another run.
    """

    place: Readable
    name: str
    time: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    is_current: Callable[[], bool] = lambda: True
    error: str | None = None
    beside: Callable[[], Iterable[Readable]] = tuple
    rivals: tuple[Readable, ...] = ()


class Unlisted(NamedTuple):
    """A file or folder that may be a step and cannot be read. `step` is its number, if known."""

    error: CheckpointError
    step: int | None = None


@dataclass(frozen=True)
class Listing:
    """A run as it is now.

    Attributes:
        best: The name of the step that the tool calls its best, which may be gone.
        no_best: Why there is none, to follow the run's path.
        rule: The metric by which the tool chose it, and "min" or "max".
        is_mixed: Whether its steps are of more than one run.
    """

    steps: dict[int, Step]
    best: str | None = None
    no_best: str = "does not record which step is the best"
    rule: tuple[str, str] | None = None
    unlisted: Sequence[Unlisted] = ()
    is_mixed: bool = False


class Kind(Protocol):
    """One tool's way to lay out a run. Its attributes are as those of a `Run`."""

    title: str
    bookkeeping: tuple[str, ...] = ()

    @abstractmethod
    def listing(self) -> Listing:
        """Leaves out the steps that are still being written, or are being deleted."""


def numbers_in(record: object) -> dict[str, float]:
    """The entries of a JSON object that can be metrics."""
    entries = record.items() if isinstance(record, Mapping) else ()
    return {
        name: x for name, x in entries if type(x) is float or (type(x) is int and abs(x) < 2**63)
    }


def labelled_step(name: str) -> int | None:
    """The number that a name calls its step, as in `epoch=3-step=400.ckpt`."""
    found = set(map(int, _LABELLED.findall(name)))
    return found.pop() if len(found) == 1 else None


def add_step(steps: dict[int, Step], number: int, step: Step) -> None:
    if number in steps:
        raise UsageError(
            f"{steps[number].name!r} and {step.name!r} are both step {number}, so they are not "
            "of one run. Pass pt.open_run a narrower pattern, or a dict from steps to paths."
        )
    steps[number] = step


def of_several_runs(folder: Readable, steps: dict[int, Step], one: str, other: str) -> Listing:
    """The listing of a folder that training used twice, as the records of two steps show."""
    warn(
        f"{folder} holds steps of more than one run: the records in {one!r} and {other!r} "
        "contradict each other. To keep them apart, pass pt.open_run a list of one run's steps."
    )
    no_best = "holds more than one run, so its best step cannot be told"
    return Listing(steps, None, no_best, is_mixed=True)


def inside(
    folder: Readable, name: str, unlisted: list[Unlisted] | None = None, step: int | None = None
) -> Readable | None:
    """A part of a run, through any links. One that lies outside the run's folder is left out.

    If it may be a step, it is added to `unlisted`.
    """
    try:
        return folder.follow(name)
    except Refusal as refusal:
        warn(reason := f"{folder} {refusal}")
        if unlisted is not None:
            unlisted.append(Unlisted(CheckpointError(reason), step))
        return None


def checkpoints_in(folder: Readable) -> Iterator[Readable]:
    """The files of PyTorch and the distributed checkpoints in a step's folder."""
    for name in sorted(folder.names()):
        is_saved = name.endswith(_STATE_SUFFIXES) or folder.has(f"{name}/.metadata")
        if is_saved and not name.startswith(".") and (place := inside(folder, name)):
            yield place


def last_name(path: str) -> str:
    """The end of a path that a tool recorded, on whichever system it ran."""
    return re.split(r"[\\/]", path.rstrip("\\/"))[-1]
