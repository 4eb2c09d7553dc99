"""Checking the rules of an attempt that agrees, so that nothing about them is left to chance."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .._api.checkpoints import restore
from ..core._analysis.repeated_layers import folded
from ..core._rules.rules import Rules
from .attempt import Attempt
from .effects import without_effect
from .failure import mismatch
from .rule_text import Writer
from .runner import Runner, Slot
from .step import Setting
from .trace import other_shapes, paired_outputs

_RICHER = "Give a richer example: several different tokens, or random values, and no padding."


def checked_rules(setting: Setting, attempt: Attempt) -> Rules:
    reference, target = setting.reference.runner, setting.target
    _require_ported(setting, attempt)
    rules = Rules((writer := Writer(reference, target)).text(attempt.ports, whole=True))
    if writer.unwritten:
        names = folded(sorted(writer.unwritten), target.own)
        why = (
            f"The models agree, but no rule can say how {names} is filled. It takes only a part of "
            "a leaf, or its stacked layers differ in layout."
        )
        raise mismatch(why, setting, attempt)

    # From here on, only the text of the rules counts.
    ported = (slot.path for slot, x in attempt.ports.items() if x.sources)
    target.load({Slot(path): np.full_like(target.own[path], np.nan) for path in ported})
    target.adopt(restore(reference.model, like=target.model, rename=rules, cast=True))
    outputs = [*paired_outputs(found := target.run(), setting.reference.outputs)]
    if not (error := max(x.error for x in outputs)) <= setting.rtol:
        why = f"With the rules as they are written, the outputs differ by {error:.1e}."
        raise mismatch(why, setting, Attempt([]))

    if idle := without_effect(setting, attempt, [x.theirs for x in outputs]):
        names = folded(sorted(idle), reference.own)
        why = (
            f"The outputs agree, but they hardly depend on {names} in the reference, so wrong "
            f"rules would pass too. {_RICHER}"
        )
        sure = [x for x in attempt.steps if idle.isdisjoint(y.path for y in x.option.sources)]
        raise mismatch(why, setting, Attempt(sure))
    remarks = [
        f"Checked by running both models. Their outputs agree within {setting.rtol:.0e}: "
        f"the error is {error:.1e}.",
        *other_shapes(found, setting.reference.outputs),
    ]
    if any(rule.keeps for rule in rules._rules):
        remarks += [
            "Where nothing is on the left, a template keeps its own values, so it needs some."
        ]
    rules._remarks = remarks
    return rules


def _other_paths(runner: Runner, slots: Iterable[Slot]) -> list[str]:
    """The paths of the weights that are none of these, and are tied to none."""
    found = {runner.ties[x.path] for x in slots}
    return [path for path in runner.own if runner.ties[path] not in found]


def _require_ported(setting: Setting, attempt: Attempt) -> None:
    reference, target = setting.reference.runner, setting.target
    if unreached := _other_paths(target, attempt.ports):
        why = (
            f"The example does not reach {folded(unreached, target.own)} in the target. {_RICHER} "
            "If that part is never used, build the target without it."
        )
        raise mismatch(why, setting, attempt)
    # If the target was ported before, its own values may pass where no layout does.
    dropped = _other_paths(reference, (slot for x in attempt.steps for slot in x.option.sources))
    sizes = {reference.own[path].size for path in dropped}
    kept = (slot.path for x in attempt.steps if not x.option.calls for slot in x.option.ports)
    if unported := [path for path in kept if target.own[path].size in sizes]:
        why = f"No known layout gives {folded(unported, target.own)} from the reference's weights."
        raise mismatch(why, setting, attempt)
