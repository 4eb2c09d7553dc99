"""The facts that `show` gathers about each leaf. They keep no array alive."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..core._analysis.stacked_stats import OverviewStats, overview_stats
from ..core._arrays.dispatch import is_abstract, library_of, spec_of, to_numpy
from ..core._arrays.grid import Shape
from ..core._arrays.lazy import has_values, is_deferred, is_remote, packing_of
from ..core._runtime.text import format_number, printable, shorten
from ..core._state.flat import Flat

_VALUE_WIDTH = 48


class Fact(NamedTuple):
    """The dtype, shape and statistics of one leaf, or its value.

    Attributes:
        dtype: An array's dtype or stored type, or another leaf's class name.
        shape: None for a leaf that is no array.
        value: A plain scalar or string itself; a text for any other leaf that is no array.
        absent: Why an array has no values: "abstract" or "deleted".
        nonfinite: The numbers of NaN and of Inf.
    """

    path: str
    dtype: str
    shape: Shape | None = None
    size: int = 0
    nbytes: int = 0
    figures: OverviewStats | None = None
    value: Any = None
    tied_to: str | None = None
    absent: str | None = None
    nonfinite: tuple[int, int] = (0, 0)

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


def _plain(leaf: object) -> object:
    if is_deferred(leaf):
        return "not computed"
    if type(leaf) in (bool, int, float, str):
        return leaf
    name = getattr(leaf, "__name__", None) if callable(leaf) else None
    brief = reprlib.Repr()
    brief.maxother = brief.maxstring = _VALUE_WIDTH
    return shorten(printable(name if isinstance(name, str) else brief.repr(leaf)), _VALUE_WIDTH)


def absence(leaf: Any, library: str) -> str | None:
    """Why an array has no values, if it has none."""
    if library in ("numpy", "lazy"):
        return None
    if is_abstract(leaf):
        return "abstract"
    return "deleted" if library == "jax" and leaf.is_deleted() else None  # as after donation


def _must_not_run(leaf: object, skips: Callable[[object], bool]) -> bool:
    """Whether `leaf` is a lazy map's result that needs absent or skipped values to get a shape."""
    return is_deferred(leaf) and (not has_values(leaf) or (is_remote(leaf) and skips(leaf)))


def gather(
    flat: Flat, chosen: Sequence[int], skips: Callable[[object], bool] = lambda leaf: False
) -> dict[int, Fact]:
    """The facts of the chosen leaves, by index. Each array is read once at most, in blocks.

    An array for which `skips` is true is not read, and has no statistics.
    """
    leaves, paths, ties = flat.leaves, flat.paths, flat.ties
    firsts: dict[int, int] = {}
    arrays: dict[int, str | None] = {}
    for i in chosen:
        if (library := library_of(leaves[i])) and not _must_not_run(leaves[i], skips):
            arrays[i] = absence(leaves[i], library)
            firsts.setdefault(ties[i], i)
    found = overview_stats(
        {i: leaves[i] for i in firsts.values() if not arrays[i] and not skips(leaves[i])}, paths
    )
    facts, spec = {}, None
    for i in chosen:
        leaf = leaves[i]
        if i not in arrays:
            facts[i] = _of_value(paths[i], leaf)
            continue
        if (own := spec_of(leaf)) is not spec:  # alike arrays of a file share one
            spec, shape, unpacked = own, own.shown_shape, (own.shown_dtype, own.nbytes)
        dtype, nbytes = packing_of(leaf) or unpacked
        figures = found.get(first := firsts[ties[i]])
        tied_to, value = None if first == i else paths[first], None
        if not shape and figures and figures.inf and library_of(leaf) != "lazy":
            value = float(to_numpy(leaf).real)
        known = paths[i], dtype, shape, math.prod(shape), nbytes, figures, value, tied_to
        facts[i] = Fact(*known, arrays[i], figures[:2] if figures else (0, 0))
    return facts


def _of_value(path: str, leaf: object) -> Fact:
    kind, value = "lazy array" if is_deferred(leaf) else type(leaf).__name__, _plain(leaf)
    bad = (int(math.isnan(value)), int(math.isinf(value))) if type(value) is float else (0, 0)
    return Fact(path, printable(kind), value=value, nonfinite=bad)
