"""Recording a PyTorch model's weights, gradients and updates while it trains."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from ..core._analysis.check import Findings
from ..core._state.selector import Where
from ..core._state.torch_parameters import is_optimizer, trained_by
from ..storage._errors import UsageError
from ..storage._native.inspection import Inspection
from ..storage._runs.arguments import whole_number
from ..storage._store import Store
from .context import MonitorContext, MonitorOptions
from .hooks import OptimizerHooks
from .journal import Journal
from .outputs import unwrapped


class Monitor:
    """Records a model as its optimizers step, until it is closed. `pt.monitor` makes one."""

    __module__ = "pytree_nb"

    def __init__(self, context: MonitorContext, optimizers: Sequence[Any]) -> None:
        self._context = context
        context.journal.inspection = Inspection(ignored=sorted(context.reporter.ignored_kinds))
        self._optimizer_hooks = [
            OptimizerHooks(context, x, first=not i) for i, x in enumerate(optimizers)
        ]
        for hooks in self._optimizer_hooks:
            self._context.hooks.enter_context(hooks.attached())
            context.journal.followers.append(functools.partial(hooks.follow, all_hooks=()))

    @property
    def step(self) -> int:
        """The number of the last step that the optimizer has taken, or the first of several."""
        return self._optimizer_hooks[0].count

    @property
    def findings(self) -> Findings:
        """The faults that it has found so far."""
        return Findings(self._context.reporter.found, f"the training up to step {self.step:,}")

    def log(self, **metrics: object) -> None:
        """Keep numbers, such as the loss, with the step of the latest backward pass.

        Call it at any step. They are written with the next record, or on closing.
        """
        with self._context.guarded():
            is_ahead = self._context.has_gradients
            self._context.log(
                self.step + 1 if is_ahead else self.step, metrics, is_taken=not is_ahead
            )

    def close(self) -> None:
        """Remove the hooks, and write the metrics that are left."""
        self._close(is_complete=True)

    def _close(self, *, is_complete: bool) -> None:
        context = self._context
        context.hooks.close()
        with context.guarded():
            context.journal.close(self._optimizer_hooks[0].last_count)
            for hooks in self._optimizer_hooks if is_complete else ():
                hooks.inspector.check_last()
            # The browser and reports need a step to open, in order to show a fault.
            if context.reporter.found and not context.journal.has_statistics:
                context.record_weights(max(self.step, 1))
        context.tell()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._close(is_complete=error is None)

    def __repr__(self) -> str:
        return f"<Monitor into {self._context.journal.run}, every {self._context.every:,} steps>"

    def _follow(self, count: int) -> None:
        """Adopt the count of a trainer, which counts the steps of all optimizers together."""
        with self._context.guarded():
            for hooks in self._optimizer_hooks:
                hooks.follow(count, self._optimizer_hooks)


def monitor(
    model: object,
    optimizer: object,
    store: Store | str | os.PathLike[str],
    *,
    every: int = 50,
    where: Where = None,
    activations: bool = False,
    start: int | None = None,
    ignore: str | Iterable[str] = (),
    on_finding: Literal["warn", "raise"] = "warn",
) -> Monitor:
    """Record the statistics of a PyTorch model's training in a store, without changing a bit of it.

    A record has `weights/NAME`, `grads/NAME` and `updates/NAME` for each parameter, and
    `buffers/NAME`. The monitor also names the faults that raise nothing, such as a layer that is in
    no optimizer. A failure of the monitor gives a warning, and never stops the training.

    Args:
        model: A module. It may be compiled, or sharded with `fully_shard`.
        optimizer: Its optimizer, or a list of them. Each one's steps are counted.
        store: A `pt.Store`, or its path.
        every: Record the steps that are multiples of this.
        where: A selector for names such as `h.0.attn.weight`, or for paths such as `grads/`.
        activations: Also record `activations/PATH`, the output of each layer.
        start: The number of steps taken so far. By default, that of the step which was
            restored into the model, or else the highest in the store.
        ignore: Kinds of fault, or selectors for parts of the model, that are to give no finding.
        on_finding: With "raise", a fault raises `pt.TrainingError` in place of a warning.

    >>> import torch, pytree_nb as pt
    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with pt.monitor(model, optimizer, "runs/live", every=2) as monitor:
    ...     for _ in range(4):
    ...         optimizer.zero_grad()
    ...         (loss := model(torch.randn(2)).sum()).backward()
    ...         optimizer.step()
    ...         monitor.log(loss=loss)
    >>> [(row["step"], row["mean"]) for row in pt.history("runs/live", "grads/bias")]
    [(2, 1.0), (4, 1.0)]
    """
    options = MonitorOptions(every, where, activations, ignore, on_finding)
    optimizers = optimizers_in(optimizer)
    if not optimizers or not all(map(is_optimizer, optimizers)):
        raise UsageError(
            "The model comes first, then its optimizer or a list of them, and then the store: "
            "monitor(model, optimizer, store)."
        )
    if not can_follow(optimizers, model):
        raise UsageError(
            "The optimizer trains none of this model's parameters. Was the model made again, or "
            "copied, after its optimizer?"
        )
    return Monitor(context_for(model, store, options, start), optimizers)


def optimizers_in(given: object) -> list[Any]:
    """Accelerate's and Lightning's optimizers are wrappers, without hooks of their own."""
    return [*map(innermost, given if isinstance(given, list | tuple) else [given])]


def can_follow(optimizers: Sequence[Any], model: object) -> bool:
    """Whether these are PyTorch's optimizers, and hold some of the model's own parameters."""
    own = {*map(id, unwrapped(model, "monitor").parameters())}
    return all(map(is_optimizer, optimizers)) and any(
        id(x) in own for optimizer in optimizers for x in trained_by(optimizer)
    )


def context_for(
    model: object, store: Store | str | os.PathLike[str], options: MonitorOptions, start: int | None
) -> MonitorContext:
    if not whole_number(options.every, "every"):
        raise UsageError("every must be 1 or more.")
    run = (store if isinstance(store, Store) else Store(store))._run
    start = None if start is None else whole_number(start, "start")
    return MonitorContext(model, Journal(run, unwrapped(model, "monitor"), start), options)


def innermost(optimizer: Any) -> Any:
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if is_optimizer(inner) else optimizer
