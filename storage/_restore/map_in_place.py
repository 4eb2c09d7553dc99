"""A map whose results are loaded into the tree's own objects and arrays, all or nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.spec import DType
from ...core._libraries.torch_types import Stateful
from ...core._remedies import Mention, Message
from ...core._runtime.text import listing, quoted_path
from ...core._state.exact_selectors import with_advice
from ...core._state.flat import Flat
from ...core._state.mapped_calls import own_copy
from ...core._state.operations import chosen_arrays, map_chosen
from ...core._state.selector import Selector, Where
from ...core._tree.branch import Branch, assemble
from ...core._warnings import warn
from .._errors import UsageError
from .holders import HeldArray, holders_and_leaves
from .in_place import Load, all_or_nothing, load_holder, modules_first

_ASSIGN = Message("leave out ", Mention("in_place", True), " and assign the result")


class _Target(NamedTuple):
    """A holder or a bare array, with the indices of its leaves in the flat tree."""

    holder: Stateful
    node: object
    span: range


class InPlaceMap:
    """The selected arrays of a live tree, and what has to be loaded to change them.

    Raises:
        UsageError: If one of them cannot be changed where it is.
    """

    def __init__(self, tree: object, where: Where) -> None:
        self._flat, self._where = Flat.of(tree), where
        self._chosen = chosen_arrays(self._flat, where)
        self._targets = list(self._find_targets())

    @property
    def holders(self) -> list[Stateful]:
        return [target.holder for target in self._targets]

    def _find_targets(self) -> Iterator[_Target]:
        flat, chosen, start = self._flat, set(self._chosen), 0
        seen: set[int] = set()
        fixed = []
        for node in holders_and_leaves(flat.root):
            span = range(start, start + (len(Flat(node).paths) if type(node) is Branch else 1))
            start, own = span.stop, node.origin if type(node) is Branch else node
            if chosen.isdisjoint(span):
                continue
            if (holder := _holder_of(node)) is None:
                fixed += [flat.paths[i] for i in span if i in chosen]
            elif id(own) not in seen:
                seen.add(id(own))
                yield _Target(holder, node, span)
        if fixed:
            cause = (
                f"{listing(fixed)} cannot be changed in place. That takes a NumPy array, a tensor, "
                "or an object with load_state_dict, such as a PyTorch module."
            )
            raise self._refusal(cause, fixed)

    def _refusal(self, cause: str, paths: list[str]) -> UsageError:
        among = [self._flat.paths[i] for i in self._chosen]
        return UsageError(
            with_advice(cause, paths, among, self._where, verb="map the rest", otherwise=_ASSIGN)
        )

    def results(
        self,
        fn: Callable[..., object],
        rest: Sequence[object],
        with_path: bool,
        compute: DType | None = None,
    ) -> list[object]:
        """All the leaves as they would be. It changes nothing, and raises what `apply` would."""
        flat = self._flat
        leaves = map_chosen(
            fn, flat, self._chosen, rest, self._where, with_path, copy=True, compute=compute
        )
        changed = [i for i in self._chosen if leaves[i] is not flat.leaves[i]]
        self._require_fit(leaves, changed)
        made: dict[int, object] = {}
        for i in changed:
            if id(leaves[i]) not in made:
                made[id(leaves[i])] = _in_place_of(flat.leaves[i], leaves[i])
            leaves[i] = made[id(leaves[i])]
        self._follow_ties(leaves, changed)
        return leaves

    def apply(
        self,
        fn: Callable[..., object],
        rest: Sequence[object],
        with_path: bool,
        compute: DType | None = None,
    ) -> None:
        """Compute every result, and only then load any."""
        flat, leaves = self._flat, self.results(fn, rest, with_path, compute)
        loads = [_load(x, leaves, flat.leaves) for x in self._targets]
        del leaves  # so that a module's new values are freed as it takes them
        with all_or_nothing() as journal:
            for load in modules_first(filter(None, loads)):
                load_holder(load, journal)

    def _require_fit(self, leaves: list[object], changed: list[int]) -> None:
        flat = self._flat
        if unfit := [i for i in changed if _spec_text(leaves[i]) != _spec_text(flat.leaves[i])]:
            first = unfit[0]
            more = f", and {len(unfit) - 1:,} more would change too" if len(unfit) > 1 else ""
            cause = (
                "Nothing was changed: in place, an array keeps its dtype and shape. "
                f"{quoted_path(flat.paths[first])} would go from {_spec_text(flat.leaves[first])} "
                f"to {_spec_text(leaves[first])}{more}."
            )
            raise self._refusal(cause, [flat.paths[i] for i in unfit])

    def _follow_ties(self, leaves: list[object], changed: list[int]) -> None:
        """Give every name of a changed array its new values, since they share the memory."""
        flat = self._flat
        first: dict[int, int] = {}
        for i in (i for i in changed if _is_writable(flat.leaves[i])):
            j = first.setdefault(flat.ties[i], i)
            if leaves[i] is not leaves[j] and not arrays.same_values(leaves[i], leaves[j]):
                raise UsageError(
                    f"Nothing was changed: {quoted_path(flat.paths[j])} and "
                    f"{quoted_path(flat.paths[i])} are one array, and got different values."
                )
        along = [i for i, tie in enumerate(flat.ties) if tie in first]
        if others := [flat.paths[i] for i in along if leaves[i] is flat.leaves[i]]:
            if excluded := list(filter(Selector(self._where).excludes, others)):
                raise UsageError(
                    f"Nothing was changed: the selector leaves out {listing(excluded)}, but a "
                    "tied array changes at all of its paths. Select all of them, or none."
                )
            warn(f"These leaves are tied to mapped ones, and change with them: {listing(others)}.")
        for i in along:
            leaves[i] = leaves[first[flat.ties[i]]]


def _holder_of(node: object) -> Stateful | None:
    if type(node) is Branch:
        holder: Stateful | None = node.origin
        return holder
    return HeldArray(node) if _is_writable(node) else None


def _is_writable(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.flags.writeable
    return arrays.library_of(leaf) == "torch"


def _spec_text(leaf: object) -> str:
    if not arrays.is_array(leaf):
        return "None" if leaf is None else f"a {type(leaf).__name__}"
    spec = arrays.spec_of(leaf)
    return f"{spec.shown_dtype} {list(spec.shown_shape)}"


def _in_place_of(old: object, new: object) -> object:
    """`new` in the library of `old`. It is a copy, since it could be a view of another leaf."""
    if arrays.library_of(new) == arrays.library_of(old):
        return own_copy(new)
    return arrays.from_numpy(np.array(arrays.to_numpy(new)), arrays.spec_of(old), old)


def _load(target: _Target, leaves: list[object], old: list[object]) -> Load | None:
    if all(leaves[i] is old[i] for i in target.span):
        return None
    supply = (leaves[i] for i in target.span)
    state = assemble(target.node, lambda _: next(supply))
    return Load(target.holder, state if type(target.node) is Branch else {"value": state})
