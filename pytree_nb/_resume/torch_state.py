"""The PyTorch objects in a loop's state: their steps, and what their state dicts leave out."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from .._training.monitor import innermost
from ..core._libraries.torch_private import abandon_scaled_step
from ..core._state.torch_parameters import (
    is_module,
    is_optimizer,
    is_uninitialized,
    trained_by,
    watching_backward,
)
from ..storage._source.model_files import is_config
from .ddp import instances

INFERRED = "problem_type"
"""The setting that a classifier of transformers infers from its first labels, unless it has one."""


class TorchState:
    """The modules, optimizers and scalers among `holders`. There may be none.

    Attributes:
        steps: The steps that the first optimizer has taken.
        has_stepped: Whether it took one in the latest batch, with no backward pass after it.
        has_gradients: Whether a backward pass has run since its last step.
        has_trained: Whether the latest batch has had a backward pass or a step.
    """

    def __init__(self, holders: list[Any]) -> None:
        given: list[Any] = [x for x in holders if is_optimizer(x)]
        self.optimizers = list(dict.fromkeys(map(innermost, given)))
        self.modules: list[Any] = [x for x in holders if is_module(x)]
        self._is_accelerated = any(type(x).__module__.startswith("accelerate.") for x in given)
        # Accelerate gives its scaler to the optimizer, and so users have none to put in the state.
        self._hidden_scalers = [x.scaler for x in given if _is_scaler(getattr(x, "scaler", None))]
        self._scalers = [*filter(_is_scaler, holders), *self._hidden_scalers]
        self._made_with = self._settings()
        self.steps, self._depth = 0, 0
        self.has_stepped = self.has_gradients = self.has_trained = False
        self._stepped = self._stepped_before = set(self.optimizers)

    @contextmanager
    def counting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self.optimizers:
                uncompiled = sys.modules["torch"].compiler.disable
                stack.enter_context(optimizer.register_step_pre_hook(uncompiled(self._before)))
                stack.enter_context(optimizer.register_step_post_hook(uncompiled(self._after)))
            if self.optimizers:
                stack.enter_context(watching_backward(self.optimizers[0], self._on_gradient))
            yield

    def _on_gradient(self, _: object) -> None:
        self.has_gradients = self.has_trained = True

    def _before(self, *_: object) -> None:
        self._depth += 1

    def _after(self, optimizer: Any, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        # A subclass's `super().step()` runs the hooks again, and a GradScaler calls a fused
        # optimizer even for a step that it is to skip.
        if self._depth or getattr(optimizer, "found_inf", False):
            return
        self._stepped.add(optimizer)
        self.has_trained = True
        if optimizer is self.optimizers[0]:
            self.steps, self.has_stepped, self.has_gradients = self.steps + 1, True, False

    def begin_batch(self) -> None:
        self._stepped_before, self._stepped, self._depth = self._stepped, set(), 0
        self.has_stepped = self.has_trained = False

    def cancel_batch(self) -> None:
        self._stepped = self._stepped_before

    def _parameters(self) -> dict[str, tuple[Any, Any]]:
        return {
            f"{i}.{n}": (optimizer, x)
            for i, optimizer in enumerate(self.optimizers)
            for n, x in enumerate(trained_by(optimizer))
        }

    def gradients(self) -> dict[str, Any]:
        """The gradients of optimizers that are in the middle of an accumulation."""
        return {
            name: x.grad
            for name, (optimizer, x) in self._parameters().items()
            if optimizer not in self._stepped and x.grad is not None
        }

    def gradient_template(self, names: list[str]) -> dict[str, Any]:
        found = self._parameters()
        return {name: found[name][1].detach().clone() for name in names if name in found}

    def _flags(self) -> dict[str, list[Any]]:
        """The objects that have each flag that training may switch."""
        weights = [x for module in self.modules for x in module.parameters()]
        return {
            "training": [layer for module in self.modules for layer in module.modules()],
            "requires_grad": [x for x in weights if not is_uninitialized(x)],
        }

    def _configs(self) -> list[Any]:
        """The configurations of the models of transformers, each once."""
        found = (vars(layer).get("config") for x in self.modules for layer in x.modules())
        return list({id(x): x for x in found if is_config(x)}.values())

    def _settings(self) -> dict[str, Any]:
        """The numbers with which the optimizers were made, such as the first learning rate."""
        return {
            f"{i}.{key}": value
            for i, optimizer in enumerate(self.optimizers)
            for key, value in optimizer.defaults.items()
            if type(value) in (int, float)
        }

    def overridden(self, extras: Mapping[str, Any]) -> list[str]:
        """The settings that the program has changed since `extras`, and that loading takes back."""
        before, now = extras.get("settings", {}), self._made_with
        return [f"{k.partition('.')[2]}={x}" for k, x in now.items() if before.get(k, x) != x]

    def extras(self) -> dict[str, Any]:
        grads = {name: x.grad for name, (_, x) in self._parameters().items()}
        return {
            **{flag: [getattr(x, flag) for x in own] for flag, own in self._flags().items()},
            "settings": self._made_with,
            INFERRED: [getattr(x, INFERRED, None) for x in self._configs()],
            "scalers": [x.state_dict() for x in self._hidden_scalers],
            # After `zero_grad(set_to_none=False)`, an optimizer updates even an unused parameter.
            "with_grad": [name for name, x in grads.items() if x is not None and not x.is_sparse],
        }

    def load(self, extras: Mapping[str, Any], gradients: Mapping[str, Any]) -> None:
        """Load what `extras` and `gradients` gave, and drop what an interrupted step has left."""
        for flag, own in self._flags().items():
            if len(own) == len(saved := extras.get(flag, ())):
                for x, value in zip(own, saved, strict=True):
                    setattr(x, flag, value)
        for config, value in zip(self._configs(), extras.get(INFERRED, ()), strict=False):
            if value and not getattr(config, INFERRED, None):
                setattr(config, INFERRED, value)
        for scaler, state in zip(self._hidden_scalers, extras.get("scalers", ()), strict=False):
            scaler.load_state_dict(state)
        for scaler in self._scalers:
            abandon_scaled_step(scaler)
        self._stepped, with_grad = set(self.optimizers), set(extras.get("with_grad", ()))
        for name, (optimizer, x) in self._parameters().items():
            x.grad = sys.modules["torch"].zeros_like(x) if name in with_grad else None
            if name in gradients:
                x.grad = gradients[name]
                self._stepped.discard(optimizer)
        if self._is_accelerated:
            for accelerator in instances(sys.modules["accelerate"].Accelerator):
                accelerator.step = 0  # its count of batches within an accumulation


def _is_scaler(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.amp"), "GradScaler", ()))
