"""A tree's leaves as they were when it was read, held so that none is kept alive for us."""

from __future__ import annotations

import ast
import keyword
import reprlib
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._outline import outline
from ..core._arrays import library_of, spec_of
from ..core._branch import Branch, assemble
from ..core._flat import Flat
from ..core._keys import DictKey, GetAttrKey, SequenceKey, bare_key
from ..core._paths import child_path, printable
from ..core._spec import Spec
from ..core._table import shorten

_PLAIN = (bool, int, float, complex, str, bytes)
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = _BRIEF.maxlong = 2000


class GoneError(LookupError):
    """A leaf was freed after its tree was read."""

    def __init__(self) -> None:
        super().__init__("This is no longer in memory: the browser keeps no array alive.")


class _Inside(NamedTuple):
    """A leaf of an object's state dict. Those are made anew by each call, so we hold the object."""

    holder: Callable[[], Any]
    position: int
    among: int


class Other(NamedTuple):
    """A leaf that is no array, or a lazy one whose shape is not known yet."""

    kind: str
    text: str


def describe(leaf: Any) -> Spec | Other:
    library = library_of(leaf)
    if library is not None and not (library == "lazy" and leaf._deferred):
        return spec_of(leaf)
    try:
        text = repr(leaf) if type(leaf) is float else _BRIEF.repr(leaf)
    except ValueError:  # an integer of too many digits
        text = "…"
    lines = "\n".join(map(printable, text.split("\n")))
    return Other(printable(type(leaf).__name__), shorten(lines, 2000))


class Leaves:
    """Paths, shapes and structure, with a weak reference to each leaf.

    Until `settle`, the leaves are held firmly as well.
    """

    def __init__(self, tree: Any) -> None:
        flat = Flat.of(tree)
        self.paths = flat.paths
        self.specs = list(map(describe, flat.leaves))
        self.ties = flat.ties
        self.outline = outline(flat)
        self._held: dict[int, Any] = {}
        self._refs: list[Callable[[], Any] | _Inside] = []
        self.skeleton = self._strip(flat.root, None)

    def _refer(self, value: Any) -> Callable[[], Any]:
        if type(value) is np.ndarray or not (
            type(value) in _PLAIN or library_of(value) == "lazy" or isinstance(value, np.generic)
        ):
            try:
                ref = weakref.ref(value)
            except TypeError:
                return lambda: value
            self._held[id(value)] = value
            return ref
        return lambda: value

    def _strip(self, node: Any, holder: Callable[[], Any] | None) -> Any:
        """`node` with each leaf's index in its place."""
        start = len(self._refs)
        if type(node) is not Branch:
            self._refs.append(holder or self._refer(node))
            return start
        outermost = node.stateful and holder is None and node.origin is not None
        own = self._refer(node.origin) if outermost else None
        children = [self._strip(child, holder or own) for child in node.children]
        if own is not None:
            count = len(self._refs) - start
            self._refs[start:] = [_Inside(own, i, count) for i in range(count)]
        return Branch(node.kind, node.aux, node.keys, children, None, node.stateful)

    def settle(self) -> None:
        """Let go of all that has another owner. The rest was made for us, and would vanish."""
        held = self._held | {0: object()}
        self._held = {}
        counts = [sys.getrefcount(value) for value in held.values()]
        self._held = {
            key: held[key] for key, n in zip(held, counts, strict=True) if key and n <= counts[-1]
        }

    @cached_property
    def index(self) -> dict[str, int]:
        return {path: i for i, path in enumerate(self.paths)}

    @cached_property
    def has_objects(self) -> bool:
        """Whether some leaves belong to an object, of which a map gives only the state dict."""
        return any(type(ref) is _Inside for ref in self._refs)

    def any_gone(self) -> bool:
        return any(
            (ref.holder if isinstance(ref, _Inside) else ref)() is None for ref in self._refs
        )

    def get(self, indices: Iterable[int]) -> list[Any]:
        found = []
        opened: dict[int, list[Any]] = {}
        for i in indices:
            ref = self._refs[i]
            value = (ref.holder if isinstance(ref, _Inside) else ref)()
            if value is None:
                raise GoneError
            if isinstance(ref, _Inside):
                if id(value) not in opened:
                    opened[id(value)] = Flat(value).leaves
                if len(opened[id(value)]) != ref.among:
                    raise GoneError
                value = opened[id(value)][ref.position]
            found.append(value)
        return found

    def rebuild(self) -> Any:
        return assemble(self.skeleton, self.get(range(len(self.paths))).__getitem__)

    def access(self, path: str) -> str | None:
        """What follows the tree's name to reach a leaf, or None if Python cannot spell it."""
        node, at, steps = self.skeleton, "", ""
        while type(node) is Branch:
            steps += ".state_dict()" * node.stateful
            for key, (text, child) in zip(node.keys, node.named(), strict=True):
                if f"{path}/".startswith(f"{child_path(at, text)}/") and (step := _step(key)):
                    node, at, steps = child, child_path(at, text), steps + step
                    break
            else:
                return None
        return steps


def is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def literal(value: Any) -> str:
    """`repr`, with the double quotes that formatters prefer."""
    text = repr(value)
    return f'"{text[1:-1]}"' if type(value) is str and '"' not in value else text


def _step(entry: Any) -> str | None:
    key = bare_key(entry)
    if type(entry) is GetAttrKey:
        return f".{key}" if is_name(key) else None
    try:
        spelled = type(entry) in (DictKey, SequenceKey) and ast.literal_eval(repr(key)) == key
    except (ValueError, SyntaxError):
        return None
    return f"[{literal(key)}]" if spelled else None
