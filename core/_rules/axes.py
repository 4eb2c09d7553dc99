"""The part of a rule after `|`: an einops pattern, and the lengths of its axes."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from .._arrays.grid import Shape
from .._runtime.text import format_shape, listing
from .path_pattern import RuleError

REST = "…"
"""How einops spells `...` once it is parsed."""

Dimension = tuple[str, ...]
"""The axes that one dimension of an array is made of, slowest first. With none, its length is 1."""


class PatternSide(NamedTuple):
    """One side of an einops pattern's arrow. `REST` alone stands for any number of dimensions."""

    dimensions: tuple[Dimension | str, ...]

    @property
    def names(self) -> set[str]:
        return {name for x in self.dimensions for name in ((x,) if isinstance(x, str) else x)}

    def expanded(self, rest: Dimension) -> tuple[Dimension, ...]:
        """The dimensions, with the axes `rest` in place of `...`."""
        found: list[Dimension] = []
        for x in self.dimensions:
            if isinstance(x, str):
                found += [(name,) for name in rest]
            else:
                found.append(tuple(y for name in x for y in (rest if name == REST else [name])))
        return tuple(found)

    def __str__(self) -> str:
        words = (x if isinstance(x, str) else " ".join(x) or "1" for x in self.dimensions)
        return " ".join(f"({x})" if " " in x else x for x in words).replace(REST, "...")


def _side(text: str) -> PatternSide:
    from einops import EinopsError
    from einops.parsing import ParsedExpression

    try:
        with warnings.catch_warnings(action="ignore"):  # of names such as `in`, fine in a rule
            parsed = ParsedExpression(" ".join(text.split()))
    except EinopsError as error:
        raise RuleError(f"einops says: {' '.join(str(error).split())}") from None
    if parsed.has_non_unitary_anonymous_axes:
        raise RuleError("give each axis a name, and its length after the pattern, as in h=12")
    return PatternSide(tuple(x if isinstance(x, str) else tuple(x) for x in parsed.composition))


def parse_axes(text: str) -> tuple[tuple[PatternSide, PatternSide] | None, dict[str, int]]:
    """The two sides of the pattern, if there is one, and the lengths that are given."""
    parts, sides, sizes = text.split(","), None, dict[str, int]()
    if "=" not in parts[0]:
        if (pattern := parts.pop(0)).count("->") != 1:
            raise RuleError("a pattern has one ->, as in a b -> b a")
        before, after = pattern.split("->")
        sides = _side(before), _side(after)
    for part in filter(str.strip, parts):
        found = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,17})\s*", part)
        if found is None or found[1] in sizes:
            raise RuleError(f"{part.strip()!r} is no length. Give each once, after a comma: , h=12")
        sizes[found[1]] = int(found[2])
    return sides, sizes


def solve(
    side: PatternSide, shape: Shape, known: Mapping[str, int]
) -> tuple[Dimension, dict[str, int]]:
    """Match `side` to a shape: give the axes that `...` stands for, and every axis's length."""
    spare = len(shape) - sum(x != REST for x in side.dimensions)
    unfit = f"its shape {format_shape(shape)} does not fit {side}"
    if spare < 0 or (spare and REST not in side.dimensions):
        raise RuleError(unfit)
    if REST in side.names and REST not in side.dimensions:
        raise RuleError(f"{unfit}, since ... within brackets cannot be taken apart")
    rest = tuple(f"{REST}{n}" for n in range(spare))
    sizes = dict(known)
    for axes, length in zip(side.expanded(rest), shape, strict=True):
        unknown = [name for name in axes if name not in sizes]
        product = math.prod(sizes.get(name, 1) for name in axes)
        if len(unknown) > 1:
            raise RuleError(
                f"the lengths of {listing(unknown)} cannot be told from {length}. "
                f"Give all but one after the pattern, as in , {unknown[0]}=2"
            )
        if length % product if unknown else length != product:
            named = (name for name in axes if name in sizes and name not in rest)
            given = "".join(f", with {name}={sizes[name]}" for name in named)
            raise RuleError(unfit + given)
        sizes |= dict.fromkeys(unknown, length // product)
    return rest, sizes
