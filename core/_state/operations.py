"""Selecting, mapping, splitting and joining trees in the state view."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from .._arrays import dispatch as arrays
from .._arrays import torch_adapter
from .._arrays.lazy import LazyArray
from .._arrays.spec import DType
from .._runtime.progress import progress
from .._runtime.text import listing, quoted_path
from .._tree.branch import Branch, assemble, expand
from .._tree.node_types import NONE
from .._tree.path_text import child_path
from .._warnings import warn
from .align import partners
from .bound_function import BoundFunction
from .computed_array import Computed
from .flat import Flat
from .live_inputs import Pins
from .mapped_calls import call_in, call_on, call_on_copies
from .selector import Where


def select(tree: object, where: Where) -> dict[str, object]:
    flat = Flat.of(tree)
    return {flat.paths[i]: flat.leaves[i] for i in flat.select(where)}


def _loaded_like(first: object, other: object) -> object:
    """Load a lazy `other` into the library of `first`, or into NumPy if that lacks its dtype."""
    if not isinstance(other, LazyArray):
        return other
    spec = other._spec._replace(library=arrays.spec_of(first).library)
    adapter = arrays.ADAPTERS.get(spec.library)
    if adapter and adapter.cannot_hold(spec.dtype, spec.traits):
        return np.array(other)  # JAX would silently truncate 64 bits
    return arrays.from_numpy(np.array(other), spec, first)


def chosen_arrays(flat: Flat, where: Where) -> list[int]:
    return [i for i in flat.select(where) if arrays.is_array(flat.leaves[i])]


def map_leaves(
    fn: Callable[..., object],
    tree: object,
    rest: Sequence[object],
    where: Where,
    with_path: bool,
    *,
    copy: bool = False,
    compute: DType | None = None,
) -> object:
    """A new tree, with the results of `fn` in the place of the selected arrays."""
    flat = Flat.of(tree)
    chosen = chosen_arrays(flat, where)
    leaves = map_chosen(fn, flat, chosen, rest, where, with_path, copy=copy, compute=compute)
    _warn_of_untying(flat, chosen)
    return flat.rebuild(leaves)


def map_chosen(
    fn: Callable[..., object],
    flat: Flat,
    chosen: list[int],
    rest: Sequence[object],
    where: Where,
    with_path: bool,
    *,
    copy: bool,
    compute: DType | None = None,
) -> list[object]:
    """All the leaves, with `fn` applied to the `chosen` ones. A lazy array gives a lazy result."""
    others = [_aligned(flat, Flat.of(x), chosen, where, n) for n, x in enumerate(rest, 2)]
    leaves = list(flat.leaves)
    done: dict[object, object] = {}
    bound = BoundFunction(fn) if any(isinstance(leaves[i], LazyArray) for i in chosen) else None
    pins = Pins()
    eager = {flat.ties[i] for i in chosen if not isinstance(leaves[i], LazyArray)}
    with progress("map", sum(arrays.spec_of(leaves[i]).nbytes for i in eager)) as advance:
        for i in chosen:
            path, first = flat.paths[i], flat.leaves[i]
            more = [other[path] for other in others]
            call = fn if bound is None else functools.partial(bound, path)
            call = functools.partial(call, path) if with_path else call
            call = call if compute is None else functools.partial(call_in, compute, path, call)
            call = functools.partial(call_on_copies, call) if copy else call
            # A tied leaf is one call, unless its partners in the other trees differ.
            key = i if with_path else (flat.ties[i], *(arrays.tie_key(x) or id(x) for x in more))
            if key not in done and isinstance(first, LazyArray):
                done[key] = Computed(call, [first, *(pins.of(x, path) for x in more)], path)
            elif key not in done:
                result = call_on(path, call, [first, *(_loaded_like(first, x) for x in more)])
                done[key] = torch_adapter.trainable_like(result, first)
                advance(arrays.spec_of(first).nbytes)
            leaves[i] = done[key]
    return leaves


def _aligned(flat: Flat, other: Flat, chosen: list[int], where: Where, n: int) -> dict[str, object]:
    """The leaves of the `n`th tree, by the paths of the first."""
    moved = partners(flat, other)
    found = other.by_path | {path: other.by_path[partner] for path, partner in moved.items()}
    problems = []
    if lacking := [flat.paths[i] for i in chosen if flat.paths[i] not in found]:
        problems.append(f"tree {n} lacks {listing(lacking)}")
    extra = [p for p, x in other.by_path.items() if p not in flat.by_path and arrays.is_array(x)]
    if extra and where is None:
        paired = partners(other, flat)
        if extra := [path for path in extra if path not in paired]:
            problems.append(f"only tree {n} has {listing(extra)}")
    if problems:
        raise ValueError(f"The trees to map over differ: {'; '.join(problems)}.")
    return found


def _warn_of_untying(flat: Flat, chosen: list[int]) -> None:
    taken, groups = set(chosen), {flat.ties[i] for i in chosen}
    if left := [flat.paths[i] for i, t in enumerate(flat.ties) if t in groups and i not in taken]:
        warn(
            f"Only part of a tie was selected, so these leaves are no longer tied to "
            f"the mapped ones: {listing(left)}."
        )


def partition(tree: object, where: Where) -> tuple[object, object]:
    flat = Flat.of(tree)
    chosen = set(flat.select(where))
    return (
        flat.rebuild(x if i in chosen else None for i, x in enumerate(flat.leaves)),
        flat.rebuild(None if i in chosen else x for i, x in enumerate(flat.leaves)),
    )


def combine(parts: Sequence[object]) -> object:
    if not parts:
        raise TypeError("combine() needs at least one tree.")
    return assemble(_merge([expand(part) for part in parts], ""))


def _merge(nodes: list[object], path: str) -> object:
    present = [x for x in nodes if type(x) is not Branch or x.kind is not NONE]
    if len(present) <= 1:
        return (present or nodes)[0]
    branches = [x for x in present if type(x) is Branch]
    if not branches and all(x is present[0] for x in present):
        return present[0]
    if len(branches) < len(present):
        raise ValueError(
            f"More than one part has a value at {quoted_path(path)}; "
            "all but one must be None there."
        )
    tables = [dict(branch.named()) for branch in branches]
    for table in tables[1:]:
        if table.keys() != tables[0].keys():
            raise ValueError(
                f"The parts differ at {quoted_path(path)}: one has the keys "
                f"[{listing(list(tables[0]))}], another [{listing(list(table))}]."
            )
    merged = [_merge([t[text] for t in tables], child_path(path, text)) for text in tables[0]]
    return branches[0].holding(merged)
