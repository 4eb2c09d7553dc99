"""`verify` for a whole run: every step, record and tag, with all their damage in one error."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

from ...core._remedies import Message
from ...core._runtime.text import plural
from ...core._runtime.threads import run_all
from ...core._warnings import warn
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    Damage,
    MissingError,
    explained,
)
from .._look_again import look_again
from .._native.record_file import RecordFile
from .._open.checkpoint import Checkpoint
from .._open.verify import verify
from .._places.protocol import Readable
from .native import NativeRun
from .protocol import BaseRun
from .refs import open_listed


@dataclass
class Verified:
    """What was read of a run or of one checkpoint, and found sound.

    Attributes:
        step: The number of the one checkpoint, if it is a step.
        others: The checkpoints beside the steps, such as a final model or an optimizer's file.
        checksummed: Whether all of it has our checksums.
    """

    step: int | None = None
    steps: int = 0
    records: int = 0
    tags: int = 0
    others: int = 0
    checksummed: bool = True


@dataclass
class _Verifier:
    """Verifies a run part by part, and collects each failure with the name of its part."""

    run: BaseRun
    executor: Executor | None
    read: Verified = field(default_factory=Verified)
    failures: list[tuple[str, CheckpointError]] = field(default_factory=list)
    damaged_steps: dict[int, list[str]] = field(default_factory=dict)

    @contextmanager
    def _part(self, name: str, step: int | None = None) -> Iterator[None]:
        try:
            with explained("verify", self.run):
                yield
        except CheckpointError as error:
            if step is not None and step not in self.run.steps():  # it was pruned meanwhile
                return
            self.failures.append((name, error))
            if step is not None and isinstance(error, CorruptCheckpointError):
                self.damaged_steps.setdefault(step, []).extend(error.paths)

    def _checkpoint(self, checkpoint: Checkpoint) -> None:
        verify(checkpoint, self.executor, advise=False)
        self.read.checksummed &= checkpoint._checksummed

    def step(self, step: int) -> None:
        seen: set[str] = set()

        def read() -> None:
            seen.update((checkpoint := open_listed(self.run, step))._contents.paths)
            self._checkpoint(checkpoint)

        with self._part(f"Step {step}", step):
            look_again(read)
            self.read.steps += 1
        with self._part(f"Step {step}", step):
            for place in (x for x in self.run.beside(step) if x.path not in seen):
                with self._part(f"Step {step}", step):
                    self._checkpoint(Checkpoint(self.run.contents_beside(place)))
                    self.read.others += 1

    def final_model(self) -> None:
        with self._part("The model beside the steps"):
            if (final := self.run.final_model()) is not None:
                self._checkpoint(Checkpoint(final))
                self.read.others += 1

    def records(self, store: NativeRun) -> None:
        def one(step: int, key: str) -> bool:
            with self._part(f"A record of step {step}"), suppress(FileNotFoundError):  # rewound
                verify_record(store.place, key)
                return True
            return False

        with self._part("The records"):
            records = store.records()
            files = [(step, key) for step, keys in records.keys.items() for key in keys]
            files += ((x.step, x.key) for x in records.pruned)
            tasks = (functools.partial(one, *file) for file in files)
            self.read.records = sum(run_all(tasks, store.place.threads or 1))

    def tags(self, store: NativeRun) -> None:
        with self._part("The tags"):
            damage: list[CheckpointError] = []
            tags, steps = store.files.tags(damage), set(store.steps())
            self.failures += [("A tag", error) for error in damage]
            self.read.tags = sum(step in steps for step in tags.values())
            for name, step in tags.items():
                if step not in steps:  # not damage: a killed `delete` can leave such a tag
                    warn(f"The tag {name!r} of {store} names step {step}, which is gone.")

    def error(self) -> CheckpointError:
        damage = [x for _, x in self.failures if isinstance(x, CorruptCheckpointError)]
        verdict = "is damaged" if damage else "could not be verified in full"
        lines = [Message(f"\n  {name}: {error}") for name, error in self.failures]
        sound = f"\n{plural(self.read.steps, 'step')} passed." if self.read.steps else ""
        text = Message(f"{self.run} {verdict}.", *lines, sound)
        if not damage:
            return CheckpointError(text)
        error = CorruptCheckpointError(text, dict.fromkeys(p for x in damage for p in x.paths))
        error.steps = self.damaged_steps
        return error


def verify_record(store: Readable, key: str) -> None:
    try:
        with closing(store.open(key)) as blob:
            file = RecordFile(blob)
            file.shapes()
            file.statistics(range(file.leaves), file.names().dtypes)
    except Damage as damage:
        raise CorruptCheckpointError(f"{store.child(key)} is damaged: {damage}.") from None


def verify_run(run: BaseRun, executor: Executor | None) -> Verified:
    """Read all of a run. Raises one error that lists every part that failed."""
    verifier = _Verifier(run, executor)
    for step in run.steps():
        verifier.step(step)
    verifier.final_model()
    verifier.failures += [("A file that may be a step", error) for error in run.unlisted()]
    if isinstance(run, NativeRun):
        verifier.records(run)
        verifier.tags(run)
    if verifier.failures:
        raise verifier.error()
    if not (read := verifier.read).steps + read.records + read.others:
        raise MissingError(run.why_empty())
    return read
