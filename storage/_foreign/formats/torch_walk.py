"""Turning a pickle's graph into a tree, within limits.

A graph may hold itself, and may refer to one part so often that the tree would be huge. This
module cuts such links. The recipes that it is given decide what each node becomes.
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
from .torch_pickle import Budget, Global, Instance

_DEEPEST_INSIDE = 100
_REPEATS_INSIDE = 50_000
_FREE_WEIGHT = 4  # a repeat of this many values is free: its 2 bytes pay for it
_TEXT_PER_VALUE = 16  # so that text and values can share one limit
_NUMBERS = frozenset([type(None), bool, float])
_TEXTS = frozenset([str, bytes, bytearray])


class Mode(enum.Enum):
    """Where a value will go, which decides how it is built."""

    LAZY = "in the tree, where tensors are lazy"
    INSIDE = "inside a stand-in, where all is lazy and can be saved"
    REAL = "by a class that the user allowed, or as a key: tensors are read"


class RecipeMismatch(Exception):
    """A recipe does not fit its parts, so the next one is tried."""


class Recipe(NamedTuple):
    """One way to make a node's value: build `parts`, and call `finish` with the results.

    Attributes:
        keys: How many of the first parts go where no lazy array can, such as a dict's keys.
        inert: Whether it makes a stand-in.
        needs_real: Whether it fails if any part holds a stand-in, at any depth.
    """

    parts: Sequence[object]
    finish: Callable[[list[Any]], object]
    mode: Mode
    keys: int = 0
    inert: bool = False
    needs_real: bool = False


Recipes = Callable[[object, Mode], Iterator[Recipe]]
"""Gives a node's recipes, best first. The last one always fits."""


def ready(value: object) -> Recipe:
    return Recipe((), lambda _: value, Mode.LAZY, inert=type(value) is Unresolved)


def same_as(node: object, mode: Mode) -> Recipe:
    """The recipe for a wrapper whose value is that of another node."""
    return Recipe([node], lambda parts: parts[0], mode)


class _Built(NamedTuple):
    """A built value. `weight` counts its values, with repeats; `inert` says it has a stand-in."""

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
    """The placeholder that replaces a link which is not followed."""
    callee = node.callee if type(node) is Instance else Global("builtins", type(node).__name__)
    name = callee.id if type(callee) is Global else "builtins:object"
    return _Built(left_out(name, why), inert=True)


class TreeBuilder:
    """Builds one tree, with its own stack: recursion would take several frames for each level."""

    def __init__(self, recipes_of: Recipes, budget: Budget) -> None:
        self._recipes_of, self._budget = recipes_of, budget
        self._frames: list[_Frame] = []
        self._open: set[int] = set()
        # Each entry keeps its node alive, so that the id is not reused.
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
            if built is not None and built.inert and recipe.needs_real:
                frame.recipe, frame.parts, built = next(frame.recipes), [], None
            elif len(parts) == len(recipe.parts):
                built = self._finish(frame)
            else:
                is_key = len(parts) < recipe.keys and recipe.mode is Mode.LAZY
                built = self._enter(recipe.parts[len(parts)], Mode.REAL if is_key else recipe.mode)
        assert built is not None
        return built.value

    def _enter(self, node: Any, mode: Mode) -> _Built | None:
        """The node's value if it needs no work. Otherwise push a frame for it, and return None."""
        self._budget.spend(1)
        cls = type(node)
        if cls in _NUMBERS:
            return _Built(node)
        length = len(node) if cls in _TEXTS else node.bit_length() // 8 if cls is int else None
        if length is not None and length < _FREE_WEIGHT * _TEXT_PER_VALUE:
            return _Built(node)
        if id(node) in self._open:
            return _cut(node, "that holds this")
        if done := self._done.get((id(node), mode)):
            return self._repeat(node, mode, done[0])
        if length is not None:
            self._done[id(node), mode] = _Built(node, length // _TEXT_PER_VALUE), node
            return self._done[id(node), mode][0]
        recipes = self._recipes_of(node, mode)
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

    def _repeat(self, node: object, mode: Mode, built: _Built) -> _Built:
        """Reuse a built node, or cut the link, so that repeats leave budget for the weights."""
        if built.height and self._is_too_deep(built.height, mode):
            return _cut(node, "nested too deeply")
        if built.weight <= _FREE_WEIGHT:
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
