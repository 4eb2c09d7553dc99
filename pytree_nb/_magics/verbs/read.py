"""The verbs that look at trees."""

from __future__ import annotations

import os

from ..._api import analysis, checkpoints, runs, transforms
from ..._display import show as views
from ..._display.messages import verdict
from ..._namespace.mistake import Mistake
from ..._widget import browse as browse_sources
from ...core._tree.branch import BranchSource
from ...core._url_secrets import without_secrets
from ...storage._sources import is_path, is_saved
from ..call import Call, say


def show(call: Call) -> object:
    (source,) = call.graded()
    if rules := call.rename():
        source = transforms.remap(source, rules)
    depth, forced = call.whole_number("--depth"), "--stats" in call.command
    return call.report(views.show(source, call.where(), depth, stats=forced or None))


def browse(call: Call) -> object:
    sources, names = call.sources(), call.command.words
    other_name = names[1] if len(names) > 1 else None
    grad, actions = "--grad" in call.command, False if "--no-actions" in call.command else None
    return call.report(
        browse_sources(*sources, name=names[0], other_name=other_name, grad=grad, actions=actions)
    )


def diff(call: Call) -> object:
    atol, rtol = (call.real_number(option) or 0 for option in ("--atol", "--rtol"))
    a, b = call.graded()
    return call.report(
        analysis.diff(a, b, where=call.where(), rename=call.rename(), atol=atol, rtol=rtol)
    )


def check(call: Call) -> object:
    (source,) = call.graded()
    return call.report(analysis.check(source, where=call.where()))


def log(call: Call) -> object:
    return call.report(runs.log_of(call.sources()))


def history(call: Call) -> object:
    return call.report(runs.history_of(call.sources(), call.where()))


def verify(call: Call) -> None:
    (source,) = call.sources()
    name = without_secrets(os.fspath(source)) if is_path(source) else call.command.words[0]
    if not is_saved(source) and not isinstance(source, BranchSource):
        raise Mistake(
            f"{name} is in memory, and verify tests a saved checkpoint. "
            f"To look for NaN and other trouble: %pytree check {name}"
        )
    say(verdict(checkpoints.verified(source), name))
