"""A model's activations and gradients, as trees."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..core._arrays.torch_adapter import is_tensor
from ..core._state.flat import Flat
from ..core._state.gradients import gradient_of, gradients
from ..core._state.selector import Selector, Where
from ..core._state.torch_parameters import has_parameters
from ..core._tree.branch import Branch, assemble, expand
from ..storage._errors import UsageError
from ..storage._source.source import resolve
from .outputs import hooked, layers_of, unwrapped


def grads(model: object) -> dict[str, Any]:
    """The gradient of each parameter that has one, by name. They are not copied.

    Args:
        model: A PyTorch module, or a tree of modules and tensors.

    >>> import torch, pytree_nb as pt
    >>> model = torch.nn.Linear(2, 1)
    >>> model(torch.ones(2)).backward()
    >>> pt.grads(model)
    {'weight': tensor([[1., 1.]]), 'bias': tensor([1.])}
    """
    if has_parameters(model):
        named = ((name, gradient_of(x)) for name, x in model.named_parameters())
        return {name: found for name, found in named if found is not None}
    flat = Flat.of(model)
    if not any(map(is_tensor, flat.leaves)):
        raise UsageError(
            f"Only PyTorch keeps gradients on its parameters, and this {type(model).__name__} has "
            "none of its tensors. In JAX, use the tree that jax.grad gives."
        )
    return gradients(flat, range(len(flat.leaves)))


def required_grads(model: object, name: str) -> dict[str, Any]:
    """The gradients of a source for a view. Having none is an error, and not an empty view."""
    if (source := resolve(model)).is_saved:
        raise UsageError(f"{name} is saved, and only a live model has gradients.")
    if not (found := grads(source.tree)):
        raise UsageError(f"{name} has no gradients. Call backward() first, and not zero_grad().")
    return found


def map_tensors(output: object, change: Any) -> object:
    """An output with `change` applied to its tensors. Other objects, such as caches, are None."""
    if is_tensor(output):
        return change(output)
    if isinstance(output, Mapping):  # transformers' outputs refuse some of their own fields as None
        return {key: map_tensors(x, change) for key, x in output.items()}
    if isinstance(output, int | float | str):
        return output
    node = None if has_parameters(output) else expand(output)
    return assemble(_changed(node, change)) if type(node) is Branch else None


def _changed(node: object, change: Any) -> object:
    if type(node) is not Branch:
        return map_tensors(node, change)
    return node.holding([_changed(child, change) for child in node.children])


@contextmanager
def capture(model: object, where: Where = None) -> Iterator[dict[str, Any]]:
    """Within a `with`, keep a copy of each layer's output, by the layer's path.

    The outputs come in the order in which the layers finish. A layer's second call has the key
    `PATH#2`. Tuples and dicts keep their structure.

    Args:
        model: A PyTorch module. One that is compiled runs uncompiled meanwhile.
        where: A selector for the layers. A function is given the path and the module.

    >>> import torch, pytree_nb as pt
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())
    >>> with pt.capture(model) as acts:
    ...     _ = model(torch.ones(5, 2))
    >>> {path: list(x.shape) for path, x in acts.items()}
    {'0': [5, 3], '1': [5, 3]}
    """
    layers, selector = layers_of(unwrapped(model, "capture")), Selector(where)
    selector.require_matches(list(layers))
    found: dict[str, Any] = {}
    calls: Counter[str] = Counter()

    def see(name: str, _: object, output: object, inputs: object) -> None:
        calls[name] += 1
        key = name if calls[name] == 1 else f"{name}#{calls[name]}"
        # A copy, since the next layer may work in place.
        found[key] = map_tensors(output, lambda x: x.detach().clone())

    chosen = {name: module for name, module in layers.items() if selector.takes(name, module)}
    with hooked(chosen, see), _uncompiled():
        yield found


@contextmanager
def _uncompiled() -> Iterator[None]:
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and importing it takes seconds
        yield
        return
    with sys.modules["torch"].compiler.set_stance("force_eager"):
        yield
