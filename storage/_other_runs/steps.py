"""The steps of another tool's run, and the helpers that each kind of run uses to list them."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core._warnings import warn
from .._errors import CheckpointError, Refusal, UsageError
from .._logs.logged import Logged
from .._logs.settings import RunSettings, settings_in
from .._logs.tensorboard_logs import TensorBoardLogs
from .._places.protocol import Readable

_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
NUMBER = r"([0-9]{1,18})"
LABEL = re.compile(r"(?i)(?:steps?|iter(?:ation)?s?)[-_=]?(?=[0-9])")
# Not the start of a longer number, as in `step1.5`, `step2k` or `step_1_000`.
_LABELLED = re.compile(
    rf"{LABEL.pattern}{NUMBER}(?![0-9]|\.[0-9]|[kmb](?![a-z])|[_,][0-9]{{3}}(?![0-9a-z]))"
)


@dataclass(frozen=True)
class OtherStep:
    """One step of another tool's run.

    Attributes:
        name: Its file, folder or revision, as the log shows it.
        is_current: Whether `place` still holds this step, with these metrics.
        error: Why it cannot be read, if listing it showed that.
        beside: Gives the other checkpoints of this step, such as its optimizer's file.
        rivals: Other files that claim to be this step, and may be of another run.
        size: Gives the bytes of all its files, if it has more than `place`.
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
    size: Callable[[], int | None] = lambda: None


class UnreadableStep(NamedTuple):
    """A file or folder that may be a step and cannot be read. `step` is its number, if known."""

    error: CheckpointError
    step: int | None = None


@dataclass(frozen=True)
class RunListing:
    """A snapshot of a run's steps.

    Attributes:
        best: The name of the step that the tool calls its best, which may be gone.
        no_best: Why there is no best step, worded to follow the run's path.
        rule: The metric by which the tool chose it, and "min" or "max".
        is_mixed: Whether its steps are of more than one run.
        unnumbered: The checkpoints among them whose names tell no step, such as `last.pt`.
    """

    steps: dict[int, OtherStep]
    best: str | None = None
    no_best: str = "does not record which step is the best"
    rule: tuple[str, str] | None = None
    unlisted: Sequence[UnreadableStep] = ()
    is_mixed: bool = False
    unnumbered: Sequence[Readable] = ()


class RunKind(ABC):
    """One tool's layout of a run. Its attributes are those of a `Run`."""

    title: str
    bookkeeping: tuple[str, ...] = ()
    home: Readable | None = None

    @abstractmethod
    def listing(self) -> RunListing:
        """List the steps, without those that are being written or deleted."""

    @functools.cached_property
    def _tensorboard(self) -> TensorBoardLogs | None:
        return TensorBoardLogs(self.home) if self.home else None

    def logged(self, listing: RunListing) -> Logged:
        """All that the run has logged, by the steps of the `listing` that was last made."""
        return self._tensorboard.read() if self._tensorboard else Logged()

    def logs_version(self) -> object:
        return self._tensorboard and self._tensorboard.version()

    def settings(self, listing: RunListing) -> RunSettings:
        return settings_in(self.home) if self.home else {}


def numbers_in(record: object) -> dict[str, float]:
    """The entries of a JSON object that can be metrics."""
    entries = record.items() if isinstance(record, Mapping) else ()
    return {
        name: x for name, x in entries if type(x) is float or (type(x) is int and abs(x) < 2**63)
    }


def labelled_step(name: str) -> int | None:
    """The number that a name labels as its step: 400 in `epoch=3-step=400.ckpt`."""
    found = set(map(int, _LABELLED.findall(name)))
    return found.pop() if len(found) == 1 else None


def add_step(steps: dict[int, OtherStep], number: int, step: OtherStep) -> None:
    if number in steps:
        raise UsageError(
            f"{steps[number].name!r} and {step.name!r} are both step {number}, so they are not "
            "of one run. Pass pt.open_run a narrower pattern, or a dict from steps to paths."
        )
    steps[number] = step


def mixed_listing(
    folder: Readable, steps: dict[int, OtherStep], one: str, other: str
) -> RunListing:
    """Warn that the steps `one` and `other` are of different runs, and list the folder as mixed."""
    warn(
        f"{folder} holds steps of more than one run: the records in {one!r} and {other!r} "
        "contradict each other. To keep them apart, pass pt.open_run a list of one run's steps."
    )
    no_best = "holds more than one run, so its best step cannot be told"
    return RunListing(steps, None, no_best, is_mixed=True)


def follow_inside(
    folder: Readable,
    name: str,
    unlisted: list[UnreadableStep] | None = None,
    step: int | None = None,
) -> Readable | None:
    """A child of a run's folder, through any links. None, with a warning, if they lead outside.

    Such a child is added to `unlisted`, if that is given.
    """
    try:
        return folder.follow(name)
    except Refusal as refusal:
        warn(reason := f"{folder} {refusal}")
        if unlisted is not None:
            unlisted.append(UnreadableStep(CheckpointError(reason), step))
        return None


def checkpoints_in(folder: Readable) -> Iterator[Readable]:
    """The files of PyTorch and the distributed checkpoints in a step's folder."""
    for name in sorted(folder.names()):
        is_saved = name.endswith(_STATE_SUFFIXES) or folder.has(f"{name}/.metadata")
        if is_saved and not name.startswith(".") and (place := follow_inside(folder, name)):
            yield place


def size_of(folder: Readable) -> int | None:
    """The bytes of all the files below a step's folder. None if it is being deleted."""
    try:
        versions = (version or folder.version(key) for key, version in folder.walk())
        return sum(version.size for version in versions if version)
    except FileNotFoundError:
        return None
