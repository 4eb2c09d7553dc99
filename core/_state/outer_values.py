"""Noticing that something has changed since a lazy map's function could first read it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .._arrays.dispatch import spec_of
from .live_inputs import StaleError, block_hashes, can_change
from .reachable import SCALARS, Route, is_opaque, reachable

_ITEM_BYTES, _ARRAY_BYTES = 1 << 10, 64 << 10
"""Comparing one item, and opening one array, take about as long as hashing this many bytes."""
_BYTES_PER_CALL = 1 << 20
"""The checking that one call pays for. A larger value is checked once in several calls."""


@dataclass
class _Use:
    """What the functions of all lazy maps do with one value.

    Attributes:
        written: The parts that one of them has changed, as it does a log or a count of its own.
        running: A token for each call that is under way.
    """

    value: object
    written: set[Route] = field(default_factory=set)
    running: set[object] = field(default_factory=set)


_USES: weakref.WeakValueDictionary[int, _Use] = weakref.WeakValueDictionary()


def _fingerprints(parts: dict[Route, Any]) -> dict[Route, object]:
    """For each part, a value that differs once it has changed, whatever its own parts do."""
    firsts: dict[int, Route] = {}

    def fingerprint(route: Route, part: Any) -> object:
        cls = type(part)
        if cls in SCALARS:
            return cls, repr(part) if cls in (float, complex) else part  # NaN equals nothing
        if cls in (dict, list, tuple) and not part:  # empty tuples are all one object
            return cls, 0
        if (first := firsts.setdefault(id(part), route)) != route:
            return first
        if can_change(part) or issubclass(cls, np.generic):
            return spec_of(part)[:2], block_hashes(part)
        if is_opaque(part) or issubclass(cls, type | ModuleType):
            return id(part)
        if cls is FunctionType:
            return part.__code__
        return cls, len(part) if cls in (dict, list, tuple) else None

    return {route: fingerprint(route, part) for route, part in parts.items()}


class OuterValue:
    """A value that a function reads from outside, and what it holds now, at any depth.

    Args:
        name: What an error calls it.
        names: The attributes that the function's code mentions.
        is_variable: Whether the function can be given another object in its place.
    """

    def __init__(self, name: str, value: Any, names: Set[str], is_variable: bool) -> None:
        self._name, self._names, self._use = name, names, _USES.setdefault(id(value), _Use(value))
        self.value = self._given = value
        self._copy = value.copy() if is_variable and type(value) in (dict, list) else value
        self._parts = reachable(value, names)  # held, so that no other object gets their ids
        self._before = _fingerprints(self._parts)
        arrays = {id(x): x for x in self._parts.values() if can_change(x)}.values()
        self._cost = _ITEM_BYTES * len(self._parts)
        self._cost += sum(_ARRAY_BYTES + spec_of(x).nbytes for x in arrays)
        self._unchecked: set[str] = set()

    def _changes(self, value: object) -> set[Route]:
        now = _fingerprints(reachable(value, self._names, self._use.written))
        changed = {route for route, x in now.items() if self._before.get(route, self) != x}
        return changed - self._use.written  # another thread may just have added to those

    def _is_due(self, path: str) -> bool:
        """Checking all of a model for each of its leaves would be quadratic.

        A leaf that comes up again is always checked, so no pass over the tree goes without.
        """
        since = self._unchecked
        return not since or path in since or len(since) * _BYTES_PER_CALL >= self._cost

    @contextmanager
    def as_it_was(self, path: str) -> Iterator[object]:
        """The value for the function's call on one leaf. What changes in here is its own doing."""
        use = self._use
        if is_due := self._is_due(path):
            self._unchecked = set()
            if not self._changes(self.value):
                self._given = self.value
            elif not self._changes(self._copy):
                self._given = self._copy
            elif not use.running:
                raise self._stale()
        self._unchecked.add(path)
        use.running.add(token := object())
        try:
            yield (given := self._given)
        finally:
            if is_due and (changes := self._changes(given)) and given is self.value:
                # Not every call is watched if the value is large, so other writes would be missed.
                use.written |= changes if self._cost <= _BYTES_PER_CALL else {()}
            use.running.discard(token)
        if is_due and changes and given is not self.value:  # the user would never see that write
            raise self._stale()

    def _stale(self) -> StaleError:
        self._unchecked = set()
        return stale(f"the contents of {self._name}", "Make the map again, or give it a copy")


def stale(what: str, advice: str) -> StaleError:
    return StaleError(
        f"A lazy map runs when its result is read, and {what} changed after it was made. {advice}."
    )
