"""What the checks can see of a model and one of its optimizers."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from ...core._analysis.check import Fault
from ...core._libraries.torch_private import compiled_frames, is_flat_shard, is_transforming
from ...core._state.torch_parameters import plain_name, trained_by
from ..context import MonitorContext
from ..outputs import See, hooked

STEPS = 4
"""The steps for which a check follows what it suspects, before it reports."""

Check = Generator[None, None, None]


def instances(cls: type) -> list[Any]:
    """Every live object of a class. Libraries keep no list of their optimizers or scalers."""
    return [x for x in gc.get_objects() if issubclass(type(x), cls)]


class Rate:
    """The course of one group's learning rate.

    Attributes:
        value: The latest, if it is known.
        is_full: Whether warm-up is over, and decay has not yet halved it.
        zeros: The number of steps in a row for which it has been zero.
    """

    def __init__(self) -> None:
        self.value: float | None = None
        self.is_full = self.was_full = self._has_risen = self._has_peaked = False
        self.zeros, self.highest = 0, 0.0

    def see(self, group: Mapping[str, Any]) -> None:
        before, now = self.value, number(group.get("lr"))
        self.value, self.was_full = now, self.was_full or self.is_full
        self.zeros = self.zeros + 1 if now == 0 else 0
        if not now:
            self.is_full = False
            return
        is_rising = before is not None and now > before
        self._has_peaked |= self._has_risen and before is not None and now < before
        self._has_risen, self.highest = self._has_risen or is_rising, max(self.highest, now)
        planned = 0 if self._has_peaked else number(group.get("initial_lr")) or 0
        self.is_full = not is_rising and 2 * now >= max(self.highest, planned)


def number(value: Any) -> float | None:
    """A number, or None if there is none or reading it would wait for a device."""
    return float(value) if value is not None and getattr(value, "is_cpu", True) else None


class View:
    """A model and one optimizer, in the middle of a step.

    Attributes:
        given: The model within any wrappers that the user passed.
        step: The number of the step that is being taken.
        is_survey: Whether checks start in this step. `named` and `layers` are from the last one.
        has_settled: Whether the monitor's first step is past.
        has_trainer_batches: Whether a trainer passes each batch to `on_batch`, where that is set.
        held: The ids of the optimizer's parameters, each with the learning rate of its group.
    """

    def __init__(self, context: MonitorContext, optimizer: Any) -> None:
        self._context, self.optimizer = context, optimizer
        self.model, self.given, self.reporter = context.model, context.given, context.reporter
        self.step, self.is_survey, self.has_settled = 0, False, False
        self.has_trainer_batches = False
        self.previous_survey: int | None = None
        self._surveyed: int | None = None
        self.on_batch: Callable[[object], None] | None = None
        self.named: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}
        self.held: dict[int, Rate] = {}
        self.rates: list[Rate] = []
        self._frames = compiled_frames()
        self._optimizers = weakref.WeakSet[Any]()

    def see_rates(self) -> None:
        groups = self.optimizer.param_groups
        self.rates += (Rate() for _ in range(len(groups) - len(self.rates)))
        for rate, group in zip(self.rates, groups, strict=False):
            rate.see(group)

    def survey(self) -> None:
        self.previous_survey, self._surveyed = self._surveyed, self.step
        found = self.model.named_parameters()
        self.named = {plain_name(k): x for k, x in found if not is_flat_shard(x)}
        self.layers = {plain_name(k): x for k, x in self.model.named_modules()}
        groups = zip(self.rates, self.optimizer.param_groups, strict=False)
        self.held = {id(x): rate for rate, group in groups for x in group["params"]}

    def next_survey(self) -> Check:
        yield
        while not self.is_survey:
            yield

    def trained(self) -> dict[str, Any]:
        """The optimizer's parameters that require a gradient."""
        return {k: x for k, x in self.named.items() if x.requires_grad and id(x) in self.held}

    def in_no_other_optimizer(self, named: Mapping[str, Iterable[Any]]) -> list[str]:
        """The names whose parameters no other optimizer holds, whether it has a monitor or not."""

        def left() -> list[str]:
            others = (x for x in self._optimizers if "param_groups" in vars(x))  # not wrappers
            taken = {id(x) for other in others for x in trained_by(other)} - self.held.keys()
            return [name for name, own in named.items() if taken.isdisjoint(map(id, own))]

        if left():
            self._optimizers.update(instances(sys.modules["torch"].optim.Optimizer))
        return left()

    @property
    def is_compiled(self) -> bool:
        """Whether anything was compiled since the start. New hooks might have it compiled again."""
        return compiled_frames() != self._frames

    def safely(self, hook: Callable[..., None]) -> Callable[..., None]:
        """A hook that cannot stop the training."""

        def safe(*arguments: object) -> None:
            with self._context.guarded():
                if not is_transforming():
                    hook(*arguments)

        return safe

    def hooked(self, names: Iterable[str], see: See) -> AbstractContextManager[None]:
        """Call `see` with these layers' outputs, where that changes nothing."""
        script = sys.modules["torch"].jit.ScriptModule
        layers = {} if self.is_compiled else {name: self.layers[name] for name in names}
        usable = {name: x for name, x in layers.items() if not isinstance(x, script)}
        return hooked(usable, self.safely(see))

    def since(self) -> str:
        """For a fault that this survey finds: when it may have begun, unless that is known."""
        is_known = self.previous_survey in (None, self.step - 1)
        return "" if is_known else f" (the look before was at step {self.previous_survey:,})"

    def report(self, kind: str, seen: str, step: int, names: Collection[str]) -> Fault | None:
        """Report a fault of some parameters."""
        return self.reporter.report(kind, seen, step, names, self.named)

    def report_layers(self, kind: str, seen: str, step: int, names: Collection[str]) -> None:
        innermost = (k for k, x in self.layers.items() if next(x.children(), None) is None)
        self.reporter.report(kind, seen, step, names, innermost)

    def note_training(self) -> None:
        """Let the records say that the model has trained in training mode."""
        if (inspection := self._context.journal.inspection) is not None:
            self._context.journal.inspection = inspection._replace(was_training=True)

    def had_trained(self) -> bool:
        return self._context.journal.had_trained()


def layer_of(name: str) -> str:
    """The name of the layer that has this parameter or layer. That of the model is empty."""
    return name.rpartition(".")[0]


def nn() -> Any:
    return sys.modules["torch"].nn
