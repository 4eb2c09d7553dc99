"""The statistics behind the table: one entry per path, measured in batches and summed by group."""

from __future__ import annotations

import itertools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..core._analysis.pooling import pooled_counts, pooled_moments, tightened
from ..core._analysis.stats import LeafStats, recorded_stats, stats
from ..core._arrays.dtypes import number_kind
from ..core._arrays.spec import Array, Spec
from ..core._tree.path_text import unquoted
from .measuring import BATCH_BYTES, BATCH_LEAVES
from .messages import Side
from .weak_leaves import NonArray, WeakLeaves, as_stored, describe
from .wire import explain

_QUICK_BYTES = 1 << 20
_BINS = 32
_TAIL = 0.002
_SUMS = ("nan", "inf", "pending", "failed", "differing", "broke")
_FIGURES = ("mean", "std", "min", "max", "change", "delta", "cosine")
_LARGEST = ("max", "change", "delta")
_SMALLEST = ("min", "cosine")

Columns = dict[str, Array]
Groups = Sequence[Sequence[int] | Array] | Array


class LeafTable:
    """The statistics of one tree's leaves. An entry is the index of a path in `paths`.

    Attributes:
        version: Grows whenever more was measured.
    """

    def __init__(self, leaves: WeakLeaves) -> None:
        self.leaves = leaves
        self.outline = leaves.outline
        self._set_up(leaves.paths, leaves.specs, leaves.ties)

    def _set_up(self, paths: list[str], specs: list[Spec | NonArray], ties: Sequence[int]) -> None:
        self.paths, self.specs, self.ties = paths, specs, np.array(ties, np.intp)
        n = len(paths)
        self.stats: list[LeafStats | None] = [None] * n
        self.errors: dict[int, str] = {}
        self.version = 0
        self.columns: Columns = {name: np.zeros(n) for name in (*_SUMS, "finite", "mean", "std")}
        self.columns |= {name: np.full(n, np.nan) for name in (*_LARGEST, *_SMALLEST)}
        self.columns["pending"] += 1
        # Leaves of one shape and dtype share a spec, whose extent is worked out once.
        distinct = {
            key: _extent(x) for key, x in dict(zip(map(id, specs), specs, strict=True)).items()
        }
        extents = list(map(distinct.__getitem__, map(id, specs)))
        for i, name in enumerate(("size", "bytes")):
            self.columns[name] = np.fromiter(map(operator.itemgetter(i), extents), float, n)
        self.columns |= {"floating": np.zeros(n), "gone": np.zeros(n)}
        self.columns["tied"] = (np.bincount(self.ties, minlength=n)[self.ties] > 1).astype(float)
        self._index: dict[str, int] = {}
        self._order: Array | None = None
        self._histograms: dict[bytes, list[int] | None] = {}

    def natural_order(self) -> Array:
        """The entries as the unfolded tree has them."""
        if self._order is None:
            order: list[int] = []
            stack = [self.outline]
            while stack:
                node = stack.pop()
                if len(node.leaves) > 1:
                    stack.extend(reversed(node.children))
                else:
                    order.extend(node.leaves)
            self._order = np.array(order, np.intp)
        return self._order

    def find(self, path: str) -> int | None:
        self._index = self._index or {path: i for i, path in enumerate(self.paths)}
        if path not in self._index:  # a record has its paths without quotes
            return next(
                (i for i, x in enumerate(self.paths) if '"' in x and unquoted(x) == path), None
            )
        return self._index[path]

    def sides(self, entry: int) -> list[tuple[Side, WeakLeaves, int]]:
        """The label, tree and index of each leaf at an entry."""
        return [("values", self.leaves, entry)]

    def work(self, first: Sequence[int], seconds: float, *, quick: bool = False) -> None:
        """Measure for about `seconds`, starting with `first`. If `quick`, only its cheap ones."""
        deadline = time.perf_counter() + seconds
        pending, nbytes = self.columns["pending"], self.columns["bytes"]
        wanted = sorted((i for i in first if pending[i]), key=lambda i: nbytes[i])
        if quick:
            batches = self._batches([i for i in wanted if self._is_quick(i)])
        else:
            others = map(int, np.flatnonzero(pending))
            batches = itertools.chain(self._batches(wanted), self._batches(others))
        for batch in batches:
            self.measure(batch)
            if time.perf_counter() > deadline:
                return

    def _is_quick(self, entry: int) -> bool:
        sides = self.sides(entry)
        if any(lazy := [leaves.lazy(i) is not None for _, leaves, i in sides]):
            _, leaves, i = sides[0]
            return len(lazy) == 1 and recorded_stats(leaves.lazy(i)) is not None
        return bool(self.columns["bytes"][entry] <= _QUICK_BYTES)

    def _batches(self, entries: Iterable[int]) -> Iterator[list[int]]:
        """The entries that are still pending when their turn comes, in batches."""
        pending, nbytes = self.columns["pending"], self.columns["bytes"]
        batch: list[int] = []
        weight = 0.0
        for i in (i for i in entries if pending[i]):
            if batch and (weight + nbytes[i] > BATCH_BYTES or len(batch) == BATCH_LEAVES):
                yield batch
                batch, weight = [], 0.0
            batch.append(i)
            weight += nbytes[i]
        if batch:
            yield batch

    def measure(self, entries: list[int]) -> None:
        entries = [i for i in entries if self.columns["pending"][i]]
        self._guarded(self._measure, entries)
        self.columns["pending"][entries] = 0
        if entries:
            self.version += 1

    def _guarded(self, measure: Callable[[list[int]], None], entries: list[int]) -> None:
        """Call `measure`. A leaf that cannot be read is marked, and the others still count."""
        try:
            measure(entries)
            return
        except Exception as error:
            if len(entries) == 1:
                self.errors[entries[0]] = explain(error)
                self.columns["failed"][entries[0]] = 1
                return
        for i in entries:
            self._guarded(measure, [i])

    def _measure(self, entries: list[int]) -> None:
        self._take_stats(entries, self.leaves.get(entries))

    def _take_stats(self, entries: list[int], values: Sequence[object]) -> None:
        known = [self.stats[self.ties[i]] for i in entries]
        found = stats(
            [None if tied else as_array(x) for tied, x in zip(known, values, strict=True)]
        )
        for place, (i, value) in enumerate(zip(entries, values, strict=True)):
            if not isinstance(self.specs[i], Spec):  # a lazy map has a shape now that it has run
                self.specs[i] = describe(value)
                self.columns["size"][i], self.columns["bytes"][i] = _extent(self.specs[i])
            if leaf := known[place] or found.get(str(place)):
                self._set_stats(i, leaf)

    def _set_stats(self, i: int, leaf: LeafStats) -> None:
        columns, spec = self.columns, self.specs[i]
        self.stats[i] = leaf
        columns["nan"][i], columns["inf"][i] = leaf.nan, leaf.inf
        if isinstance(spec, Spec) and (leaf.mean is not None or leaf.nan or leaf.inf):
            columns["floating"][i] = number_kind(spec.dtype) != "i"
        if leaf.mean is not None and isinstance(spec, Spec):
            columns["finite"][i] = leaf.size - leaf.nan - leaf.inf
            for name in ("mean", "std", "min", "max"):
                columns[name][i] = getattr(leaf, name)

    def histogram_of(self, entries: Sequence[int] | Array) -> list[int] | None:
        """A rough histogram of a measured group's floats, pooled from its leaves' histograms."""
        key = members([entries]).tobytes()
        if key not in self._histograms:
            distinct = {self.ties[i]: self.stats[i] for i in entries if self.columns["floating"][i]}
            known = filter(None, distinct.values())
            found = [tightened(x.histogram, x.min, x.max) for x in known if x.histogram]
            counts = pooled_counts(found, _BINS, _TAIL) if found else None
            self._histograms[key] = None if counts is None else [round(n) for n in counts.tolist()]
        return self._histograms[key]

    def rollup(self, groups: Groups) -> Columns:
        """Every column for each group of entries. Within a group, tied arrays count once.

        A group has no figures until all of it is read. The values of a leaf that is gone from a
        compared tree count only in a group that is gone altogether.
        """
        if isinstance(groups, np.ndarray):
            counts = np.full(len(groups), groups.shape[1])
        else:
            counts = np.fromiter(map(len, groups), np.intp, len(groups))
        entries = members(groups)
        owner = np.repeat(np.arange(len(groups)), counts)
        at = {name: column[entries] for name, column in self.columns.items()}
        once = np.ones(len(entries))
        if len(tied := np.flatnonzero(at["tied"])):
            once[tied] = 0
            pairs = owner[tied] * len(self.paths) + self.ties[entries[tied]]
            once[tied[np.unique(pairs, return_index=True)[1]]] = 1

        def total(values: Array) -> Array:
            return end(np.add, values, 0)

        def end(pick: np.ufunc, values: Array, empty: float = np.nan) -> Array:
            found = np.full(len(groups), empty, float)
            if len(values):
                found[counts > 0] = pick.reduceat(values, (np.cumsum(counts) - counts)[counts > 0])
            return found

        counted = ("pending", "failed", "differing", "broke", "tied")
        sums = {name: total(at[name]) for name in counted}
        sums |= {name: total(at[name] * once) for name in ("size", "bytes")}
        present = (at["gone"] == 0) | (total(at["gone"]) == counts)[owner]
        sums |= {name: total(at[name] * once * present) for name in ("nan", "inf")}
        # A step counter or a mask of indices would swamp the weights beside it.
        pooled = present & ((at["floating"] > 0) | (total(at["floating"] * present) == 0)[owner])
        at |= {name: np.where(pooled, at[name], np.nan) for name in ("min", "max")}
        sums |= {name: end(np.fmax, at[name]) for name in _LARGEST}
        sums |= {name: end(np.fmin, at[name]) for name in _SMALLEST}
        finite = at["finite"] * once * pooled
        mean, std = pooled_moments(finite, at["mean"], at["std"], owner, len(groups))
        sums |= {"count": counts, "mean": mean, "std": std}
        is_partial = sums["pending"] + sums["failed"] > 0
        return sums | {name: np.where(is_partial, np.nan, sums[name]) for name in _FIGURES}


def members(groups: Groups) -> Array:
    """The entries of all the groups, one group after another."""
    if isinstance(groups, np.ndarray):
        return groups.ravel()
    if len(groups) > 1000:
        return np.array([i for group in groups for i in group], np.intp)
    parts = (np.arange(g.start, g.stop) if isinstance(g, range) else g for g in groups)
    return np.concatenate([np.empty(0, np.intp), *(np.asarray(part, np.intp) for part in parts)])


def as_array(leaf: object) -> object:
    """A Python number as an array, so that a loss of NaN is marked and plotted. Else `leaf`."""
    return np.asarray(leaf) if type(leaf) in (int, float) else leaf


def _extent(spec: Spec | NonArray) -> tuple[int, int]:
    """The number of values and of bytes."""
    if not isinstance(spec, Spec):
        return 0, 0
    return math.prod(spec.shown_shape), as_stored(spec).nbytes
