"""Statistics that are still open to merging: of one array's shards, or of a layer's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._arrays.dispatch import is_abstract, is_array, spec_of
from .._arrays.dtypes import is_numeric
from .._arrays.grid import Box, Shape
from .._arrays.spec import Array, Spec
from .block_summary import Summary, merge, summarize
from .reduce import Operands, Reduction, reduce_all


class Measure(NamedTuple):
    """What one pass over an array has learned."""

    dtype: str
    shape: Shape
    summary: Summary

    def joined(self, other: Measure) -> Measure:
        """As of one flat array with the values of both."""
        both = merge([self.summary, other.summary])
        return self._replace(shape=(both.finite + both.nan + both.inf,), summary=both)


def has_numbers(leaf: object) -> bool:
    return is_array(leaf) and not is_abstract(leaf) and is_numeric(spec_of(leaf))


def block_summary(box: Box, values: Array) -> Summary:
    return summarize(values) or Summary()


def _known(job: Operands) -> tuple[Measure | None] | None:
    return None if has_numbers(job[0]) else (None,)


def _finish(specs: Sequence[Spec], summary: Summary) -> Measure | None:
    return Measure(specs[0].shown_dtype, specs[0].shape, summary)


_MEASURES = Reduction(_known, block_summary, merge, _finish)


def measures(leaves: Mapping[str, object]) -> dict[str, Measure]:
    """Those of the leaves that are arrays of numbers. One object is read once."""
    firsts: dict[int, str] = {}
    owners = {path: firsts.setdefault(id(leaf), path) for path, leaf in leaves.items()}
    found = reduce_all(_MEASURES, {x: (leaves[x],) for x in firsts.values()}, "statistics")
    return {path: measure for path, owner in owners.items() if (measure := found[owner])}
