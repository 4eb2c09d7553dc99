"""Lightning's checkpoints: `.ckpt` files, each of which records its own step."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ...core._arrays.lazy import is_lazy
from ...core._runtime.text import listing, natural_key
from ...core._tree.branch import Branch
from ...core._warnings import warn
from .._errors import CheckpointError, UsageError
from .._limits import MAX_BYTES
from .._open.contents import read_contents
from .._places.protocol import Readable, Version, map_requests
from .cache import StepCache
from .steps import (
    OtherStep,
    RunKind,
    RunListing,
    UnreadableStep,
    follow_inside,
    labelled_step,
    last_name,
    mixed_listing,
)

_SUFFIX, _FOLDER, _LOGS = ".ckpt", "checkpoints", "lightning_logs"
_VERSION = re.compile(r"version_[0-9]+")
_USUAL = re.compile(r"epoch=[0-9]+-step=[0-9]+\.ckpt")
_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")
_RENAMED = re.compile(r".*-v[0-9]+\.ckpt")  # Lightning adds this if the name is taken


class _NotLightningError(CheckpointError):
    """A sound file of another tool, which is no step of the run."""


class _Callback(NamedTuple):
    """A ModelCheckpoint that has a metric, with the best file and score that it had seen."""

    metric: str
    mode: str
    best: str
    score: float | None


class _Header(NamedTuple):
    """The step, metrics and callbacks that one file records. They are cached as JSON.

    Attributes:
        logged: Whether the loggers' steps match `step`. With several optimizers they do not.
    """

    step: int
    metrics: dict[str, float]
    logged: bool
    callbacks: list[_Callback]


class _CkptFile(NamedTuple):
    name: str
    place: Readable
    version: Version
    time: float | None
    header: _Header | None
    error: CheckpointError | None = None

    def is_current(self) -> bool:
        return self.place.version() == self.version


class LightningFolder(RunKind):
    title, bookkeeping = "Lightning", ("callbacks/", "loops/")

    def __init__(self, folder: Readable, logs: Readable | None) -> None:
        self._folder, self._logs = folder, logs

    @staticmethod
    def within(folder: Readable, names: list[str]) -> LightningFolder | None:
        """The run in a folder of checkpoints, or in one of those that Lightning makes above it."""
        if files := _checkpoints(names):
            logs = folder.parent() if last_name(folder.path) == _FOLDER else None
            found = LightningFolder(folder, logs)
            # Other tools use the suffix too. The usual names suffice even if no file can be read.
            usual = any(map(_USUAL.fullmatch, files))
            return found if usual or any(x and x.header for x in map(found._file, files)) else None
        below = [x for x in names if x in (_FOLDER, _LOGS) or _VERSION.fullmatch(x)]
        inner = (folder.child(name) for name in sorted(below, key=natural_key))
        runs = [run for x in inner if (run := LightningFolder.within(x, x.names()))]
        if len(runs) > 1:
            choices = [str(run._logs or run._folder) for run in runs]
            raise UsageError(
                f"{folder} holds several runs of Lightning: {listing(choices[::-1])}. "
                f"Open one of them, such as {choices[-1]!r}."
            )
        return runs[0] if runs else None

    def listing(self) -> RunListing:
        unlisted: list[UnreadableStep] = []
        return replace(self._listing(unlisted), unlisted=unlisted)

    def _listing(self, unlisted: list[UnreadableStep]) -> RunListing:
        names = _checkpoints(self._folder.names())
        files = filter(None, map_requests(self._folder, lambda x: self._file(x, unlisted), names))
        by_step: dict[int, list[_CkptFile]] = {}
        for file in sorted(files, key=lambda file: file.time or 0):
            number = file.header.step if file.header else labelled_step(file.name)
            if number is not None:
                by_step.setdefault(number, []).append(file)
            else:
                warn(f"{file.place} is left out of the run: {file.error}")
                if file.error and not isinstance(file.error, _NotLightningError):
                    unlisted.append(UnreadableStep(file.error))
        sound = [x for n in sorted(by_step) for x in by_step[n] if x.header]
        callbacks = sound[-1].header.callbacks if sound and sound[-1].header else []
        logged, bests = _logged_metrics(self._logs), [x.best for x in callbacks]
        steps = {number: _step(number, held, logged, bests) for number, held in by_step.items()}
        if pair := _contradicting(sound):
            return mixed_listing(self._folder, steps, *pair)
        if len(callbacks) != 1:
            several = f"keeps a best step for each of {listing([x.metric for x in callbacks])}"
            none = "names no best step: no ModelCheckpoint had a monitor, or it saved only weights"
            return RunListing(steps, None, several if callbacks else none)
        metric, mode, best, _ = callbacks[0]
        return RunListing(steps, best, rule=(metric, mode) if mode else None)

    def _file(self, name: str, unlisted: list[UnreadableStep] | None = None) -> _CkptFile | None:
        place = follow_inside(self._folder, name, unlisted, labelled_step(name))
        if place is None or (version := place.version()) is None:
            return None
        time, cache = place.written_at(), StepCache((place, f"lightning {name}"), [place])
        try:
            fields: Any = cache.get("")
            if not isinstance(fields, list):
                fields = list(_header_in(read_contents(place).decode(False), name))
                if place.version() == version:
                    cache.keep({"": fields})
        except CheckpointError as error:
            return _CkptFile(name, place, version, time, None, error) if place.version() else None
        step, metrics, logged, callbacks = fields
        header = _Header(step, metrics, logged, [_Callback(*x) for x in callbacks])
        return _CkptFile(name, place, version, time, header)


def _checkpoints(names: list[str]) -> list[str]:
    return sorted(x for x in names if x.endswith(_SUFFIX) and not x.startswith("."))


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


def _step(
    number: int, files: list[_CkptFile], logged: Mapping[int, dict[str, float]], bests: list[str]
) -> OtherStep:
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
    if chosen.header and chosen.header.logged:
        metrics = logged.get(number - 1, {}) | metrics  # loggers count from 0
    order = sorted(metrics, key=lambda name: name == "epoch")
    tags = tuple(x.name.removesuffix(_SUFFIX) for x in files if x not in named)
    metrics = {name: metrics[name] for name in order}
    step = OtherStep(chosen.place, chosen.name, chosen.time, metrics, tags, chosen.is_current)
    error = str(chosen.error) if chosen.error else None
    return replace(step, error=error, beside=lambda: [x.place for x in files], rivals=rivals)


def _entries(node: object) -> dict[str, object]:
    """The entries of a dict in an opened tree, by the text of their keys."""
    if type(node) is not Branch:
        return {}
    return {
        str(getattr(key, "key", key)): x for key, x in zip(node.keys, node.children, strict=True)
    }


def _score(leaf: object) -> float | None:
    return float(leaf) if is_lazy(leaf) and leaf.shape == () else None


def _header_in(tree: object, name: str) -> _Header:
    top = _entries(tree)
    step, epoch = top.get("global_step"), top.get("epoch")
    if type(step) is not int or step < 0 or "state_dict" not in top:
        raise _NotLightningError("it lacks the global_step and state_dict that Lightning writes.")
    metrics: dict[str, float] = {"epoch": epoch} if type(epoch) is int else {}
    callbacks = []
    for key, node in _entries(top.get("callbacks")).items():
        state = _entries(node)
        metric, best = state.get("monitor"), state.get("best_model_path")
        if isinstance(metric, str) and isinstance(best, str) and best:
            mode = re.search(r"'mode': '(min|max)'", key)
            top_score = _score(state.get("best_model_score"))
            callbacks.append(_Callback(metric, mode[1] if mode else "", last_name(best), top_score))
            # Its `current_score` is that of the last file that it kept, which may be an older one.
            for path, score in _entries(state.get("best_k_models")).items():
                if last_name(path) == name and (own := _score(score)) is not None:
                    metrics[metric] = own
    loop = _entries(_entries(top.get("loops")).get("fit_loop"))
    batches = _entries(loop.get("epoch_loop.state_dict")).get("_batches_that_stepped")
    return _Header(step, metrics, type(batches) is int and 0 <= step - batches <= 1, callbacks)


def _logged_metrics(logs: Readable | None) -> dict[int, dict[str, float]]:
    """The metrics that Lightning's CSVLogger wrote, by the logger's step."""
    found: dict[int, dict[str, float]] = {}
    file = logs and follow_inside(logs, "metrics.csv")
    if file and (version := file.version()) and version.size <= MAX_BYTES:
        # Training may add to it at any time, so the last line may be half there.
        text = file.read("", MAX_BYTES).decode(errors="replace").rpartition("\n")[0]
        with suppress(csv.Error):
            for row in csv.DictReader(io.StringIO(text)):
                with suppress(KeyError, TypeError, ValueError):
                    numbers = {name: float(x) for name, x in row.items() if x and name != "step"}
                    found.setdefault(int(row["step"]), {}).update(numbers)
    return found
