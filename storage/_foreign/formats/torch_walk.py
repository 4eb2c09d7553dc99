"""Turning a pickle's graph into a tree, within limits.

A graph may hold itself, and may refer to one part so often that the tree would be huge. This
module cuts such links. What each record becomes is for the rules that it is given.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....core._runtime.gc_pause import collector_paused
from ....core._tree.branch import MAX_DEPTH
from ....core._tree.stand_ins import Unresolved, left_out
from ..._errors import Refusal
from .torch_pickle import Budget, Made, Name

_DEEPEST_INSIDE = 100
_REPEATS_INSIDE = 50_000
_LIGHT = 4  # a reference takes 2 bytes, which pay for this many values
_TEXT_PER_VALUE = 16  # so that text and values can share one limit
_NUMBERS = frozenset([type(None), bool, float])
_TEXTS = frozenset([str, bytes, bytearray])


class Mode(enum.Enum):
    """Where a value is wanted."""

    LAZY = "in the tree, where tensors are lazy"
    INSIDE = "inside a stand-in, where all is lazy and can be saved"
    REAL = "by a class that the user allowed, or as a key: tensors are read"


class RecipeMismatch(Exception):
    """A recipe does not fit its parts, so the next one is tried."""


class Recipe(NamedTuple):
    """One way to make a record's value: build `parts`, and call `finish` with the results.

    Attributes:
        keys: How many of the first parts go where no lazy array can, such as a dict's keys.
        inert: Whether it makes a stand-in.
        picky: Whether it must not be given a stand-in, however deep in a part.
    """

    parts: Sequence[object]
    finish: Callable[[list[Any]], object]
    mode: Mode
    keys: int = 0
    inert: bool = False
    picky: bool = False


Rules = Callable[[object, Mode], Iterator[Recipe]]
"""Gives a record's recipes, best first. The last one always fits."""


def ready(value: object) -> Recipe:
    return Recipe((), lambda _: value, Mode.LAZY, inert=type(value) is Unresolved)


class _Built(NamedTuple):
    """`weight` counts the values in it, with repeats. `inert` is whether it holds a stand-in."""

    value: object
    weight: int = 1
    height: int = 0
    inert: bool = False


@dataclass(slots=True)
class _Frame:
    node: object
    mode: Mode
    recipes: Iterator[Recipe]
    recipe: Recipe
    parts: list[_Built] = field(default_factory=list)


def _cut(node: object, why: str) -> _Built:
    callee = node.callee if type(node) is Made else Name("builtins", type(node).__name__)
    return _Built(
        left_out(callee.id if type(callee) is Name else "builtins:object", why), inert=True
    )


class Walk:
    """One walk. It keeps its own stack, since a level here would take several of Python's."""

    def __init__(self, rules: Rules, budget: Budget) -> None:
        self._rules, self._budget = rules, budget
        self._frames: list[_Frame] = []
        self._open: set[int] = set()
        # Each with its node, so that no other object can take that one's id.
        self._done: dict[tuple[int, Mode], tuple[_Built, object]] = {}
        self._repeats_left = _REPEATS_INSIDE

    @collector_paused()
    def tree(self, root: object) -> object:
        built = self._enter(root, Mode.LAZY)
        while self._frames:
            frame = self._frames[-1]
            recipe, parts = frame.recipe, frame.parts
            if built is not None:
                parts.append(built)
            if built is not None and built.inert and recipe.picky:
                frame.recipe, frame.parts, built = next(frame.recipes), [], None
            elif len(parts) == len(recipe.parts):
                built = self._finish(frame)
            else:
                is_key = len(parts) < recipe.keys and recipe.mode is Mode.LAZY
                built = self._enter(recipe.parts[len(parts)], Mode.REAL if is_key else recipe.mode)
        assert built is not None
        return built.value

    def _enter(self, node: Any, mode: Mode) -> _Built | None:
        """The node's value if it needs no work. Else None, and it is the top frame."""
        self._budget.spend(1)
        cls = type(node)
        if cls in _NUMBERS:
            return _Built(node)
        length = len(node) if cls in _TEXTS else node.bit_length() // 8 if cls is int else None
        if length is not None and length < _LIGHT * _TEXT_PER_VALUE:
            return _Built(node)
        if id(node) in self._open:
            return _cut(node, "that holds this")
        if done := self._done.get((id(node), mode)):
            return self._again(node, mode, done[0])
        if length is not None:
            self._done[id(node), mode] = _Built(node, length // _TEXT_PER_VALUE), node
            return self._done[id(node), mode][0]
        recipes = self._rules(node, mode)
        recipe = next(recipes)
        if recipe.parts and self._is_too_deep(1, mode):
            self._budget.spend(len(recipe.parts))
            return _cut(node, "nested too deeply")
        self._frames.append(_Frame(node, mode, recipes, recipe))
        self._open.add(id(node))
        return None

    def _is_too_deep(self, height: int, mode: Mode) -> bool:
        depth = len(self._frames) + height
        if mode is not Mode.INSIDE and depth > MAX_DEPTH:
            raise too_deep()
        return mode is Mode.INSIDE and depth > _DEEPEST_INSIDE

    def _again(self, node: object, mode: Mode, built: _Built) -> _Built:
        """Objects may link to each other in many ways, and that must not cost the weights."""
        if built.height and self._is_too_deep(built.height, mode):
            return _cut(node, "nested too deeply")
        if built.weight <= _LIGHT:
            return built
        if mode is Mode.INSIDE:
            if built.weight > self._repeats_left:
                return _cut(node, "that is elsewhere in the tree")
            self._repeats_left -= built.weight
        elif built.inert and built.weight > self._budget.left // 2:
            return _cut(node, "that is elsewhere in the tree")
        else:
            self._budget.spend(built.weight)
        return built

    def _finish(self, frame: _Frame) -> _Built | None:
        values: list[object] = []
        weight, height, inert = 1, 0, frame.recipe.inert
        for part in frame.parts:
            values.append(part.value)
            weight += part.weight
            height, inert = max(height, part.height + 1), inert or part.inert
        try:
            built = _Built(frame.recipe.finish(values), weight, height, inert)
        except RecipeMismatch:
            frame.recipe, frame.parts = next(frame.recipes), []
            return None
        self._frames.pop()
        self._open.remove(id(frame.node))
        self._done[id(frame.node), frame.mode] = built, frame.node
        return built


def too_deep() -> Refusal:
    return Refusal(f"is nested deeper than the limit of {MAX_DEPTH} levels.")
