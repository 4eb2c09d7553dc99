"""Loading a PyTorch optimizer with exactly the state that it is given.

`Optimizer.load_state_dict` converts every tensor but `step` to its parameter's dtype. That rounds
the float32 moments of bfloat16 weights, and the float32 scalars that NAdam and ASGD keep. It also
takes text for a sequence, and garbles it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...core._arrays import torch_adapter
from ...core._libraries.torch_types import Stateful
from ...core._state.torch_parameters import is_optimizer, trained_by


def load_exactly(holder: Stateful, state: Any) -> None:
    """`holder.load_state_dict(state)`, and for an optimizer, undo those conversions."""
    if not is_optimizer(holder) or not {"state", "param_groups"} <= state.keys():
        holder.load_state_dict(state)
        return
    numbers = [number for group in state["param_groups"] for number in group.get("params", ())]
    given = {number: dict(x) for number, x in state["state"].items() if isinstance(x, Mapping)}
    holder.load_state_dict(state)
    optimizer: Any = holder
    for number, parameter in zip(numbers, trained_by(optimizer), strict=False):
        if number in given and parameter in optimizer.state:
            entries = optimizer.state[parameter]
            for name in (given[number].keys() & entries.keys()) - {"step"}:
                entries[name] = _unconverted(entries[name], given[number][name])


def _unconverted(loaded: Any, given: Any) -> object:
    """`given`, if `loaded` is only its conversion. An optimizer's own changes stay."""
    if type(loaded) is not type(given):
        return loaded
    if type(loaded) is dict and loaded.keys() == given.keys():
        return {key: _unconverted(x, given[key]) for key, x in loaded.items()}
    if type(loaded) in (list, tuple) and len(loaded) == len(given):
        return type(loaded)(map(_unconverted, loaded, given))
    if type(loaded) is str and loaded.startswith("<generator object "):
        return given
    if torch_adapter.owns(loaded) and loaded.dtype != given.dtype and not loaded.is_meta:
        shards = (x.to_local() if hasattr(x, "to_local") else x for x in (loaded, given))
        own, saved = shards
        if torch_adapter.are_equal(own, saved.to(own)):
            return given.to(loaded.device)
    return loaded
