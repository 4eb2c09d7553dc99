"""The map of a run: one figure of every leaf at every step, sent a slice of steps at a time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import get_args

import numpy as np

from ..core._analysis import name_heuristics as roles
from ..core._analysis.check import Finding
from ..core._analysis.stats import download_for_stats
from ..core._arrays.spec import Array
from ..storage._errors import CheckpointError
from ..storage._runs.history import weight_of
from ..storage._runs.norms import Norms, StepNorms
from ..storage._runs.protocol import BaseRun
from ..storage._runs.records import Records
from . import messages as m
from .heatmap import MOST_BYTES
from .measuring import TIME_SLICE, StepMeasurement
from .wire import text

MOST_CELLS = 20_000_000
"""The limit on leaves times steps. Above it the map shows every second step, or every fourth.

These are the "regular" steps. A step between them is also shown if one more leaf has NaN or Inf.
"""

_VERSIONS = itertools.count(1)
_GRADIENTS = ("grads/", "gradients/")
_HAS_ROW: Mapping[m.MapFigure, Callable[[str], bool]] = {
    "growth": lambda path: not path.startswith((*_GRADIENTS, "updates/")),
    "change": lambda path: not path.startswith((*_GRADIENTS, "updates/")),
    "gradient": lambda path: path.startswith(_GRADIENTS),
    "ratio": lambda path: path.startswith("updates/"),
    "nonfinite": lambda path: True,
}

SaveKey = tuple[int, Hashable]
"""A step's number, and a value that changes when the step is written again."""


class _NeedsDownloadError(Exception):
    """A step's statistics need a download. The argument is its size in bytes."""


class RunMap:
    """The map of a run's checkpoints, or of its records. Every step is searched for NaN and Inf.

    Attributes:
        version: Changes whenever the page must drop the steps that it was sent.
    """

    def __init__(self, run: BaseRun, *, recorded: bool, most_cells: int = MOST_CELLS) -> None:
        self._run, self.is_recorded, self._most_cells = run, recorded, most_cells
        self._norms = Norms()
        self._records: Records | None = None
        self._saves: Sequence[SaveKey] = ()
        self._finite: Container[SaveKey] = ()
        self._read: dict[SaveKey, StepNorms] = {}
        self._broken: dict[SaveKey, Array] = {}
        self._unread: set[SaveKey] = set()
        self._measuring: StepMeasurement | None = None
        self._has_lost_steps = False
        self._restart()

    def _restart(self) -> None:
        self.version = next(_VERSIONS)
        self._stride = self._fitting_stride()
        self._passed: list[SaveKey] = []
        self._shown: list[SaveKey] = []
        self._marked: set[int] = set()  # the leaves shown as broken since the last regular step
        self._first_scales: Array = np.empty(0)
        self._trouble: tuple[int, m.Trouble | None] | None = None

    def follow(
        self, saves: Sequence[SaveKey], records: Records | None, finite: Container[SaveKey] = ()
    ) -> None:
        """Update the list of steps. The steps in `finite` are known to hold no NaN or Inf."""
        self._saves, self._records, self._finite = saves, records, finite
        kept = {save: self._read[save] for save in saves if save in self._read}
        self._has_lost_steps |= len(kept) < len(self._read)
        self._read = kept
        self._broken = {save: self._broken[save] for save in saves if save in self._broken}

    @property
    def paths(self) -> list[str]:
        return self._norms.paths

    def _fitting_stride(self) -> int:
        cells = len(self._saves) * len(self._norms.paths)
        return 1 << math.ceil(math.log2(max(cells / self._most_cells, 1)))

    def _restart_if_outdated(self) -> None:
        same_steps = self._saves[: len(self._passed)] == self._passed
        if not same_steps or self._stride != self._fitting_stride():
            self._restart()
        elif self._has_lost_steps and len(self._passed) == len(self._saves):
            self._has_lost_steps = False
            if self._has_unused_rows():
                self._norms, self._read, self._broken = Norms(), {}, {}
                self._restart()

    def _has_unused_rows(self) -> bool:
        """Whether a leaf is in none of the steps any more, as after `slim`."""
        used = np.zeros(len(self.paths), bool)
        for found in self._read.values():
            used[: len(found.scales)] |= ~np.isnan(found.scales) | (found.sizes > 0)
        return not used.all()

    def _norms_at(self, save: SaveKey, deadline: float, download: bool) -> StepNorms | None:
        step = save[0]
        if self.is_recorded and self._records:
            found = self._norms.of_record(step, self._records.whole_sheets([step]))
            if step in self._records.unread:
                self._unread.add(save)
            return found
        try:
            if self._measuring is None or self._measuring.key != save:
                self._measuring = StepMeasurement(self._run, *save)
            if not download and (nbytes := download_for_stats(self._measuring.flat.leaves)):
                raise _NeedsDownloadError(nbytes)
            if not self._measuring.advance(deadline):
                return None
            flat, self._measuring = self._measuring.flat, None
            return self._norms.of_checkpoint(step, flat)
        except (CheckpointError, OSError):
            self._unread.add(save)
            return self._norms.of_record(step, [])

    def _adds_broken(self, save: SaveKey) -> bool:
        """Whether a step has, or may have, NaN or Inf in a leaf that is not yet shown so."""
        if save in self._broken:
            return not self._marked.issuperset(self._broken[save].tolist())
        return save not in self._finite

    def _read_some(self, download: bool) -> None:
        self._restart_if_outdated()
        deadline = time.perf_counter() + TIME_SLICE
        for save in self._saves[len(self._passed) :]:
            is_regular = len(self._passed) % self._stride == 0
            if is_regular or self._adds_broken(save):
                found = self._read.get(save) or self._norms_at(save, deadline, download)
                if found is None:
                    return
                self._broken[save] = found.broken
                if is_regular:
                    self._marked = set()
                if is_regular or self._adds_broken(save):
                    self._show(save, found)
            self._passed.append(save)
            if time.perf_counter() > deadline or self._stride != self._fitting_stride():
                return

    def _show(self, save: SaveKey, found: StepNorms) -> None:
        self._read[save] = found
        self._shown.append(save)
        self._marked.update(found.broken.tolist())
        scales = _padded(found.scales, len(self._norms.paths))
        firsts = _padded(self._first_scales, len(scales))
        self._first_scales = np.where(firsts > 0, firsts, scales)  # a bias starts at zero

    def _columns_to_come(self) -> int:
        """The number of regular steps that are left, and at least 1 while any step is left."""
        done, count = len(self._passed), len(self._saves)
        next_regular = math.ceil(done / self._stride) * self._stride
        return max(len(range(next_regular, count, self._stride)), 1) if done < count else 0

    def read_all(self) -> None:
        self._restart_if_outdated()
        while self._columns_to_come():
            self._read_some(download=True)
            self._restart_if_outdated()

    @property
    def figures(self) -> list[m.MapFigure]:
        return [x for x in get_args(m.MapFigure) if any(map(_HAS_ROW[x], self.paths))]

    def slice(self, request: m.MapRequest) -> m.MapSlice:
        """The steps and the rows beyond those that the page has."""
        download = 0
        try:
            self._read_some(request["download"])
        except _NeedsDownloadError as error:
            (download,) = error.args
        self._restart_if_outdated()
        known = (
            (request["steps"], request["rows"]) if request["version"] == self.version else (0, 0)
        )
        most = max(MOST_BYTES // (2 * len(self.paths) or 1), 1)
        return {**self.whole(request["figure"], *known, most), "download": download}

    def whole(
        self, figure: m.MapFigure, start: int = 0, known: int = 0, most: int = MOST_CELLS
    ) -> m.MapSlice:
        """The map as read so far: up to `most` steps from `start`, and the rows after `known`."""
        rows = np.flatnonzero(list(map(_HAS_ROW[figure], self.paths)))
        places = range(len(self._shown))[start : start + most]
        return {
            "version": self.version,
            "recorded": self.is_recorded,
            "figures": self.figures,
            "paths": [self.paths[i] for i in rows[known:]],
            "moments": [roles.optimizer_slot(self.paths[i], ()) is not None for i in rows[known:]],
            "steps": [self._shown[i][0] for i in places],
            "total": len(self._shown) + self._columns_to_come(),
            "stride": self._stride,
            "unread": len(self._unread.intersection(self._passed)),
            "download": 0,
            "buffer": self._cells(figure, rows, places).tobytes(),
        }

    def _cells(self, figure: m.MapFigure, rows: Array, places: range) -> Array:
        """The `buffer` of a `MapSlice`, by step and row."""
        paths, columns = self._norms.paths, [self._read[save] for save in self._shown]
        bases = self._bases(figure, rows)
        cells = np.empty((len(places), len(rows)), "<f2")
        for cell, at in zip(cells, places, strict=True):
            step, scales, sizes, broken, counts = columns[at]
            scales = _padded(scales, len(paths) + 1)
            with np.errstate(all="ignore"):
                if figure == "nonfinite":
                    values = np.where(np.isnan(scales), np.nan, 0)
                    values[broken] = counts
                elif figure == "change":
                    before = columns[max(at - 1, 0)]
                    earlier = _padded(before.scales, len(scales))
                    values = np.abs(scales - earlier) / (step - before.step)
                    values[values > 0] /= np.where(earlier, earlier, np.nan)[values > 0]
                elif figure == "gradient":
                    values = scales * np.sqrt(_padded(sizes, len(scales)))
                elif figure == "ratio":
                    values = scales / scales[bases]
                else:
                    values = np.where(scales == 0, 0, scales / bases)
                logarithms = np.minimum(np.log(values), 1000)
            if figure != "nonfinite":
                logarithms[broken] = np.inf
            cell[:] = logarithms[rows]
        return cells

    def _bases(self, figure: m.MapFigure, rows: Array) -> Array:
        """Each leaf's divisor: its first scale or, for a ratio, the index of its weight."""
        norms, count = self._norms, len(self._norms.paths) + 1
        if figure != "ratio":
            return _padded(self._first_scales, count)
        weights = np.full(count, -1)
        for i in rows.tolist():
            weight = norms.number_of(weight_of(norms.paths[i]) or "")
            weights[i] = -1 if weight is None else weight
        return weights

    def trouble(self) -> m.Trouble | None:
        """The first trouble in the steps that have been read."""
        if self._trouble is None or self._trouble[0] != len(self._shown):
            steps = [self._read[save] for save in self._shown if save in self._read]
            found = self._norms.onsets(steps, recorded=self.is_recorded)
            self._trouble = len(self._shown), _trouble_of(found)
        return self._trouble[1]


def _trouble_of(found: Sequence[Finding]) -> m.Trouble | None:
    """The reply for the findings of one step."""
    if not found or (first := found[0]).step is None:
        return None
    message = text(first.message)
    return {"step": first.step, "path": first.path, "message": message, "others": len(found) - 1}


def _padded(values: Array, length: int) -> Array:
    return np.concatenate([values, np.full(length - len(values), np.nan)])
