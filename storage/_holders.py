"""Objects that a restore loads in place, through `load_state_dict`."""

from __future__ import annotations

import sys
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..core import _arrays as arrays
from ..core._branch import Branch
from ..core._flat import Flat
from ..core._keys import bare_key
from ..core._paths import child_path, listing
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


@dataclass(slots=True, eq=False)
class TrainedTensor:
    """A tensor outside any module that an optimizer of the template holds, and must go on holding.

    Attributes:
        want: Its new values, once it is matched.
    """

    tensor: Any
    want: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.tensor.detach()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tensor.detach().copy_(state["value"])


def ends(node: Any) -> Iterator[Any]:
    """The outermost stateful branches, and the leaves outside them."""
    if type(node) is Branch and not node.stateful:
        for child in node.children:
            yield from ends(child)
    else:
        yield node


def trained_tensors(root: Any) -> dict[int, TrainedTensor]:
    """Those of a template, by the id of their tensor."""
    found = list(ends(root)) if "torch.optim" in sys.modules else []
    optimizers = [x.origin for x in found if type(x) is Branch and is_optimizer(x.origin)]
    held = {id(p) for x in optimizers for group in x.param_groups for p in group["params"]}
    return {id(x): TrainedTensor(x) for x in found if id(x) in held and not _on_meta(x)}


def is_module(holder: Any) -> bool:
    return isinstance(holder, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_optimizer(holder: Any) -> bool:
    return isinstance(holder, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def _is_variable(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def model_ties(like: Flat, trained: Container[int]) -> dict[str, Hashable]:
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
    for path, leaf in like.by_path.items() if trained else ():
        if id(leaf) in trained:
            found.setdefault(path, ("trained", id(leaf)))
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


def _lacking_options(optimizer: Any, groups: Any) -> list[str]:
    """The numbers that a saved group lacks. Flags are filled in for the files of older releases."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return []
    saved = [_items(group) for group in _items(groups).values()]
    needed = [k for k, x in optimizer.defaults.items() if not isinstance(x, bool | None)]
    return [name for name in needed if any(name not in group for group in saved)]


def _reordered(optimizer: Any, groups: Any) -> str | None:
    """How the parameters have changed places, if the optimizer was given their names."""
    saved = [
        name
        for group in _items(groups).values()
        for name in _items(_items(group).get("param_names")).values()
    ]
    live = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    if saved == live or len(saved) != len(live) or set(saved) != set(live):
        return None
    old, new = next(pair for pair in zip(saved, live, strict=True) if pair[0] != pair[1])
    return f"its parameters are in another order: saved {old!r} where the template has {new!r}"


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
    if lacking := _lacking_options(state.origin, parts.get("param_groups")):
        name = type(state.origin).__name__
        reason = f"saved by another kind of optimizer: {name} needs {listing(lacking)}"
        yield child_path(path, "param_groups"), reason
        return
    if reordered := _reordered(state.origin, parts.get("param_groups")):
        yield child_path(path, "param_groups"), reordered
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


def _on_meta(leaf: Any) -> bool:
    return arrays.library_of(leaf) == "torch" and bool(leaf.is_meta)


def left_on_meta(loaded: Sequence[Any]) -> Iterator[str]:
    """What will still have no values once these holders are loaded."""
    modules = [holder for holder in loaded if is_module(holder)]
    filled = {id(x) for module in modules for x in module.state_dict(keep_vars=True).values()}
    for module in modules:
        yield from (n for n, x in module.named_buffers() if x.is_meta and id(x) not in filled)
    for optimizer in filter(is_optimizer, loaded):
        parameters = (x for group in optimizer.param_groups for x in group["params"])
        if any(x.is_meta and id(x) not in filled for x in parameters):
            yield f"the state of {type(optimizer).__name__}"


def load_all(loads: Sequence[tuple[Any, Any]]) -> None:
    """Load each holder's state. Modules go first: an optimizer follows its parameters' device."""
    for holder, state in sorted(loads, key=lambda pair: not is_module(pair[0])):
        own = holder.state_dict(keep_vars=True) if is_module(holder) else {}
        if not any(map(_on_meta, own.values())):
            holder.load_state_dict(state)
            continue
        made: dict[int, Any] = {}
        for name, old in own.items():
            if arrays.library_of(old) == "torch":
                if id(old) not in made:
                    made[id(old)] = _adopt(old, state[name])
                state[name] = made[id(old)]
        holder.load_state_dict(state, assign=True)


def _adopt(old: Any, value: Any) -> Any:
    """`old` with the values of `value`. It stays the same object, which an optimizer may hold."""
    torch = sys.modules["torch"]
    if not old.is_meta:
        old.detach().copy_(value)
        return old
    new = value.detach()
    if isinstance(old, torch.nn.Parameter):
        new = torch.nn.Parameter(new, old.requires_grad)
    vars(new).update(vars(old))
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # a view or a weak reference pins the old tensor
        return new
    return old
