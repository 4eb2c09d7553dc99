"""A monitor's hooks on each optimizer, and the state that they share."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..core._arrays.torch_adapter import spans_processes
from ..core._libraries.torch_private import is_flat_shard, is_inner_step
from ..core._runtime.progress import BAR_MAKER
from ..core._runtime.text import listing
from ..core._state.selector import Selector, Where
from ..core._state.torch_parameters import (
    is_uninitialized,
    trainable,
    trained_by,
    watching_backward,
)
from ..core._warnings import PytreeWarning, warn
from . import shards
from .journal import Journal
from .observation import ChosenTensors, Observation
from .outputs import hooked, layers_of, plain_name
from .shards import is_first_process

_MONITORED = weakref.WeakSet[Any]()
"""The optimizers that have a monitor. Each leaves the others' parameters to them."""


class MonitorContext:
    """What the hooks of one monitor share: its model, options, journal and error handling.

    Making one raises if the selector matches nothing.

    Attributes:
        has_gradients: Whether a backward pass has run since the last step of any optimizer.
        hooks: Removes all hooks when closed. Through it the optimizers keep them alive,
            even if nobody keeps the monitor.
    """

    def __init__(
        self, model: Any, journal: Journal, every: int, where: Where, activations: bool
    ) -> None:
        self.model, self.journal, self.every, self.activations = model, journal, every, activations
        self.has_gradients, self.hooks = False, ExitStack()
        self._selector, self._failures = Selector(where), set[str]()
        self._selector.require_matches(self.choice().paths)

    def warn_once(self, text: str) -> None:
        if text not in self._failures and len(self._failures) < 20:
            self._failures.add(text)
            with suppress(PytreeWarning):  # not even a filter that raises may stop the training
                warn(text)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn any error in this block into a warning, and show no progress bars."""
        token = BAR_MAKER.set(None)
        try:
            yield
        except Exception as error:
            self.warn_once(
                f"The monitor failed, so records or metrics are missing from {self.journal.run}. "
                f"Training goes on. {type(error).__name__}: {error}"
            )
        finally:
            BAR_MAKER.reset(token)

    def sharded_parameter(self) -> Any:
        """A parameter that spans processes, or None."""
        return next(filter(spans_processes, self.model.parameters()), None)

    def measures_replicas(self) -> bool:
        """Whether this rank measures the activations, and the tensors that are replicated."""
        if is_first_process():
            return True
        return self.journal.is_writer is not False and self.sharded_parameter() is None

    def choice(self) -> ChosenTensors:
        """The selected tensors. It is not cached, since layers and parameters may come and go."""
        named = {plain_name(name): x for name, x in self.model.named_parameters()}
        if flat := [name for name, x in named.items() if is_flat_shard(x)]:
            self.warn_once(
                f"The monitor leaves out {listing(flat, 3)}: the shards of FSDP 1 and ZeRO-3 do "
                "not say what they are part of. Those of fully_shard do."
            )
        usable = {
            k: x for k, x in named.items() if not is_flat_shard(x) and not is_uninitialized(x)
        }
        return ChosenTensors(
            self._selector, usable, layers_of(self.model) if self.activations else {}
        )


class OptimizerHooks:
    """The hooks on one optimizer.

    They record its first step at or after each multiple of `every`.
    """

    def __init__(self, context: MonitorContext, optimizer: Any, *, first: bool) -> None:
        self._context, self._optimizer, self._is_first = context, optimizer, first
        self.last_count: int | None = None
        self._last_recorded = 0
        self._all_hooks: Sequence[OptimizerHooks] = ()
        self._observation = Observation(context.measures_replicas)
        self._choice: ChosenTensors | None = None
        self._layer_hooks, self._is_hooked = ExitStack(), False
        self._is_skipped = self._has_measured = False

    @property
    def count(self) -> int:
        if self.last_count is None:
            self.last_count = self._last_recorded = self._context.journal.start(self._optimizer)
        return self.last_count

    @property
    def _is_due(self) -> bool:
        return (self.count + 1) // self._context.every > self._last_recorded // self._context.every

    @contextmanager
    def attached(self) -> Iterator[None]:
        optimizer, uncompiled = self._optimizer, sys.modules["torch"].compiler.disable
        with ExitStack() as stack:
            stack.callback(optimizer.register_step_pre_hook(uncompiled(self._before_step)).remove)
            stack.callback(optimizer.register_step_post_hook(uncompiled(self._after_step)).remove)
            stack.callback(self._layer_hooks.close)
            stack.callback(_MONITORED.discard, optimizer)
            _MONITORED.add(optimizer)
            if self._is_first:
                stack.enter_context(watching_backward(optimizer, self._on_gradient))
            self._hook_layers()  # the first step's number is not known yet
            yield

    def follow(self, count: int, all_hooks: Sequence[OptimizerHooks]) -> None:
        """Adopt a trainer's count, to which the steps of every optimizer in `all_hooks` add."""
        self._last_recorded = min(self.count, self._last_recorded, count)
        self.last_count, self._all_hooks = count, all_hooks
        self._tell_journal()
        if self._is_due != self._is_hooked:
            self._start_afresh()

    def _tell_journal(self) -> None:
        if self._is_first:
            self._context.journal.count(self.count)

    def _on_gradient(self, _: object) -> None:
        self._context.has_gradients = True

    def _hook_layers(self) -> None:
        if self._is_first and self._context.activations:
            layers = self._context.choice().of["activations"]
            self._layer_hooks.enter_context(hooked(layers, self._on_output))
            for x in trainable(self._optimizer):
                self._layer_hooks.callback(x.register_hook(self._on_backward).remove)
            self._is_hooked = True

    def _start_afresh(self) -> None:
        self._layer_hooks.close()
        self._observation = Observation(self._context.measures_replicas)
        self._choice, self._is_hooked = None, False
        if self._is_due:
            self._hook_layers()

    def _on_output(self, name: str, module: Any, output: object) -> None:
        if module.training or sys.modules["torch"].is_grad_enabled():  # not an evaluation
            with self._context.guarded():
                self._observation.see_output(name, output)

    def _on_backward(self, _: object) -> None:
        """End a forward pass, dropping the earlier ones if their gradients were cleared.

        That is the only sign of a step that a `GradScaler` has skipped: no hook tells of it.
        """
        if self._observation.latest:
            with self._context.guarded():
                kept = any(x.grad is not None and x.grad.any() for x in trainable(self._optimizer))
                self._observation.end_pass(adds=kept)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._context.guarded():
            if is_inner_step(optimizer):
                return None
            # A GradScaler calls a fused optimizer even for a step that it is to skip.
            self._is_skipped = bool(getattr(optimizer, "found_inf", None))
            if self._is_skipped or not self._is_due:
                return None
            self._has_measured, self._choice = False, self._context.choice()
            self._observation.keep_weights(self._own_tensors("updates"))
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if closure is None:
                self._see_gradients()
                return None
            wrapped = self._measuring_closure(closure)
            if len(args) > 1:
                return (args[0], wrapped, *args[2:]), kwargs
            return args, kwargs | {"closure": wrapped}
        return None

    def _measuring_closure(self, closure: Callable[[], object]) -> Callable[[], object]:
        """Wrap a closure, which computes gradients within the step, to measure its first call's."""
        is_first_call = True

        def wrapped() -> object:
            nonlocal is_first_call
            loss = closure()
            if is_first_call:
                is_first_call = False
                with self._context.guarded():
                    self._layer_hooks.close()
                    self._see_gradients()
            return loss

        return wrapped

    def _see_gradients(self) -> None:
        scale = getattr(self._optimizer, "grad_scale", None)
        self._observation.see_gradients(
            self._own_tensors("grads"), 1 if scale is None else float(scale)
        )
        self._has_measured = True

    def _own_tensors(self, kind: str) -> dict[str, Any]:
        assert self._choice is not None
        mine = set(map(id, trained_by(self._optimizer)))
        others = {id(x) for other in _MONITORED for x in trained_by(other)} - mine
        found = {name: x for name, x in self._choice.of[kind].items() if id(x) not in others}
        if kind == "updates":
            return {name: x for name, x in found.items() if x.requires_grad and id(x) in mine}
        return found

    def _after_step(self, optimizer: Any, *_: object) -> None:
        with self._context.guarded():
            if is_inner_step(optimizer):
                return
            self._context.has_gradients = self._is_skipped
            is_due = self._is_due and not self._is_skipped
            self.last_count = self.count if self._is_skipped else self.count + 1
            self._tell_journal()
            for other in self._all_hooks:
                if other is not self:
                    other.follow(self.count, self._all_hooks)
            try:
                if is_due:
                    self._last_recorded = self.count
                    self._record()
            finally:
                if is_due or self._is_hooked or self._is_due:
                    self._start_afresh()

    def _record(self) -> None:
        context, found = self._context, None
        with context.guarded():
            if self._has_measured:
                found = self._observation.finish(
                    self._own_tensors("updates"), self._own_tensors("weights")
                )
        self._has_measured = False
        # Whatever has failed, each process must take part, or the others would wait for ever.
        if (sharded := context.sharded_parameter()) is not None:
            found = shards.gathered(found, sharded)
        if (
            found
            and self._is_hooked
            and context.measures_replicas()
            and not self._observation.activations
        ):
            context.warn_once(
                "No activations were recorded: the selector takes no layer that ran, or the "
                "layers ran in a compiled graph, which the monitor leaves whole."
            )
        if found is not None:
            context.journal.write(self.count, found)
