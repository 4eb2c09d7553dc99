"""What all the hooks of one monitor share."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from ..core._analysis.check import Fault
from ..core._arrays.torch_adapter import spans_processes
from ..core._libraries.torch_private import is_flat_shard, persistent_buffers
from ..core._runtime.progress import BAR_MAKER
from ..core._runtime.text import listing
from ..core._state.selector import Selector, Where
from ..core._state.torch_parameters import is_uninitialized, plain_name
from ..core._warnings import PytreeWarning, warn
from .journal import Journal
from .observation import ChosenTensors, Observation
from .outputs import layers_of, unwrapped
from .reporter import Reporter, TrainingError
from .samples import is_plain, local
from .shards import is_first_process

MONITORED = weakref.WeakSet[Any]()
"""The optimizers that have a monitor. Each leaves the others' parameters to them."""


class MonitorOptions(NamedTuple):
    """The options that `pt.monitor` and the trainers' callbacks share."""

    every: int
    where: Where
    activations: bool
    ignore: str | Iterable[str]
    on_finding: str


class MonitorContext:
    """What the hooks of one monitor share: its model, options, journal and error handling.

    Making one raises if the selector matches nothing.

    Attributes:
        has_gradients: Whether a backward pass has run since the last step of any optimizer.
        has_stepped: Whether any optimizer has taken a step on the model.
        given: The model within any wrappers that the user passed.
        hooks: Removes all hooks when closed. Through it the optimizers keep them alive,
            even if nobody keeps the monitor.
    """

    def __init__(self, given: Any, journal: Journal, options: MonitorOptions) -> None:
        self.model, self.given, self.journal = unwrapped(given, "monitor"), given, journal
        self.every, self.activations = options.every, options.activations
        self.has_gradients, self.has_stepped, self.hooks = False, False, ExitStack()
        self._selector, self._failures = Selector(options.where), set[str]()
        self._masks = {name for name, x in _float_buffers(self.model) if _is_mask(name, x)}
        self._selector.require_matches(self.choice().paths)
        layers = {"": self.model} | layers_of(self.model)
        names = [*map(plain_name, dict(self.model.named_parameters())), *layers, *self._buffers()]
        # A plain attribute may hold layers that are not registered.
        names += (f"{path}.{key}".lstrip(".") for path, x in layers.items() for key in vars(x))
        self.reporter = Reporter(options.ignore, options.on_finding, names)

    def tell(self) -> None:
        """Store the faults that are new, and then say or raise them."""
        new, withdrawn = self.reporter.new, self.reporter.withdrawn
        if not new and not withdrawn:
            return
        self.reporter.new, self.reporter.withdrawn = [], []
        with self.guarded():
            self.journal.add_faults(new, withdrawn)
        if new and self.reporter.raises:
            raise TrainingError(new[0])
        for fault in new if is_first_process() or self.journal.is_writer else ():
            is_part = re.fullmatch(r"[\w.*]*\w[\w.*]*", fault.path) and fault.kind == "no_gradient"
            advice = f'If that is intended, pass ignore="{fault.path if is_part else fault.kind}".'
            with suppress(PytreeWarning):
                warn(f"{fault._sentence()} {advice}", again=True)

    def note_gap(self, text: str, step: int) -> None:
        """Say what the monitor no longer sees, and store that, so `check` gives no all-clear."""
        with self.guarded():
            self.journal.add_faults([Fault("", "unchecked", text, step)], ())
        self.warn_once(text)

    def record_weights(self, step: int) -> None:
        """Record the model as it is, unless it is sharded, which would take every process."""
        chosen, found = self.choice().of, Observation(self.measures_replicas)
        if self.sharded_parameter() is None:
            self.journal.write(step, found.finish({}, chosen["weights"], chosen["buffers"]))

    def log(self, step: int, metrics: Mapping[str, object], *, is_taken: bool) -> None:
        with self.guarded():
            self.journal.note(step, metrics)
            if is_taken and not step % self.every:  # its record is written already
                self.journal.flush(step)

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
        layers = layers_of(self.model) if self.activations else {}
        return ChosenTensors(self._selector, usable, self._buffers(), layers)

    def _buffers(self) -> dict[str, Any]:
        """The buffers of floats that a checkpoint would have, apart from masks."""
        return {name: x for name, x in _float_buffers(self.model) if name not in self._masks}


def _float_buffers(model: Any) -> Iterator[tuple[str, Any]]:
    return ((plain_name(name), x) for name, x in persistent_buffers(model) if is_plain(x))


def _is_mask(name: str, buffer: Any) -> bool:
    """Whether a buffer holds Inf by design, judged before training."""
    return "running_" not in name and bool(local(buffer).isinf().any())
