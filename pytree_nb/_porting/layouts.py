"""The ways in which one array's values may be arranged in another."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..core._arrays.grid import Shape
from ..core._arrays.spec import Array

PART = "p"
"""The axis along which a fused leaf is cut, or along which parts are joined."""
_MOST_AXES = 6
_USUAL_HEAD = 64

Dimensions = tuple[tuple[str, ...], ...]


class Form(NamedTuple):
    """How one dimension is arranged within: as (groups, x, a, b, rest), of which a and b swap.

    A flatten that goes between channels first and last is such a swap, and so are rotary pairs
    that go between interleaved and in halves. A fused dimension is cut along x, within each group.
    """

    a: int = 1
    b: int = 1
    rest: int = 1
    groups: int = 1


PLAIN = Form()


class Layout(NamedTuple):
    """An einops pattern. `sizes` has the length of each axis but `PART`, which varies."""

    before: Dimensions
    after: Dimensions
    sizes: tuple[tuple[str, int], ...]

    def reversed(self) -> Layout:
        return Layout(self.after, self.before, self.sizes)

    @property
    def unit(self) -> int:
        """The number of values for each step along `PART`."""
        return math.prod(size for _, size in self.sizes)

    def shape_after(self, size: int) -> Shape:
        sizes = dict(self.sizes) | {PART: size // self.unit}
        return tuple(math.prod(sizes[name] for name in axes) for axes in self.after)

    def stride(self, dimensions: Dimensions) -> int:
        """How far apart the steps along `PART` lie in these dimensions, when they are flat."""
        names = _names(dimensions)
        return math.prod(dict(self.sizes)[name] for name in names[names.index(PART) + 1 :])

    def apply(self, sources: Sequence[Array], part: range | None, shape: Shape) -> Array:
        before, after = _names(self.before), _names(self.after)
        lengths = [dict(self.sizes).get(name, -1) for name in before]
        found = [x.reshape(lengths) for x in sources]
        whole = np.concatenate(found, before.index(PART)) if found[1:] else found[0]
        if part is not None:
            whole = whole.take(part, before.index(PART))
        return whole.transpose([before.index(name) for name in after]).reshape(shape).copy()


def _names(dimensions: Dimensions) -> list[str]:
    """The axes in order. A part of length 1 has no axis of its own, and gets one at the front."""
    names = [name for axes in dimensions for name in axes]
    return names if PART in names else [PART, *names]


def _ends(lengths: Sequence[int]) -> list[int]:
    return [*itertools.accumulate(lengths, operator.mul, initial=1)]


def _orders(old: Shape, new: Shape) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """The orders of two shapes' axes in which one is a reshape of the other, simplest first."""
    axes = [[n for n, length in enumerate(shape) if length > 1] for shape in (old, new)]
    side = int(len(axes[1]) >= len(axes[0]))
    finer, coarser = (old, new)[side], _ends((new, old)[side])
    orders = itertools.permutations(axes[side])
    for order in itertools.islice(orders, 1 if len(axes[side]) > _MOST_AXES else None):
        if set(coarser) <= set(_ends([finer[n] for n in order])):
            yield (axes[0], order) if side else (order, axes[1])


@functools.lru_cache(1 << 14)
def layouts(old: Shape, new: Shape, form: Form, axis: int | None, cut: bool) -> tuple[Layout, ...]:
    """The layouts from one shape to another of the same size, with `form` along the old `axis`.

    With `cut`, the old shape is that of one part of a leaf that is fused along this axis.
    """
    factors = [[length] for length in old]
    if axis is not None:
        if old[axis] % math.prod(form):
            return ()
        factors[axis] = [form.groups, old[axis] // math.prod(form), form.a, form.b, form.rest]
    found = (_layout(factors, new, axis, cut, *orders) for orders in _orders(old, new))
    return tuple(dict.fromkeys(filter(None, found)))


def _layout(
    factors: list[list[int]],
    new: Shape,
    axis: int | None,
    cut: bool,
    old_order: Sequence[int],
    new_order: Sequence[int],
) -> Layout | None:
    """Both sides, flat and in these orders, are split into the axes that they have in common."""
    olds = [(n, k) for n in old_order for k in ((0, 1, 3, 2, 4) if n == axis else (0,))]
    old_ends, new_ends = _ends([factors[n][k] for n, k in olds]), _ends([new[n] for n in new_order])
    steps = [*itertools.pairwise(sorted({*old_ends, *new_ends}))]
    if any(high % low for low, high in steps):
        return None

    def within(ends: list[int]) -> list[list[tuple[int, int]]]:
        return [[x for x in steps if low <= x[0] < high] for low, high in itertools.pairwise(ends)]

    before = dict(zip(olds, within(old_ends), strict=True))
    after = dict(zip(new_order, within(new_ends), strict=True))
    names = {}
    if cut and axis is not None:
        before[axis, 1] = before.get((axis, 1)) or [(1, 1)]
        names[before[axis, 1][0]] = PART
    rest = [x for key in sorted(before) for x in before[key] if x not in names]
    names |= zip(rest, "abcdefghqrstuvw", strict=False)
    return Layout(
        tuple(
            tuple(names[x] for k in range(len(own)) for x in before.get((n, k), ()))
            for n, own in enumerate(factors)
        ),
        tuple(tuple(names[x] for x in after.get(n, ())) for n in range(len(new))),
        tuple((names[x], x[1] // x[0]) for x in rest),
    )


def rotary(count: int, head: int) -> list[Form]:
    """Within each head, pairs go from halves to interleaved, or back."""
    return [Form(2, head // 2), Form(head // 2, 2)] if head % 2 == 0 and head > 2 else []


def flattened(count: int, head: int) -> list[Form]:
    return [Form(head, count)] if count > 1 else []


def parts_by_head(count: int, head: int) -> list[Form]:
    """A leaf that is fused in both models has its parts alternate by head in one of them."""
    parts = [(n, count // n) for n in (3, 2) if count % n == 0 and count > n]
    return [x for n, m in parts for x in (Form(n, m, head), Form(m, n, head))]


def cut_by_head(count: int, head: int) -> list[Form]:
    return [Form(groups=count)] if count > 1 else []


def cut_by_rotary_head(count: int, head: int) -> list[Form]:
    groups = [n for n in range(count, 1, -1) if count % n == 0]
    return [x._replace(groups=n) for n in groups for x in rotary(count, head)]


def forms_of(
    kinds: Sequence[Callable[[int, int], list[Form]]],
    lengths: Collection[int],
    heads: Collection[int],
) -> list[Form]:
    """The forms that a dimension of one of these lengths may have, the likeliest first.

    Args:
        kinds: Each gives its forms for a dimension of so many heads of such a length.
        heads: Numbers that the models have for their heads: how many, or how long.
    """
    splits = [(n // x, x) for n in sorted(lengths) for x in range(2, n + 1) if n % x == 0]
    ranked = sorted(
        (not {*split} & {*heads}, n, abs(math.log(split[1] / _USUAL_HEAD)), split)
        for n in range(len(kinds))
        for split in splits
    )
    return [*dict.fromkeys(form for _, n, _, split in ranked for form in kinds[n](*split))]
