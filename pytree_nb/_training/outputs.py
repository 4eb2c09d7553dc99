"""Hooks that see what a model's layers give."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ..core._libraries.torch_private import is_in_backward_pass, left_out_of_copies
from ..core._state.torch_parameters import has_parameters, plain_name
from ..storage._errors import UsageError

See = Callable[[str, Any, object, object], None]
"""Takes a layer's name, the layer, its output and its inputs."""


def unwrapped(model: Any, caller: str) -> Any:
    """The model inside any wrappers of `torch.compile` and `DistributedDataParallel`."""
    if not has_parameters(model):
        raise UsageError(
            f"{caller} takes a PyTorch module; got a {type(model).__name__}. "
            "In another framework, pass gradients and activations to store.record."
        )
    inner: Any = model
    while type(inner).__name__ in ("OptimizedModule", "DistributedDataParallel"):
        inner = next(inner.children())
    return inner


def layers_of(model: Any) -> dict[str, Any]:
    """The layers by name, without the model itself. A wrapper stands for the layer within it."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        found.setdefault(plain_name(name), module)
    return {name: module for name, module in found.items() if name}


class _Hook:
    """A forward hook.

    Models that users pickled under an earlier release name this class, and make one that is empty.
    """

    def __init__(self, name: str = "", see: See | None = None) -> None:
        self._name, self._see = name, see

    def __call__(self, module: object, *given: object) -> None:
        # To look from within a compiled graph would cut it in two, and so change its results.
        if sys.modules["torch"].compiler.is_compiling() or self._see is None:
            return
        if not is_in_backward_pass():  # where a checkpointed layer runs again
            self._see(self._name, module, given[-1], given[:-1])


@contextmanager
def hooked(layers: Mapping[str, Any], see: See) -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in layers.items():
            handle = module.register_forward_hook(_Hook(name, see), with_kwargs=True)
            stack.enter_context(left_out_of_copies(stack.enter_context(handle)))
        yield
