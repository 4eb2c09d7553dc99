"""The part of a rule after `|`: an einops pattern, and the lengths of its axes."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from .._arrays.grid import Shape
from .._runtime.text import format_shape, listing
from .path_pattern import Misfit

REST = "…"
"""How einops spells `...` once it is parsed."""

Dimension = tuple[str, ...]
"""The axes that one dimension of an array is made of, slowest first. None make a length of 1."""


class Side(NamedTuple):
    """One side of the arrow. `REST` alone stands for any number of dimensions."""

    dimensions: tuple[Dimension | str, ...]

    @property
    def names(self) -> set[str]:
        return {name for x in self.dimensions for name in ((x,) if isinstance(x, str) else x)}

    def expanded(self, rest: Dimension) -> tuple[Dimension, ...]:
        """With these axes in the place of `...`."""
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


def _side(text: str) -> Side:
    from einops import EinopsError
    from einops.parsing import ParsedExpression

    try:
        with warnings.catch_warnings(action="ignore"):  # of names such as `in`, fine in a rule
            parsed = ParsedExpression(" ".join(text.split()))
    except EinopsError as error:
        raise Misfit(f"einops says: {' '.join(str(error).split())}") from None
    if parsed.has_non_unitary_anonymous_axes:
        raise Misfit("give each axis a name, and its length after the pattern, as in h=12")
    return Side(tuple(x if isinstance(x, str) else tuple(x) for x in parsed.composition))


def parse_axes(text: str) -> tuple[tuple[Side, Side] | None, dict[str, int]]:
    """The two sides of the pattern, if there is one, and the lengths that are given."""
    parts, sides, sizes = text.split(","), None, dict[str, int]()
    if "=" not in parts[0]:
        if (pattern := parts.pop(0)).count("->") != 1:
            raise Misfit("a pattern has one ->, as in a b -> b a")
        before, after = pattern.split("->")
        sides = _side(before), _side(after)
    for part in filter(str.strip, parts):
        found = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,17})\s*", part)
        if found is None or found[1] in sizes:
            raise Misfit(f"{part.strip()!r} is no length. Give each once, after a comma: , h=12")
        sizes[found[1]] = int(found[2])
    return sides, sizes


def solve(side: Side, shape: Shape, known: Mapping[str, int]) -> tuple[Dimension, dict[str, int]]:
    """The axes for which `...` stands in an array of this shape, and the length of every axis."""
    spare = len(shape) - sum(x != REST for x in side.dimensions)
    unfit = f"its shape {format_shape(shape)} does not fit {side}"
    if spare < 0 or (spare and REST not in side.dimensions):
        raise Misfit(unfit)
    if REST in side.names and REST not in side.dimensions:
        raise Misfit(f"{unfit}, since ... within brackets cannot be taken apart")
    rest = tuple(f"{REST}{n}" for n in range(spare))
    sizes = dict(known)
    for axes, length in zip(side.expanded(rest), shape, strict=True):
        unknown = [name for name in axes if name not in sizes]
        product = math.prod(sizes.get(name, 1) for name in axes)
        if len(unknown) > 1:
            raise Misfit(
                f"the lengths of {listing(unknown)} cannot be told from {length}. "
                f"Give all but one after the pattern, as in , {unknown[0]}=2"
            )
        if length % product if unknown else length != product:
            given = "".join(f", with {name}={sizes[name]}" for name in axes if name in sizes)
            raise Misfit(unfit + given)
        sizes |= dict.fromkeys(unknown, length // product)
    return rest, sizes
