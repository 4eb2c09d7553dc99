"""A tree's paths, shapes and structure, with weak references to its leaves."""

from __future__ import annotations

import itertools
import operator
import reprlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._display.leaf_facts import absence
from .._display.outline import outline
from ..core._analysis.diff import value_key
from ..core._analysis.quantized_codes import Codes
from ..core._arrays.dispatch import library_of, spec_of
from ..core._arrays.lazy import Packing, is_deferred, is_remote, packing_of
from ..core._arrays.spec import Spec
from ..core._runtime.text import printable
from ..core._state.align import ComparedTree, state_dict_ties, tree_kind
from ..core._state.flat import Flat
from ..core._tree.branch import Branch, BranchSource
from ..storage._source.source import resolve
from .wire import text

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = _BRIEF.maxlong = 2000


class GoneError(LookupError):
    """A leaf was freed, or left its object, after its tree was read."""


_FREED = "This is no longer in memory: the browser keeps no array alive."


class _StateDictRef(NamedTuple):
    """A reference to a leaf by its object and path, since each `state_dict()` makes new leaves."""

    holder: Callable[[], object]
    path: str


class _ObjectSpan(NamedTuple):
    """An outermost object: its node, that node in the skeleton, and the range of its leaves."""

    node: Branch
    stripped: Branch
    start: int
    stop: int


class NonArray(NamedTuple):
    """A leaf that is no array, or a lazy one whose shape is not known yet."""

    kind: str
    text: str


def describe(leaf: object) -> Spec | NonArray:
    library = library_of(leaf)
    if library is not None and not (library == "lazy" and is_deferred(leaf)):
        spec, packing = spec_of(leaf), packing_of(leaf)
        return spec._replace(traits={**spec.traits, "packing": packing}) if packing else spec
    try:
        shown = repr(leaf) if type(leaf) is float else _BRIEF.repr(leaf)
    except ValueError:  # an integer of too many digits
        shown = "…"
    return NonArray(printable(type(leaf).__name__), text(shown, 2000))


def as_stored(spec: Spec) -> Packing:
    """The type and the bytes to show for an array that `describe` has described."""
    packing: Packing | None = spec.traits.get("packing")
    return packing or Packing(spec.shown_dtype, spec.nbytes)


def _describe_all(leaves: Iterable[object]) -> list[Spec | NonArray]:
    """Describe each leaf. NumPy arrays of one shape and dtype share a spec, for speed."""
    shared = lru_cache(maxsize=None)(Spec)
    return [
        shared(x.shape, x.dtype) if type(x) is np.ndarray and not x.dtype.hasobject else describe(x)
        for x in leaves
    ]


class WeakLeaves:
    """Paths, shapes and structure, with a weak reference to each leaf.

    Until `release_shared`, it has strong references to them as well.

    Attributes:
        kind: The name of the tree's class.
        empty: For the path of each empty node, a value that is equal for equal ones.
        schemes: For each path that holds quantized codes, the name of their scheme.
        remote: Whether some of its arrays must be downloaded.
        checkpoint: The tree, if it is an open checkpoint, which keeps no array alive.
        has_objects: Whether some leaves belong to an object, of which a map gives the state dict.
    """

    def __init__(self, tree: object) -> None:
        flat = Flat.of(tree)
        self.paths, self.kind = flat.paths, printable(type(tree).__name__)
        self._origin, self._state_dict_ties = tree_kind(tree, flat), state_dict_ties(flat)
        self.specs = _describe_all(flat.leaves)
        self.ties = flat.ties
        self.empty = {path: value_key(node) for path, node in flat.empty.items()}
        found = Codes.of(flat, dict(zip(flat.paths, flat.paths, strict=True)))
        self.schemes = {path: found.parts[path].weight.scheme for path in found.codes}
        self.remote = any(map(is_remote, flat.leaves))
        self.checkpoint = resolve(tree).checkpoint if isinstance(tree, BranchSource) else None
        self.outline = outline(flat)
        self._strong: dict[int, object] = {}
        self._count = 0
        objects: list[_ObjectSpan] = []
        self.skeleton = self._strip(flat.root, objects) if type(flat.root) is Branch else 0
        leaves = list(flat.leaves)
        for _, _, start, stop in objects:
            leaves[start:stop] = [0] * (stop - start)
        self._refs: list[Callable[[], object] | _StateDictRef] = list(map(self._refer, leaves))
        self._objects: dict[int, Callable[[], object]] = {}
        for node, stripped, start, stop in objects:
            ref = self._objects[id(stripped)] = self._refer(node.origin)
            self._refs[start:stop] = [_StateDictRef(ref, path) for path in Flat(node).paths]
        self.has_objects = bool(objects)
        self._donated = _count_donated(leaves)

    def _refer(self, value: object) -> Callable[[], object]:
        if type(value) is np.ndarray or (
            type(value).__weakrefoffset__ and library_of(value) != "lazy"
        ):
            self._strong[id(value)] = value
            return weakref.ref(value)
        return itertools.repeat(value).__next__  # a strong reference that is called likewise

    def _strip(self, node: Branch, objects: list[_ObjectSpan] | None) -> Branch:
        """`node` with each leaf's index in its place. `objects` gets the outermost objects."""
        start, is_object = self._count, node.stateful and node.origin is not None
        children: list[Branch | int] = []
        for child in node.children:
            if type(child) is Branch:
                children.append(self._strip(child, None if is_object else objects))
            else:
                children.append(self._count)
                self._count += 1
        stripped = Branch(node.kind, node.aux, node.keys, children, None, node.stateful)
        if is_object and objects is not None:
            objects.append(_ObjectSpan(node, stripped, start, self._count))
        return stripped

    def release_shared(self) -> None:
        """Drop the strong references to leaves with another owner. The rest would be freed."""
        held = self._strong
        held[0] = object()  # a yardstick: this Python's count for a value with no other owner
        counts = list(map(sys.getrefcount, held.values()))
        self._strong = {
            key: held[key] for key, n in zip(held, counts, strict=True) if key and n <= counts[-1]
        }

    def release_all(self) -> None:
        self._strong = {}

    @cached_property
    def index(self) -> dict[str, int]:
        return {path: i for i, path in enumerate(self.paths)}

    @property
    def side(self) -> ComparedTree:
        """This tree as an argument of `align`."""
        return ComparedTree(self.skeleton, self.index, self._state_dict_ties, self._origin)

    @cached_property
    def can_change(self) -> bool:
        """Whether its values can change while it keeps the same leaves."""
        outside = (ref() for ref in self._refs if not isinstance(ref, _StateDictRef))
        return self.has_objects or any(library_of(x) in ("numpy", "torch") for x in outside)

    def same_as(self, other: WeakLeaves) -> bool:
        """Whether both have the very same objects and arrays, with the same paths and specs."""
        if (self.kind, self.paths, self.ties) != (other.kind, other.paths, other.ties):
            return False
        if (self.empty, self._donated) != (other.empty, other._donated):
            return False
        return self.specs == other.specs and all(map(operator.is_, self._all(), other._all()))

    def has_lost_values(self) -> bool:
        """Whether one of its JAX arrays has been donated since it was read."""
        return _count_donated(self._all()) != self._donated

    def _all(self) -> Iterator[object]:
        return ((ref.holder if isinstance(ref, _StateDictRef) else ref)() for ref in self._refs)

    def lazy(self, index: int) -> object:
        """The leaf if it is a lazy array, else None."""
        ref = self._refs[index]
        return (
            None if isinstance(ref, _StateDictRef) or library_of(leaf := ref()) != "lazy" else leaf
        )

    def get(self, indices: Iterable[int]) -> list[Any]:
        """The leaves at `indices`. Raises `GoneError` if one is not there any more."""
        found = []
        opened: dict[int, dict[str, object]] = {}
        for i in indices:
            ref = self._refs[i]
            value = _alive(ref.holder if isinstance(ref, _StateDictRef) else ref)
            if isinstance(ref, _StateDictRef):
                if id(value) not in opened:
                    opened[id(value)] = Flat(value).by_path
                if ref.path not in opened[id(value)]:
                    raise GoneError(f"The {type(value).__name__} no longer has this leaf.")
                value = opened[id(value)][ref.path]
            found.append(value)
        return found

    def rebuild(self) -> object:
        """The tree, in new containers around its own objects and leaves."""
        return self._build(self.skeleton)

    def _build(self, node: Branch | int) -> object:
        if not isinstance(node, Branch):
            return self.get([node])[0]
        if id(node) in self._objects:
            return _alive(self._objects[id(node)])
        return node.kind.build(node.aux, list(map(self._build, node.children)))


def _count_donated(leaves: Iterable[Any]) -> int:
    """The arrays that are still there, though a jitted function has taken their memory."""
    if "jax" not in sys.modules:
        return 0
    others = (x for x in leaves if type(x) is not np.ndarray)
    return sum(library_of(x) == "jax" and absence(x, "jax") == "deleted" for x in others)


def _alive(ref: Callable[[], object]) -> object:
    if (value := ref()) is None:
        raise GoneError(_FREED)
    return value
