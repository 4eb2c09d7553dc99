"""The traversal without keys, which is the fast one.

A skeleton is a tree less its leaves: None for a leaf, and `(kind, aux, [child skeletons])` for a
node. These loops are written for speed. Whatever goes wrong in them is explained by going over
the tree again, with keys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from ._branch import MAX_DEPTH, Branch, NestingError, expand
from ._keys import keystr
from ._kinds import DICT, NAMEDTUPLE, Kind, UnsortableKeysError
from ._mirror import catch_up
from ._standins import STAND_IN, MappingStandIn, StandIn
from ._views import View, jax_view

Skeleton: TypeAlias = "tuple[Kind, Any, list[Any]] | None"
IsLeaf = Callable[[Any], bool] | None
IsLeafAt = Callable[[tuple[Any, ...], Any], bool] | None
PathsAndLeaves = list[tuple[tuple[Any, ...], Any]]


class _TooDeep(Exception):
    pass


def too_deep() -> NestingError:
    return NestingError(f"The tree is nested deeper than the limit of {MAX_DEPTH} levels.")


def ignoring_path(is_leaf: IsLeaf) -> IsLeafAt:
    return None if is_leaf is None else lambda _, node: is_leaf(node)


def open_with_keys(tree: Any, is_leaf: IsLeafAt = None, view: View = jax_view) -> Any:
    """`expand`, with the path added to an error about a dict's keys."""
    catch_up()
    try:
        return expand(tree, view, is_leaf)
    except UnsortableKeysError as error:
        cause = error.args[0]
    last: tuple[Any, ...] = ()

    def note(path: tuple[Any, ...], node: Any) -> bool:
        nonlocal last
        last = path
        return is_leaf is not None and is_leaf(path, node)

    try:
        expand(tree, view, note)
    except UnsortableKeysError:
        cause += f", at key path tree{keystr(last)}"
    raise UnsortableKeysError(cause)


def paths_and_leaves(opened: Any) -> PathsAndLeaves:
    found: PathsAndLeaves = []
    _collect(opened, (), found)
    return found


def _collect(node: Any, path: tuple[Any, ...], found: PathsAndLeaves) -> None:
    if type(node) is not Branch:
        found.append((path, node))
        return
    for key, child in zip(node.keys, node.children, strict=True):
        _collect(child, (*path, key), found)


def skeleton_of(opened: Any) -> Skeleton:
    if type(opened) is not Branch:
        return None
    return opened.kind, opened.aux, [skeleton_of(child) for child in opened.children]


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Skeleton]:
    catch_up()
    leaves: list[Any] = []
    try:
        return leaves, _open((tree,), leaves, {}, is_leaf, MAX_DEPTH)[0]
    except _TooDeep:
        failure: Exception = too_deep()
    except UnsortableKeysError as error:
        failure = error
    open_with_keys(tree, ignoring_path(is_leaf))  # raises the same, with a path
    raise failure


def _open(
    nodes: Sequence[Any],
    leaves: list[Any],
    known: dict[type, Kind | None],
    is_leaf: IsLeaf,
    room: int,
) -> list[Skeleton]:
    skeletons: list[Skeleton] = []
    for node in nodes:
        try:
            kind = known[type(node)]
        except KeyError:
            kind = known[type(node)] = jax_view(type(node))
        if (is_leaf is not None and is_leaf(node)) or kind is None:
            leaves.append(node)
            skeletons.append(None)
        elif room:
            children, aux = kind.split(node)
            skeletons.append((kind, aux, _open(children, leaves, known, is_leaf, room - 1)))
        else:
            raise _TooDeep
    return skeletons


def unflatten(skeleton: Skeleton, leaves: Iterator[Any]) -> Any:
    """Build a tree. `leaves` must not run out."""
    if skeleton is None:
        return next(leaves)
    kind, aux, children = skeleton
    if kind is DICT:  # the commonest node, filled without a list in between
        table, position = {}, 0
        for child in children:
            table[aux[position]] = next(leaves) if child is None else unflatten(child, leaves)
            position += 1
        return table
    built = []
    for child in children:
        built.append(next(leaves) if child is None else unflatten(child, leaves))
    return kind.build(aux, built)


def class_of(kind: Kind, aux: Any) -> Any:
    if kind is STAND_IN:
        return MappingStandIn if aux.is_mapping else StandIn
    return aux if kind is NAMEDTUPLE else kind.cls


def differ(first: Any, second: Any) -> bool:
    """Whether two pieces of static data, or two skeletons, are unequal."""
    try:
        return first is not second and not first == second  # noqa: SIM201 - only == may be defined
    except Exception as error:
        raise ValueError(
            "Exception raised while checking equality of metadata fields of pytree: "
            f"{error}\nStatic data must compare with ==, so an array has to be a child instead."
        ) from error


def gather(skeleton: tuple[Kind, Any, list[Any]], node: Any, found: list[Any]) -> bool:
    """Collect the subtrees of `node` at the skeleton's leaves. False if it is no prefix."""
    kind, aux, expected = skeleton
    if type(node) is not kind.cls and type(node) is not class_of(kind, aux):
        return False
    try:
        children, other = kind.split(node)
        if len(children) != len(expected) or (aux is not other and not aux == other):  # noqa: SIM201
            return False
    except Exception:
        return False
    position = 0
    for child in expected:
        if child is None:
            found.append(children[position])
        elif not gather(child, children[position], found):
            return False
        position += 1
    return True


def count(skeleton: Skeleton, room: int = MAX_DEPTH) -> tuple[int, int]:
    """The numbers of leaves, and of nodes including the leaves."""
    if skeleton is None:
        return 1, 1
    if not room:
        raise too_deep()
    leaves, nodes = 0, 1
    for child in skeleton[2]:
        below = (1, 1) if child is None else count(child, room - 1)
        leaves, nodes = leaves + below[0], nodes + below[1]
    return leaves, nodes


def fold(skeleton: Skeleton, leaf: Callable[[], Any], node: Callable[..., Any]) -> Any:
    """Reduce from the leaves up, in order. `node` takes a kind, its aux and its reduced children."""
    if skeleton is None:
        return leaf()
    kind, aux, children = skeleton
    return node(kind, aux, [fold(child, leaf, node) for child in children])
