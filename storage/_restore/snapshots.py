"""Remembering how a live object is, so that a load that fails can be taken back.

Each function gives a step that puts back what it saw. A step can be run more than once.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ...core._arrays import torch_adapter
from ...core._arrays.dispatch import library_of
from ...core._json.leaf_types import form_of
from ...core._libraries.torch_types import Module, Stateful, Tensor
from ...core._state.flat import Flat
from ...core._state.torch_parameters import identity, is_module, is_optimizer, is_uninitialized
from .holders import HeldArray, load_exactly

Step = Callable[[], object]


def of_attributes(objects: Iterable[object]) -> Step:
    """Which attributes the objects have, and which items those that are dicts have."""
    own = [vars(x) for x in objects if hasattr(x, "__dict__")]
    inner = [x for table in own for x in table.values() if isinstance(x, dict) and not _odd(x)]
    tables = [(table, list(table.items())) for table in own + inner]

    def put_back() -> None:
        for table, before in tables:
            table.clear()
            table.update(before)

    return put_back


def _odd(table: dict[object, object]) -> bool:
    """Other subclasses may be frozen, or give `update` another meaning."""
    return type(table).__name__ not in ("dict", "OrderedDict", "defaultdict")


def of_tensor(tensor: Tensor) -> Step:
    """Its values, which are kept on the host, and its shape, which a module may change."""
    cls, data = type(tensor), tensor.data
    held = data.to_local() if hasattr(data, "to_local") else data
    has_values = torch_adapter.owns(held) and not held.is_meta
    values = held.to("cpu", copy=True) if has_values else None
    resizable = is_uninitialized(tensor) or (has_values and held is data)

    def put_back() -> None:
        if resizable and identity(tensor.data) != identity(data):
            tensor.data, tensor.__class__ = data, cls
        if values is not None:
            held.copy_(values)

    return put_back


def of_extra_state(module: Module) -> Step:
    state = _copied(module.get_extra_state(), to_host=False)
    return lambda: module.set_extra_state(state)


def of_holder(holder: Stateful) -> Step:
    """For any object with `load_state_dict` but a module."""
    attributes = of_attributes([holder])
    if is_optimizer(holder) and holder.load_state_dict.__module__ == "torch.optim.optimizer":
        return attributes  # it takes new tensors, and leaves its old ones as they are
    state = copy_of_state(holder)

    def put_back() -> None:
        attributes()
        load_exactly(holder, state)

    return put_back


def copy_of_state(holder: Stateful) -> Any:
    """PyTorch's modules and optimizers load from any device, so theirs takes no GPU memory."""
    to_host = is_module(holder) or is_optimizer(holder) or isinstance(holder, HeldArray)
    return _copied(holder.state_dict(), to_host=to_host)


def _copied(state: object, *, to_host: bool) -> object:
    """A deep copy, but for JAX's arrays, which never change, and objects that may have none."""
    flat = Flat(state)
    made = {id(branch.origin): branch.origin for branch in flat.holders.values()}
    for leaf, first in zip(flat.leaves, flat.ties, strict=True):
        library = library_of(leaf)
        if id(flat.leaves[first]) in made:
            made[id(leaf)] = made[id(flat.leaves[first])]
        elif library == "torch" and not leaf.is_meta:
            device = "cpu" if to_host and not hasattr(leaf, "to_local") else leaf.device
            made[id(leaf)] = leaf.detach().to(device, copy=True)
        elif is_uninitialized(leaf):
            continue
        elif library != "numpy" and form_of(leaf) is None:
            made[id(leaf)] = leaf
    return copy.deepcopy(state, made)
