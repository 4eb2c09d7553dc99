"""Lightning's checkpoints: `.ckpt` files, each of which records its own step."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ...core._analysis.curves import Curve
from ...core._runtime.text import listing, natural_key
from ...core._state.flat import Flat
from ...core._warnings import warn
from .._errors import CheckpointError, SeveralRunsError
from .._logs import metrics_csv
from .._logs.home import CHECKPOINT_FOLDERS, home_of, last_name
from .._logs.logged import Logged, losses_first
from .._open.contents import read_contents
from .._places.protocol import Readable, Version, map_requests
from .cache import StepCache
from .lightning_header import Callback, Header, NotLightningError, ends_in, header_in
from .steps import (
    OtherStep,
    RunKind,
    RunListing,
    UnreadableStep,
    follow_inside,
    labelled_step,
    mixed_listing,
)

_SUFFIX, _LOGS = ".ckpt", "lightning_logs"
_META = "meta.pt"  # in a sharded checkpoint: all but its arrays, written last
_VERSION = re.compile(r"version_[0-9]+")
_USUAL = re.compile(r"epoch=[0-9]+-step=[0-9]+\.ckpt")
_OF_A_STEP = re.compile(r"(?<![a-z_])(epoch|step)=[0-9]+")
_MOST_SLASHES = 4
_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")
_RENAMED = re.compile(r".*-v[0-9]+\.ckpt")  # Lightning adds this if the name is taken


class _CkptFile(NamedTuple):
    """A checkpoint. `marker` is the file that has its header: itself, unless it is sharded."""

    name: str
    place: Readable
    marker: Readable
    version: Version
    time: float | None
    header: Header | None
    error: CheckpointError | None = None

    def is_current(self) -> bool:
        return self.marker.version() == self.version


class LightningFolder(RunKind):
    title, bookkeeping = "Lightning", ("callbacks/", "loops/")

    home: Readable

    def __init__(self, folder: Readable) -> None:
        self._folder, self.home = folder, home_of(folder)
        self._headers: list[Header] = []
        self._csv: tuple[Version | None, Logged] = None, Logged()

    @staticmethod
    def within(folder: Readable, names: list[str]) -> LightningFolder | None:
        """The run in a folder of checkpoints, or in one of those that Lightning makes above it."""
        found = [*_runs_in(folder, names)]
        runs = [run for run, has_steps in found if has_steps] or [run for run, _ in found]
        if len(runs) > 1:
            choices = [str(run.home) for run in runs]
            raise SeveralRunsError(
                f"{folder} holds several runs of Lightning: {listing(choices[::-1])}. "
                f"Open one of them, such as {choices[-1]!r}."
            )
        return runs[0] if runs else None

    def logs_version(self) -> object:
        return [x for x in (super().logs_version(), self.home.version(metrics_csv.NAME)) if x]

    def logged(self, listing: RunListing) -> Logged:
        if (version := self.home.version(metrics_csv.NAME)) != self._csv[0]:
            self._csv = version, metrics_csv.read_csv(self.home)
        logged = super().logged(listing) | self._csv[1]
        curves = dict(logged.curves)
        if "hp_metric" in curves and (curves["hp_metric"].values == -1).all():  # a placeholder
            del curves["hp_metric"]
        # A logger counts from 0, and a checkpoint counts the steps that were taken.
        logged = logged.with_curves({k: Curve(x.steps + 1, x.values) for k, x in curves.items()})
        if _counts_alike(self._headers, logged.curves.get("epoch")):
            return logged
        return logged.apart(logged.curves, "it counts batches, and the checkpoints may not")

    def listing(self) -> RunListing:
        unlisted: list[UnreadableStep] = []
        return replace(self._listing(unlisted), unlisted=unlisted)

    def _listing(self, unlisted: list[UnreadableStep]) -> RunListing:
        names = _checkpoints(self._folder, self._folder.names())
        files = filter(None, map_requests(self._folder, lambda x: self._file(x, unlisted), names))
        by_step: dict[int, list[_CkptFile]] = {}
        for file in sorted(files, key=lambda file: file.time or 0):
            number = file.header.step if file.header else labelled_step(file.name)
            if number is not None:
                by_step.setdefault(number, []).append(file)
            else:
                warn(f"{file.place} is left out of the run: {file.error}")
                if file.error and not isinstance(file.error, NotLightningError):
                    unlisted.append(UnreadableStep(file.error))
        sound = [x for n in sorted(by_step) for x in by_step[n] if x.header]
        self._headers = [x.header for x in sound if x.header]
        callbacks = self._headers[-1].callbacks if sound else []
        bests = [next((k for k in names if ends_in(x.best, k)), x.best) for x in callbacks]
        steps = {number: _step(held, bests) for number, held in by_step.items()}
        if pair := _contradicting(sound):
            return mixed_listing(self._folder, steps, *pair)
        if len(callbacks) != 1:
            several = f"keeps a best step for each of {listing([x.metric for x in callbacks])}"
            none = "names no best step: no ModelCheckpoint had a monitor, or it saved only weights"
            return RunListing(steps, None, several if callbacks else none)
        metric, mode, best, _ = callbacks[0]
        best = bests[0] if bests[0] in names else last_name(best)
        return RunListing(steps, best, rule=(metric, mode) if mode else None)

    def _file(self, name: str, unlisted: list[UnreadableStep] | None = None) -> _CkptFile | None:
        place = follow_inside(self._folder, name, unlisted, labelled_step(name))
        is_sharded = place is not None and place.version() is None
        marker = follow_inside(place, _META, unlisted) if place and is_sharded else place
        if place is None or marker is None or (version := marker.version()) is None:
            return None
        file = _CkptFile(name, place, marker, version, marker.written_at(), None)
        cache = StepCache((marker, f"lightning's header {name}"), [marker])
        try:
            fields: Any = cache.get("")
            if not isinstance(fields, list):
                fields = list(
                    header_in(Flat.of(read_contents(marker).decode(False)).root, name, is_sharded)
                )
                if file.is_current():
                    cache.keep({"": fields})
        except CheckpointError as error:
            return file._replace(error=error) if marker.version() else None
        step, metrics, logged, callbacks = fields
        callbacks = [Callback(*x) for x in callbacks]
        return file._replace(header=Header(step, metrics, logged, callbacks))


def _runs_in(folder: Readable, names: list[str]) -> Iterator[tuple[LightningFolder, bool]]:
    """Each run in or below a folder, and whether it has checkpoints."""
    if files := _checkpoints(folder, names):
        run = LightningFolder(folder)
        # Other tools use the suffix too. The usual names suffice even if no file can be read.
        if any(map(_USUAL.fullmatch, files)) or any(x and x.header for x in map(run._file, files)):
            yield run, True
        return
    below = [x for x in names if x in (*CHECKPOINT_FOLDERS, _LOGS) or _VERSION.fullmatch(x)]
    inner = (folder.child(name) for name in sorted(below, key=natural_key))
    yield from (runs := [run for x in inner for run in _runs_in(x, x.names())])
    has_logs = "hparams.yaml" in names or metrics_csv.NAME in names
    if not runs and has_logs and _VERSION.fullmatch(last_name(folder.path)):
        yield LightningFolder(folder.child(CHECKPOINT_FOLDERS[0])), False


def _checkpoints(folder: Readable, names: list[str]) -> list[str]:
    """The keys of a folder's checkpoints. A slash in a metric's name puts one in a subfolder.

    `{epoch}-{val/loss}` gives `epoch=3-val/loss=0.5.ckpt`. A subfolder that names no epoch or step
    counts only where the folder is known to be one of checkpoints, since it may be another run.
    """
    visible = [name for name in names if not name.startswith(".")]
    found = [name for name in visible if name.endswith(_SUFFIX)]
    is_known = bool(found) or last_name(folder.path) in CHECKPOINT_FOLDERS
    for name in (x for x in visible if not x.endswith(_SUFFIX)):
        if _OF_A_STEP.search(name) or (is_known and "=" not in name):
            found += _rest_of_names(folder, name, _MOST_SLASHES)
    return sorted(found)


def _rest_of_names(folder: Readable, start: str, slashes: int) -> Iterator[str]:
    """The keys that go on from `start` with the rest of a metric's name, and its value."""
    for name in folder.child(start).names():
        if re.match(r"(?!epoch=|step=)[\w@-]+=", name) and name.endswith(_SUFFIX):
            yield f"{start}/{name}"
        elif slashes > 1 and re.match(r"(?!epoch=|step=)[\w@-]+(=|$)", name):
            yield from _rest_of_names(folder, f"{start}/{name}", slashes - 1)


def _counts_alike(headers: list[Header], epochs: Curve | None) -> bool:
    """Whether the loggers' steps are the checkpoints'. Weights alone show it by their epoch."""
    unsure = [x for x in headers if not x.logged]
    if not unsure or not epochs:
        return not unsure
    # A logger leaves steps out, so the epoch need only lie between those around the step.
    return all(
        epochs[epochs.steps <= x.step].values.max(initial=0)
        <= x.metrics.get("epoch", -1)
        <= epochs[epochs.steps >= x.step].values.min(initial=epochs.values[-1])
        and x.step < 2 * epochs.steps[-1]
        for x in unsure
    )


def _contradicting(files: list[_CkptFile]) -> tuple[str, str] | None:
    """Two files that cannot be of one run. `files` come in the order of their steps.

    Within a run a step has one score, and the best score so far never gets worse.
    """
    scores: dict[tuple[int, str], tuple[float, str]] = {}
    bests: dict[tuple[str, str], tuple[float, int, str]] = {}
    for name, header in ((x.name, x.header) for x in files if x.header):
        for metric, mode, _, best in header.callbacks:
            if (own := header.metrics.get(metric)) is not None:
                score, other = scores.setdefault((header.step, metric), (own, name))
                if abs(score - own) > 0:
                    return other, name
            if best is not None and mode:
                now = (best if mode == "min" else -best), header.step, name
                before = bests[metric, mode] = min(bests.get((metric, mode), now), now)
                if before[0] < now[0] and before[1] < now[1]:
                    return before[2], name
    return None


def _step(files: list[_CkptFile], bests: list[str]) -> OtherStep:
    """The step that several files hold, since each callback may save it. Oldest file first."""
    named = [x for x in files if not _LAST.fullmatch(x.name)]
    sound = [x for x in files if x.header]
    best = [x for x in sound if x.name in bests]
    chosen = (best or [x for x in named if x.header] or sound or files)[-1]
    rivals: tuple[Readable, ...] = ()
    if any(_RENAMED.fullmatch(x.name) for x in files):  # by a second callback, or by a second run
        rivals, sound = tuple(x.place for x in sound if x is not chosen), []
    headers = [x.header for x in (*sound, chosen) if x.header]
    metrics = {key: x for header in headers for key, x in header.metrics.items()}
    tags = tuple(x.name.removesuffix(_SUFFIX) for x in files if x not in named)
    metrics = {name: metrics[name] for name in losses_first(metrics)}
    step = OtherStep(chosen.place, chosen.name, chosen.time, metrics, tags, chosen.is_current)
    error = str(chosen.error) if chosen.error else None
    places = [*{x.path: x for file in files for x in (file.place, file.marker)}.values()]
    return replace(step, error=error, beside=lambda: places, rivals=rivals)
