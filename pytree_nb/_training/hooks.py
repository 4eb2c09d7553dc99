"""A monitor's hooks on each optimizer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ..core._libraries.torch_private import is_inner_step, is_transforming
from ..core._state.torch_parameters import trainable, trained_by, watching_backward
from . import shards
from .context import MONITORED, MonitorContext
from .faults.inspector import Inspector
from .observation import ChosenTensors, Observation
from .outputs import hooked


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
        self.inspector = Inspector(context, optimizer, lambda: self.count, first=first)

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
            stack.callback(MONITORED.discard, optimizer)
            MONITORED.add(optimizer)
            stack.enter_context(self.inspector.attached())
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

    def _on_output(self, name: str, module: Any, output: object, _: object) -> None:
        is_evaluation = not module.training and not sys.modules["torch"].is_grad_enabled()
        if not is_evaluation and not is_transforming():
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
            if self._is_skipped:
                return None
            if self._is_due:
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
        self.inspector.see_gradients(self.count + 1, is_recorded=self._is_due)
        if not self._is_due:
            return
        scale = getattr(self._optimizer, "grad_scale", None)
        self._observation.see_gradients(
            self._own_tensors("grads"), 1 if scale is None else float(scale)
        )
        self._has_measured = True

    def _own_tensors(self, kind: str) -> dict[str, Any]:
        assert self._choice is not None
        if kind == "buffers":
            return self._choice.of[kind] if self._is_first else {}
        mine = set(map(id, trained_by(self._optimizer)))
        others = {id(x) for other in MONITORED for x in trained_by(other)} - mine
        found = {name: x for name, x in self._choice.of[kind].items() if id(x) not in others}
        if kind == "updates":
            return {name: x for name, x in found.items() if x.requires_grad and id(x) in mine}
        return found

    def _after_step(self, optimizer: Any, *_: object) -> None:
        with self._context.guarded():
            if not is_inner_step(optimizer):
                self._end_step()
        self._context.tell()

    def _end_step(self) -> None:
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
            if not self._is_skipped:
                self.inspector.after_step(self.count)

    def _record(self) -> None:
        context, found = self._context, None
        with context.guarded():
            if self._has_measured:
                found = self._observation.finish(
                    *map(self._own_tensors, ("updates", "weights", "buffers"))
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
                "layers ran under vmap or in a compiled graph, which the monitor leaves whole."
            )
        if found is not None:
            context.journal.write(self.count, found)
