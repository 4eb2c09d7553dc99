"""A monitor's hooks on one optimizer."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ..core._libraries.torch_private import is_inner_step
from ..core._state.torch_parameters import is_uninitialized, trained_by
from . import shards
from .observation import Choice, Observation
from .outputs import hooked
from .scene import Scene

_WATCHED = weakref.WeakSet[Any]()
"""The optimizers that have a monitor. Each leaves the others' parameters to them."""


class Watch:
    """Records the optimizer's first step at or after each multiple of `every`."""

    def __init__(self, scene: Scene, optimizer: Any, *, first: bool) -> None:
        self._scene, self._optimizer, self._is_first = scene, optimizer, first
        self.last_count: int | None = None
        self._recorded = 0
        self._sharing: Sequence[Watch] = ()
        self._seen = Observation(scene.measures_replicas)
        self._choice: Choice | None = None
        self._layer_hooks, self._is_hooked = ExitStack(), False
        self._is_skipped = self._is_sound = False

    @property
    def count(self) -> int:
        if self.last_count is None:
            self.last_count = self._recorded = self._scene.journal.start(self._optimizer)
        return self.last_count

    @property
    def _is_due(self) -> bool:
        return (self.count + 1) // self._scene.every > self._recorded // self._scene.every

    def _trained(self) -> list[Any]:
        own = trained_by(self._optimizer)
        return [x for x in own if x.requires_grad and not is_uninitialized(x)]

    @contextmanager
    def attached(self) -> Iterator[None]:
        optimizer, uncompiled = self._optimizer, sys.modules["torch"].compiler.disable
        with ExitStack() as stack:
            stack.callback(optimizer.register_step_pre_hook(uncompiled(self._before)).remove)
            stack.callback(optimizer.register_step_post_hook(uncompiled(self._after)).remove)
            stack.callback(self._layer_hooks.close)
            stack.callback(_WATCHED.discard, optimizer)
            _WATCHED.add(optimizer)
            trained = self._trained() if self._is_first else []
            for x in trained[:1] + trained[1:][-1:]:
                stack.callback(x.register_post_accumulate_grad_hook(self._on_gradient).remove)
            self._watch_layers()  # the first step's number is not known yet
            yield

    def follow(self, count: int, sharing: Sequence[Watch]) -> None:
        """Take a trainer's count, to which the steps of all of `sharing` add."""
        self._recorded = min(self.count, self._recorded, count)
        self.last_count, self._sharing = count, sharing
        self._tell_journal()
        if self._is_due != self._is_hooked:
            self._start_afresh()

    def _tell_journal(self) -> None:
        if self._is_first:
            self._scene.journal.count(self.count)

    def _on_gradient(self, _: object) -> None:
        self._scene.has_gradients = True

    def _watch_layers(self) -> None:
        if self._is_first and self._scene.activations:
            layers = self._scene.choice().of["activations"]
            self._layer_hooks.enter_context(hooked(layers, self._on_output))
            for x in self._trained():
                self._layer_hooks.callback(x.register_hook(self._on_backward).remove)
            self._is_hooked = True

    def _start_afresh(self) -> None:
        self._layer_hooks.close()
        self._seen, self._choice, self._is_hooked = (
            Observation(self._scene.measures_replicas),
            None,
            False,
        )
        if self._is_due:
            self._watch_layers()

    def _on_output(self, name: str, module: Any, output: object) -> None:
        # Else it is an evaluation.
        if module.training or sys.modules["torch"].is_grad_enabled():
            with self._scene.guarded():
                self._seen.see_output(name, output)

    def _on_backward(self, _: object) -> None:
        """No hook tells of a step that a `GradScaler` skips, but its gradients get cleared."""
        if self._seen.latest:
            with self._scene.guarded():
                kept = any(x.grad is not None and x.grad.any() for x in self._trained())
                self._seen.end_pass(adds=kept)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._scene.guarded():
            if is_inner_step(optimizer):
                return None
            # A GradScaler calls a fused optimizer even for a step that it is to skip.
            self._is_skipped = bool(getattr(optimizer, "found_inf", None))
            if self._is_skipped or not self._is_due:
                return None
            self._is_sound, self._choice = False, self._scene.choice()
            self._seen.keep_weights(self._own("updates"))
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if closure is None:
                self._see_gradients()
                return None
            wrapped = self._then_gradients(closure)
            if len(args) > 1:
                return (args[0], wrapped, *args[2:]), kwargs
            return args, kwargs | {"closure": wrapped}
        return None

    def _then_gradients(self, closure: Callable[[], object]) -> Callable[[], object]:
        """A closure computes the gradients within the step. Its first call has the step's own."""
        calls: list[bool] = []

        def wrapped() -> object:
            loss = closure()
            if not calls:
                calls.append(True)
                with self._scene.guarded():
                    self._layer_hooks.close()
                    self._see_gradients()
            return loss

        return wrapped

    def _see_gradients(self) -> None:
        scale = getattr(self._optimizer, "grad_scale", None)
        self._seen.see_gradients(self._own("grads"), 1 if scale is None else float(scale))
        self._is_sound = True

    def _own(self, kind: str) -> dict[str, Any]:
        assert self._choice is not None
        mine = set(map(id, trained_by(self._optimizer)))
        others = {id(x) for other in _WATCHED for x in trained_by(other)} - mine
        found = {name: x for name, x in self._choice.of[kind].items() if id(x) not in others}
        if kind == "updates":
            return {name: x for name, x in found.items() if x.requires_grad and id(x) in mine}
        return found

    def _after(self, optimizer: Any, *_: object) -> None:
        with self._scene.guarded():
            if is_inner_step(optimizer):
                return
            self._scene.has_gradients = self._is_skipped
            is_due = self._is_due and not self._is_skipped
            self.last_count = self.count + (not self._is_skipped)
            self._tell_journal()
            for other in self._sharing:
                if other is not self:
                    other.follow(self.count, self._sharing)
            try:
                if is_due:
                    self._recorded = self.count
                    self._record()
            finally:
                if is_due or self._is_hooked or self._is_due:
                    self._start_afresh()

    def _record(self) -> None:
        scene, found = self._scene, None
        with scene.guarded():
            if self._is_sound:
                found = self._seen.finish(self._own("updates"), self._own("weights"))
        self._is_sound = False
        # Whatever has failed, each process must take part, or the others would wait for ever.
        if (sharded := scene.sharded_parameter()) is not None:
            found = shards.gathered(found, sharded)
        if found and self._is_hooked and scene.measures_replicas() and not self._seen.activations:
            scene.warn_once(
                "No activations were recorded: the selector takes no layer that ran, or the "
                "layers ran in a compiled graph, which the monitor leaves whole."
            )
        if found is not None:
            scene.journal.write(self.count, found)
