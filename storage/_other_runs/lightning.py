"""Lightning's checkpoints: `.ckpt` files, each of which records its own step."""

from __future__ import annotations

import csv
import functools
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ...core._arrays.lazy import is_lazy
from ...core._runtime.text import listing, natural_key
from ...core._runtime.threads import run_all
from ...core._tree.branch import Branch
from ...core._warnings import warn
from .._errors import CheckpointError, UsageError
from .._limits import MAX_BYTES
from .._open.contents import read_contents
from .._places.protocol import Readable, Version
from .cache import Cache
from .steps import Kind, Listing, Step, Unlisted, inside, labelled_step, last_name, of_several_runs

_SUFFIX, _FOLDER, _LOGS = ".ckpt", "checkpoints", "lightning_logs"
_VERSION = re.compile(r"version_[0-9]+")
_USUAL = re.compile(r"epoch=[0-9]+-step=[0-9]+\.ckpt")
_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")
_AGAIN = re.compile(r".*-v[0-9]+\.ckpt")  # its name for a file whose name was taken


class _NotLightningError(CheckpointError):
    """A sound file of another tool, which is no step of the run."""


class _Watcher(NamedTuple):
    """A ModelCheckpoint that has a metric, with the best file and score that it had seen."""

    metric: str
    mode: str
    best: str
    score: float | None


class _Record(NamedTuple):
    """What one file says of itself. It is cached as JSON.

    Attributes:
        logged: Whether its loggers count steps as it does. With several optimizers they do not.
    """

    step: int
    metrics: dict[str, float]
    logged: bool
    watchers: list[_Watcher]


class _File(NamedTuple):
    name: str
    place: Readable
    version: Version
    time: float | None
    record: _Record | None
    error: CheckpointError | None = None

    def is_current(self) -> bool:
        return self.place.version() == self.version


class LightningFolder(Kind):
    title, bookkeeping = "Lightning", ("callbacks/", "loops/")

    def __init__(self, folder: Readable, logs: Readable | None) -> None:
        self._folder, self._logs = folder, logs

    @staticmethod
    def within(folder: Readable, names: list[str]) -> LightningFolder | None:
        """The run in a folder of checkpoints, or in one of those that Lightning makes above it."""
        if files := _checkpoints(names):
            logs = folder.parent() if last_name(folder.path) == _FOLDER else None
            found = LightningFolder(folder, logs)
            # Other tools use the suffix too. Its usual names tell even if no file can be read.
            usual = any(map(_USUAL.fullmatch, files))
            return found if usual or any(x and x.record for x in map(found._file, files)) else None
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

    def listing(self) -> Listing:
        unlisted: list[Unlisted] = []
        return replace(self._listing(unlisted), unlisted=unlisted)

    def _listing(self, unlisted: list[Unlisted]) -> Listing:
        names = _checkpoints(self._folder.names())
        tasks = (functools.partial(self._file, name, unlisted) for name in names)
        files = [file for file in run_all(tasks, self._folder.threads or 1) if file]
        by_step: dict[int, list[_File]] = {}
        for file in sorted(files, key=lambda file: file.time or 0):
            number = file.record.step if file.record else labelled_step(file.name)
            if number is not None:
                by_step.setdefault(number, []).append(file)
            else:
                warn(f"{file.place} is left out of the run: {file.error}")
                if file.error and not isinstance(file.error, _NotLightningError):
                    unlisted.append(Unlisted(file.error))
        sound = [x for n in sorted(by_step) for x in by_step[n] if x.record]
        watchers = sound[-1].record.watchers if sound and sound[-1].record else []
        logged, bests = _logged(self._logs), [x.best for x in watchers]
        steps = {number: _step(number, held, logged, bests) for number, held in by_step.items()}
        if pair := _contradicting(sound):
            return of_several_runs(self._folder, steps, *pair)
        if len(watchers) != 1:
            several = f"keeps a best step for each of {listing([x.metric for x in watchers])}"
            none = "names no best step: no ModelCheckpoint had a monitor, or it saved only weights"
            return Listing(steps, None, several if watchers else none)
        metric, mode, best, _ = watchers[0]
        return Listing(steps, best, rule=(metric, mode) if mode else None)

    def _file(self, name: str, unlisted: list[Unlisted] | None = None) -> _File | None:
        place = inside(self._folder, name, unlisted, labelled_step(name))
        if place is None or (version := place.version()) is None:
            return None
        time, cache = place.written_at(), Cache((place, f"lightning {name}"), [place])
        try:
            fields: Any = cache.get("")
            if not isinstance(fields, list):
                fields = list(_record_in(read_contents(place).decode(False), name))
                if place.version() == version:
                    cache.keep({"": fields})
        except CheckpointError as error:
            return _File(name, place, version, time, None, error) if place.version() else None
        step, metrics, logged, watchers = fields
        record = _Record(step, metrics, logged, [_Watcher(*x) for x in watchers])
        return _File(name, place, version, time, record)


def _checkpoints(names: list[str]) -> list[str]:
    return sorted(x for x in names if x.endswith(_SUFFIX) and not x.startswith("."))


def _contradicting(files: list[_File]) -> tuple[str, str] | None:
    """Two files that cannot be of one run. `files` come in the order of their steps.

    Within a run a step has one score, and the best score so far never gets worse.
    """
    scores: dict[tuple[int, str], tuple[float, str]] = {}
    bests: dict[tuple[str, str], tuple[float, int, str]] = {}
    for name, record in ((x.name, x.record) for x in files if x.record):
        for metric, mode, _, best in record.watchers:
            if (own := record.metrics.get(metric)) is not None:
                score, other = scores.setdefault((record.step, metric), (own, name))
                if abs(score - own) > 0:
                    return other, name
            if best is not None and mode:
                now = (best if mode == "min" else -best), record.step, name
                before = bests[metric, mode] = min(bests.get((metric, mode), now), now)
                if before[0] < now[0] and before[1] < now[1]:
                    return before[2], name
    return None


def _step(
    number: int, files: list[_File], logged: Mapping[int, dict[str, float]], bests: list[str]
) -> Step:
    """Several callbacks may each save the same step. `files` come oldest first."""
    named = [x for x in files if not _LAST.fullmatch(x.name)]
    sound = [x for x in files if x.record]
    best = [x for x in sound if x.name in bests]
    chosen = (best or [x for x in named if x.record] or sound or files)[-1]
    rivals: tuple[Readable, ...] = ()
    if any(_AGAIN.fullmatch(x.name) for x in files):  # by a second callback, or by a second run
        rivals, sound = tuple(x.place for x in sound if x is not chosen), []
    records = [x.record for x in (*sound, chosen) if x.record]
    metrics = {key: x for record in records for key, x in record.metrics.items()}
    if chosen.record and chosen.record.logged:
        metrics = logged.get(number - 1, {}) | metrics  # loggers count from 0
    order = sorted(metrics, key=lambda name: name == "epoch")
    tags = tuple(x.name.removesuffix(_SUFFIX) for x in files if x not in named)
    metrics = {name: metrics[name] for name in order}
    step = Step(chosen.place, chosen.name, chosen.time, metrics, tags, chosen.is_current)
    error = str(chosen.error) if chosen.error else None
    return replace(step, error=error, beside=lambda: [x.place for x in files], rivals=rivals)


def _parts(node: object) -> dict[str, object]:
    """The entries of a dict in an opened tree, by the text of their keys."""
    if type(node) is not Branch:
        return {}
    return {
        str(getattr(key, "key", key)): x for key, x in zip(node.keys, node.children, strict=True)
    }


def _score(leaf: object) -> float | None:
    return float(leaf) if is_lazy(leaf) and leaf.shape == () else None


def _record_in(tree: object, name: str) -> _Record:
    top = _parts(tree)
    step, epoch = top.get("global_step"), top.get("epoch")
    if type(step) is not int or step < 0 or "state_dict" not in top:
        raise _NotLightningError("it lacks the global_step and state_dict that Lightning writes.")
    metrics: dict[str, float] = {"epoch": epoch} if type(epoch) is int else {}
    watchers = []
    for key, node in _parts(top.get("callbacks")).items():
        state = _parts(node)
        metric, best = state.get("monitor"), state.get("best_model_path")
        if isinstance(metric, str) and isinstance(best, str) and best:
            mode = re.search(r"'mode': '(min|max)'", key)
            top_score = _score(state.get("best_model_score"))
            watchers.append(_Watcher(metric, mode[1] if mode else "", last_name(best), top_score))
            # Its `current_score` is that of the last file that it kept, which may be an older one.
            for path, score in _parts(state.get("best_k_models")).items():
                if last_name(path) == name and (own := _score(score)) is not None:
                    metrics[metric] = own
    loop = _parts(_parts(top.get("loops")).get("fit_loop"))
    batches = _parts(loop.get("epoch_loop.state_dict")).get("_batches_that_stepped")
    return _Record(step, metrics, type(batches) is int and 0 <= step - batches <= 1, watchers)


def _logged(logs: Readable | None) -> dict[int, dict[str, float]]:
    """What its CSVLogger wrote, by the logger's step."""
    found: dict[int, dict[str, float]] = {}
    file = logs and inside(logs, "metrics.csv")
    if file and (version := file.version()) and version.size <= MAX_BYTES:
        # Training may add to it at any time, so the last line may be half there.
        text = file.read("", MAX_BYTES).decode(errors="replace").rpartition("\n")[0]
        with suppress(csv.Error):
            for row in csv.DictReader(io.StringIO(text)):
                with suppress(KeyError, TypeError, ValueError):
                    numbers = {name: float(x) for name, x in row.items() if x and name != "step"}
                    found.setdefault(int(row["step"]), {}).update(numbers)
    return found
