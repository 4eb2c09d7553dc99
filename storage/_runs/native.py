"""What a store holds now: finding steps by ref, claiming a new one, and pruning."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from ...core._remedies import InPython, Mention, Message, Remedy
from ...core._runtime.text import listing
from ...core._runtime.threads import run_all
from ...core._warnings import warn
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    ExistsError,
    MissingError,
    StorageError,
    UsageError,
    explained,
)
from .._native.manifest import About
from .._native.store_files import SUFFIXES, StoreFiles, holds_store, other_steps
from .._open.checkpoint import Contents, read_contents
from .._places.protocol import Place
from .._process.signals import signals_deferred
from . import background
from .retention import Best, Retention, StepSummary, ranked, read_about, whole_number

Ref: TypeAlias = "int | str"
Settings: TypeAlias = "tuple[str, Best | None]"
_BEST = Message(Remedy("best"), ", as in ", Mention("best", ("loss", "min")))


class Catalog:
    """It remembers nothing of the steps, since other processes may change them at any time."""

    def __init__(
        self, place: Place, format: str | None, best: Best | None, *, needs_best: bool
    ) -> None:
        if format is not None and format not in SUFFIXES:
            raise UsageError(f"A store's format is 'zarr' or 'hdf5'; got {format!r}.")
        self.place, self.folder = place, StoreFiles(place)
        self._format_asked, self._best_asked = format, best
        with explained("open", place):
            self._require_room()
            settings = self._refresh()
        if settings is None and (others := other_steps(place)):  # else the run silently starts anew
            warn(others)
        if needs_best and self.best is None:
            raise UsageError(Message(Mention("keep_best"), " needs ", _BEST, "."))
        if self._adds_to(settings) and (format or best) and place.threads is None:
            # If it cannot be written, it can still be read; a save will say why not.
            with signals_deferred(), suppress(StorageError), self.changing(creating=True):
                pass

    def _require_room(self) -> None:
        kind = self.place.kind()
        if kind == "file" or (kind and self.place.child("zarr.json").kind() == "file"):
            what = "a file" if kind == "file" else "a Zarr checkpoint"
            raise UsageError(f"{self.place} is {what}, not a store. Read it with pt.open.")
        head, at, _ = self.place.path.rpartition("@")
        if (
            not kind
            and at
            and self.place.threads is None
            and "/" not in self.place.path[len(head) :]
        ):
            store = self.place.child("..").child(head.rpartition("/")[2])
            if holds_store(store):
                raise UsageError(f"{self.place} names a step. Pass the store's path alone.")

    def _refresh(self) -> Settings | None:
        """Read the settings, and give them as they are on disk."""
        settings = self.folder.settings()
        format, best = settings or (self.folder.format_of_steps(), None)
        if format and self._format_asked not in (None, format):
            raise UsageError(
                f"{self.place} is a store of {format}, not {self._format_asked}. "
                "Leave format= out, or choose another folder."
            )
        self.format: str = format or self._format_asked or "zarr"
        self.best = self._best_asked or best
        return settings

    def _adds_to(self, settings: Settings | None) -> bool:
        return settings is None or (settings[1] is None and self.best is not None)

    @contextmanager
    def changing(self, *, creating: bool = False) -> Iterator[None]:
        with explained("write to", self.place):
            if not creating and self.place.kind() is None:
                raise MissingError(f"There is no store at {self.place}.")
            background.join(self.place.path)  # it may have the lock, taken on this thread
            with self.place.lock():
                if self._adds_to(self._refresh()):
                    self.folder.write_settings(self.format, self.best)
                self.folder.finish_rewind(self.format)
                yield

    def steps(self) -> list[int]:
        with explained("read", self.place):
            self._refresh()
            return self.folder.steps(self.format)

    def step_place(self, step: int, format: str | None = None) -> Place:
        return self.place.child(self.folder.step_key(step, format or self.format))

    def tags(self, damage: list[CheckpointError] | None = None) -> dict[str, int]:
        with explained("read", self.place):
            tags, steps = self.folder.tags(damage), set(self.steps())
        return {name: step for name, step in tags.items() if step in steps}

    def _abouts(self, steps: list[int]) -> dict[int, About | str]:
        tasks = (functools.partial(read_about, self.step_place(step)) for step in steps)
        found = zip(steps, run_all(tasks, self.place.threads or 1), strict=True)
        return {step: about for step, about in found if about is not None}

    def resolve(self, ref: Any) -> int:
        steps = self.steps()
        if isinstance(ref, str) and re.fullmatch(r"-?[0-9]{1,30}", ref):
            ref = int(ref)
        if not isinstance(ref, str | float) and not hasattr(ref, "__index__"):
            raise UsageError(
                Message(
                    f"Expected a step, 'latest', 'best' or a tag; got a {type(ref).__name__}. "
                    "To restore into a template, pass it as ",
                    Remedy("like"),
                    ".",
                )
            )
        step = self._named(ref, steps) if isinstance(ref, str) else whole_number(ref, "A step")
        if step is not None and (step in steps or step in self.steps()):
            return step
        if not steps:
            where = "has no steps" if self.place.kind() else "does not exist"
            raise MissingError(f"The store {self.place} {where}.")
        if isinstance(ref, str):
            known = listing(["latest", *["best"] * bool(self.best), *self.tags([])])
            raise MissingError(f"{self.place} has no tag {ref!r}. It has {known}.")
        near = sorted(sorted(steps, key=lambda other: abs(other - (step or 0)))[:5])
        raise MissingError(
            f"{self.place} has no step {step}. The nearest are {listing([*map(str, near)])}."
        )

    def _named(self, ref: str, steps: list[int]) -> int | None:
        if ref == "latest" or not steps:
            return max(steps, default=None)
        if ref != "best":
            with explained("read", self.place):
                return self.folder.tagged(ref) if ref.isprintable() else None
        if self.best is None:
            raise MissingError(
                Message(
                    f"{self.place} has no best step: it was never told what is best. ",
                    InPython("Open the store", "Save"),
                    " once with ",
                    _BEST,
                    ".",
                )
            )
        abouts = self._abouts(steps)
        if len(abouts) < len(steps) and (now := self.steps()) != steps:
            return self._named(ref, now)
        for step, reason in abouts.items():
            if isinstance(reason, str):
                with suppress(CorruptCheckpointError, MissingError):
                    read_contents(self.step_place(step), foreign=False)  # it may be no damage
                raise CorruptCheckpointError(
                    f"The best step cannot be told, since step {step} cannot be read. {reason} "
                    "Delete that step, or ask for one by its number."
                )
        if order := ranked(abouts, self.best):
            return order[0]
        raise MissingError(f"No step of {self.place} has a number for {self.best[0]!r}.")

    def contents(self, ref: Ref) -> Contents:
        for _ in range(20):  # retention may take the step between finding and opening it
            step = self.resolve(ref)
            with suppress(MissingError):
                found = read_contents(self.step_place(step), foreign=False)
                return dataclasses.replace(found, step=step)
        raise MissingError(f"There is no checkpoint at {self.step_place(step)}.")

    def summaries(self) -> list[StepSummary]:
        damage: list[CheckpointError] = []
        abouts, names = self._abouts(self.steps()), dict[int, list[str]]()
        for name, step in self.tags(damage).items():
            names.setdefault(step, []).append(name)
        for error in damage:
            warn(str(error))
        best, found = ranked(abouts, self.best)[:1], []
        for step, x in abouts.items():
            tags = names.get(step, [])
            if isinstance(x, str):
                found.append(StepSummary(step, None, {}, tags, False, None, None, None, x))
            else:
                counts = x.nbytes, x.new_bytes, x.nonfinite
                found.append(
                    StepSummary(step, x.time, x.metrics, tags, step in best, *counts, None)
                )
        return found

    def claim(self, step: int | None, overwrite: bool) -> tuple[int, int | None, int | None]:
        """Under the lock: the number to save as, the step before it, and the step it replaces."""
        steps = self.folder.steps(self.format)
        highest = max(steps, default=-1)
        step = whole_number(highest + 1, "step") if step is None else step
        if step in steps and not overwrite:
            raise ExistsError(
                Message(
                    f"{self.place} has a step {step}. Pass ",
                    Remedy("overwrite", True),
                    " to replace it, or rewind the store to an earlier step.",
                )
            )
        if step not in steps:
            if step < highest:
                raise UsageError(
                    f"Step {step} is below {highest}, the highest in {self.place}. To go on from "
                    "an earlier step, call pt.Store(...).rewind(step) first, which deletes the "
                    "steps after it."
                )
            self.folder.untag({step})  # left from a step of this number that is gone
        before = max((other for other in steps if other < step), default=None)
        return step, before, step if step in steps else None

    def earlier(self, step: int | None, format: str) -> Contents | None:
        with suppress(CheckpointError):  # a damaged step is no reason not to save the next
            if step is not None:
                return read_contents(self.step_place(step, format), foreign=False)
        return None

    def conclude(self, step: int, tags: list[str], retention: Retention) -> None:
        """Under the lock, once `step` is committed: tag it, and delete what is not kept."""
        with explained(f"tag step {step}, which is saved, in", self.place):
            for name in tags:
                self.folder.tag(name, step)
        try:
            self._remember_best()
            if retention:
                self._prune(step, retention)
        except (CheckpointError, OSError) as error:
            warn(f"Step {step} is saved, but older steps were not all deleted: {error}")

    def _remember_best(self) -> None:
        """Only a committed step replaces the store's `best`, by which other writers prune."""
        settings = self._best_asked and self.folder.settings()
        if settings and (old := settings[1]) != self.best:
            self.folder.write_settings(self.format, self.best)
            warn(f"The best step of {self.place} now goes by {self.best}, not by {old}.")

    def _prune(self, new: int, retention: Retention) -> None:
        steps = self.folder.steps(self.format)
        abouts = self._abouts(steps) if self.best else {}
        kept = retention.kept(steps, ranked(abouts, self.best))
        kept |= {new, *self.folder.tags().values()}
        spare = [step for step in steps if step not in kept]
        abouts = abouts or self._abouts(spare)
        # One that cannot be read may be the best, or someone else's.
        metrics = {step: x.metrics for step, x in abouts.items() if isinstance(x, About)}
        names = sorted({name for own in metrics.values() for name in own})
        unranked = self.best is not None and self.best[0] not in names
        held = {step for step in spare if unranked and metrics.get(step)}
        self.folder.delete([x for x in spare if x in metrics and x not in held], self.format)
        if held and self.best:
            warn(
                Message(
                    f"No step of {self.place} has the metric {self.best[0]!r} that ",
                    Mention("best"),
                    f" names, only {listing([*map(repr, names)])}. "
                    "Until one has it, steps with metrics are kept.",
                )
            )
