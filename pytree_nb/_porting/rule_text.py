"""Ports as the text of rules, with repeated layers folded into one line."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..core._rules.path_pattern import PathPattern
from ..core._rules.rules import spellings_of
from ..core._state.flat import Flat
from ..core._tree.path_text import heads
from .drafts import NUMBERS, STACK, WORDS, Draft, Field, Side, pieces_of, side_of
from .layouts import PART, Dimensions, Layout
from .options import Port
from .runner import Runner, Slot


class _Move(NamedTuple):
    """A draft, and its slots in the reference and in the target."""

    draft: Draft
    olds: Sequence[Slot]
    news: Sequence[Slot]


class Writer:
    """Writes the rules between two models.

    Attributes:
        unwritten: The target's paths whose ports no rule can express.
    """

    def __init__(self, reference: Runner, target: Runner) -> None:
        self._reference, self._target, self.unwritten = reference, target, set[str]()
        spellings = (spellings_of(Flat(x.model)) for x in (reference, target))
        self._names = [{path: forms[0] for path, forms in x.items()} for x in spellings]

    def text(self, ports: Mapping[Slot, Port], *, whole: bool) -> str:
        """If `whole`, the reference's other leaves are dropped, and the target's are kept."""
        ports = {slot: x for slot, x in ports.items() if x.sources}
        groups = [[x for x in self._stacked(ports) if x.left != x.right or x.axes]]
        if whole:
            sources = {slot.path for x in ports.values() for slot in x.sources}
            groups += [[Draft(x, Side()) for x in _others(self._names[0], sources)]]
            groups += [[Draft(Side(), x) for x in _others(self._names[1], {x.path for x in ports})]]
        return "\n".join(str(x) for group in groups for x in self._folded(group))

    def _moves(self, ports: Mapping[Slot, Port]) -> Iterator[_Move]:
        """A move for each slot of the target, or for those that are cut from one source."""
        by_sources: dict[tuple[Slot, ...], list[Slot]] = {}
        for slot, port in ports.items():
            by_sources.setdefault(port.sources, []).append(slot)
        for olds, news in by_sources.items():
            news.sort(key=lambda x: (ports[x].part or range(0)).start)
            layout = ports[news[0]].layout
            had = [self._reference.weight(x).size // layout.unit for x in olds]
            made = [self._target.weight(x).size // layout.unit for x in news]
            if sum(had) != sum(made) or any(len({x.slice for x in y}) > 1 for y in (olds, news)):
                self.unwritten.update(x.path for x in news)
                continue
            if len({*(parts := max(had, made, key=len))}) == 1 < len(parts):
                layout = _with_equal_parts(layout, parts[0], is_cut=len(news) > 1)
            left = side_of([self._names[0][x.path] for x in olds], had, layout.before)
            right = side_of([self._names[1][x.path] for x in news], made, layout.after)
            yield _Move(Draft(left, right, _needed_sizes(layout)), olds, news)

    def _stacked(self, ports: Mapping[Slot, Port]) -> Iterator[Draft]:
        """The drafts, with those for the slices of a stack as one."""
        stacks: dict[object, list[_Move]] = {}
        for move in self._moves(ports):
            old, new = move.olds[0], move.news[0]
            is_cut = old.slice is not None and new.slice is None
            stacks.setdefault((is_cut, old.path if is_cut else new.path), []).append(move)
        for moves in stacks.values():
            if moves[0].olds[0].slice is None and moves[0].news[0].slice is None:
                yield moves[0].draft
            elif draft := self._stack(moves):
                yield self._freed(draft, STACK)
            else:
                self.unwritten.update(x.path for move in moves for x in move.news)

    def _stack(self, moves: list[_Move]) -> Draft | None:
        moves.sort(key=lambda x: (x.news[0].slice or 0, x.olds[0].slice or 0))
        drafts = [x.draft for x in moves]
        left = _along(self._reference, [x.olds[0] for x in moves], [x.left for x in drafts])
        right = _along(self._target, [x.news[0] for x in moves], [x.right for x in drafts])
        is_alike = len({(x.axes, x.sizes) for x in drafts}) == 1
        return Draft(left, right, drafts[0].sizes) if left and right and is_alike else None

    def _folded(self, drafts: list[Draft]) -> list[Draft]:
        """Merge drafts that differ in one piece on each side: in numbers, and then in words."""
        lefts = max([1, *(len(x.left.pieces) for x in drafts)])
        rights = max([1, *(len(x.right.pieces) for x in drafts)])
        for key in itertools.product((False, True), range(lefts)[::-1], range(rights)[::-1]):
            is_word, *at = key
            groups: dict[object, list[Draft]] = {}
            for x in drafts:
                rest = x.left.with_piece(at[0], ""), x.right.with_piece(at[1], "")
                alike = rest[0].pieces, rest[1].pieces, x.axes
                groups.setdefault(alike if _can_merge(x, at, is_word) else x, []).append(x)
            field = Field(key, is_word=is_word)
            drafts = [self._merged(x, at, field) if x[1:] else x[0] for x in groups.values()]
        return drafts

    def _merged(self, drafts: list[Draft], at: Sequence[int], field: Field) -> Draft:
        left = _listed([x.left for x in drafts], at[0], field)
        right = _listed([x.right for x in drafts], at[1], field)
        return self._freed(Draft(left, right, drafts[0].sizes), field.key)

    def _freed(self, draft: Draft, key: object) -> Draft:
        """The draft with `{i}` for a list, if that takes the same leaves in both directions."""
        lists = {x.values for side in draft.sides for x in side.fields if x.key == key}
        if len(lists) != 1:
            return draft
        if key == STACK and (values := lists.pop()) != tuple(map(str, range(len(values)))):
            return draft
        free = draft._replace(left=_unlisted(draft.left, key), right=_unlisted(draft.right, key))
        for text, names, side in zip(free.paths, self._names, draft.sides, strict=True):
            matcher = (pattern := PathPattern(text)).matcher(pattern.fields)
            if text and sum(len(matcher.readings(x)) for x in names.values()) != side.leaves:
                return draft
        return free


def _with_equal_parts(layout: Layout, length: int, *, is_cut: bool) -> Layout:
    """Equal parts are counted by `PART`, which only the fused side has."""
    within = ("n",) if length > 1 else ()

    def side(dimensions: Dimensions, *, is_fused: bool) -> Dimensions:
        new = {PART: (PART, *within) if is_fused else within}
        return tuple(tuple(y for x in axes for y in new.get(x, [x])) for axes in dimensions)

    before, after = side(layout.before, is_fused=is_cut), side(layout.after, is_fused=not is_cut)
    return Layout(before, after, (*layout.sizes, ("n", length)))


def _needed_sizes(layout: Layout) -> tuple[tuple[str, int], ...]:
    """A shape tells the length of the first axis in each dimension, and a list that of `PART`."""
    dimensions = ([x for x in axes if x != PART] for axes in (*layout.before, *layout.after))
    needed = {name for axes in dimensions for name in axes[1:]}
    return tuple(x for x in layout.sizes if x[0] in needed)


def _along(runner: Runner, slots: Sequence[Slot], sides: Sequence[Side]) -> Side | None:
    """One side for all the layers of a stack: the stack itself, or paths with a number in them."""
    first = sides[0]
    if slots[0].slice is not None:
        whole = [Slot(slots[0].path, n) for n in range(len(runner.own[slots[0].path]))]
        return first._replace(dimensions=((STACK,), *first.dimensions)) if slots == whole else None
    columns = [*itertools.zip_longest(*(x.pieces for x in sides))]
    places = [n for n, column in enumerate(columns) if len({*column}) > 1]
    places = places or [n for n, x in enumerate(first.pieces) if str(x).isdecimal()][-1:]
    is_fit = len(places) == 1 and all(map(_is_word, columns[places[0]]))
    return _listed(sides, places[0], Field(STACK)) if is_fit else None


def _others(names: Mapping[str, str], ported: Collection[str]) -> Iterator[Side]:
    """The leaves that are not ported. A whole part of the model takes one pattern."""
    used = {head for path in ported for head in heads(names[path])}
    parts: dict[str, list[str]] = {}
    for name in (x for path, x in names.items() if path not in ported):
        head = next((x for x in heads(name) if x and x not in used), name)
        parts.setdefault(name[: len(head) + 1], []).append(name)
    for head, own in parts.items():
        yield Side((*pieces_of(head), "{rest*}") if own[1:] else pieces_of(own[0]), (), len(own))


def _is_word(piece: object) -> bool:
    return isinstance(piece, str) and re.fullmatch(r"\w+", piece) is not None


def _can_merge(draft: Draft, at: Sequence[int], is_word: bool) -> bool:
    pieces = [x.pieces[n : n + 1] for x, n in zip(draft.sides, at, strict=True) if x.pieces]
    keys = {x.key for side in draft.sides for x in side.fields if x.is_word == is_word}
    is_fit = all(x and _is_word(x[0]) and (is_word or str(x[0]).isdecimal()) for x in pieces)
    return is_fit and len(keys) < len(WORDS if is_word else NUMBERS)


def _listed(sides: Sequence[Side], at: int, field: Field) -> Side:
    values = tuple(str(x.pieces[at]) for x in sides if x.pieces)
    found = sides[0].with_piece(at, field._replace(values=values))
    return found._replace(leaves=sum(x.leaves for x in sides))


def _unlisted(side: Side, key: object) -> Side:
    free = {x: x._replace(values=()) for x in side.fields if x.key == key}
    return side._replace(
        pieces=tuple(free.get(x, x) if isinstance(x, Field) else x for x in side.pieces)
    )
