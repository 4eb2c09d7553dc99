"""A model's activations and gradients, as trees."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..core._arrays.torch_adapter import is_tensor
from ..core._libraries.jax_private import is_jax_array, is_jax_module, value_of
from ..core._state.flat import Flat
from ..core._state.gradients import gradient_of, gradients
from ..core._state.selector import Selector, Where
from ..core._state.torch_parameters import has_parameters
from ..core._tree.branch import Branch, assemble, expand
from ..storage._errors import UsageError
from ..storage._source.source import resolve
from .jax_layers import Place, intercepted, jax_layers_of, without_values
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
    """An output with `change` applied to its arrays. Other objects, such as caches, are None."""
    if is_tensor(output) or is_jax_array(output):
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
        model: A module of PyTorch, Flax NNX or Equinox. Nothing is compiled meanwhile.
        where: A selector for the layers. A function is given the path and the module.

    >>> import torch, pytree_nb as pt
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())
    >>> with pt.capture(model) as acts:
    ...     _ = model(torch.ones(5, 2))
    >>> {path: list(x.shape) for path, x in acts.items()}
    {'0': [5, 3], '1': [5, 3]}
    """
    found: dict[str, Any] = {}
    calls: Counter[str] = Counter()

    def chosen(layers: Mapping[str, Any]) -> dict[str, Any]:
        (selector := Selector(where)).require_matches([name for name in layers if name])
        return {name: x for name, x in layers.items() if name and selector.takes(name, x)}

    def see(name: str, _: object, output: object, inputs: object) -> None:
        calls[name] += 1
        found[call_key(name, calls[name])] = map_tensors(output, lambda x: copy_of(x, name))

    def around(place: Place, layer: object, run: Callable[[], object], inputs: object) -> object:
        see(place.name, layer, output := run(), inputs)
        return output

    require_module(model, "capture")
    if is_jax_module(model):
        with intercepted(layers := jax_layers_of(model), chosen(layers), around):
            yield found
    else:
        with hooked(chosen(layers_of(unwrapped(model, "capture"))), see), uncompiled():
            yield found


def require_module(model: object, caller: str) -> None:
    if not has_parameters(model) and not is_jax_module(model):
        raise UsageError(
            f"{caller} takes a module of PyTorch, Flax NNX or Equinox; got a "
            f"{type(model).__name__}."
        )


def call_key(name: str, count: int) -> str:
    """The name of a layer's first, second or later call."""
    return name if count == 1 else f"{name}#{count}"


def copy_of(array: Any, layer: str) -> Any:
    """The values of a layer's input or output, safe from a later layer that works in place."""
    if is_tensor(array):
        return array.detach().clone()
    if (values := value_of(array)) is None:
        raise without_values(layer)
    return values


@contextmanager
def uncompiled() -> Iterator[None]:
    """Within this, PyTorch's compiled models run as they were written."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and importing it takes seconds
        yield
        return
    with sys.modules["torch"].compiler.set_stance("force_eager"):
        yield
