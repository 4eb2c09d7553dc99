"""A store of ours as a run: its settings, steps and tags as they are now, and its lock."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.threads import run_all
from ...core._warnings import warn
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    MissingError,
    ReplacedError,
    StorageError,
    UsageError,
    explained,
)
from .._look_again import SWAP_TRIES, look_again
from .._native.layouts import LAYOUTS, STORE_DEFAULT, checkpoint_place, layout_of, manifest_at
from .._native.manifest import About, ManifestParts, parse_about, parsing
from .._native.protocol import Layout
from .._native.record_file import Metrics
from .._native.store_files import FOLDER, Settings, StoreFiles, holds_store
from .._near_paths import near_path
from .._open.contents import Contents, read_contents
from .._open.store_use import StoreUse, use_of
from .._places.protocol import Readable, Writable
from .._process.signals import signals_deferred
from . import background
from .arguments import Best, ranked_by
from .protocol import BaseRun, StepSummary
from .records import RecordedMetrics, Records

_BEST_EXAMPLE = Message(Remedy("best"), ", as in ", Mention("best", ("loss", "min")))


class NativeRun(BaseRun):
    """A store's folder. Steps are never cached, since other processes may change them at any time.

    Args:
        format: The layout that the user asks for. An existing store must have it.
        best: The rule that the user gives, which comes before the one that the store remembers.
    """

    title = "store"

    def __init__(
        self,
        place: Writable,
        format: str | None = None,
        best: Best | None = None,
        *,
        needs_best: bool = False,
    ) -> None:
        if format is not None and format not in LAYOUTS:
            raise UsageError(
                f"A store's format is {' or '.join(map(repr, LAYOUTS))}; got {format!r}."
            )
        self.place, self.files = place, StoreFiles(place)
        self._format_asked, self.best_asked = format, best
        with explained("open", place):
            self._require_not_checkpoint()
            settings = self._refresh()
        if settings is None and not self.use.monitors:  # a store of this name was deleted
            self.use.monitor_step = None
        if needs_best and self.best is None:
            raise UsageError(Message(Mention("keep_best"), " needs ", _BEST_EXAMPLE, "."))
        if self._must_write_settings(settings) and (format or best) and place.is_local:
            # If it cannot be written, it can still be read; a save will say why not.
            with signals_deferred(), suppress(StorageError), self.changing(creating=True):
                pass

    @property
    def path(self) -> str:
        return self.place.path

    @property
    def best(self) -> Best | None:
        return next(iter(self.best_rules), None)

    @property
    def best_rules(self) -> list[Best]:
        """The rule that "best" goes by, and then those that it went by before."""
        return list(dict.fromkeys(filter(None, [self.best_asked, *self._rules_stored])))

    @property
    def use(self) -> StoreUse:
        return use_of(self.place)

    def __str__(self) -> str:
        return str(self.place)

    def wait(self) -> None:
        background.wait(self.path)

    def _require_not_checkpoint(self) -> None:
        kind, manifest = self.place.kind(), self.place.child(layout_of("folder").manifest_key)
        if kind == "file" or (kind and manifest.kind() == "file"):
            what = "a file" if kind == "file" else "a Zarr checkpoint"
            raise UsageError(f"{self.place} is {what}, not a store. Read it with pt.open.")

    def _refresh(self) -> Settings | None:
        """Read the settings, and give them as they are on disk."""
        settings = self.files.settings()
        layout, rules = settings or (self.files.layout_of_steps(), [])
        if layout and self._format_asked not in (None, layout.name):
            raise UsageError(
                Message(
                    f"{self.place} is a store of {layout.name}, not {self._format_asked}. Go on ",
                    Remedy("format", None),
                    ", or choose another folder.",
                )
            )
        self.layout: Layout = layout or LAYOUTS[self._format_asked or STORE_DEFAULT.name]
        self._rules_stored = rules
        return settings

    def _must_write_settings(self, settings: Settings | None) -> bool:
        return settings is None or (not settings.best_rules and self.best is not None)

    @contextmanager
    def changing(self, *, creating: bool = False) -> Iterator[None]:
        """Hold the store's lock, with its settings written and any rewind finished."""
        with explained("write to", self.place):
            if not creating and self.place.kind() is None:
                raise MissingError(f"There is no store at {self.place}.")
            background.join(self.place.path)  # a background save may hold the lock
            with self.files.lock():
                settings = self._refresh()
                if self._must_write_settings(settings):
                    self.files.write_settings(self.layout, self.best_rules)
                self.files.finish_rewind(self.layout)
                yield

    def steps(self) -> list[int]:
        with explained("read", self.place):
            self._refresh()
            return self.files.steps(self.layout)

    def records(self) -> Records:
        return Records(self.files)

    def step_place(self, step: int, layout: Layout | None = None) -> Writable:
        return self.place.child(self.files.step_key(step, layout or self.layout))

    def tags(self) -> dict[str, int]:
        return self._tags(None)

    def _tags(self, damage: list[CheckpointError] | None) -> dict[str, int]:
        """The tags of existing steps. Errors are collected in `damage`, if it is given."""
        with explained("read", self.place):
            tags, steps = self.files.tags(damage), set(self.steps())
        return {name: step for name, step in tags.items() if step in steps}

    def abouts(self, steps: list[int]) -> dict[int, About | str]:
        """The start of each step's manifest, or why it cannot be read. Gone steps are left out."""
        tasks = (functools.partial(_read_about, self.step_place(step)) for step in steps)
        found = zip(steps, run_all(tasks, self.place.threads or 1), strict=True)
        return {step: about for step, about in found if about is not None}

    def tagged(self, name: str) -> int | None:
        with explained("read", self.place):
            return self.files.tagged(name) if name.isprintable() else None

    def named_refs(self) -> list[str]:
        tags = list(self._tags([]))
        return ["best", *tags] if self.best else tags

    def why_empty(self) -> str:
        if self.records():
            return f"The store {self} has records but no checkpoint. They open as {self}/{FOLDER}"
        if self.place.kind():
            return f"The store {self} has no steps."
        near = near_path(str(self))
        meant = near and holds_store(checkpoint_place(near))
        return f"The store {self} does not exist.{f' Did you mean {near!r}?' if meant else ''}"

    def best_step(self, steps: list[int]) -> int | None:
        if not steps:
            return None
        if self.best is None:
            raise MissingError(
                Message(
                    f"{self.place} has no best step: it was never told what is best. Give ",
                    _BEST_EXAMPLE,
                    ", once to pt.Store or to %pytree save.",
                )
            )
        abouts = self.abouts(steps)
        if len(abouts) < len(steps) and (now := self.steps()) != steps:
            return self.best_step(now)
        for step, reason in abouts.items():
            if isinstance(reason, str):
                with suppress(CorruptCheckpointError, MissingError):
                    self.contents(step)  # raises if the cause is something other than damage
                raise CorruptCheckpointError(
                    f"The best step cannot be told, since step {step} cannot be read. {reason} "
                    "Delete that step, or ask for one by its number."
                )
        metrics, read_error = self._metrics(abouts)
        if read_error:
            raise CorruptCheckpointError(
                f"The best step cannot be told, since a record cannot be read. {read_error} "
                "Delete that file, or ask for a step by its number."
            )
        if order := ranked_by(metrics, self.best):
            return order[0]
        raise MissingError(f"No step of {self.place} has a number for {self.best[0]!r}.")

    def recorded_metrics(self) -> RecordedMetrics:
        with explained("read", self.place):
            return RecordedMetrics(self.files, frozenset(name for name, _ in self.best_rules))

    def _metrics(self, abouts: Mapping[int, About | str]) -> tuple[Metrics, str | None]:
        """Each step's metrics, completed from the records for "best", and any record's error."""
        readable = {step: x for step, x in abouts.items() if isinstance(x, About)}
        metrics = {step: x.metrics for step, x in readable.items()}
        lacking = {
            n: x.lineage for n, x in readable.items() if self.best and self.best[0] not in x.metrics
        }
        if not lacking:
            return metrics, None
        recorded = self.recorded_metrics()
        for step, values in recorded.of(lacking).items():
            metrics[step] = values | metrics[step]
        errors = (recorded.read_error(step, lineage) for step, lineage in lacking.items())
        return metrics, next(filter(None, errors), None)

    def contents(self, step: int) -> Contents:
        return read_contents(self.step_place(step), foreign=False)

    def manifest_parts(self, step: int) -> ManifestParts | None:
        place = self.step_place(step)
        text = manifest_at(place, "folder" if self.layout.is_folder else "file")
        return None if text is None else ManifestParts(text, place)

    def summaries(self) -> list[StepSummary]:
        damage: list[CheckpointError] = []
        abouts, names = self.abouts(self.steps()), dict[int, list[str]]()
        for name, step in self._tags(damage).items():
            names.setdefault(step, []).append(name)
        for error in damage:
            warn(str(error))
        metrics, attempts, found = self._metrics(abouts)[0], dict[str, int](), []
        best = ranked_by(metrics, self.best)[:1] if self.best else []
        apart = {
            n: x.lineage
            for n, x in abouts.items()
            if isinstance(x, About) and x.lineage.monitor_step
        }
        with explained("read", self.place):
            logged = RecordedMetrics(self.files, None).of(apart) if apart else {}
        for step, x in abouts.items():
            tags = names.get(step, [])
            if isinstance(x, str):
                found.append(StepSummary(step, tags=tags, error=x))
                continue
            attempt = attempts.setdefault(x.lineage.attempt, len(attempts) + 1)
            counts, own = (x.nbytes, x.new_bytes, x.nonfinite), logged.get(step, {}) | metrics[step]
            summary = StepSummary(step, x.time, own, tags, step in best, *counts)
            found.append(replace(summary, attempt=attempt, monitor_step=x.lineage.monitor_step))
        return found


def _read_about(target: Readable) -> About | str | None:
    """The start of a step's manifest, or why it cannot be read, or None if it is gone."""

    def read() -> About:
        place = target.readable()
        with suppress(FileNotFoundError):
            if (kind := place.kind()) and (text := manifest_at(place, kind)) is not None:
                with parsing(place):
                    return parse_about(text, place)
        raise ReplacedError(f"{target} is not a checkpoint of pytree-nb.")

    try:
        return look_again(read, SWAP_TRIES)
    except ReplacedError as error:
        return str(error) if target.kind() else None
    except (CheckpointError, OSError) as error:
        return str(error)
