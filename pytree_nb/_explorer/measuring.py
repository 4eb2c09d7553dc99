"""Measuring a step of another tool's run, a moment at a time."""

from __future__ import annotations

import time
from collections.abc import Hashable

from ..core._analysis.stats import stats, unmeasured
from ..core._state.flat import Flat
from ..storage._runs.protocol import BaseRun
from ..storage._runs.refs import open_listed

MOMENT = 0.15
"""The seconds after which a request that can go on later gives its reply."""

_BATCH_BYTES, _BATCH_LEAVES = 32 << 20, 128


class Measuring:
    """An open step. Once it is done, `stats(flat)` reads no weights."""

    def __init__(self, run: BaseRun, step: int, saved: Hashable) -> None:
        self.key, self.flat = (step, saved), Flat.of(open_listed(run, step))
        self._left = unmeasured(self.flat.leaves)

    def advance(self, deadline: float) -> bool:
        """Whether it is done. If not, the next call goes on with it."""
        while left := self._left:
            batch = [left.pop()]
            while (
                left
                and sum(x.nbytes for x in (*batch, left[-1])) <= _BATCH_BYTES
                and len(batch) < _BATCH_LEAVES
            ):
                batch.append(left.pop())
            stats(batch)  # the step's cache keeps them
            if time.perf_counter() > deadline:
                break
        return not self._left
