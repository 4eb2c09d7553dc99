"""Saying how to get a store's earlier work back, once a save has begun a new attempt."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Mapping, Sequence

from ..._api import checkpoints
from ...core._runtime.text import format_number, listing, plural, printable
from ...storage._runs.protocol import BaseRun, StepSummary
from ...storage._runs.refs import open_step
from ...storage._save.receipt import Receipt
from ...storage._source.source import Source
from ..words import as_path

_MOST_OFFERS = 5


def earlier_work(store: Source, receipt: Receipt, offer: Offer) -> list[str]:
    """If a save began a new attempt, the lines that load the last step of each earlier one."""
    if receipt.earlier is None or (run := store.location.run) is None:
        return []
    path, steps = receipt.destination, run.summaries()
    steps = [x for x in steps if x.step <= receipt.earlier and not x.error]
    finite_last = sorted(steps, key=lambda x: not x.nonfinite)
    ends = sorted({x.attempt: x for x in finite_last}.values(), key=lambda x: -x.step)
    if not ends:
        return []
    which = "the last one" if len(ends) == 1 else "the last of each attempt"
    if any(x.nonfinite for x in steps):
        which += " without NaN or Inf"
    lines = [
        f"This begins a new attempt, which never deletes the {plural(len(steps), 'step')} that "
        f"{path} had. To get back {which}:",
        *(line for step in ends[:_MOST_OFFERS] for line in offer.lines(run, path, step)),
    ]
    if len(ends) > _MOST_OFFERS:
        lines += ["For the older ones:", f"  %pytree log {as_path(path)}"]
    return lines


class Offer:
    """Writes the lines that load a step into `names`, which are saved together as `tree`."""

    def __init__(self, names: Sequence[str], tree: object, variables: Mapping[str, object]) -> None:
        self._names, self._tree, self._variables = names, tree, variables

    def lines(self, run: BaseRun, path: str, step: StepSummary) -> list[str]:
        source = as_path(f"{path.rstrip('/')}@{step.step}")
        start, remark = f"  %pytree restore {source}", _remark(step)
        numbered = (f"earlier{n}" for n in itertools.chain([""], itertools.count(2)))
        spare = next(name for name in numbered if name not in self._variables)
        if not self._fits(run, step.step):
            return [f"{start} -o {spare}  # {remark}; it does not fit the variables as they are"]
        names = self._names
        plain = [x for x in names if not hasattr(self._variables[x], "load_state_dict")]
        if len(names) == 1:
            binding = f" -o {names[0]}" if plain else ""
            return [f"{start} --like {names[0]}{binding}  # {remark}"]
        start += " --like {" + ", ".join(f'"{name}": {name}' for name in names) + "}"
        if not plain:
            return [f"{start}  # {remark}"]
        parts = ", ".join(f'{spare}["{name}"]' for name in plain)
        return [f"{start} -o {spare}  # {remark}", f"  {', '.join(plain)} = {parts}"]

    def _fits(self, run: BaseRun, step: int) -> bool:
        if not all(name in self._variables for name in self._names):
            return False
        try:
            with warnings.catch_warnings(action="ignore"):
                return not checkpoints.plan(open_step(run, step), self._tree)._refused
        except Exception:  # a damaged step, say: the line that is offered will tell
            return False


def _remark(step: StepSummary) -> str:
    when = time.strftime("saved %Y-%m-%d %H:%M:%S", time.localtime(step.time)) if step.time else ""
    metrics = [f"{name}={format_number(value)}" for name, value in step.metrics.items()]
    return printable(", ".join(filter(None, [listing(step.tags, 3), when, listing(metrics, 3)])))
