"""Exact statistics of leaves."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

from .._arrays.dispatch import spec_of
from .._arrays.dtypes import is_numeric
from .._arrays.grid import Shape
from .._arrays.lazy import LazyArray, StatsCache, has_values, is_deferred, is_lazy
from .._arrays.spec import Array, Spec
from .._runtime.text import format_bytes, format_count, format_path, format_shape, plural
from .._state.flat import Flat
from .._state.selector import Where
from .block_summary import Summary, merge, small_stats_json, stats_json
from .by_index import slices_along
from .histogram_sketch import edges_of
from .measures import block_summary, has_numbers
from .reduce import Operands, Reduction, reduce_all
from .table import Column, Record, Table, Tabular

_MOST_RECORDED_BINS = 1024

MOST_DOWNLOAD = 256 << 20
"""The bytes that a view may download for statistics that nobody asked for."""


@dataclass(frozen=True, slots=True)
class Histogram:
    """Equal bins over the bulk of a leaf's finite values, and the number of outliers.

    Attributes:
        edges: One more than there are bins. Bin `i` holds `edges[i] <= x < edges[i + 1]`.
        counts: The exact number of values in each bin.
        below: The finite values under the first edge.
        above: The finite values from the last edge up.
    """

    edges: tuple[float, ...]
    counts: tuple[int, ...]
    below: int
    above: int


@dataclass(frozen=True, slots=True)
class LeafStats:
    """The statistics of one array.

    The figures from `min` on cover the finite elements, and complex ones by their magnitude. If
    no element is finite, `l2` is 0 and the others are None.

    Attributes:
        shape: The array's shape.
        dtype: The name of its dtype.
        size: The number of its elements.
        nbytes: The bytes that they take in memory.
        nan: How many elements are NaN.
        inf: How many are infinite.
        zeros: How many are zero.
        min: The smallest value.
        max: The largest value.
        mean: The mean.
        std: The standard deviation. It divides by the number of elements, as NumPy's does.
        l2: The square root of the sum of the squares.
        histogram: How the values are spread.
    """

    shape: Shape
    dtype: str
    size: int
    nbytes: int
    nan: int
    inf: int
    zeros: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    l2: float = 0.0
    histogram: Histogram | None = field(default=None, repr=False)


FIGURES = ("nan", "inf", "zeros", "min", "max", "mean", "std", "l2")
FIGURE_COLUMNS = (
    *(Column(name) for name in FIGURES[3:]),
    *(Column(name, lambda count: format_count(count or None)) for name in ("zeros", "nan", "inf")),
)


def figures(found: LeafStats) -> Record:
    return {name: getattr(found, name) for name in FIGURES}


@functools.lru_cache(maxsize=1024)
def _edges(first: int, power: int, bins: int) -> tuple[float, ...]:
    """A histogram's edges. Leaves share them, since they are most of a `LeafStats` in memory."""
    return tuple(edges_of(first, power, bins).tolist())


def _from_record(spec: Spec, data: Mapping[str, Any]) -> LeafStats:
    known = spec.shape, spec.shown_dtype, spec.size, spec.nbytes
    counts = data["nan"], data["inf"], data["zeros"]
    if "histogram" not in data:
        return LeafStats(*known, *counts)
    bins = data["histogram"]
    edges = _edges(bins["first"], bins["power"], len(bins["counts"]))
    histogram = Histogram(edges, tuple(bins["counts"]), bins["below"], bins["above"])
    l2 = math.inf if data["l2"] is None else data["l2"]
    moments = data["min"], data["max"], data["mean"], data["std"], l2
    return LeafStats(*known, *counts, *moments, histogram)


def _is_valid(data: Any, size: int) -> bool:
    """Whether untrusted JSON is valid statistics of `size` elements. Malformed JSON may raise."""
    counts = [data["nan"], data["inf"]]
    if "histogram" in data:
        bins = data["histogram"]
        first, power = bins["first"], bins["power"]
        l2 = 0.0 if data["l2"] is None else data["l2"]
        numbers = [data["min"], data["max"], data["mean"], data["std"], l2]
        if not (
            type(first) is type(power) is int
            and abs(first) <= 2**53
            and -1074 <= power <= 1024
            and 0 < len(bins["counts"]) <= _MOST_RECORDED_BINS
            and all(type(x) in (int, float) and math.isfinite(x) for x in numbers)
            and data["min"] <= data["max"]
            and min(data["std"], l2) >= 0
        ):
            return False
        counts += [bins["below"], bins["above"], *bins["counts"]]
    return (
        {type(data["zeros"]), *map(type, counts)} == {int}
        and min(counts) >= 0
        and sum(counts) == size
        and 0 <= data["zeros"] <= size - data["nan"] - data["inf"]
    )


def recorded_stats(leaf: object) -> LeafStats | None:
    """The statistics saved with a leaf, if it has any and they make sense. Nothing is read."""
    if not is_lazy(leaf) or (data := leaf._recorded_stats) is None:
        return None
    spec = spec_of(leaf)
    try:
        sound = is_numeric(spec) and _is_valid(data, spec.size)
    except (LookupError, TypeError, OverflowError):
        return None
    return _from_record(spec, data) if sound else None


def _known(job: Operands) -> tuple[LeafStats | None] | None:
    (leaf,) = job
    if not has_numbers(leaf):
        return (None,)
    found = recorded_stats(leaf)
    return (found,) if found else None


def _known_and_readable(job: Operands) -> tuple[LeafStats | None] | None:
    """Like `_known`, but ignoring a manifest's statistics, which outlive damaged chunks.

    Cached statistics still count, since any change of the files invalidates them.
    """
    (leaf,) = job
    cached = is_lazy(leaf) and leaf._stats_slot and leaf._digest is None
    return _known(job) if cached or not has_numbers(leaf) or not has_values(leaf) else None


def _finish(specs: Sequence[Spec], summary: Summary) -> LeafStats | None:
    return _from_record(specs[0], stats_json(summary))


def _as_record(specs: Sequence[Spec], summary: Summary) -> Any:
    return stats_json(summary)


def _of_small(specs: Sequence[Spec], values: Array) -> LeafStats | None:
    found = small_stats_json(values)
    return _from_record(specs[0], found) if found else None


_STATISTICS = Reduction(_known, block_summary, merge, _finish, small=_of_small)
_RECORDS = replace(_STATISTICS, finish=_as_record, small=None)


def unmeasured(leaves: Iterable[object]) -> list[LazyArray]:
    """The lazy arrays that `stats` would have to read, each once."""
    lazy = {id(leaf): leaf for leaf in leaves if is_lazy(leaf) and not is_deferred(leaf)}
    return [leaf for leaf in lazy.values() if _known((leaf,)) is None]


def download_for_stats(leaves: Iterable[object]) -> int:
    """The bytes that `stats` would download."""
    remote = {id(leaf): leaf for leaf in leaves if is_lazy(leaf) and leaf._remote}
    return sum(x._download for x in remote.values() if x._deferred or _known((x,)) is None)


def _measured(
    jobs: Mapping[str, Operands], executor: Executor | None, *, reading: bool = False
) -> dict[str, LeafStats | None]:
    """The statistics of each job's array, read from and written to its cache if it has one."""
    slots = {
        path: leaf._stats_slot
        for path, (leaf,) in jobs.items()
        if is_lazy(leaf) and leaf._stats_slot and _known((leaf,)) is None
    }
    fresh: dict[StatsCache, dict[str, object]] = {}
    records = reduce_all(_RECORDS, {path: jobs[path] for path in slots}, "statistics", executor)
    for path, (cache, key) in slots.items():
        fresh.setdefault(cache, {})[key] = records[path]
    for cache, found in fresh.items():
        cache.keep(found)
    how = replace(_STATISTICS, known=_known_and_readable) if reading else _STATISTICS
    return reduce_all(how, jobs, "statistics", executor)


def stats_by_path(leaves: Mapping[str, object]) -> dict[str, LeafStats | None]:
    """`leaf_stats` for each leaf. An error names the path."""
    return _measured({path: (leaf,) for path, leaf in leaves.items()}, None)


def leaf_stats(leaf: object) -> LeafStats | None:
    """A leaf's statistics, as recorded or else streamed. None unless it is an array of numbers."""
    return stats_by_path({"": leaf})[""]


class Stats(Tabular, Mapping[str, LeafStats]):
    """`LeafStats` by path, for the leaves that are arrays of numbers.

    Attributes:
        size: The number of elements in all these arrays. Tied arrays count once.
        nbytes: The bytes of all these arrays. Tied arrays count once.
    """

    def __init__(self, found: dict[str, LeafStats], tied: dict[str, str], others: int) -> None:
        self._found, self._tied, self._others = found, tied, others
        distinct = [leaf for path, leaf in found.items() if path not in tied]
        self.size = sum(leaf.size for leaf in distinct)
        self.nbytes = sum(leaf.nbytes for leaf in distinct)

    def __getitem__(self, path: str) -> LeafStats:
        return self._found[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def _table(self) -> Table:
        columns = [
            Column("path", format_path, left=True),
            Column("dtype", str, left=True),
            Column("shape", format_shape, left=True),
            *FIGURE_COLUMNS,
            Column("tied_to", str, left=True, header="tied to"),
        ]
        rows = (
            {"path": path, "shape": leaf.shape, "dtype": leaf.dtype, "size": leaf.size}
            | {"nbytes": leaf.nbytes, **figures(leaf), "tied_to": self._tied.get(path)}
            for path, leaf in self._found.items()
        )
        tied = f" ({len(self._tied):,} tied)" if self._tied else ""
        arrays, elements = plural(len(self), "array"), plural(self.size, "element")
        others = plural(self._others, "other leaf has", "other leaves have")
        notes = [f"{others} no statistics."] if self._others else []
        title = f"{arrays}{tied}, {elements}, {format_bytes(self.nbytes)}"
        return Table(columns, rows, title, notes)


def _by_index(flat: Flat, chosen: list[int], axis: int, executor: Executor | None) -> Stats:
    firsts: dict[int, int] = {}
    owners = {i: firsts.setdefault(flat.ties[i], i) for i in chosen}
    slices = slices_along([flat.leaves[i] for i in firsts.values()], axis)
    cut = dict(zip(firsts.values(), slices, strict=True))
    jobs = {flat.paths[i] + end: (x,) for i, own in cut.items() for end, x in own.items()}
    results = _measured(jobs, executor)
    paths = {flat.paths[i] + end: flat.paths[x] + end for i, x in owners.items() for end in cut[x]}
    if len(paths) < sum(len(cut[x]) for x in owners.values()):
        raise ValueError("A leaf has a path such as w[3] already. Leave it out with where=.")
    return _gathered(paths, results)


def _gathered(owners: Mapping[str, str], results: Mapping[str, LeafStats | None]) -> Stats:
    found = {path: leaf for path, owner in owners.items() if (leaf := results[owner])}
    tied = {path: owners[path] for path in found if owners[path] != path}
    return Stats(found, tied, len(owners) - len(found))


def stats(
    tree: object,
    where: Where = None,
    *,
    axis: int | None = None,
    executor: Executor | None = None,
    reading: bool = False,
) -> Stats:
    """The statistics of the selected leaves of a live tree or an open checkpoint.

    With `reading`, an array is read even if its checkpoint has recorded them.
    """
    flat = Flat.of(tree)
    chosen = flat.select(where)
    if axis is not None:
        return _by_index(flat, chosen, axis, executor)
    firsts: dict[int, str] = {}
    owners = {flat.paths[i]: firsts.setdefault(flat.ties[i], flat.paths[i]) for i in chosen}
    jobs = {path: (flat.leaves[i],) for i, path in firsts.items()}
    return _gathered(owners, _measured(jobs, executor, reading=reading))
