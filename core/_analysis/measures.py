"""Statistics that can still be merged, such as those of an array's shards or a layer's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .._arrays.dispatch import is_abstract, is_array, spec_of
from .._arrays.dtypes import is_numeric
from .._arrays.grid import Box, Shape
from .._arrays.spec import Array, Spec
from .block_summary import Summary, merge, small_stats_json, stats_json, summarize
from .reduce import Operands, Reduction, reduce_all

T = TypeVar("T")


class FinalStats(NamedTuple):
    """An array's final statistics, as `stats_json` gives them."""

    dtype: str
    shape: Shape
    record: dict[str, Any]


class Measure(NamedTuple):
    """An array's dtype, shape and mergeable summary."""

    dtype: str
    shape: Shape
    summary: Summary

    def joined(self, other: Measure) -> Measure:
        """The measure of one flat array that holds the values of both."""
        both = merge([self.summary, other.summary])
        return self._replace(shape=(both.finite + both.nan + both.inf,), summary=both)

    def final(self) -> FinalStats:
        return FinalStats(self.dtype, self.shape, stats_json(self.summary))


def has_numbers(leaf: object) -> bool:
    return is_array(leaf) and not is_abstract(leaf) and is_numeric(spec_of(leaf))


def block_summary(box: Box, values: Array) -> Summary:
    return summarize(values) or Summary()


def _known(job: Operands) -> tuple[None] | None:
    return None if has_numbers(job[0]) else (None,)


def _measure(specs: Sequence[Spec], summary: Summary) -> Measure | None:
    return Measure(specs[0].shown_dtype, specs[0].shape, summary)


def _figures(specs: Sequence[Spec], summary: Summary) -> FinalStats | None:
    return FinalStats(specs[0].shown_dtype, specs[0].shape, stats_json(summary))


def _of_small(specs: Sequence[Spec], values: Array) -> FinalStats | None:
    found = small_stats_json(values)
    return FinalStats(specs[0].shown_dtype, specs[0].shape, found) if found else None


def _each(how: Reduction[Summary, T | None], leaves: Mapping[str, object]) -> dict[str, T]:
    firsts: dict[int, str] = {}
    owners = {path: firsts.setdefault(id(leaf), path) for path, leaf in leaves.items()}
    found = reduce_all(how, {x: (leaves[x],) for x in firsts.values()}, "statistics")
    return {path: result for path, owner in owners.items() if (result := found[owner])}


def measures(leaves: Mapping[str, object]) -> dict[str, Measure]:
    """The measure of each leaf that is an array of numbers. A repeated object is read once."""
    return _each(Reduction(_known, block_summary, merge, _measure), leaves)


def final_stats(leaves: Mapping[str, object]) -> dict[str, FinalStats]:
    """Like `measures` followed by `final`, but much faster for small leaves."""
    return _each(Reduction(_known, block_summary, merge, _figures, small=_of_small), leaves)
