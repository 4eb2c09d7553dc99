"""Objects that a restore loads in place, through `load_state_dict`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ..core import _arrays as arrays
from ..core._branch import Branch
from ..core._flat import Flat
from ..core._keys import bare_key
from ..core._paths import child_path
from ._loading import Want

_LIKE_THEIR_PARAMETER = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}
"""The entries of PyTorch's optimizers that have the shape of their parameter."""


@dataclass(frozen=True)
class Untouched:
    """Stands for a holder of which nothing was selected."""

    holder: Any


def is_module(holder: Any) -> bool:
    return isinstance(holder, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_optimizer(holder: Any) -> bool:
    return isinstance(holder, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def _is_variable(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def model_ties(like: Flat) -> dict[str, Hashable]:
    """For each path of a parameter that a model uses twice, what its other paths have too.

    An array that a template merely repeats is no such tie.
    """
    groups: dict[int, list[int]] = {}
    for i, first in enumerate(like.ties):
        if first != i:
            groups.setdefault(first, [first]).append(i)
    found: dict[str, Hashable] = {}
    for first, members in groups.items():
        leaves, paths = [like.leaves[i] for i in members], [like.paths[i] for i in members]
        above = [_above(like, path) for path in paths]
        if arrays.spec_of(leaves[0]).traits.get("parameter") or len({*map(id, leaves)}) > 1:
            found |= dict.fromkeys(paths, first)  # a state dict's ties are distinct objects
            continue
        for path, branches in zip(paths, above, strict=True):
            owners = [b.origin for b in branches if b.stateful or _is_variable(b.origin)]
            if owners and not is_optimizer(owners[-1]):
                found[path] = first, id(owners[-1])
    return found


def _above(like: Flat, path: str) -> list[Branch]:
    prefixes = ["", *(path[:i] for i, c in enumerate(path) if c == "/")]
    return [node for p in prefixes if type(node := like.nodes.get(p)) is Branch]


def stage_for_module(want: Want) -> None:
    """Keep a module's new values on the host, so that its device need not hold two models."""
    adapter = arrays.ADAPTERS["torch"]
    if adapter.owns(want.like) and not adapter.is_sharded({}, want.like):
        traits = {k: v for k, v in want.spec.traits.items() if k == "torch_dtype"}
        if not want.like.is_meta:
            want.spec, want.like = want.spec._replace(traits=traits), None


def _items(node: Any) -> dict[Any, Any]:
    if type(node) is not Branch:
        return {}
    return dict(zip(map(bare_key, node.keys), node.children, strict=True))


def objections(state: Branch, path: str) -> Iterator[tuple[str, str]]:
    """What an optimizer would refuse half-way through a restore, or fail on at its next step.

    Its moments also learn here which parameter's device and sharding to take.
    """
    if not is_optimizer(state.origin):
        return
    parts, live = _items(state), state.origin.param_groups
    groups = [
        [*_items(_items(x).get("params")).values()]
        for x in _items(parts.get("param_groups")).values()
    ]
    sizes, expected = [len(x) for x in groups], [len(group["params"]) for group in live]
    if "param_groups" in parts and sizes != expected:
        reason = f"saved groups of {sizes} parameters, template {expected}"
        yield child_path(path, "param_groups"), reason
        return
    numbers = (n for group in groups for n in group)
    parameters = dict(zip(numbers, (p for group in live for p in group["params"]), strict=False))
    for number, entries in _items(parts.get("state")).items():
        parameter = parameters.get(number)
        for name, want in _items(entries).items():
            if type(want) is not Want or parameter is None or name == "step":
                continue
            if want.spec.shape == tuple(parameter.shape):
                want.like = parameter.detach()
            elif name in _LIKE_THEIR_PARAMETER:
                shapes = f"{list(want.spec.shape)}, its parameter {list(parameter.shape)}"
                yield want.paths[0], f"saved {shapes}"


def loader(holder: Any, state: Any) -> Callable[[], object]:
    """The call that loads `state`."""
    if not is_module(holder) or not any(
        x.is_meta for x in holder.state_dict().values() if arrays.library_of(x) == "torch"
    ):
        return lambda: holder.load_state_dict(state)
    # A module on the meta device has nowhere to copy to, so it adopts the tensors themselves.
    made: dict[int, Any] = {}
    for name, old in holder.named_parameters(remove_duplicate=False):
        if name in state:
            new = sys.modules["torch.nn"].Parameter(state[name], old.requires_grad)
            state[name] = made.setdefault(id(old), new)
    return lambda: holder.load_state_dict(state, assign=True)
