"""A store of ours as a run: its settings, steps and tags as they are now, and its lock."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ...core._remedies import InPython, Mention, Message, Remedy
from ...core._warnings import warn
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    MissingError,
    StorageError,
    UsageError,
    explained,
)
from .._logs.home import home_of
from .._logs.logged import Logged
from .._logs.settings import RunSettings, plain_settings, settings_in
from .._logs.tensorboard_logs import TensorBoardLogs
from .._native.layouts import LAYOUTS, STORE_DEFAULT, checkpoint_place, layout_of, manifest_at
from .._native.manifest import About, ManifestParts
from .._native.protocol import Layout
from .._native.record_folder import FOLDER
from .._native.store_files import Settings, StoreFiles, holds_store
from .._near_paths import near_path
from .._open.contents import Contents, read_contents
from .._open.store_use import StoreUse, use_of
from .._places.protocol import Readable, Writable
from .._process.signals import signals_deferred
from . import background
from .arguments import Best, ranked_by
from .late_metrics import LateMetrics, RecordedMetrics
from .protocol import BaseRun, StepSummary
from .records import Records
from .step_index import StepIndex, read_abouts, trim_index

_BEST_EXAMPLE = Message(Remedy("best"), ", as in ", Mention("best", ("loss", "min")))
_STEPS_WITH_SETTINGS = 10


class NativeRun(BaseRun):
    """A store's folder. Steps are never cached, since other processes may change them at any time.

    Args:
        format: The layout that the user asks for. An existing store must have it.
        best: The rule that the user gives, which comes before the one that the store remembers.
    """

    title = "store"
    home: Readable

    def __init__(
        self,
        place: Writable,
        format: str | None = None,
        best: Best | None = None,
        *,
        needs_best: bool = False,
    ) -> None:
        self.place, self.files = place, StoreFiles(place)
        self.home = home_of(place)
        self._logs = TensorBoardLogs(self.home)
        self._format_asked, self.best_asked = _checked_format(format), best
        with explained("open", place):
            self._require_not_checkpoint()
            settings = self._refresh()
        if settings is None and not self.use.monitors:  # a store of this name was deleted
            self.use.monitor_step = None
        if needs_best:
            self.require_best()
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

    def ask_for_format(self, format: str | None) -> None:
        """As the argument `format`, but a new store is not made yet."""
        self._format_asked = _checked_format(format)
        with explained("open", self.place):
            self._refresh()

    def require_best(self) -> None:
        if self.best is None:
            raise UsageError(Message(Mention("keep_best"), " needs ", _BEST_EXAMPLE, "."))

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
        layout, rules = settings[:2] if settings else (self.files.layout_of_steps(), [])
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
                    settings = settings or Settings(self.layout, [])
                    self.files.write_settings(settings._replace(best_rules=self.best_rules))
                self.files.finish_rewind(self.layout)
                yield

    def steps(self) -> list[int]:
        with explained("read", self.place):
            self._refresh()
            return self.files.steps(self.layout)

    def records(self) -> Records:
        return Records(self.files)

    def logged(self) -> Logged:
        with explained("read", self.place):
            return self._logs.read()

    def logs_version(self) -> object:
        with explained("read", self.place):
            return self._logs.version()

    def settings(self) -> RunSettings:
        """The files in its home, and the metadata of the last step that has any."""
        for step in reversed(self.steps()[-_STEPS_WITH_SETTINGS:]):
            with suppress(CheckpointError):
                if metadata := plain_settings(self.contents(step).metadata()):
                    return settings_in(self.home) | metadata
        return settings_in(self.home)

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
        return read_abouts(self.files, self.layout, steps)

    def index(self, steps: list[int]) -> StepIndex:
        return StepIndex(self.files, self.layout, (name for name, _ in self.best_rules), steps)

    def uncache(self, steps: Collection[int]) -> None:
        """Call this, under the lock, before steps are replaced or their numbers are freed."""
        trim_index(self.files, lambda: set(self.files.steps(self.layout)) - set(steps))

    def late_metrics(self) -> LateMetrics:
        return LateMetrics(self.files, self._logs, (name for name, _ in self.best_rules))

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
                    ", once to ",
                    InPython("pt.Store.", "`save` or to `copy`."),
                )
            )
        with explained("read", self.place):
            (index := self.index(steps)).confirm_changed()
            late = self.late_metrics()
            while index.confirm(leader := ranked_by(late.complete(index.facts), self.best)[:1]):
                pass
        if len(index.facts) + len(index.unread) < len(steps) and (now := self.steps()) != steps:
            return self.best_step(now)
        for step, reason in sorted(index.unread.items()):
            with suppress(CorruptCheckpointError, MissingError):
                self.contents(step)  # raises if the cause is something other than damage
            raise CorruptCheckpointError(
                f"The best step cannot be told, since step {step} cannot be read. {reason} "
                "Delete that step, or ask for one by its number."
            )
        for reason in late.unknown.values():
            raise CorruptCheckpointError(
                f"The best step cannot be told, since a record cannot be read. {reason} "
                "Delete that file, or ask for a step by its number."
            )
        if not leader:
            notes = "".join(f" {note}" for note in late.logged.notes)
            raise MissingError(f"No step of {self.place} has a number for {self.best[0]!r}.{notes}")
        return leader[0]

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
        readable = {step: x for step, x in abouts.items() if isinstance(x, About)}
        metrics, attempts, found = self.late_metrics().complete(readable), dict[str, int](), []
        best = ranked_by(metrics, self.best)[:1] if self.best else []
        apart = {n: x.lineage for n, x in readable.items() if x.lineage.monitor_step}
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
            _, stamp, monitor_step = x.lineage
            found.append(replace(summary, attempt=attempt, monitor_step=monitor_step, stamp=stamp))
        return found


def _checked_format(format: str | None) -> str | None:
    if format is not None and format not in LAYOUTS:
        raise UsageError(f"A store's format is {' or '.join(map(repr, LAYOUTS))}; got {format!r}.")
    return format
