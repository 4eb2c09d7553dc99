"""The parameters behind PyTorch's state dicts.

A module's state dict holds detached parameters, and an optimizer's holds only their numbers.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeGuard

from .._arrays import torch_adapter
from .._libraries.keras_private import is_keras_class
from .._libraries.torch_types import Module, Optimizer, Tensor
from .._tree.branch import Branch, children_by_key
from .selector import Where, parts_of

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module)(?:\.|$)")


def has_parameters(value: object) -> TypeGuard[Module]:
    """Whether it is a module of PyTorch, as Keras's layers are too under that backend."""
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_module(value: object) -> TypeGuard[Module]:
    """Whether it is a module of PyTorch that is read and loaded through its state dict."""
    return has_parameters(value) and not is_keras_class(type(value))


def is_optimizer(value: object) -> TypeGuard[Optimizer]:
    return isinstance(value, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def is_uninitialized(value: object) -> bool:
    """Whether `value` is a tensor of a lazy layer that does not know its shapes yet."""
    lazy = getattr(sys.modules.get("torch.nn.parameter"), "UninitializedTensorMixin", ())
    return isinstance(value, lazy)


def plain_name(name: str) -> str:
    """A layer's name without the levels that compiling and checkpointing put around it."""
    return _WRAPPERS.sub("", name).removesuffix(".")


def identity(tensor: object) -> Hashable:
    """A key that is equal for a tensor and its detached form."""
    return torch_adapter.tie_key(tensor) if torch_adapter.owns(tensor) else id(tensor)


def real_parameters(holders: Iterable[Branch]) -> dict[int, Tensor]:
    """The modules' own parameters, by the id of the leaves that stand for them."""
    found = {}
    for branch in holders:
        if has_parameters(branch.origin):
            named = dict(branch.origin.named_parameters(remove_duplicate=False))
            # A wrapper may give a parameter another key in the state dict.
            stored = {identity(x): x for x in named.values()}
            for key, leaf in _leaves_by_key(branch):
                if (real := stored.get(identity(leaf), named.get(key))) is not None:
                    found[id(leaf)] = real
    return found


def _leaves_by_key(branch: Branch) -> Iterator[tuple[Any, object]]:
    for key, child in children_by_key(branch).items():
        yield from _leaves_by_key(child) if type(child) is Branch else [(key, child)]


def seeing_parameters(where: Where, holders: Iterable[Branch]) -> Where:
    """`where`, with its functions given the modules' real parameters in place of detached ones."""
    real = functools.cache(lambda: real_parameters(holders))

    def ask(test: Callable[[str, object], object], path: str, leaf: object) -> object:
        return test(path, real().get(id(leaf), leaf))

    return [functools.partial(ask, x) if callable(x) else x for x in parts_of(where)]


def numbers_of(optimizer: Branch) -> list[list[Any]]:
    """The numbers of the parameters in each group of an optimizer's state dict."""
    groups = children_by_key(children_by_key(optimizer).get("param_groups")).values()
    return [[*children_by_key(children_by_key(group).get("params")).values()] for group in groups]


def paths_of_parameters(leaves: Mapping[str, object], holders: Iterable[Branch]) -> dict[str, int]:
    """For each path of a parameter that one of the optimizers trains, the parameter's id."""
    holders = list(holders)
    trained = {
        identity(parameter): id(parameter)
        for branch in holders
        if is_optimizer(branch.origin)
        for parameter in trained_by(branch.origin)
    }
    real = real_parameters(holders) if trained else {}
    keys = ((path, identity(real.get(id(x), x))) for path, x in leaves.items() if trained)
    return {path: trained[key] for path, key in keys if key in trained}


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trainable(optimizer: Optimizer) -> list[Any]:
    """Those of its parameters that can get a gradient now."""
    return [x for x in trained_by(optimizer) if x.requires_grad and not is_uninitialized(x)]


@contextmanager
def watching_backward(optimizer: Optimizer, hook: Callable[[object], None]) -> Iterator[None]:
    """Call `hook` in each backward pass that reaches the optimizer's first or last parameter."""
    found = trainable(optimizer)
    with ExitStack() as stack:
        for x in (found[0], found[-1]) if len(found) > 1 else found:
            stack.enter_context(x.register_post_accumulate_grad_hook(hook))
        yield


def name_parameters(leaves: Mapping[str, object], holders: Iterable[Branch]) -> None:
    """Set `parameters` on each optimizer's Branch to the paths of what the optimizer trains."""
    holders = list(holders)
    first = {key: path for path, key in reversed(paths_of_parameters(leaves, holders).items())}
    for branch in holders:
        if is_optimizer(branch.origin):
            names = [first.get(id(parameter)) for parameter in trained_by(branch.origin)]
            numbers = [number for group in numbers_of(branch) for number in group]
            if any(names) and numbers == list(range(len(names))):
                branch.parameters = names


def named_states(optimizer: Branch) -> list[tuple[Branch, str]]:
    """Each parameter's part of an optimizer's state, with that parameter's path if it is known."""
    names = dict(enumerate(optimizer.parameters or ()))
    states = children_by_key(children_by_key(optimizer).get("state")).items()
    return [(x, name) for n, x in states if type(x) is Branch and (name := names.get(n))]
