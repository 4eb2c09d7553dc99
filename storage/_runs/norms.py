"""The norm of every leaf at many steps of a run, for the run map, and where trouble began."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...core._analysis import name_heuristics as roles
from ...core._analysis.check import Finding, is_weight
from ...core._analysis.nonfinite import troubling, troubling_in
from ...core._analysis.stats import stats
from ...core._arrays.grid import Shape
from ...core._arrays.spec import Array
from ...core._state.flat import Flat
from .._native.record_file import Names, is_whole
from .check_run import JUMP, jump
from .onset import ScaleSeries, findings_in_series, in_order_of_computation
from .records import Sheet


class StepNorms(NamedTuple):
    """One step's figures, indexed by path number. Paths that first appear later are not in it.

    Attributes:
        scales: The root mean square of the finite values; NaN for a leaf that the step lacks.
        sizes: The number of elements. Steps that agree in them share one array.
        broken: The leaves that hold NaN or Inf and should not, and `counts` how many each.
    """

    step: int
    scales: Array
    sizes: Array
    broken: Array
    counts: Array


class Norms:
    """Gathers the `StepNorms` of a run, and numbers its paths in order of appearance.

    Attributes:
        shapes: The last shape seen at each path. A record's leaves are taken as vectors.
    """

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.shapes: list[Shape] = []
        self._numbers: dict[str, int] = {}
        self._weights: set[int] = set()
        self._cache: list[tuple[Names, Array]] = []
        self._sizes: Array = np.empty(0)

    def number_of(self, path: str) -> int | None:
        return self._numbers.get(path)

    def _add(self, path: str, shape: Shape, is_trained: bool) -> int:
        if (number := self._numbers.setdefault(path, len(self.paths))) == len(self.paths):
            self.paths.append(path)
            self.shapes.append(shape)
        self.shapes[number] = shape
        if is_trained:
            self._weights.add(number)
        return number

    def _blank(self) -> tuple[Array, Array, Array]:
        count = len(self.paths)
        return np.full(count, np.nan), np.zeros(count), np.zeros(count)

    def _packed(self, step: int, scales: Array, sizes: Array, counts: Array) -> StepNorms:
        self._sizes = self._sizes if np.array_equal(sizes, self._sizes) else sizes
        return StepNorms(step, scales, self._sizes, np.flatnonzero(counts), counts[counts > 0])

    def of_checkpoint(self, step: int, flat: Flat) -> StepNorms:
        found = {self._add(k, x.shape, is_weight(x)): x for k, x in stats(flat).items()}
        scales, sizes, counts = self._blank()
        for i, leaf in found.items():
            scales[i], sizes[i] = leaf.l2 / math.sqrt(leaf.size or 1), leaf.size
            counts[i] = (leaf.nan or leaf.inf) and sum(troubling_in(self.paths[i], leaf))
        return self._packed(step, scales, sizes, counts)

    def _numbers_in(self, sheet: Sheet) -> Array:
        """The numbers of a sheet's paths. They are cached, since most records share their names."""
        for names, numbers in self._cache:
            if names is sheet.names:
                return numbers
        leaves = zip(*sheet.names, sheet.figures["size"].tolist(), strict=True)
        found = [self._add(path, (n,), n > 1 and not is_whole(dtype)) for path, dtype, n in leaves]
        self._cache = [(sheet.names, numbers := np.array(found, np.intp)), *self._cache[:7]]
        return numbers

    def of_record(self, step: int, sheets: Iterable[Sheet]) -> StepNorms:
        """The figures of a record. A later file of the step overrides an earlier one."""
        numbered = [(self._numbers_in(sheet), sheet.figures) for sheet in sheets]
        scales, sizes, counts = self._blank()
        for at, table in numbered:
            scales[at] = table["l2"] / np.sqrt(np.maximum(table["size"], 1))
            sizes[at], counts[at] = table["size"], table["nan"]
            for i in np.flatnonzero(table["inf"]).tolist():
                size, nan, inf = table[i].tolist()[:3]
                counts[at[i]] = sum(troubling(self.paths[at[i]], nan, inf, scalar=size == 1))
        return self._packed(step, scales, sizes, counts)

    def onsets(self, steps: Sequence[StepNorms], *, recorded: bool) -> list[Finding]:
        """The jumps and the NaN that show first, by the rules of `check`."""
        first_bad = next((i for i, x in enumerate(steps) if len(x.broken)), len(steps))
        broken = [self.paths[i] for x in steps[first_bad : first_bad + 1] for i in x.broken]
        found = [
            Finding(path, "nan", "it holds NaN or Inf", steps[first_bad].step)
            for path in in_order_of_computation(broken)
        ]
        steps = steps[: first_bad + 1]
        scales = np.full((len(steps), len(self.paths)), np.nan)
        for row, x in zip(scales, steps, strict=True):
            row[: len(x.scales)] = x.scales
            row[x.broken] = np.nan
        scales[:, [i not in self._weights for i in range(len(self.paths))]] = np.nan
        series = ScaleSeries([x.step for x in steps], self.paths, scales, found)
        found = findings_in_series(series) if recorded else [*self._jumps(series), *found]
        found = [x for x in found if x.kind != "all_zero"]
        first = min((x.step or 0 for x in found), default=0)
        return [x for x in found if x.step == first]

    def _jumps(self, series: ScaleSeries) -> Iterator[Finding]:
        scales = series.scales
        for at in range(len(scales) - 1):
            pair = scales[at : at + 2]
            for i in np.flatnonzero(pair.max(0) > (JUMP - 1) * pair.min(0)).tolist():
                path, shape = self.paths[i], self.shapes[i]
                if roles.is_buffer(path) or roles.optimizer_slot(path, self._numbers) is not None:
                    continue
                norms = (pair[:, i] * math.sqrt(math.prod(shape))).tolist()
                at_zero = not scales[np.isnan(scales[:, i]).argmin(), i]
                if found := jump(path, shape, series.steps[at : at + 2], norms, at_zero):
                    yield found
