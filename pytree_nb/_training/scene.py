"""What the parts of one monitor share: its model, its options, and its way of failing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..core._arrays.torch_adapter import spans_processes
from ..core._libraries.torch_private import is_flat_shard
from ..core._runtime.progress import BAR_MAKER
from ..core._runtime.text import listing
from ..core._state.selector import Selector, Where
from ..core._state.torch_parameters import is_uninitialized
from ..core._warnings import PytreeWarning, warn
from .journal import Journal
from .observation import Choice
from .outputs import layers_of, plain_name
from .shards import is_first_process


class Scene:
    """Raises if the selector takes nothing.

    Attributes:
        has_gradients: Whether a backward pass has run since the last step of any optimizer.
        hooks: The optimizers keep them alive through this, even if nobody keeps the monitor.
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
        """Whether this process measures the activations, and the tensors that each has whole."""
        if is_first_process():
            return True
        return self.journal.is_writer is not False and self.sharded_parameter() is None

    def choice(self) -> Choice:
        """Made anew for each record, since layers and parameters may come and go."""
        named = {plain_name(name): x for name, x in self.model.named_parameters()}
        if flat := [name for name, x in named.items() if is_flat_shard(x)]:
            self.warn_once(
                f"The monitor leaves out {listing(flat, 3)}: the shards of FSDP 1 and ZeRO-3 do "
                "not say what they are part of. Those of fully_shard do."
            )
        usable = {
            k: x for k, x in named.items() if not is_flat_shard(x) and not is_uninitialized(x)
        }
        return Choice(self._selector, usable, layers_of(self.model) if self.activations else {})
