"""Fitting a saved optimizer to a live one, whose state PyTorch pairs with parameters by number."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core._arrays import torch_adapter
from ...core._arrays.dispatch import is_array, spec_of
from ...core._arrays.dtypes import is_numeric, number_kind
from ...core._libraries.torch_types import Optimizer, Tensor
from ...core._remedies import Message, Remedy
from ...core._runtime.text import listing, quoted_path
from ...core._state.align import namesakes
from ...core._state.flat import Flat
from ...core._state.prune import with_items
from ...core._state.rename import Rename, renamed_path
from ...core._state.torch_parameters import (
    is_optimizer,
    is_uninitialized,
    numbers_of,
    paths_of_parameters,
    trained_by,
)
from ...core._tree.branch import Branch, children_by_key
from ...core._tree.path_text import child_path, unquoted
from .load_arrays import PendingArray
from .moved_moments import left_behind

_LIKE_THEIR_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}
"""The entries of PyTorch's optimizers that have the shape of their parameter."""

_BY_POSITION = "To pair them by position as they are, restore the optimizer without its model"

Names = Sequence[str | None]


@dataclass
class Renumbered:
    """A saved tree whose optimizers number their parameters as the template's do.

    Attributes:
        refusals: By an optimizer's path, why its saved state cannot be used.
        ownerless: By an optimizer's path, the paths of the saved leaves that were taken out since
            the template lacks their parameter, each with that parameter's name.
        named: The paths of the optimizers that were saved with all their parameters' names.
    """

    saved: Flat
    refusals: dict[str, str] = field(default_factory=dict)
    ownerless: dict[str, dict[str, str]] = field(default_factory=dict)
    named: list[str] = field(default_factory=list)


class _PairingError(Exception):
    """A saved optimizer's parameters cannot be paired with the template's."""


def renumbered(saved: Flat, like: Flat, rules: Rename) -> Renumbered:
    """Renumber the saved optimizers' parameters by name, to follow the template's order.

    `saved` is already renamed by `rules`, but the names that its optimizers record are not.
    """
    found, changed = Renumbered(saved), dict[Branch, Branch]()
    index = functools.cache(lambda: _PathIndex(saved, like))
    for path, live in like.holders.items():
        old = saved.nodes.get(path) if live.parameters else None
        if type(old) is not Branch or not live.parameters:
            continue
        groups = numbers_of(old)
        if any(is_array(x) for numbers in groups for x in numbers):
            found.refusals[path] = (
                "it was saved as a whole object and not as its state_dict(), so its moments "
                "have no numbers. Leave the optimizer out"
            )
            continue
        names = [name and renamed_path(name, rules) for name in old.parameters or ()]
        if behind := left_behind(old, names, saved):
            found.refusals[path] = (
                f"a rule rearranges {listing(behind, 3)}, but not the saved moments. "
                "Give those rules too, or leave the optimizer out"
            )
            continue
        if groups != numbers_of(live):
            continue  # `objections` reports groups of other sizes
        if len(old.parameters or ()) != len(live.parameters):
            if order := index().other_order(live.parameters):
                found.refusals[path] = (
                    "it was saved without its parameters' names, and the saved model has them in "
                    f"another order than the template: {listing(order, 4)}. Give the template's "
                    f"optimizer its parameters in the order that the saved one had. {_BY_POSITION}"
                )
            continue
        names = [name and index().respelled.get(name, name) for name in names]
        if all(name in index().saved for name in names):
            found.named.append(path)
        try:
            places, unknown = _new_numbers(names, live, index())
            states = children_by_key(children_by_key(old).get("state"))
            unknown = [n for n in unknown if n in states and live.parameters[places[n]]]
            if places != sorted(places) or unknown:
                changed[old] = _moved(old, places, live, unknown)
        except _PairingError as refusal:
            found.refusals[path] = str(refusal)
            continue
        found.ownerless[path] = {
            child_path(child_path(path, f"state/{n}"), inner): str(names[n])
            for n in unknown
            for inner in Flat(states[n]).paths
        }
    if changed:
        found.saved = Flat(_replaced(saved.root, changed))
    return found


class _PathIndex:
    """Lookups that are built once, since a tree may have an optimizer for every parameter.

    Paths have no quotes, and are spelled as the template spells them.
    """

    def __init__(self, saved: Flat, like: Flat) -> None:
        self.respelled = {unquoted(q): unquoted(p) for p, q in namesakes(like, saved).items()}
        names = (self.respelled.get(name, name) for name in map(unquoted, saved.paths))
        self.saved = {name: i for i, name in enumerate(names)}
        self.template = {unquoted(path): i for i, path in enumerate(like.paths)}
        self.paths: dict[int, list[str]] = {}
        for path, key in paths_of_parameters(like.by_path, like.holders.values()).items():
            self.paths.setdefault(key, []).append(unquoted(path))

    def other_order(self, names: Names) -> list[str]:
        """A model's trained parameters in their saved order, if pairing by position may be wrong.

        Position is safe if the model has kept its order, or if the optimizer lists them in the
        saved order. The order among several models does not matter.
        """
        models: dict[str, list[str]] = {}
        for name in (unquoted(name) for name in names if name):
            if name in self.saved:
                models.setdefault(name.rpartition("/")[0], []).append(name)
        for trained in models.values():
            saved = sorted(trained, key=self.saved.__getitem__)
            if saved not in (trained, sorted(trained, key=self.template.__getitem__)):
                return saved
        return []


def _unprefixed(names: Names) -> list[str | None]:
    """The names without the keys that all of them start with."""
    texts = [unquoted(name) for name in names if name]
    low, high = min(texts, default=""), max(texts, default="")
    ends = (cut.end() for cut in re.finditer("[/.]", low))
    start = max((end for end in ends if high.startswith(low[:end])), default=0)
    return [name and unquoted(name)[start:] for name in names]


def _new_numbers(names: Names, live: Branch, index: _PathIndex) -> tuple[list[int], list[int]]:
    """Each saved parameter's number in `live`, and the saved numbers of unknown names."""
    trained = enumerate(trained_by(live.origin))
    by_name = {path: n for n, x in trained for path in index.paths.get(id(x), ())}
    if untrained := [x for x in names if x and x in index.template and x not in by_name]:
        raise _PairingError(
            f"it trained {listing(untrained, 3)}, and the template's optimizer does not"
        )
    if by_name.keys().isdisjoint(names):  # the model as a whole has another path
        stems = {stem: n for n, stem in enumerate(_unprefixed(live.parameters or ())) if stem}
        if stems.keys() == set(filter(None, _unprefixed(names))):
            by_name, names = stems, _unprefixed(names)
    owners = {by_name[name]: old for old, name in enumerate(names) if name and name in by_name}
    places = {old: new for new, old in owners.items()}
    unknown = [old for old, name in enumerate(names) if name and old not in places]
    free = (new for new in range(len(names)) if new not in owners)
    return [places[old] if old in places else next(free) for old in range(len(names))], unknown


def _moved(old: Branch, places: list[int], live: Branch, dropped: Collection[int]) -> Branch:
    """A saved optimizer in which each parameter has the number that `places` gives it.

    The parameters with the saved numbers `dropped` lose their state.
    """
    # A scheduler goes by the groups' positions, so the groups themselves cannot be moved.
    group_of = [g for g, numbers in enumerate(numbers_of(old)) for _ in numbers]
    for number, place in enumerate(places):
        if group_of[number] != group_of[place]:
            name = quoted_path((live.parameters or [])[place] or f"parameter {place}")
            raise _PairingError(
                f"{name} was saved in group {group_of[number]}, "
                f"and the template has it in group {group_of[place]}"
            )
    if type(live.origin).__name__ == "LBFGS":
        raise _PairingError(
            "its parameters or their order differ, and LBFGS keeps them in one vector"
        )
    parts, changed = children_by_key(old), dict[Branch, Branch]()
    if type(state := parts.get("state")) is Branch:
        new_number = dict(enumerate(places))
        kept = {
            new_number.get(n, n): x for n, x in children_by_key(state).items() if n not in dropped
        }
        changed[state] = with_items(state, list(kept), list(kept.values())) or state
    for group, numbers in zip(
        children_by_key(parts["param_groups"]).values(), numbers_of(old), strict=True
    ):
        labels = children_by_key(group).get("param_names")
        if type(labels) is Branch and len(labels.children) == len(numbers):
            order = sorted(range(len(numbers)), key=[places[n] for n in numbers].__getitem__)
            changed[labels] = labels.holding([labels.children[i] for i in order])
    result: Branch = _replaced(old, changed)
    return result


def _replaced(node: object, changed: Mapping[Branch, Branch]) -> Any:
    if type(node) is not Branch:
        return node
    return changed.get(node) or node.holding([_replaced(x, changed) for x in node.children])


def _lacking_options(optimizer: Optimizer, groups: object) -> list[str]:
    """The options that a saved group lacks, apart from flags, which PyTorch fills in."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return []
    saved = [children_by_key(group) for group in children_by_key(groups).values()]
    needed = [k for k, x in optimizer.defaults.items() if not isinstance(x, bool | None)]
    return [name for name in needed if any(name not in group for group in saved)]


def _reordered(optimizer: Optimizer, groups: object) -> str | None:
    """How the parameters have changed places, if the optimizer was given their names."""
    saved = [
        name
        for group in children_by_key(groups).values()
        for name in children_by_key(children_by_key(group).get("param_names")).values()
    ]
    live = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    if saved == live or len(saved) != len(live) or set(saved) != set(live):
        return None
    old, new = next(pair for pair in zip(saved, live, strict=True) if pair[0] != pair[1])
    return f"its parameters are in another order: saved {old!r} where the template has {new!r}"


def objections(
    state: Branch, path: str, saved_leaf: Callable[[str], object], cast: bool
) -> Iterator[tuple[str, str]]:
    """The problems that would make an optimizer fail during the restore, or at its next step.

    This also gives each pending moment the device, sharding and dtype that it is to take.

    Args:
        saved_leaf: Gives the saved leaf for a path of the template, or None.
    """
    if not is_optimizer(state.origin):
        return
    parts, live = children_by_key(state), state.origin.param_groups
    groups = numbers_of(state)
    sizes, expected = [len(x) for x in groups], [len(group["params"]) for group in live]
    if "param_groups" in parts and sizes != expected:
        reason = f"saved groups of {sizes} parameters, template {expected}"
        yield child_path(path, "param_groups"), reason
        return
    if lacking := _lacking_options(state.origin, parts.get("param_groups")):
        name = type(state.origin).__name__
        reason = f"saved by another kind of optimizer: {name} needs {listing(lacking)}"
        yield child_path(path, "param_groups"), reason
        return
    if reordered := _reordered(state.origin, parts.get("param_groups")):
        yield child_path(path, "param_groups"), reordered
        return
    numbers = (n for group in groups for n in group)
    parameters = dict(zip(numbers, trained_by(state.origin), strict=False))
    names = dict(enumerate(state.parameters or ()))
    for number, entries in children_by_key(parts.get("state")).items():
        if (parameter := parameters.get(number)) is not None:
            weight = saved_leaf(own) if (own := names.get(number)) else None
            yield from _follow_dtype(entries, parameter, weight, cast)
        for name, pending in children_by_key(entries).items():
            if type(pending) is not PendingArray or parameter is None or name == "step":
                continue
            if is_uninitialized(parameter):  # it learns its shape when its module is loaded
                continue
            if pending.spec.shape == tuple(parameter.shape):
                pending.like = parameter.detach()
            elif name in _LIKE_THEIR_PARAMETER:
                shapes = f"{list(pending.spec.shape)}, its parameter {list(parameter.shape)}"
                yield pending.paths[0], f"saved {shapes}"


def _follow_dtype(
    entries: object, parameter: Tensor, weight: object, cast: bool
) -> Iterator[tuple[str, str]]:
    """Cast the moments that had their weight's dtype, if the template's weight has another.

    Args:
        weight: The saved weight. Without one, `cast` says whether its dtype has changed.
    """
    wanted = torch_adapter.described(parameter.dtype, (), {})
    if number_kind(wanted.dtype) == "i" or not is_numeric(wanted) or not (is_array(weight) or cast):
        return
    for pending in Flat(entries).leaves if type(entries) is Branch else ():
        if type(pending) is not PendingArray or pending.paths[0].endswith("/step"):
            continue
        spec = pending.spec
        is_scalar = not spec.shape and (is_uninitialized(parameter) or bool(parameter.shape))
        if spec.dtype == wanted.dtype or is_scalar:
            continue
        if number_kind(spec.dtype) != number_kind(wanted.dtype):
            continue
        if is_array(weight) and spec_of(weight).dtype != spec.dtype:
            continue
        if cast:
            pending.spec = spec._replace(dtype=wanted.dtype)
        else:
            both = f"saved {spec.dtype} like its weight, and the template's is {wanted.dtype}"
            reason = Message(f"{both}; pass ", Remedy("cast", True), " to convert it")
            yield pending.paths[0], reason
