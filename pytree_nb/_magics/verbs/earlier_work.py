"""Keeping a store's earlier work from a notebook that is run again, and saying how to get it back.

Run again, a notebook saves its untrained state as the latest step. A tag keeps the step that was
the latest until then from the retention of every writer.
"""

from __future__ import annotations

import itertools
import re
import time
import warnings
from collections.abc import Mapping, Sequence

from ..._api import checkpoints
from ...core._runtime.text import format_number, listing, plural, printable
from ...storage._runs.protocol import StepSummary
from ...storage._store import Store
from ..words import as_path

_WATCH_TAG = re.compile(r"before-watch-([0-9]{1,9})")
_RESTART_TAG = "before-restart"
_MOST_OFFERS = 5


def _summaries(store: Store) -> list[StepSummary]:
    store.wait()
    return store._run.summaries()


def _watch_numbers(step: StepSummary) -> list[int]:
    return [int(found[1]) for found in map(_WATCH_TAG.fullmatch, step.tags) if found]


def keep_from_watch(store: Store, path: str, offer: Offer) -> list[str]:
    """Tag the latest step as a watch begins, and give the lines that tell of it.

    Each watch adds a tag, since after a second restart the latest step is the untrained one.
    """
    if not (steps := _summaries(store)):
        return []
    if not _watch_numbers(latest := steps[-1]):
        number = max((n for step in steps for n in _watch_numbers(step)), default=0) + 1
        store.tag(latest.step, tag := f"before-watch-{number}")
        latest.tags.append(tag)
    ends = [step for step in reversed(steps) if _watch_numbers(step)]
    which = "the last one" if len(ends) == 1 else "the last step before this or an earlier watch"
    lines = [
        f"{path} has {plural(len(steps), 'step')} from before, which this watch never deletes. "
        f"To get back {which}:",
        *(line for step in ends[:_MOST_OFFERS] for line in offer.lines(store, path, step)),
    ]
    if len(ends) > _MOST_OFFERS:
        lines += ["For the older ones:", f"  %pytree log {as_path(path)}"]
    return lines


class Restart:
    """The loading of the extension, which parts this kernel's steps from those of earlier ones."""

    def __init__(self) -> None:
        self._time = time.time()
        self._told: set[str] = set()

    def keep_from_save(self, store: Store, path: str, offer: Offer) -> list[str]:
        """Before a save that prunes, tag an earlier kernel's last step, and tell of it once.

        The tag moves, or a notebook that saves once in each run would never prune anything.
        """
        if store.directory in self._told:
            return []
        lines = []
        if older := [x for x in _summaries(store) if x.time and x.time < self._time]:
            # A tag of the user's is not enough, since this very save may move it.
            if _RESTART_TAG not in (last := older[-1]).tags:
                store.tag(last.step, _RESTART_TAG)
                last.tags.append(_RESTART_TAG)
            lines = [
                f"Step {last.step} is the last from before the extension was loaded. "
                f"The tag {_RESTART_TAG} keeps it until the next restart. To get it back:",
                *offer.lines(store, path, last),
            ]
        self._told.add(store.directory)
        return lines


class Offer:
    """Writes the lines that load a step into `names`, which are saved together as `tree`."""

    def __init__(self, names: Sequence[str], tree: object, variables: Mapping[str, object]) -> None:
        self._names, self._tree, self._variables = names, tree, variables

    def lines(self, store: Store, path: str, step: StepSummary) -> list[str]:
        source = as_path(f"{path.rstrip('/')}@{step.step}")
        start, remark = f"  %pytree restore {source}", _remark(step)
        numbered = (f"earlier{n}" for n in itertools.chain([""], itertools.count(2)))
        spare = next(name for name in numbered if name not in self._variables)
        if not self._fits(store, step.step):
            return [f"{start} -o {spare}  # {remark}; it does not fit the variables as they are"]
        names = self._names
        plain = [x for x in names if not hasattr(self._variables[x], "load_state_dict")]
        if len(names) == 1:
            return [f"{start} --like {names[0]}{f' -o {names[0]}' * bool(plain)}  # {remark}"]
        start += " --like {" + ", ".join(f'"{name}": {name}' for name in names) + "}"
        if not plain:
            return [f"{start}  # {remark}"]
        parts = ", ".join(f'{spare}["{name}"]' for name in plain)
        return [f"{start} -o {spare}  # {remark}", f"  {', '.join(plain)} = {parts}"]

    def _fits(self, store: Store, step: int) -> bool:
        if not all(name in self._variables for name in self._names):
            return False
        try:
            with warnings.catch_warnings(action="ignore"):
                return not checkpoints.plan(store.open(step), self._tree)._refused
        except Exception:  # a damaged step, say: the line that is offered will tell
            return False


def _remark(step: StepSummary) -> str:
    when = time.strftime("saved %Y-%m-%d %H:%M:%S", time.localtime(step.time)) if step.time else ""
    metrics = [f"{name}={format_number(value)}" for name, value in step.metrics.items()]
    return printable(", ".join(filter(None, [listing(step.tags, 3), when, listing(metrics, 3)])))
