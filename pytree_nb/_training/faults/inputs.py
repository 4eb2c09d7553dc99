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
    count, since = _LATER_STEPS if view.has_settled else STEPS, view.since()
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
        found = None
        for taken in range(1, _LATER_STEPS + 1):
            before, seen = seen, {}
            reads = [sample, local] if count - 1 <= taken <= count else [sample]
            yield
            if not seen or any(seen.get(read, x) != x for read, x in before.items()):
                view.reporter.withdraw(found)
                return
            if taken == count:
                text = f"the model got one batch for {count} steps{since}"
                found = view.reporter.report_whole("same_input", text, step)
