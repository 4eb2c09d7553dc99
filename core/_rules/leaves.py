"""Making the new leaves of a rule from the old ones that it matches. No value is read here."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._arrays import dispatch as arrays
from .._arrays.lazy import Packing, is_lazy, packing_of
from .._state.computed_array import Computed
from .._state.spill import Spill
from .._state.transform import Transformed
from .axes import PatternSide, solve
from .path_pattern import Field, RuleError
from .rearrange import Rearrange
from .rule import Rule

_MOST_LEAVES = 1_000_000
_PLAIN_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


class MatchedLeaf(NamedTuple):
    """A leaf that a rule matches, and the values of the rule's names for it."""

    path: str
    leaf: object
    values: Mapping[str, str]


class Rearranged(Transformed):
    """A leaf that a rule has made. It reports the stored type of its inputs, if they share one."""

    @property
    def _packing(self) -> Packing | None:
        found = [packing for leaf in self._inputs if (packing := packing_of(leaf))]
        if len(found) < len(self._inputs) or len({x.name for x in found}) > 1:
            return None
        whole = sum(spec.size for spec in self._specs)
        return Packing(found[0].name, sum(x.nbytes for x in found) * self.size // max(whole, 1))

    @property
    def _recorded_stats(self) -> object:
        """The statistics of its input, if it only reorders the values of one array."""
        first, *others = self._inputs
        is_whole = not others and self.size == self._specs[0].size
        return first._recorded_stats if is_whole and is_lazy(first) else None


class LeafMaker:
    """Applies rules. The same rule on the same arrays gives the same leaf, so ties stay tied."""

    def __init__(self) -> None:
        self._made: dict[object, Rearranged] = {}
        self._spill = Spill()

    def _spilled(self, leaf: object, rule: Rule) -> object:
        """Spill a mapped array, or its function would run for the shape and for each cut part."""
        if rule.cut and type(leaf) is Computed:
            return self._spill.of(leaf)
        return self._spill.settled(leaf)

    def leaves(self, rule: Rule, group: list[MatchedLeaf]) -> Iterator[tuple[str, object]]:
        """Each new path and its leaf, for old leaves that differ only in the joined names."""
        assert rule.right is not None
        copies = rule.carried(group[0].values)
        if rule.sides is None:
            yield from ((rule.right.filled(carried), group[0].leaf) for carried in copies)
            return
        group = [MatchedLeaf(path, self._spilled(x, rule), values) for path, x, values in group]
        joined = [_listed(field, group) for field in rule.joined]
        olds = _in_order(rule, joined, group)
        leaves = [old.leaf for old in olds]
        known = _known_sizes(rule, [*joined, *rule.cut])
        parts = [x for x in joined if x.sizes]
        for old in olds if parts else _unlike(olds):  # each is checked, and all give one length
            part = {x.name: len(_range(x, old.values[x.name])) for x in parts}
            rest, sizes = _solved(rule.sides[0], old, olds[0], known | part)
            known = sizes | {x.name: sum(x.sizes) for x in parts}
        before, after = (side.expanded(rest) for side in rule.sides)
        places = ([(x.name, _range_at(x, n)) for n in range(len(x.values))] for x in joined)
        inputs = [*map(dict, itertools.product(*places))]
        cut = [_counted(field, known) for field in rule.cut]
        if math.prod(len(field.values) for field in cut) > _MOST_LEAVES:
            raise RuleError(f"it would cut {olds[0].path} into more than {_MOST_LEAVES:,} leaves")
        ties = tuple(arrays.tie_key(leaf) or id(leaf) for leaf in leaves)
        itemsize = arrays.spec_of(leaves[0]).dtype.itemsize
        stored = arrays.stored_cell(leaves)
        alike = repr((before, after, known, inputs))
        for chosen in itertools.product(*(range(len(field.values)) for field in cut)):
            output = {x.name: _range_at(x, n) for x, n in zip(cut, chosen, strict=True)}
            if (key := (alike, ties, *output.items())) not in self._made:
                move = Rearrange(before, after, known, inputs, output, itemsize, stored)
                self._made[key] = Rearranged(move, leaves)
            values = {x.name: x.values[n] for x, n in zip(cut, chosen, strict=True)}
            yield from ((rule.right.filled(x | values), self._made[key]) for x in copies)


def _unlike(olds: list[MatchedLeaf]) -> Iterator[MatchedLeaf]:
    """The leaves, without those that have the spec of the one before them."""
    last = None
    for old in olds:
        if (spec := arrays.is_array(old.leaf) and arrays.spec_of(old.leaf)) != last:
            yield old
        last = spec


def _listed(field: Field, group: list[MatchedLeaf]) -> Field:
    """A joined field with its values filled in: the ones that the rule lists, or 0, 1, 2 and on."""
    if field.values:
        return field
    for old in group:
        value = old.values[field.name]
        if not _PLAIN_NUMBER.fullmatch(value):
            raise RuleError(
                f"{{{field.name}}} is {value!r} in {old.path}, and no plain number. To stack by "
                f"it, list its values in order, as in {{{field.name}:a,b}}"
            )
    count = max(int(old.values[field.name]) for old in group) + 1
    # More numbers than leaves mean a gap, and the first gap is among the first `len(group) + 1`.
    return field._replace(values=tuple(map(str, range(min(count, len(group) + 1)))))


def _counted(field: Field, sizes: Mapping[str, int]) -> Field:
    """A cut field with its values filled in: the ones that the rule lists, or 0, 1, 2 and on."""
    count = min(sizes[field.name], _MOST_LEAVES + 1)
    if not count:
        raise RuleError(f"the axis {field.name} is empty, so no leaf would be left")
    return field if field.values else field._replace(values=tuple(map(str, range(count))))


def _in_order(rule: Rule, joined: list[Field], group: list[MatchedLeaf]) -> list[MatchedLeaf]:
    names = [field.name for field in joined]
    by_values = {(*map(old.values.__getitem__, names),): old for old in group}
    found = []
    for values in itertools.product(*(field.values for field in joined)):
        if values not in by_values:
            lacking = rule.left.filled({**group[0].values, **dict(zip(names, values, strict=True))})
            raise RuleError(f"the stack has a gap, since there is no {lacking} for it")
        found.append(by_values[values])
    return found


def _known_sizes(rule: Rule, fields: list[Field]) -> dict[str, int]:
    known = dict(rule.sizes)
    for field in fields:
        size = sum(field.sizes) or len(field.values)
        if size and known.setdefault(field.name, size) != size:
            raise RuleError(f"it gives {field.name}={known[field.name]}, but there are {size}")
    return known


def _solved(
    side: PatternSide, old: MatchedLeaf, first: MatchedLeaf, known: dict[str, int]
) -> tuple[tuple[str, ...], dict[str, int]]:
    if not arrays.is_array(old.leaf):
        raise RuleError(f"{old.path} is no array, but of the type {type(old.leaf).__name__}")
    spec, other = arrays.spec_of(old.leaf), arrays.spec_of(first.leaf)
    if spec.is_key or spec.shown_dtype.endswith("_x2"):
        raise RuleError(
            f"{old.path} is of {spec.shown_dtype}, whose elements cannot be moved singly"
        )
    unlike = f"{old.path} is {spec.label}, but {first.path} is {other.label}"
    if spec.shown_dtype != other.shown_dtype or len(spec.shape) != len(other.shape):
        raise RuleError(unlike)
    try:
        return solve(side, spec.shape, known)
    except RuleError as problem:
        cause = f"; {unlike}" if spec.shape != other.shape else ""
        raise RuleError(f"at {old.path}, {problem}{cause}") from None


def _range_at(field: Field, position: int) -> range:
    if not field.sizes:
        return range(position, position + 1)
    return range(sum(field.sizes[:position]), sum(field.sizes[: position + 1]))


def _range(field: Field, value: str) -> range:
    """The part of a name's axis that the leaf with this value holds."""
    is_count = value.isdigit() and field.values[int(value) : int(value) + 1] == (value,)
    return _range_at(field, int(value) if is_count else field.values.index(value))
