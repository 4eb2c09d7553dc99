"""Finding and describing the places where one tree fails to be a prefix of another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .._runtime.text import brief, listing, printable
from .branch import Branch
from .fast_flatten import IsLeaf, class_of, differ, ignoring_path, open_with_keys
from .keys import bare_key, keystr
from .node_types import DEFAULT_DICT, DICT, LIST, NAMEDTUPLE, NONE, ORDERED_DICT, TUPLE
from .registry import jax_view

_NONE_REMEDY = (
    "None is an empty node, and so a prefix only of None. "
    "To treat it as a leaf, pass is_leaf=lambda t: t is None."
)


@dataclass(frozen=True, slots=True)
class Mismatch:
    """One place where two trees differ. Programs match on `headline`, which is JAX's."""

    path: tuple[object, ...]
    headline: str
    detail: str

    def text(self, name: str) -> str:
        where = printable(keystr(self.path))
        return (
            f"pytree structure error: {self.headline} at key path\n    {name}{where}\n{self.detail}"
        )

    def error(self, name: str) -> ValueError:
        return ValueError(self.text(name))


def mismatches(
    expected: object, tree: object, *, exact: bool = False, path: tuple[object, ...] = ()
) -> Iterator[Mismatch]:
    """Compare an opened tree with a live one. Unless `exact`, a leaf matches any subtree."""
    if type(expected) is not Branch:
        if exact and jax_view(type(tree)) is not None:
            yield Mismatch(path, "different types", f"Expected a leaf, got {_typed(tree)}.")
        return
    cls = class_of(expected.kind, expected.aux)
    if type(tree) is not cls:
        yield Mismatch(path, "different types", _wrong_type(expected, cls, tree))
        return
    try:
        keys, children, aux = expected.kind.keyed(tree)
        other_aux = differ(expected.aux, aux)
    except Exception as error:
        error.add_note(f"at key path tree{printable(keystr(path))}")
        raise
    other_size = len(children) != len(expected.children)
    if other_size and issubclass(cls, list | tuple):
        detail = (
            f"{'List' if issubclass(cls, list) else 'Tuple'} arity mismatch: "
            f"expected length {len(expected.children)}, got length {len(children)}."
        )
        yield Mismatch(path, f"different lengths of {cls.__name__}", detail)
    elif other_size:
        detail = _wrong_keys(expected, cls, keys)
        yield Mismatch(path, "different numbers of pytree children", detail)
    elif other_aux:
        yield Mismatch(path, "different pytree metadata", _wrong_aux(expected, cls, keys, aux))
    else:
        for key, below, child in zip(keys, expected.children, children, strict=True):
            yield from mismatches(below, child, exact=exact, path=(*path, key))


def _typed(value: object) -> str:
    return f"{brief(value)} of type {type(value)}"


def _wrong_type(expected: Branch, cls: type, tree: object) -> str:
    if expected.kind is NONE:
        return f"Expected None, got {_typed(tree)}.\n{_NONE_REMEDY}"
    if expected.kind in (LIST, TUPLE, DICT):
        return f"Expected {cls.__name__}, got {_typed(tree)}."
    what = "Named tuple" if expected.kind is NAMEDTUPLE else "Custom node"
    text = f"{what} type mismatch: expected type {cls}, got {_typed(tree)}."
    if str(cls) == str(type(tree)):
        text += "\nThese are two classes of one name. Was the cell that defines it run again?"
    return text


def _own_keys(branch: Branch) -> list[object] | None:
    """The bare keys of a node, or None if unknown: a treedef keeps keys only for dicts."""
    if branch.kind in (DICT, ORDERED_DICT, DEFAULT_DICT):
        return list(branch.aux[1] if branch.kind is DEFAULT_DICT else branch.aux)
    known = len(branch.keys) == len(branch.children)
    return [bare_key(key) for key in branch.keys] if known else None


def _only_in(keys: Sequence[object], others: Sequence[object]) -> list[str]:
    try:
        lookup = set(others)
        return [brief(key) for key in keys if key not in lookup]
    except TypeError:  # a custom key need not be hashable
        return [brief(key) for key in keys if key not in others]


def _key_changes(expected: Branch, entries: Sequence[object]) -> str:
    own, keys = _own_keys(expected), [bare_key(entry) for entry in entries]
    if own is None:
        return ""
    changes = {"Missing": _only_in(own, keys), "Unexpected": _only_in(keys, own)}
    return "".join(f"\n{what} keys: {listing(names)}" for what, names in changes.items() if names)


def _wrong_keys(expected: Branch, cls: type, keys: Sequence[object]) -> str:
    what = "Dict key" if expected.kind is DICT else "Custom type arity"
    return (
        f"{what} mismatch: expected a {cls.__name__} of size {len(expected.children)}, "
        f"got one of size {len(keys)}.{_key_changes(expected, keys)}"
    )


def _wrong_aux(expected: Branch, cls: type, keys: Sequence[object], aux: object) -> str:
    what = "Dict key mismatch" if expected.kind is DICT else "Mismatch custom node data"
    return (
        f"{what}: expected a {cls.__name__} with {brief(expected.aux)}, "
        f"got one with {brief(aux)}.{_key_changes(expected, keys)}"
    )


def prefix_errors(
    prefix_tree: object, full_tree: object, is_leaf: IsLeaf = None
) -> list[Callable[[str], ValueError]]:
    """Find every place where `prefix_tree` fails to be a prefix of `full_tree`.

    A tree is a prefix of another if replacing its leaves by subtrees can give the other. The result
    has a function for each place, which takes a name for the prefix and returns a `ValueError`.

    >>> (make,) = prefix_errors({"w": (0, 0)}, {"w": (1, 2, 3)})
    >>> print(make("in_axes"))
    pytree structure error: different lengths of tuple at key path
        in_axes['w']
    Tuple arity mismatch: expected length 2, got length 3.
    """
    opened = open_with_keys(prefix_tree, ignoring_path(is_leaf))
    return [found.error for found in mismatches(opened, full_tree)]
