"""`check` and `diff` for a checkpoint that holds different values for each process."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ...core._analysis.check import Findings, check
from ...core._analysis.diff import Diff
from ...core._state.flat import Flat
from ...core._state.selector import Selector, SelectorError, Where
from .checkpoint import contents_of
from .process_trees import ProcessTrees


def _processes(source: object) -> ProcessTrees | None:
    return contents.processes if (contents := contents_of(source)) else None


def process_trees(source: object) -> list[Flat]:
    """The tree of each process, or an empty list if all processes saved the same values."""
    trees = _processes(source)
    return [Flat(trees.decode(rank, False)) for rank in range(trees.count)] if trees else []


def _differing(where: Where, *sources: object) -> Where:
    """A selector for those selected leaves in which the processes differ."""
    paths = [path for x in sources if (trees := _processes(x)) for path in trees.paths]
    starts, selector = tuple(f"{own}/" if own else "" for own in paths), Selector(where)
    return lambda path, leaf: f"{path}/".startswith(starts) and selector.takes(path, leaf)


def check_each(source: object, where: Where, *, alone: bool = True) -> Findings:
    """`check`, plus the findings that only the values of another process have."""
    findings = check(source, where, alone=alone)
    for rank, tree in enumerate(process_trees(source)):
        known = {(x.path, x.kind) for x in findings}
        findings += (
            replace(x, message=f"{x.message}, in process {rank}")
            for x in check(tree, _differing(where, source), alone=False)
            if (x.path, x.kind) not in known
        )
    return findings


def diff_each(
    a: object, b: object, where: Where, compare: Callable[[object, object, Where], Diff]
) -> Diff:
    """The diff of two sources by `compare`, including the values of each rank."""
    found, olds, news = compare(a, b, where), process_trees(a), process_trees(b)
    if contents_of(a) and contents_of(b):
        # A checkpoint in which no process had values of its own is the same for all of them.
        olds, news = olds or [Flat.of(a) for _ in news], news or [Flat.of(b) for _ in olds]
    if len(olds) != len(news):
        note = "The processes of a save had values of their own. Those of one were compared."
        found._notes = [*found._notes, note]
        return found
    for rank, (old, new) in enumerate(zip(olds, news, strict=True)):
        with suppress(SelectorError):  # none of those leaves is selected
            found._include(compare(old, new, _differing(where, a, b)), f"process {rank}")
    return found
