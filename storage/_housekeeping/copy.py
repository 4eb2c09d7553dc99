"""Copying any run into a store. A second copy sends only what is new."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from ...core._analysis.table import Record
from ...core._remedies import Message, message_of
from ...core._runtime.text import listing, plural
from ...core._state.selector import Where
from .._errors import CheckpointError, CorruptCheckpointError, StorageError, explained
from .._logs.home import last_name
from .._logs.logged import Logged
from .._logs.settings import RunSettings
from .._look_again import look_again
from .._native import cache_file
from .._native.manifest import About
from .._open.verify import verify
from .._other_runs.run import OtherRun
from .._runs.native import NativeRun
from .._runs.protocol import BaseRun
from .._runs.prune import write_caches
from .._runs.refs import open_listed
from .._runs.save_step import flush_monitors
from .._runs.timeline import Timeline
from .affected import AffectedSteps
from .copy_records import copy_record_files, copy_values
from .rewrite import job_for, write_step
from .same_run import Comparison, origin_of, version_of

_UNCHECKED = ".pytree-unchecked.json"
"""Lists the steps that a copy is writing, so that after a kill the next one checks them."""


def copy_run(
    source: BaseRun, store: NativeRun, steps: list[int] | None, where: Where, *, dedupe: bool
) -> AffectedSteps:
    """Copy these steps, or all, and everything else of the run. Nothing is deleted."""
    if isinstance(source, NativeRun):
        flush_monitors(source)
    with explained("copy to", store.place):
        return _Copy(source, store, where, dedupe).run(steps)


@dataclass
class _Copy:
    """One copy. What is damaged in the source is left out, and raised once the rest is copied."""

    source: BaseRun
    store: NativeRun
    where: Where
    dedupe: bool
    rows: list[Record] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def run(self, asked: list[int] | None) -> AffectedSteps:
        source, store, timeline = self.source, self.store, Timeline(self.source)
        listed = [x.step for x in timeline.checkpoints]
        steps = listed if asked is None else asked
        if not steps and not timeline.curves and not timeline.steps:
            raise CheckpointError(f"Nothing was copied: {source.why_empty()}")
        for step in steps[-1:]:  # a selector that does not fit must fail before a store is made
            with suppress(CorruptCheckpointError, FileNotFoundError):
                job_for(open_listed(source, step), self.where, store, None)
        with store.changing(creating=True):
            lacking = Comparison(source, timeline, store).lacking(steps, self.where)
            self._write_settings()
            records = self._copy_record_files()
            values = self._copy_values(timeline, {*store.steps(), *lacking})
            self._copy_steps(sorted({*lacking, *self._unsound_leftovers(listed)}))
            if not (held := set(store.steps())).issuperset(lacking):
                values += self._copy_values(timeline, held)
            tags = self._copy_tags()
            write_caches(store, [row["step"] for row in self.rows])
        counts = {"record": records, "logged value": values, "tag": tags}
        others = ", ".join(plural(count, noun) for noun, count in counts.items() if count)
        notes = [f"Also copied: {others}."] if others else []
        self.failures += [x.reason for x in timeline.logged.unread] + [*map(str, source.unlisted())]
        if (gone := [str(step) for step in steps if step not in held]) and not self.failures:
            text = f"Not copied, since they were deleted meanwhile: {listing(gone)}."
            (notes if asked is None else self.failures).append(text)
        if self.failures:
            start = f"{source} was not copied in full. All else is in {store}."
            raise CheckpointError(Message(start, *(Message("\n  ", x) for x in self.failures)))
        if earlier := len(held.intersection(steps)) - len(self.rows):
            notes.insert(0, f"Already there: {plural(earlier, 'step')}.")
        notes += [*timeline.logged.notes, *self._left_behind(steps)]
        return AffectedSteps("copy", f"of {source} to {store}", self.rows, notes)

    def _write_settings(self) -> None:
        source, files = self.source, self.store.files
        settings = files.settings()
        assert settings is not None
        theirs = source.best_rules if isinstance(source, NativeRun) else [source.best]
        rules = list(
            dict.fromkeys(filter(None, [source.best_asked, *self.store.best_rules, *theirs]))
        )
        origin = origin_of(source)
        wanted = settings._replace(
            best_rules=rules, copy_of="" if origin == settings.id else origin
        )
        if wanted != settings:
            files.write_settings(wanted)

    def _copy_record_files(self) -> int:
        if not isinstance(self.source, NativeRun):
            return 0
        count, damage = copy_record_files(self.source, self.store)
        self.failures += damage
        return count

    def _copy_values(self, timeline: Timeline, held: set[int]) -> int:
        """Record the values that neither a record nor one of the `held` checkpoints has."""
        copied = [x for x in timeline.checkpoints if x.step in held]
        saved = {x.step: x.metrics for x in copied}
        if isinstance(self.source, NativeRun):  # a summary also has what was logged apart from it
            abouts = self.source.abouts(list(saved))
            saved = {step: x.metrics for step, x in abouts.items() if isinstance(x, About)}
        own = Logged.of((x.moment, saved.get(x.step, {})) for x in copied)
        known, moments = Timeline(self.store).logged | own, [x.moment for x in timeline.checkpoints]
        return copy_values(timeline.curves, known.curves, sorted(moments), self.store)

    def _unsound_leftovers(self, listed: list[int]) -> Iterator[int]:
        """The steps that a killed copy wrote, and that fail their check now."""
        unchecked = cache_file.read_cache(self.store.place, _UNCHECKED) or []
        for step in set(unchecked).intersection(self.store.steps(), listed):
            try:
                verify(open_listed(self.store, step), None)
            except CorruptCheckpointError:
                yield step

    def _copy_steps(self, lacking: list[int]) -> None:
        store = self.store
        if lacking:
            cache_file.write_cache(store.place, _UNCHECKED, lacking)
        held = store.steps()
        for step in lacking:
            try:
                look_again(functools.partial(self._write, step, held))
            except StorageError:
                raise
            except CheckpointError as error:
                if step in self.source.steps():
                    self.failures.append(Message(f"Step {step}: ", message_of(error)))
                continue
            held = sorted({*held, step})
            self._check(step)
        if store.place.has(_UNCHECKED):
            store.place.remove(_UNCHECKED)

    @functools.cached_property
    def _settings(self) -> RunSettings:
        return self.source.settings()

    def _write(self, step: int, held: list[int]) -> None:
        checkpoint = open_listed(self.source, step)
        metadata = None if checkpoint._contents.manifest else checkpoint.metadata
        if isinstance(metadata, dict):
            metadata = self._settings | metadata
        job = job_for(checkpoint, self.where, self.store, metadata)
        job.copy_of, job.dedupe = version_of(checkpoint._contents), self.dedupe
        write_step(job, self.store, held)

    def _check(self, step: int) -> None:
        """Read a step back. One that is not as it was written must not pass for a copy."""
        try:
            verify(copy := open_listed(self.store, step), None, advise=False)
        except CorruptCheckpointError as error:
            self.store.uncache([step])
            self.store.files.delete([step], self.store.layout)
            raise CorruptCheckpointError(
                f"The copy of step {step} did not read back as written, and was deleted. {error}"
            ) from None
        manifest = copy._contents.manifest
        self.rows.append({"step": step, "sent_bytes": manifest and manifest.about.new_bytes})

    def _copy_tags(self) -> int:
        steps, held = set(self.store.steps()), self.store.files.tags([])
        new = {k: n for k, n in self.source.tags().items() if n in steps and held.get(k) != n}
        for name, step in new.items():
            self.store.files.tag(name, step)
        return len(new)

    def _left_behind(self, steps: list[int]) -> Iterator[str]:
        """What another tool's folder has besides, for a user who is about to delete it."""
        if not isinstance(source := self.source, OtherRun):
            return
        with suppress(CheckpointError):
            for step in steps[-1:]:
                own = source.contents(step).paths
                names = [last_name(str(x)) for x in source.beside(step) if x.path not in own]
                if names := [name for name in names if not name.endswith(".ckpt")]:
                    yield f"Not copied, of each step: {listing(names)}."
        if others := source.unnumbered():
            yield f"Not copied, since it is no step: the model in {listing(others)}."
