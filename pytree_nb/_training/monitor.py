"""Recording a PyTorch model's weights, gradients and updates while it trains."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..core._arrays.torch_adapter import spans_processes
from ..core._libraries.torch_private import is_flat_shard
from ..core._runtime.progress import BAR_MAKER
from ..core._runtime.text import listing
from ..core._state.selector import Selector, Where
from ..core._state.torch_parameters import is_optimizer, is_uninitialized, trained_by
from ..core._warnings import PytreeWarning, warn
from ..storage._errors import UsageError
from ..storage._runs.arguments import whole_number
from ..storage._store import Store
from . import shards
from .journal import Journal
from .observation import Choice, Observation
from .outputs import hooked, layers_of, plain_name, unwrapped

_WATCHED = weakref.WeakSet[Any]()
"""The optimizers that have a monitor. Each leaves the others' parameters to them."""


class Monitor:
    """Records a model as its optimizers step, until it is closed. `pt.monitor` makes one."""

    __module__ = "pytree_nb"

    def __init__(
        self,
        model: Any,
        optimizers: Sequence[Any],
        journal: Journal,
        every: int,
        where: Where,
        activations: bool,
    ) -> None:
        self._model, self._journal, self._every = model, journal, every
        self._selector, self._activations = Selector(where), activations
        self._failures: set[str] = set()
        self._selector.require_matches(self._choice().paths)
        self._hooks = ExitStack()
        self._watches = [_Watch(self, x, first=not i) for i, x in enumerate(optimizers)]
        for watch in self._watches:
            self._hooks.enter_context(watch.attached())

    @property
    def step(self) -> int:
        """The number of the last step that the optimizer has taken, or the first of several."""
        return self._watches[0].count

    def log(self, **metrics: object) -> None:
        """Keep numbers, such as the loss, with the step of the latest backward pass.

        Call it at any step. They are written with the next record, or on closing.
        """
        watch = self._watches[0]
        with self._guarded():
            self._log(watch.count + watch.has_gradients, metrics, is_taken=not watch.has_gradients)

    def _log(self, step: int, metrics: Mapping[str, object], *, is_taken: bool) -> None:
        with self._guarded():
            self._journal.note(step, metrics)
            if is_taken and not step % self._every:  # its record is written already
                self._journal.flush(step)

    def close(self) -> None:
        """Remove the hooks, and write the metrics that are left."""
        self._hooks.close()
        with self._guarded():
            self._journal.close(self._watches[0].last_count)

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Monitor into {self._journal.run}, every {self._every:,} steps>"

    def _follow(self, count: int, stride: int = 1) -> None:
        """For a trainer that counts the steps itself, `stride` for each batch."""
        with self._guarded():
            for watch in self._watches:
                watch.follow(count, stride)

    def _warn_once(self, text: str) -> None:
        if text not in self._failures and len(self._failures) < 20:
            self._failures.add(text)
            with suppress(PytreeWarning):  # not even a filter that raises may stop the training
                warn(text)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        token = BAR_MAKER.set(None)
        try:
            yield
        except Exception as error:
            self._warn_once(
                f"The monitor failed, so records or metrics are missing from {self._journal.run}. "
                f"Training goes on. {type(error).__name__}: {error}"
            )
        finally:
            BAR_MAKER.reset(token)

    def _choice(self) -> Choice:
        """Made anew for each record, since layers and parameters may come and go."""
        named = {plain_name(name): x for name, x in self._model.named_parameters()}
        if flat := [name for name, x in named.items() if is_flat_shard(x)]:
            self._warn_once(
                f"The monitor leaves out {listing(flat, 3)}: the shards of FSDP 1 and ZeRO-3 do "
                "not say what they are part of. Those of fully_shard do."
            )
        usable = {
            k: x for k, x in named.items() if not is_flat_shard(x) and not is_uninitialized(x)
        }
        return Choice(self._selector, usable, layers_of(self._model) if self._activations else {})


class _Watch:
    """The hooks on one optimizer.

    Attributes:
        has_gradients: Whether a backward pass has run since its last step.
    """

    def __init__(self, monitor: Monitor, optimizer: Any, *, first: bool) -> None:
        self._monitor, self._optimizer, self._is_first = monitor, optimizer, first
        self.last_count: int | None = None
        self._stride, self.has_gradients = 1, False
        self._seen = Observation()
        self._choice: Choice | None = None
        self._layer_hooks, self._is_hooked = ExitStack(), False
        self._is_skipped = self._is_sound = False

    @property
    def count(self) -> int:
        if self.last_count is None:
            self.last_count = self._monitor._journal.start(self._optimizer)
        return self.last_count

    @property
    def _is_due(self) -> bool:
        every = self._monitor._every
        return (self.count + self._stride) // every > self.count // every

    @contextmanager
    def attached(self) -> Iterator[None]:
        optimizer = self._optimizer
        with ExitStack() as stack:
            stack.callback(optimizer.register_step_pre_hook(self._before).remove)
            stack.callback(optimizer.register_step_post_hook(self._after).remove)
            stack.callback(self._layer_hooks.close)
            stack.callback(_WATCHED.discard, optimizer)
            _WATCHED.add(optimizer)
            trained = [
                x for x in trained_by(optimizer) if x.requires_grad and not is_uninitialized(x)
            ]
            for x in trained[:1] + trained[1:][-1:]:
                stack.callback(x.register_post_accumulate_grad_hook(self._on_gradient).remove)
            self._watch_layers()  # the first step's number is not known yet
            yield

    def follow(self, count: int, stride: int) -> None:
        self.last_count, self._stride = count, stride
        if self._is_due != self._is_hooked:
            self._start_afresh()

    def _on_gradient(self, _: object) -> None:
        self.has_gradients = True

    def _watch_layers(self) -> None:
        if self._is_first and self._monitor._activations:
            layers = self._monitor._choice().of["activations"]
            self._layer_hooks.enter_context(hooked(layers, self._on_output))
            self._is_hooked = True

    def _start_afresh(self) -> None:
        self._layer_hooks.close()
        self._seen, self._choice, self._is_hooked = Observation(), None, False
        if self._is_due:
            self._watch_layers()

    def _on_output(self, name: str, module: Any, output: object) -> None:
        import torch

        if module.training or torch.is_grad_enabled():  # else it is an evaluation
            with self._monitor._guarded():
                self._seen.see_output(name, output)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._monitor._guarded():
            # A GradScaler calls a fused optimizer even for a step that it is to skip.
            self._is_skipped = bool(getattr(optimizer, "found_inf", None))
            if self._is_skipped or not self._is_due:
                return None
            self._is_sound, self._choice = False, self._monitor._choice()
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
                with self._monitor._guarded():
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

    def _after(self, *_: object) -> None:
        self.has_gradients = False
        with self._monitor._guarded():
            is_due = self._is_due and not self._is_skipped
            self.last_count = self.count + self._stride * (not self._is_skipped)
            try:
                if is_due:
                    self._record()
            finally:
                if is_due or self._is_hooked or self._is_due:
                    self._start_afresh()

    def _record(self) -> None:
        monitor, found = self._monitor, None
        with monitor._guarded():
            if self._is_sound:
                found = self._seen.finish(self._own("updates"), self._own("weights"))
        self._is_sound = False
        # Whatever has failed, each process must take part, or the others would wait for ever.
        if (
            sharded := next(filter(spans_processes, monitor._model.parameters()), None)
        ) is not None:
            found = shards.gathered(found, sharded)
        if found and self._is_hooked and shards.is_first_process() and not self._seen.activations:
            monitor._warn_once(
                "No activations were recorded: the selector takes no layer that ran, or the "
                "layers ran in a compiled graph, which the monitor leaves whole."
            )
        if found is not None:
            monitor._journal.write(self.count, found)


def monitor(
    model: object,
    optimizer: object,
    store: Store | str | os.PathLike[str],
    *,
    every: int = 50,
    where: Where = None,
    activations: bool = False,
    start: int | None = None,
) -> Monitor:
    """Record the statistics of a PyTorch model's training in a store, without changing a bit of it.

    A record has `weights/NAME`, `grads/NAME` and `updates/NAME` for each parameter. A failure of
    the monitor gives a warning, and never stops the training.

    Args:
        model: A module. It may be compiled, or sharded with `fully_shard`.
        optimizer: Its optimizer, or a list of them. Each one's steps are counted.
        store: A `pt.Store`, or its path.
        every: Record the steps that are multiples of this.
        where: A selector for names such as `h.0.attn.weight`, or for paths such as `grads/`.
        activations: Also record `activations/PATH`, the output of each layer.
        start: The number of steps taken so far. By default it is the store's last step.

    >>> import torch, pytree_nb as pt
    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with pt.monitor(model, optimizer, "runs/live", every=2) as monitor:
    ...     for _ in range(4):
    ...         optimizer.zero_grad()
    ...         (loss := model(torch.ones(2)).sum()).backward()
    ...         optimizer.step()
    ...         monitor.log(loss=loss)
    >>> [(row["step"], row["mean"]) for row in pt.history("runs/live", "grads/bias")]
    [(2, 1.0), (4, 1.0)]
    """
    given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    # Accelerate's and Lightning's optimizers are wrappers, without hooks of their own.
    optimizers = [_innermost(x) for x in given]
    if not optimizers or not all(map(is_optimizer, optimizers)):
        raise UsageError(
            "The model comes first, then its optimizer or a list of them, and then the store: "
            "monitor(model, optimizer, store)."
        )
    if not whole_number(every, "every"):
        raise UsageError("every must be 1 or more.")
    inner = unwrapped(model, "monitor")
    if {*map(id, inner.parameters())}.isdisjoint(id(x) for y in optimizers for x in trained_by(y)):
        raise UsageError("The optimizer trains none of this model's parameters.")
    run = (store if isinstance(store, Store) else Store(store))._run
    journal = Journal(run, None if start is None else whole_number(start, "start"))
    return Monitor(inner, optimizers, journal, every, where, activations)


def _innermost(optimizer: Any) -> Any:
    inner = getattr(optimizer, "optimizer", None)
    return _innermost(inner) if is_optimizer(inner) else optimizer
