"""The check that the model gets new batches."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...core._state.flat import Flat
from ..outputs import hooked
from ..samples import digest, is_dense, local, sample
from .view import STEPS, Check, View

_LATER_STEPS = 20
"""The steps for which a batch must repeat later in a run. Some methods reuse each a few times."""


def _fingerprint(batch: object, read: Callable[[Any], Any]) -> object:
    """A value that is equal for equal batches. One with an unknown object equals no other."""
    leaves = Flat.of(batch).leaves
    tensors = [*filter(is_dense, leaves)]
    plain = [x for x in leaves if isinstance(x, bool | int | float | str)]
    if not tensors or len(tensors) + len(plain) < len(leaves):
        return object()
    return (*plain, *(digest(read(x)) for x in tensors))


def same_input(view: View) -> Check:
    """Compares samples of the batches, and whole batches only after those have been equal."""
    if not view.reporter.wants("same_input"):
        return
    count = _LATER_STEPS if view.has_settled else STEPS
    if view.has_settled:
        yield  # the model should have no hook at a round step, at which programs export it
    step, reads = view.step + 1, [sample]
    seen: dict[object, set[object]] = {}

    def see(batch: object) -> None:
        for read in reads:
            seen.setdefault(read, set()).add(_fingerprint(batch, read))

    def see_call(name: str, layer: Any, output: object, inputs: object) -> None:
        if sys.modules["torch"].is_grad_enabled():
            see(inputs)

    with ExitStack() as stack:
        if view.has_trainer_batches:
            view.on_batch = view.safely(see)
            stack.callback(setattr, view, "on_batch", None)
        elif type(view.given).__name__ == "OptimizedModule":  # its hooks run outside the graph
            stack.enter_context(hooked({"": view.given}, view.safely(see_call)))
        else:
            stack.enter_context(view.hooked([""], see_call))
        for left in reversed(range(count)):
            before, seen = seen, {}
            if left == 1:
                reads.append(local)
            yield
            if not seen or any(seen[read] != x for read, x in before.items()):
                return
    view.reporter.report_whole("same_input", f"the model got one batch for {count} steps", step)
