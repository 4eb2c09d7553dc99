"""One side of a rule: a path with names in braces, such as `h.{i}.attn.{p:q,k,v}.weight`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

_PIECE = re.compile(r"(\{\{|\}\})|\{([^{}]*)\}|([{}])|([^{}]+)")
_FIELD = re.compile(r"\s*([^\W\d_]\w*)\s*(?:(\*)\s*|:(.*))?", re.DOTALL)
_MOST_FIELDS, _MOST_STARS, _MOST_VALUES = 12, 3, 10_000
_UNUSUAL = r"[^\w./~:\[\]()<>@+$%&^!?-]"
_ESCAPED_OR_UNUSUAL = re.compile(rf"\\({_UNUSUAL}|[.:])|({_UNUSUAL})")


class RuleError(Exception):
    """A rule is malformed, or does not fit a leaf. The caller adds which rule it is."""


class Field(NamedTuple):
    """A name in braces.

    Attributes:
        values: What it may be, in order; anything if there are none.
        sizes: For unequal parts, the length of each.
    """

    name: str
    any_text: bool = False
    values: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()


def escaped(text: str) -> str:
    """The pattern that matches just this text."""
    return re.sub(_UNUSUAL, lambda x: x[0] * 2 if x[0] in "{}" else "\\" + x[0], text)


def _field(text: str) -> Field:
    if (found := _FIELD.fullmatch(text)) is None:
        raise RuleError(f"{{{text}}} is none of {{name}}, {{name*}} and {{name:a,b}}")
    if found[3] is None:
        return Field(found[1], bool(found[2]))
    items = [[word.strip() for word in item.split("=")] for item in found[3].split(",")]
    values = tuple(item[0] for item in items)
    if "" in values:
        raise RuleError(f"none of the values of {{{found[1]}}} may be empty")
    if all(len(item) == 1 for item in items):
        return Field(found[1], False, _spelled_out(values))
    if not all(len(x) == 2 and re.fullmatch(r"[1-9][0-9]{0,17}", x[1]) for x in items):
        raise RuleError(f"give every part of {{{found[1]}}} a length, as in {{p:q=576,k=192}}")
    return Field(found[1], False, values, tuple(int(item[1]) for item in items))


def _spelled_out(values: tuple[str, ...]) -> tuple[str, ...]:
    """The values, with each number of a range such as `0..3`, which includes both ends."""
    found: list[str] = []
    for value in values:
        ends = re.fullmatch(r"([0-9]{1,9})\.\.([0-9]{1,9})", value)
        numbers = range(int(ends[1]), int(ends[2]) + 1) if ends else None
        if numbers is not None and not 0 < len(numbers) <= _MOST_VALUES - len(found):
            raise RuleError(f"{value} must rise, and a list may have {_MOST_VALUES:,} values")
        found += [value] if numbers is None else map(str, numbers)
    return tuple(found)


class PathPattern:
    """A parsed path with names in braces.

    Attributes:
        fields: Each name's first `Field`, in the order in which they stand.
        unusual: The characters that names seldom have, and that no backslash escapes.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._pieces: list[str | Field] = []
        self.fields: dict[str, Field] = {}
        self.unusual = re.findall(r"(?<!\\)[.:]\Z", text)
        for doubled, inside, lone, plain in _PIECE.findall(text):
            if lone:
                raise RuleError(
                    f"a {lone} has no partner. For the character itself, write {lone * 2}"
                )
            literal = doubled[:1] or self._unescaped(plain)
            self._pieces.append(literal or self._declared(_field(inside)))
        fields = [piece for piece in self._pieces if isinstance(piece, Field)]
        if len(fields) > _MOST_FIELDS or sum(x.any_text for x in fields) > _MOST_STARS:
            raise RuleError(f"a side may have {_MOST_FIELDS} names, of which {_MOST_STARS} with *")

    def _unescaped(self, text: str) -> str:
        self.unusual += [bare for _, bare in _ESCAPED_OR_UNUSUAL.findall(text) if bare]
        return _ESCAPED_OR_UNUSUAL.sub(lambda found: found[1] or found[2], text)

    def _declared(self, field: Field) -> Field:
        field = field._replace(values=tuple(map(self._unescaped, field.values)))
        first = self.fields.setdefault(field.name, field)
        if field not in (first, Field(field.name)):
            raise RuleError(f"{{{field.name}}} is declared in two ways")
        return first

    def matcher(self, fields: Mapping[str, Field]) -> Matcher:
        """Compile the pattern. `fields` says what each name may match, given both sides."""
        greedy = self._regex(fields, "")
        ends = itertools.zip_longest(self._pieces, self._pieces[1:], fillvalue="/")
        # A name that ends where a key or a dotted part does can match in only one way.
        is_certain = all(
            isinstance(after, str) and after[:1] in ("/", ".") and fields[x.name] == Field(x.name)
            for x, after in ends
            if not isinstance(x, str)
        )
        return Matcher(greedy, None if is_certain else self._regex(fields, "?"))

    def _regex(self, fields: Mapping[str, Field], lazy: str) -> re.Pattern[str]:
        parts, seen = [], set()
        for piece in self._pieces:
            if isinstance(piece, str):
                parts.append(re.escape(piece))
            elif piece.name in seen:
                parts.append(f"(?P={piece.name})")
            else:
                seen.add(piece.name)
                field = fields[piece.name]
                listed = sorted(dict.fromkeys(field.values), key=len, reverse=not lazy)
                free = f".*{lazy}" if field.any_text else f"[^/.]+{lazy}"
                parts.append(f"(?P<{field.name}>{'|'.join(map(re.escape, listed)) or free})")
        return re.compile("".join(parts), re.DOTALL)

    def filled(self, values: Mapping[str, str]) -> str:
        return "".join(x if isinstance(x, str) else values[x.name] for x in self._pieces)


class Matcher(NamedTuple):
    """A path pattern as a greedy and a lazy regex. If they disagree, a match is ambiguous."""

    greedy: re.Pattern[str]
    lazy: re.Pattern[str] | None

    def readings(self, path: str) -> list[dict[str, str]]:
        """The values of the names: no dict for no match, and two for an ambiguous one."""
        if (most := self.greedy.fullmatch(path)) is None:
            return []
        least = self.lazy and self.lazy.fullmatch(path)
        if not least or most.groups() == least.groups():
            return [most.groupdict()]
        return [most.groupdict(), least.groupdict()]
