"""The traversal without keys, which is the fast one.

A skeleton is a tree without its leaves, as one flat list of steps with parents before children:

- a leaf is None;
- a dict, the commonest node, is the tuple of its sorted keys;
- any other node is three steps: its type, its static data and its number of children.

Nested records would be simpler, but the garbage collector would go over them again and again,
which makes a large tree five times slower for each leaf. Whatever goes wrong in these loops is
explained by going over the tree again, with keys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from .branch import MAX_DEPTH, Branch, NestingError, expand
from .jax_registration import catch_up
from .keys import keystr
from .node_types import DICT, NAMEDTUPLE, NodeType, UnsortableKeysError
from .registry import View, jax_view
from .stand_ins import STAND_IN, MappingStandIn, StandIn

Skeleton: TypeAlias = list[Any]
IsLeaf = Callable[[Any], bool] | None
IsLeafAt = Callable[[tuple[object, ...], object], bool] | None
PathsAndLeaves = list[tuple[tuple[Any, ...], Any]]


_T = TypeVar("_T")


class _TooDeep(Exception):
    pass


def too_deep() -> NestingError:
    return NestingError(f"The tree is nested deeper than the limit of {MAX_DEPTH} levels.")


def ignoring_path(is_leaf: IsLeaf) -> IsLeafAt:
    return None if is_leaf is None else lambda _, node: is_leaf(node)


def open_with_keys(tree: object, is_leaf: IsLeafAt = None, view: View = jax_view) -> object:
    """`expand`, with the path added to an error about a dict's keys."""
    catch_up()
    try:
        return expand(tree, view, is_leaf)
    except UnsortableKeysError as error:
        cause = error.args[0]
    last: tuple[object, ...] = ()

    def note(path: tuple[object, ...], node: object) -> bool:
        nonlocal last
        last = path
        return is_leaf is not None and is_leaf(path, node)

    try:
        expand(tree, view, note)
    except UnsortableKeysError:
        cause += f", at key path tree{keystr(last)}"
    raise UnsortableKeysError(cause)


def paths_and_leaves(opened: object) -> PathsAndLeaves:
    found: PathsAndLeaves = []
    _collect(opened, (), found)
    return found


def _collect(node: object, path: tuple[object, ...], found: PathsAndLeaves) -> None:
    if type(node) is not Branch:
        found.append((path, node))
        return
    for key, child in zip(node.keys, node.children, strict=True):
        _collect(child, (*path, key), found)


def steps_of(kind: NodeType, aux: Any, size: int) -> Skeleton:
    """The steps for one node, without those for its children."""
    return [tuple(aux)] if kind is DICT else [kind, aux, size]


def node_at(step: Any, steps: Iterator[Any]) -> tuple[NodeType, Any, int]:
    """The inverse of `steps_of`, for the node that begins with `step`."""
    if type(step) is tuple:
        return DICT, list(step), len(step)
    return step, next(steps), next(steps)


def nodes(skeleton: Skeleton) -> Iterator[tuple[NodeType, Any, int] | None]:
    """Each node's type, static data and number of children, and None for each leaf."""
    steps = iter(skeleton)
    return (None if step is None else node_at(step, steps) for step in steps)


def skeleton_of(opened: object) -> Skeleton:
    skeleton: Skeleton = []
    waiting = [opened]
    while waiting:
        node = waiting.pop()
        if type(node) is Branch:
            skeleton += steps_of(node.kind, node.aux, len(node.children))
            waiting += reversed(node.children)
        else:
            skeleton.append(None)
    return skeleton


def flatten(tree: object, is_leaf: IsLeaf = None) -> tuple[list[object], Skeleton]:
    catch_up()
    try:
        return _flatten(tree, is_leaf)
    except _TooDeep:
        failure: Exception = too_deep()
    except UnsortableKeysError as error:
        failure = error
    open_with_keys(tree, ignoring_path(is_leaf))  # raises the same, with a path
    raise failure


def _flatten(tree: object, is_leaf: IsLeaf) -> tuple[list[object], Skeleton]:
    leaves: list[object] = []
    steps: Skeleton = []
    _visit(tree, MAX_DEPTH, is_leaf, leaves, steps, {}, set())
    return leaves, steps


def _visit(
    node: Any,
    room: int,
    is_leaf: IsLeaf,
    leaves: list[object],
    steps: Skeleton,
    known: dict[type, NodeType | None],
    leaf_types: set[type],
) -> None:
    """`leaf_types` stays empty under `is_leaf`, which has to see every leaf."""
    cls = type(node)
    if is_leaf is not None and is_leaf(node):
        kind = None
    elif cls is dict and room:
        try:
            keys = sorted(node)
        except TypeError as error:
            raise UnsortableKeysError(str(error)) from None
        steps.append(tuple(keys))
        for key in keys:
            child = node[key]
            if type(child) in leaf_types:
                leaves.append(child)
                steps.append(None)
            else:
                _visit(child, room - 1, is_leaf, leaves, steps, known, leaf_types)
        return
    elif cls in known:
        kind = known[cls]
    else:
        kind = known[cls] = jax_view(cls)
        if kind is None and is_leaf is None:
            leaf_types.add(cls)
    if kind is None:
        leaves.append(node)
        steps.append(None)
        return
    if not room:
        raise _TooDeep
    children, aux = kind.split(node)
    steps.extend((kind, aux, len(children)))
    for child in children:
        if type(child) in leaf_types:
            leaves.append(child)
            steps.append(None)
        else:
            _visit(child, room - 1, is_leaf, leaves, steps, known, leaf_types)


def unflatten(skeleton: Skeleton, leaves: Iterator[object]) -> object:
    """Build a tree. `leaves` must not run out."""
    steps = iter(skeleton)
    step = next(steps)
    return next(leaves) if step is None else _build(step, steps, leaves)


def _build(head: Any, steps: Iterator[Any], leaves: Iterator[object]) -> object:
    if type(head) is tuple:
        table = {}
        for key in head:
            step = next(steps)
            table[key] = next(leaves) if step is None else _build(step, steps, leaves)
        return table
    aux, built = next(steps), []
    for _ in range(next(steps)):
        step = next(steps)
        built.append(next(leaves) if step is None else _build(step, steps, leaves))
    return head.build(aux, built)


def class_of(kind: NodeType, aux: Any) -> Any:
    if kind is STAND_IN:
        return MappingStandIn if aux.is_mapping else StandIn
    return aux if kind is NAMEDTUPLE else kind.cls


def differ(first: object, second: object) -> bool:
    """Whether two pieces of static data, or two skeletons, are unequal."""
    try:
        return first is not second and not first == second  # noqa: SIM201 - only == may be defined
    except Exception as error:
        raise ValueError(
            "Exception raised while checking equality of metadata fields of pytree: "
            f"{error}\nStatic data must compare with ==, so an array has to be a child instead."
        ) from error


def gather(skeleton: Skeleton, tree: object) -> list[object] | None:
    """The subtrees of `tree` at the skeleton's leaves. None if the skeleton is no prefix of it."""
    steps = iter(skeleton)
    if (step := next(steps)) is None:
        return [tree]
    found: list[object] = []
    try:
        return found if _gather(step, steps, tree, found) else None
    except Exception:  # a missing key, or a fault that the search for the mismatch meets again
        return None


def _gather(head: Any, steps: Iterator[Any], node: object, found: list[object]) -> bool:
    if type(head) is tuple:
        if type(node) is not dict or len(node) != len(head):
            return False
        for key in head:
            if (step := next(steps)) is None:
                found.append(node[key])
            elif not _gather(step, steps, node[key], found):
                return False
        return True
    aux, size = next(steps), next(steps)
    if type(node) is not head.cls and type(node) is not class_of(head, aux):
        return False
    children, other = head.split(node)
    if len(children) != size or (aux is not other and differ(aux, other)):
        return False
    for child in children:
        if (step := next(steps)) is None:
            found.append(child)
        elif not _gather(step, steps, child, found):
            return False
    return True


def count_leaves(skeleton: Skeleton) -> int:
    """The number of leaves. A skeleton past the limit of nesting is refused."""
    leaves = 0
    awaited: list[int] = []  # for each open node, how many of its children are still to come
    for node in nodes(skeleton):
        if awaited:
            awaited[-1] -= 1
        if node is None:
            leaves += 1
        elif len(awaited) == MAX_DEPTH:
            raise too_deep()
        else:
            awaited.append(node[2])
        while awaited and not awaited[-1]:
            awaited.pop()
    return leaves


def children_of(skeleton: Skeleton) -> list[Skeleton]:
    children: list[Skeleton] = []
    awaited = 0
    for node in islice(nodes(skeleton), 1, None):
        if not awaited:
            children.append([])
            awaited = 1
        children[-1] += [None] if node is None else steps_of(*node)
        awaited += -1 if node is None else node[2] - 1
    return children


def fold(
    skeleton: Skeleton, leaf: Callable[[], _T], node: Callable[[NodeType, object, list[_T]], _T]
) -> _T:
    """Reduce from the leaves up. `node` takes a node type, static data and reduced children."""
    return _fold(iter(skeleton), leaf, node)


def _fold(
    steps: Iterator[object],
    leaf: Callable[[], _T],
    node: Callable[[NodeType, object, list[_T]], _T],
) -> _T:
    if (step := next(steps)) is None:
        return leaf()
    kind, aux, size = node_at(step, steps)
    return node(kind, aux, [_fold(steps, leaf, node) for _ in range(size)])
