"""What `show` learns of each leaf. None of it refers to an array."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core._analysis.stats import Histogram, LeafStats, recorded_stats, stats
from ..core._arrays.dispatch import is_abstract, library_of, spec_of, to_numpy
from ..core._arrays.dtypes import is_numeric, number_kind
from ..core._arrays.grid import Shape
from ..core._arrays.lazy import is_deferred
from ..core._arrays.spec import Array, Spec
from ..core._runtime.text import format_number, printable, shorten
from ..core._state.flat import Flat

_MANY = 2000
_SMALL = 1024
"""From `_MANY` leaves up, those of at most `_SMALL` elements are reduced in stacks."""
_STACK = 1 << 19
_VALUE_WIDTH = 48


class Figures(NamedTuple):
    """The fields of `LeafStats` that `show` uses. The stacked leaves have no histogram."""

    nan: int
    inf: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    l2: float
    histogram: Histogram | None = None


class Fact(NamedTuple):
    """One leaf.

    Attributes:
        dtype: An array's dtype, or another leaf's class name.
        shape: None for a leaf that is no array.
        value: A plain scalar or string itself; a text for any other leaf that is no array.
        absent: Why an array has no values: "abstract" or "deleted".
    """

    path: str
    dtype: str
    shape: Shape | None = None
    size: int = 0
    nbytes: int = 0
    figures: Figures | None = None
    value: Any = None
    tied_to: str | None = None
    absent: str | None = None

    @property
    def nonfinite(self) -> tuple[int, int]:
        """The numbers of NaN and of Inf."""
        if self.figures is not None:
            return self.figures.nan, self.figures.inf
        if type(self.value) is float:
            return int(math.isnan(self.value)), int(math.isinf(self.value))
        return 0, 0

    @property
    def value_text(self) -> str:
        if self.figures is not None:  # an array of one element
            if self.dtype == "bool":
                return str(bool(self.figures.min))
            if self.figures.inf:
                return format_number(self.value) or "±Inf"  # statistics do not record its sign
            return format_number(self.figures.min) or "NaN"
        if self.dtype == "str":
            return shorten(repr(shorten(self.value, _VALUE_WIDTH)), _VALUE_WIDTH + 2)
        return self.value if type(self.value) is str else format_number(self.value)


def _plain(leaf: Any) -> Any:
    if type(leaf) in (bool, int, float, str):
        return leaf
    name = getattr(leaf, "__name__", None) if callable(leaf) else None
    brief = reprlib.Repr()
    brief.maxother = brief.maxstring = _VALUE_WIDTH
    return shorten(printable(name if isinstance(name, str) else brief.repr(leaf)), _VALUE_WIDTH)


def _absence(leaf: Any, library: str) -> str | None:
    if library in ("numpy", "lazy"):
        return None
    if is_abstract(leaf):
        return "abstract"
    return "deleted" if library == "jax" and leaf.is_deleted() else None  # as after donation


def gather(flat: Flat, chosen: Sequence[int]) -> dict[int, Fact]:
    """The facts of the chosen leaves, by index. Each array is read once at most, in blocks."""
    leaves, paths, ties = flat.leaves, flat.paths, flat.ties
    firsts: dict[int, int] = {}
    arrays: dict[int, str | None] = {}
    for i in chosen:
        if library := library_of(leaves[i]):
            arrays[i] = _absence(leaves[i], library)
            firsts.setdefault(ties[i], i)
    found = _figures({i: leaves[i] for i in firsts.values() if not arrays[i]})
    facts = {}
    for i in chosen:
        leaf = leaves[i]
        if i not in arrays:
            facts[i] = Fact(paths[i], printable(type(leaf).__name__), value=_plain(leaf))
            continue
        spec, first = spec_of(leaf), firsts[ties[i]]
        shape, tied_to = spec.shown_shape, None if first == i else paths[first]
        sizes = math.prod(shape), spec.nbytes
        figures, value = found.get(first), None
        if not shape and figures and figures.inf and library_of(leaf) != "lazy":
            value = float(to_numpy(leaf).real)
        facts[i] = Fact(
            paths[i], spec.shown_dtype, shape, *sizes, figures, value, tied_to, arrays[i]
        )
    return facts


def _of_stats(found: LeafStats) -> Figures:
    return Figures(*(getattr(found, name) for name in Figures._fields))


def _figures(arrays: dict[int, Any]) -> dict[int, Figures]:
    found = _in_stacks(arrays) if len(arrays) >= _MANY else {}
    rest = [i for i in arrays if i not in found]
    for place, leaf in stats([arrays[i] for i in rest]).items():
        found[rest[int(place)]] = _of_stats(leaf)
    return found


def _stackable(spec: Spec) -> bool:
    real = is_numeric(spec) and number_kind(spec.dtype) != "c"
    return real and spec.dtype.isnative and spec.dtype.itemsize <= 8 and 0 < spec.size <= _SMALL


def _in_stacks(arrays: dict[int, Any]) -> dict[int, Figures]:
    """The figures of small leaves, a stack at a time: one by one, the calls cost far more."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    found: dict[int, Figures] = {}
    for i, leaf in arrays.items():
        if type(leaf) is np.ndarray:
            groups.setdefault((leaf.shape, leaf.dtype), []).append(i)
        elif is_deferred(leaf):
            continue
        elif recorded := recorded_stats(leaf):
            found[i] = _of_stats(recorded)
        elif is_numeric(spec := spec_of(leaf)):
            groups.setdefault((spec.shape, spec.dtype), []).append(i)
    for (shape, dtype), members in groups.items():
        if not _stackable(spec := Spec(shape, dtype)):
            continue
        step = _STACK // spec.size
        for batch in (members[at : at + step] for at in range(0, len(members), step)):
            leaves = (arrays[i] for i in batch)
            stack = np.array([x if type(x) is np.ndarray else to_numpy(x) for x in leaves])
            rows = _by_row(stack.reshape(len(batch), -1))
            found.update((i, row) for i, row in zip(batch, rows, strict=True) if row)
    return found


def _by_row(stack: Array) -> list[Figures | None]:
    """The figures of each row, or None where float64 arithmetic would not be exact enough."""
    whole = number_kind(stack.dtype) == "i"
    with np.errstate(all="ignore"):
        values = stack.astype(np.float64)
        finite = np.isfinite(values)
        count, nan = finite.sum(1), np.isnan(values).sum(1)
        low = values.min(1, where=finite, initial=np.inf)
        high = values.max(1, where=finite, initial=-np.inf)
        zeros = (values == 0).sum(1)
        values[~finite] = 0
        mean = np.clip(values.sum(1) / count, low, high)
        std = np.sqrt(np.square(values - mean[:, None]).sum(1, where=finite) / count)
        l2 = np.sqrt(np.square(values).sum(1))
        reach = np.abs(values).max(1)
        sound = (reach == 0) | ((reach > 1e-140) & (reach < (2.0**40 if whole else 1e140)))
        sound &= (low == high) | (count == 0) | (std > 1e-9 * reach)
        ends = [end.astype(np.int64) if whole else end for end in (low, high)]
    columns = nan, stack.shape[1] - count - nan, zeros, *ends, mean, std, l2
    rows = zip(*(column.tolist() for column in columns), strict=True)
    hollow = Figures(0, 0, 0, None, None, None, None, 0.0)
    return [
        None if not ok else Figures(*row) if n else hollow._replace(nan=row[0], inf=row[1])
        for row, ok, n in zip(rows, sound.tolist(), count.tolist(), strict=True)
    ]
