"""Whether a store may take a copy of a run, and which steps it still lacks."""

from __future__ import annotations

import secrets
from collections.abc import Mapping

import numpy as np

from ...core._analysis.curves import Curve
from ...core._analysis.diff import diff
from ...core._runtime.text import listing
from ...core._state.selector import Where
from .._errors import CheckpointError, ExistsError
from .._native.manifest import About, checksum
from .._open.checkpoint import Checkpoint
from .._open.contents import Contents
from .._runs.native import NativeRun
from .._runs.protocol import BaseRun
from .._runs.refs import open_listed
from .._runs.timeline import Timeline
from .rewrite import kept_paths


def origin_of(run: BaseRun) -> str:
    """A name that a run and all its copies share. It shows no path."""
    settings = run.files.settings() if isinstance(run, NativeRun) else None
    if settings and (name := settings.copy_of or settings.id):
        return name
    path = run.home.path if run.home else run.path
    return checksum(ascii(path).encode()) if run.has_path else secrets.token_hex(8)


def version_of(step: Contents) -> str:
    """Text that changes with a step's files. It is random if a change could go unnoticed."""
    if step.manifest:
        return step.manifest.about.id
    versions = [x[:2] for place in (step.place, *step.parts) if (x := place.version())]
    is_known = step.time or any(tag for _, tag in versions)
    return checksum(ascii([step.time, versions]).encode()) if is_known else secrets.token_hex(8)


class Comparison:
    """Compares a run with the store that is to take its copy. It raises if they are two runs."""

    def __init__(self, source: BaseRun, timeline: Timeline, store: NativeRun) -> None:
        self._source, self._timeline, self._store = source, timeline, store
        self._held = store.abouts(store.steps())
        self._shared: set[int] = set()

    def lacking(self, steps: list[int], where: Where) -> list[int]:
        """Those of `steps` that the store lacks, or has with fewer leaves or older values."""
        wanted, found, differing = set(steps), [], []
        for step in (x.step for x in self._timeline.checkpoints):
            if not isinstance(about := self._held.get(step), About):
                found += [step] if step in wanted else []
                continue
            try:
                original, copy = open_listed(self._source, step), open_listed(self._store, step)
            except CheckpointError:  # the copy will tell, unless the step has gone
                found += [step] if step in wanted else []
                continue
            if not _is_same_step(original, copy, about):
                differing.append(step)
                continue
            self._shared.add(step)
            if step in wanted and self._is_outdated(original, copy, where):
                found.append(step)
        self._require_related(differing)
        return found

    def _is_outdated(self, original: Checkpoint, copy: Checkpoint, where: Where) -> bool:
        paths = kept_paths(original, where, self._store)
        is_older = original._contents.manifest and (copy.time or 0) < (original.time or 0)
        if not is_older and paths <= set(copy._flat.paths):
            return False
        if lost := [path for path in copy._flat.paths if path not in paths]:
            raise ExistsError(
                f"Nothing was copied: step {copy.step} of {self._store} would be replaced, and "
                f"lose {listing(lost, 3)}. Select those leaves too, or delete that step first."
            )
        return True

    def _require_related(self, differing: list[int]) -> None:
        source, store = self._source, self._store
        keys = {x.key for x in store.files.record_entries(pruned=True)}
        entries = source.files.record_entries(pruned=True) if isinstance(source, NativeRun) else []
        if not self._held and not keys:
            return
        is_related = origin_of(source) == origin_of(store) or any(x.key in keys for x in entries)
        if not is_related and not self._shared:
            raise self._refusal("it holds another run")
        pruned = {x.stamp: x.step for x in entries if x.is_pruned}
        held = {step: x for step, x in self._held.items() if isinstance(x, About)}
        self._shared |= {step for step, x in held.items() if x.lineage.stamp in pruned}
        self._shared -= set(differing)
        settings = source.files.settings() if isinstance(source, NativeRun) else None
        # Training went back if it saved a step, or was rewound to one, below an older step.
        saves = [(x.step, x.stamp or 0) for x in self._timeline.checkpoints]
        saves += settings.rewinds if settings else ()
        for step in sorted(held.keys() - self._shared):
            lineage = held[step].lineage
            if step in differing:
                raise self._refusal(f"its step {step} is another save", step)
            if not held[step].copy_of and step > max(self._shared, default=-1):
                raise self._refusal(f"its step {step} was saved there, and not copied", step)
            stamps = [stamp for n, stamp in saves if n < step]
            stamps += (stamp for stamp, n in pruned.items() if n <= (lineage.monitor_step or step))
            if max(stamps, default=0) > lineage.stamp:
                raise self._refusal(f"the run has since gone back to before its step {step}", step)
        if not isinstance(source, NativeRun):  # its folder may have been used for another run
            self._require_same_metrics(Timeline(store).curves)

    def _require_same_metrics(self, copied: Mapping[str, Curve]) -> None:
        """Those before the last copied step must agree. Later ones may have been trained again."""
        for name in sorted(copied.keys() & self._timeline.curves.keys()):
            old, new = copied[name], self._timeline.curves[name]
            old = old[old.steps < max(self._held, default=old.steps[0] + 1)]
            steps, i, j = np.intersect1d(old.steps, new.steps, return_indices=True)
            # TensorBoard has rounded what the Trainer's own log has in full.
            agree = np.isclose(old.values[i], new.values[j], rtol=1e-6, atol=0, equal_nan=True)
            if not agree.all():
                raise self._refusal(f"it has another {name} at step {steps[~agree][0]}")

    def _refusal(self, reason: str, parting: int = 0) -> ExistsError:
        """`parting` is the store's first step that the run does not share."""
        advice = "Choose another store."
        if (last := max((n for n in self._shared if n < parting), default=None)) is not None:
            advice = (
                f"Choose another store, or delete what this one has after step {last}: "
                f"pt.Store({str(self._store)!r}).rewind({last})"
            )
        return ExistsError(
            f"Nothing was copied: {self._store} is no copy of {self._source} as that is now, since "
            f"{reason}. Copying would mix two runs. {advice}"
        )


def _is_same_step(original: Checkpoint, copy: Checkpoint, about: About) -> bool:
    if manifest := original._contents.manifest:
        if manifest.about.lineage.stamp == about.lineage.stamp > (about.step or 0):
            return True
    elif about.copy_of == version_of(original._contents):
        return True
    # Another tool's files may have been moved or touched since, so only their values can tell.
    common = set(original._flat.paths) & set(copy._flat.paths)
    return bool(common) and not diff(original, copy, lambda path, _: path in common)
