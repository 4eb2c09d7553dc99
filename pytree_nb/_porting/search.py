"""The search: run the target, fill each layer as it comes, and go back where that leads nowhere.

A layer's own output shows most wrong weights. But query, key and value each pass in place of the
others, and so does any order of a layer's outputs. Such a choice is wrong when a later layer gets
an input that the reference never had. Then other choices are tried, the fewest changes first.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..core._analysis.repeated_layers import role_of
from .attempt import Attempt, Change, Filling
from .layouts import PLAIN
from .runner import Weights
from .step import Setting, Step
from .target_layers import TargetLayers, have_heads

_CONFIRMED_COST = 4
"""How much less likely a choice is to be wrong once a later layer has agreed."""


@dataclass(order=True)
class _Branch:
    """A change after some steps. Its cost is the product of the ranks of all its changes."""

    cost: float
    steps: list[Step] = field(compare=False)
    change: Change = field(compare=False)


class Search:
    """Finds a port for each slot of the target that runs.

    Attributes:
        gave_up: Whether it ended at its limit of tries, with choices left.
    """

    def __init__(self, setting: Setting, layers: TargetLayers, tries: int) -> None:
        self._setting, self._layers, self._tries, self.gave_up = setting, layers, tries, False
        self._borrowed: Weights = {}

    def run(self) -> Attempt:
        """The attempt that agrees, or else the one that came furthest."""
        best, tried = self._settled(self._attempt([]) or Attempt([])), 0
        queue = [] if best.agrees else sorted(self._branches(best))
        while queue and not best.agrees and tried < self._tries:
            branch, tried = heapq.heappop(queue), tried + 1
            if (found := self._attempt(branch.steps, branch.change)) is None:
                continue
            if found.agrees or found.score > best.score:
                best, tried = self._settled(found), 0
                queue = [] if best.agrees else sorted(self._branches(best))
                continue
            rank = branch.change.rank + 1
            cost, change = branch.cost * (rank + 1) / rank, branch.change._replace(rank=rank)
            heapq.heappush(queue, replace(branch, cost=cost, change=change))
            for deeper in self._branches(found, branch) if found.score == best.score else ():
                heapq.heappush(queue, deeper)
        self.gave_up = bool(queue) and not best.agrees
        return best

    def _attempt(self, steps: Sequence[Step], change: Change | None = None) -> Attempt | None:
        return Filling(self._setting, self._layers, steps, change).run(self._borrowed)

    def _settled(self, attempt: Attempt) -> Attempt:
        """Go on with the weights in the model itself, where a tied head may borrow them."""
        count = -1
        while not attempt.agrees and len(attempt.steps) > count:
            count, self._borrowed = len(attempt.steps), attempt.weights
            attempt = self._attempt(attempt.steps) or attempt
        return attempt

    def _branches(self, attempt: Attempt, parent: _Branch | None = None) -> Iterator[_Branch]:
        """The next option of each step that is open or had rivals.

        After a `parent`, only later open steps change.
        """
        steps, roles = attempt.steps, set[str]()
        unsure = self._layers.open_steps(steps)
        # One order of heads serves a query and its key, so a second one is not tried beside it.
        is_turned = parent is not None and steps[len(parent.steps)].option.form != PLAIN
        widely = have_heads(unsure, attempt.stuck_size) and not is_turned
        for n, step in enumerate(steps):
            # The later layers of a role follow the first, so they are seldom wrong by themselves.
            age = len(steps) - n if (role := role_of(step.trials.name)) in roles else 1
            roles.add(role)
            is_open, rank = step in unsure, step.rank + 1
            if (is_open and n > len(parent.steps)) if parent else (is_open or step.had_rivals):
                cost = (parent.cost if parent else 1) * (1 if is_open else _CONFIRMED_COST * age)
                yield _Branch(
                    cost * (rank + 1), steps[:n], Change(step.trials, rank, is_open and widely)
                )
