"""A rule in pieces, which can be merged with others like it, and its text."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..core._rules.axes import PatternSide
from ..core._rules.path_pattern import escaped
from .layouts import PART, Dimensions

STACK = "i"
"""The axis of stacked layers, and the key of the field that counts them."""
NUMBERS, WORDS = "jklm", "xy"
"""The names of other fields. The first number is `STACK` if there is no stack."""


class Field(NamedTuple):
    """A name in braces. `key` pairs it with the other side's. Without values, it takes any."""

    key: object
    values: tuple[str, ...] = ()
    is_word: bool = False


class Side(NamedTuple):
    """One side of a rule: its path in pieces, its dimensions, and how many leaves it stands for."""

    pieces: tuple[str | Field, ...] = ()
    dimensions: Dimensions = ()
    leaves: int = 0

    @property
    def fields(self) -> list[Field]:
        return [x for x in self.pieces if isinstance(x, Field)]

    def with_piece(self, at: int, piece: str | Field) -> Side:
        pieces = tuple(piece if n == at else x for n, x in enumerate(self.pieces))
        return self._replace(pieces=pieces)


class Draft(NamedTuple):
    """A rule. `sizes` has the lengths that either direction needs."""

    left: Side
    right: Side
    sizes: tuple[tuple[str, int], ...] = ()

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.left, self.right

    @property
    def axes(self) -> str:
        """The part after `|`, unless it is the default."""
        before, after = (x.dimensions for x in self.sides)
        is_default = [x for x in before if x != (STACK,)] == [x for x in after if x != (STACK,)]
        if is_default and not any(PART in x for x in before):
            return ""
        lengths = "".join(f", {name}={size}" for name, size in self.sizes)
        return f" | {PatternSide(before)} -> {PatternSide(after)}{lengths}"

    @property
    def paths(self) -> list[str]:
        fields = {x.key: x for side in self.sides for x in side.fields}
        is_stack = any((STACK,) in x.dimensions for x in self.sides)
        letters = iter(NUMBERS if is_stack else STACK + NUMBERS), iter(WORDS)
        names = {k: STACK if k == STACK else next(letters[x.is_word]) for k, x in fields.items()}
        return [
            "".join(x if isinstance(x, str) else _field_text(names[x.key], x) for x in side.pieces)
            for side in self.sides
        ]

    def __str__(self) -> str:
        return " => ".join(self.paths) + self.axes


def _field_text(name: str, field: Field) -> str:
    if not field.values:
        return f"{{{name}}}"
    start, values, end = _affixes(field.values)
    first = int(values[0]) if values[0].isdecimal() else 0
    if values[2:] and values == [str(first + n) for n in range(len(values))]:
        values = [f"{values[0]}..{values[-1]}"]
    return f"{start}{{{name}:{','.join(values)}}}{end}"


def _affixes(texts: Sequence[str]) -> tuple[str, list[str], str]:
    """What the texts begin and end with, in whole words, and what lies between."""
    common = os.path.commonprefix
    start = re.sub(r"[^_./]*\Z", "", common([x[:-1] for x in texts]))
    rests = [x.removeprefix(start) for x in texts]
    end = re.sub(r"\A[^_./]*", "", common([x[:0:-1] for x in rests])[::-1])
    return start, [x.removesuffix(end) for x in rests], end


def pieces_of(path: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"([0-9]+|[./])", escaped(path))))


def side_of(paths: Sequence[str], lengths: Sequence[int], dimensions: Dimensions) -> Side:
    """The side for one path, or for the parts of a fused leaf."""
    if len(paths) == 1:
        return Side(pieces_of(paths[0]), dimensions, 1)
    start, values, end = _affixes(paths)
    sizes = [f"={n}" if len({*lengths}) > 1 else "" for n in lengths]
    listed = ",".join(escaped(x) + size for x, size in zip(values, sizes, strict=True))
    pieces = *pieces_of(start), f"{{{PART}:{listed}}}", *pieces_of(end)
    return Side(pieces, dimensions, len(paths))
