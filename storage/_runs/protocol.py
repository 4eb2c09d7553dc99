"""The interface of a run, whichever tool wrote it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from ...core._runtime.text import printable
from .._errors import CheckpointError, MissingError
from .._logs.logged import Logged
from .._logs.settings import RunSettings
from .._native.manifest import ManifestParts
from .._open.contents import Contents, read_contents
from .._places.protocol import Options, Readable
from .arguments import Best
from .records import Records


@dataclass(frozen=True)
class StepSummary:
    """One line of a run's log. What the run does not record is None.

    Attributes:
        new_bytes: The bytes that it does not share with the step before.
        nonfinite: The number of leaves with NaN or Inf. None if they have yet to be counted.
        error: Why the step cannot be read.
        name: What another tool calls it: its file, folder or revision.
        kind: "checkpoint"; "record" if the step has only statistics; "metrics" if only those.
        attempt: In a store, the number of its attempt among those that have steps, from 1.
        monitor_step: The step that a monitor had counted, if the checkpoint has a lower number.
        stamp: In a store, when the step was first saved. Overwriting it keeps that.
    """

    step: int
    time: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    best: bool = False
    nbytes: int | None = None
    new_bytes: int | None = None
    nonfinite: int | None = None
    error: str | None = None
    name: str | None = None
    kind: str = "checkpoint"
    attempt: int | None = None
    monitor_step: int | None = None
    stamp: int | None = None

    @property
    def moment(self) -> int:
        """Its place among the steps at which metrics are logged."""
        return self.monitor_step or self.step


class BaseRun(Protocol):
    """Checkpoints by step. Other processes may add or delete steps between any two calls.

    A subclass needs only the abstract members. The others are derived from `summaries`, and a
    subclass overrides them where it has a quicker way or a better message.

    Attributes:
        title: The name of this kind of run, for display.
        has_path: Whether `path` opens it again. A list of files has no path.
        bookkeeping: The path prefixes under which a step holds its trainer's own state.
        best_asked: The user's rule for the best step, which comes before the run's own.
        home: The folder with its checkpoints, logs and settings, if it has one.
    """

    title: str = "run"
    has_path: bool = True
    bookkeeping: tuple[str, ...] = ()
    best_asked: Best | None = None
    home: Readable | None = None

    @property
    @abstractmethod
    def path(self) -> str:
        """Its absolute path or URL."""

    @abstractmethod
    def steps(self) -> list[int]:
        """The steps that it has now, in rising order."""

    @abstractmethod
    def summaries(self) -> list[StepSummary]:
        """A summary of each step, in rising order. No weights are read."""

    @abstractmethod
    def contents(self, step: int) -> Contents:
        """Open a step. Raises `MissingError` if it is gone."""

    @property
    def best(self) -> Best | None:
        """The metric by which its best step is chosen, if that is known."""
        return None

    def step_place(self, step: int) -> Readable:
        """Where a step lies."""
        return self.contents(step).place

    def manifest_parts(self, step: int) -> ManifestParts | None:
        """A step's manifest, unparsed. None if the run's steps have none."""
        return None

    def records(self) -> Records:
        """Its steps without values, which have statistics or metrics, as they are now."""
        return Records()

    def logged(self) -> Logged:
        """What its trainer or its loggers have logged, as it is now."""
        return Logged()

    def logs_version(self) -> object:
        """A value that changes when a logger writes."""
        return None

    def settings(self) -> RunSettings:
        """The hyperparameters that it has written down. No weights are read."""
        return {}

    def final_model(self) -> Contents | None:
        """A model that lies beside the steps, and is none of them."""
        return None

    def __str__(self) -> str:
        return printable(self.path)

    def wait(self) -> None:
        """Wait for this process's background save to the run, and raise its failure."""
        return None

    def tags(self) -> dict[str, int]:
        """Each tag's step."""
        return {name: summary.step for summary in self.summaries() for name in summary.tags}

    def tagged(self, name: str) -> int | None:
        """The step that has this tag. It may be gone."""
        return self.tags().get(name)

    def latest_step(self, steps: list[int]) -> int | None:
        """The latest step, given those just listed. Raises if it cannot be told."""
        return max(steps, default=None)

    def unlisted(self) -> list[CheckpointError]:
        """For each file that may be a step but is not listed, why it cannot be read."""
        return []

    def beside(self, step: int) -> Iterable[Readable]:
        """The checkpoints that belong to a step but are not in its tree, such as optimizer.pt."""
        return []

    def contents_beside(self, place: Readable) -> Contents:
        """Open one of the checkpoints that `beside` gives."""
        return read_contents(place)

    def best_step(self, steps: list[int]) -> int | None:
        """The best step, given those just listed. None if all are gone; raises if unknown."""
        for summary in self.summaries():
            if summary.best:
                return summary.step
        raise MissingError(f"{self} does not record which step is the best.")

    def named_refs(self) -> list[str]:
        """The words besides "latest" that name a step, for a message."""
        has_best = any(summary.best for summary in self.summaries())
        return ["best", *self.tags()] if has_best else list(self.tags())

    def why_empty(self) -> str:
        """The error's text for asking a run without steps for one."""
        return f"{self} has no steps."


class HasRun:
    """A public object, such as a store, that stands for its run wherever a source is taken."""

    _run: BaseRun
    _options: Options = None
