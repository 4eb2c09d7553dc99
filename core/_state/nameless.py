"""Taking from a template what a file of .npy records lacks: their names, and some dtypes.

Equinox saves a tree as one record for each array and number, in JAX's order of leaves.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._arrays import dispatch as arrays
from .._arrays.dtypes import is_ml
from .._arrays.lazy import LazyArray
from .._arrays.spec import Spec
from .._runtime.text import plural, quoted_path
from .._tree.branch import Branch
from .._tree.keys import bare_key
from .._tree.path_text import child_path
from .._tree.registry import jax_view
from .align import namesakes, tree_kind
from .flat import Flat
from .prune import hole, replace_leaves

_NUMBERS = (bool, int, float, complex)
_PYTHONS_OWN = ("int64", "float64", "complex128")  # what NumPy makes of Python's numbers
_SORTED = ("dict", "defaultdict")
_IN_ORDER = ("list", "tuple", "namedtuple", "stand-in")


class NpyLeaf(LazyArray, ABC):
    """An array that `numpy.save` wrote.

    Attributes:
        _position: Its index and the number of records, in a file that has no names; else None.
        _lost_type: Whether it had a type that NumPy cannot name, such as bfloat16.
    """

    _position: tuple[int, int] | None = None
    _lost_type = False

    @abstractmethod
    def _viewed(self, spec: Spec) -> LazyArray:
        """The same bytes, read with another spec."""


def has_lost_type(leaf: object) -> bool:
    return NpyLeaf in type(leaf).__mro__ and bool(vars(leaf).get("_lost_type"))


def typed_like(leaf: Any, like: object) -> Any:
    """`leaf` with the dtype of `like`, if that is a dtype which `numpy.save` writes as `leaf`'s."""
    if NpyLeaf not in type(leaf).__mro__ or not arrays.is_array(like):
        return leaf
    saved, wanted = leaf._spec, arrays.spec_of(like)
    if wanted.is_key and leaf._position and saved[:2] == wanted[:2]:
        traits = {name: wanted.traits[name] for name in ("key_impl", "key_rank")}
        return leaf._viewed(wanted._replace(traits=traits))
    plain = saved.dtype == np.dtype((np.void, wanted.dtype.itemsize))
    if plain and wanted.dtype.kind == "V" and is_ml(wanted.dtype):
        return leaf._viewed(saved._replace(dtype=wanted.dtype))
    return leaf


@dataclass
class NamedLeaves:
    """A file's records in the structure of a template.

    Attributes:
        kept: The paths of the template's own leaves, such as functions, which no record stands for.
        misfits: For each path whose record cannot be the number that the template has, why not.
        miscount: If the records are more or fewer than the template needs, a sentence on that.
    """

    flat: Flat
    kept: set[str] = field(default_factory=set)
    misfits: dict[str, str] = field(default_factory=dict)
    miscount: str = ""


def _is_nameless(flat: Flat) -> bool:
    """Whether `flat` is a whole file of unnamed records, in their original order."""
    count = len(flat.leaves)
    return count > 0 and all(
        NpyLeaf in type(leaf).__mro__ and leaf._position == (i, count) and path in ("", str(i))
        for i, (path, leaf) in enumerate(flat.by_path.items())
    )


def _jax_opens(node: Branch) -> bool:
    kind = node.kind
    if node.stateful:
        return False
    if kind.name == "mapping":
        return node.aux.cls is OrderedDict
    return kind.name in _SORTED + _IN_ORDER or bool(kind.cls and jax_view(kind.cls))


def _saved_paths(node: object, path: str) -> Iterator[str]:
    """The paths of the leaves that Equinox writes, in its order."""
    if type(node) is not Branch:
        if arrays.is_array(node) or isinstance(node, (*_NUMBERS, np.generic)):
            yield path
    elif _jax_opens(node):
        items = list(zip(map(bare_key, node.keys), node.named(), strict=True))
        if node.kind.name in _SORTED:
            with suppress(TypeError):  # then JAX cannot flatten it either
                items = sorted(items, key=lambda item: item[0])  # type: ignore[arg-type,return-value,unused-ignore]
        for _, (text, child) in items:
            yield from _saved_paths(child, child_path(path, text))


def _as_number(record: Any, like: Any) -> object:
    """A record as a number of the type of `like`. None if that would change its value."""
    if record.shape or record.dtype.kind not in "biufcU":
        return None
    value = record.item()
    with suppress(TypeError, ValueError, OverflowError):
        if (number := type(like)(value)) == value or (value != value and number != number):
            return number
    # A rate that the template has as 0 may well have been saved as 0.5.
    return value if type(like) in (int, float) and type(value) in (int, float) else None


def named_like(saved: Flat, like: Flat) -> NamedLeaves | None:
    """Pair a file that has no names with `like`, by position. None for any other source."""
    if not _is_nameless(saved):
        return None
    if tree_kind(like, like) == "loose file" and not _is_nameless(like):
        return None  # it has lost the types of its nodes, which decide the order
    paths = list(_saved_paths(like.root, ""))
    if len(paths) != len(saved.leaves):
        if like.paths == [str(i) for i in range(len(paths))] and saved.paths != [""]:
            return None  # two lists, which already pair by path
        return NamedLeaves(saved, miscount=_miscount(saved, like, paths))
    named, found = NamedLeaves(saved), dict[str, object]()
    for path, record in zip(paths, saved.leaves, strict=True):
        own = like.by_path[path]
        found[path] = typed_like(record, own)
        if not arrays.is_array(own):
            if (number := _as_number(record, own)) is None:
                named.misfits[path] = f"saved {described(record)}, template {described(own)}"
            else:
                found[path] = number
        elif arrays.library_of(own) == "jax" and not record.shape and record.dtype != own.dtype:
            # A step that is a Python number at first is often an array after training.
            found[path] = record.item() if record.dtype.name in _PYTHONS_OWN else found[path]
    # An array within an object that JAX does not open was never saved, and stays missing.
    named.kept = {p for p, x in like.by_path.items() if p not in found and not arrays.is_array(x)}
    leaves = (found.get(p, x if p in named.kept else hole()) for p, x in like.by_path.items())
    named.flat = Flat(replace_leaves(like.root, lambda _: next(leaves)))
    return named


def described(leaf: object) -> str:
    """A leaf's dtype and shape, or its type, for a message."""
    return arrays.spec_of(leaf).label if arrays.is_array(leaf) else f"a {type(leaf).__name__}"


def _miscount(saved: Flat, like: Flat, paths: list[str]) -> str:
    text = (
        f"The file holds {plural(len(saved.leaves), 'leaf', 'leaves')} without names, which pair "
        f"by position, but the model has {len(paths):,} to pair (its arrays and numbers, in "
        "JAX's order). Build the model as it was saved."
    )
    for i, (path, record) in enumerate(zip(paths, saved.leaves, strict=False)):
        own = like.by_path[path]
        if record.shape != (arrays.spec_of(own).shape if arrays.is_array(own) else ()):
            return (
                f"{text} The shapes first differ at {quoted_path(path)}, which is {described(own)} "
                f"where leaf {i} of the file is {described(record)}."
            )
    return text


def comparable(flat: Flat, other: object) -> tuple[Flat, str]:
    """A checkpoint with the names and dtypes that `other` supplies, and any note of a miscount."""
    if not any(NpyLeaf in cls.__mro__ for cls in set(map(type, flat.leaves))):
        return flat, ""
    like = Flat.of(other)
    if named := named_like(flat, like):
        return named.flat, named.miscount
    spelled = namesakes(flat, like)
    typed = [typed_like(x, like.by_path.get(spelled.get(p, p))) for p, x in flat.by_path.items()]
    if all(new is old for new, old in zip(typed, flat.leaves, strict=True)):
        return flat, ""
    supply = iter(typed)
    return Flat(replace_leaves(flat.root, lambda _: next(supply))), ""
