"""Saying why no rules were found."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ..core._rules.rules import Rules
from ..core._runtime.text import format_shape, listing, plural, printable
from ..storage._errors import MismatchError
from .attempt import Attempt
from .comparison import Comparison, Parting
from .rule_text import Writer
from .runner import Slot
from .step import Setting, Step
from .target_layers import TargetLayers, have_heads
from .trace import Trace

_NEAR = 0.01
"""No wrong layout of a matrix gives an output as close as this."""
_OTHER = "the target computes something else there"
_UNSURE = "It is not certain why. Either {} a layout that is not known here, such as {}, or {}."


def mismatch(why: str, setting: Setting, sure: Attempt, layer: str | None = None) -> MismatchError:
    """The error, with the rules for the steps that are sure."""
    rules = Rules(Writer(setting.reference.runner, setting.target).text(sure.ports, whole=False))
    found = f"\nThe error's .rules has the {plural(len(rules), 'rule')} found so far."
    error = MismatchError(printable(why) + (found if rules else ""))
    error.rules, error.layer = rules, layer
    return error


class Explanation(NamedTuple):
    why: str
    sure: Attempt
    layer: str | None


def explained(setting: Setting, layers: TargetLayers, attempt: Attempt) -> Explanation:
    """Why an attempt failed, found by comparing the two models with its weights."""
    setting.target.load(attempt.weights)
    ours = Trace(setting.target)
    parting = Comparison(setting.reference, ours, setting.rtol).parting
    end = ours.calls.index(parting.row.call) if parting else len(ours.calls)
    done = {None, *(x.place for x in ours.calls[:end])}
    steps = [*itertools.takewhile(lambda x: x.trials.place in done, attempt.steps)]
    inside = attempt.steps[len(steps) :][:1] if parting and parting.is_inside else []
    inside = [x for x in inside if x.trials.place == ours.calls[end].place]
    unsure = layers.open_steps(steps)
    for step in inside or [x for x in unsure if x.trials.place and not x.is_verified]:
        if lacking := [slot for slot, x in step.option.ports.items() if not x.sources]:
            shapes = [f"{_name(x)} {format_shape(setting.target.weight(x).shape)}" for x in lacking]
            why = f"The reference has no weights that fit {listing(shapes)}."
            if _has_unused(setting, attempt, lacking[0]):
                why = (
                    f"No layer of the reference gives what {step.trials.name} makes of its input. "
                    "The layers may be in another order, as with a norm before or after a block."
                )
            if advice := _bare_matrices(setting, [step]):
                why = f"No weights were found for {step.trials.name}.{advice}"
            sure = Attempt(attempt.steps[: attempt.steps.index(step)])
            return Explanation(why, sure, step.trials.name)
    if parting is None:
        why = f"The reference gives {setting.reference.shapes}, and the target {ours.shapes}."
        return Explanation(why, Attempt([x for x in steps if x not in unsure]), None)
    call = parting.row.call
    given = call.input if call.input and call.is_basic else parting.row.values
    if not have_heads(unsure, given.size):
        unsure = [x for x in unsure if x.had_rivals or not x.is_verified]
    why = _within(parting, inside) if parting.is_inside else _between(parting, unsure, setting.rtol)
    where = f"The models part {parting}."
    why += _bare_matrices(setting, [*inside, *unsure])
    return Explanation(f"{where} {why}", Attempt([x for x in steps if x not in unsure]), call.key)


def _has_unused(setting: Setting, attempt: Attempt, slot: Slot) -> bool:
    """Whether the reference has a weight left that has the size of this one."""
    used = {x for step in attempt.steps for x in step.option.sources}
    spare = (x for call in setting.reference.calls for x in call.own if x not in used)
    return setting.target.weight(slot).size in setting.reference.runner.sizes(spare)


def _name(slot: Slot) -> str:
    return slot.path.removesuffix("/value")


def _bare_matrices(setting: Setting, steps: list[Step]) -> str:
    slots = (slot for x in steps if not x.is_verified for slot in x.trials.slots)
    names = [*{_name(x): x for x in slots if setting.target.weight(x).squeeze().ndim > 1}]
    advice = (
        f" No layer is called between the uses of {listing(names, 5)}, so they cannot be tried one "
        "by one. Give each a layer of its own, such as nnx.Einsum, or write their rules by hand."
    )
    return advice if names[1:] else ""


def _within(parting: Parting, steps: list[Step]) -> str:
    if not parting.row.call.slots:
        return f"Its input agrees, so {_OTHER}, such as another activation."
    if parting.given and not parting.given.in_order:
        return (
            "Its input has the reference's values in another order. So its weights need a layout "
            "that is not known here, and a rule that is written by hand."
        )
    for option in (x.option for x in steps):
        if spare := [
            _name(x) for call in option.calls for x in call.own if x not in option.sources
        ]:
            return f"Its input agrees, but the reference also has {listing(spare)} there."
    if steps and (not steps[0].has_matrix or parting.row.found.error < _NEAR):
        return (
            f"Its input agrees, and no layout of its weights explains that. So {_OTHER}, such as "
            "another epsilon, or a scale to which it adds one."
        )
    layouts = "a flipped kernel or fused parts in another order"
    return _UNSURE.format("its weights have", layouts, f"{_OTHER}, such as its padding")


def _between(parting: Parting, unsure: list[Step], rtol: float) -> str:
    row = parting.row
    if not row.call.is_basic and row.values.sorted_error(row.found.values) <= rtol:
        return "It has the reference's values in another order, which no known layout explains."
    if not unsure:
        return f"Up to there they agree, so {_OTHER}, such as another activation, scale or sum."
    return _UNSURE.format(
        f"the weights of {listing([x.trials.name for x in unsure], 5)} have",
        "swapped halves or a head that is only partly rotary",
        f"{_OTHER}, such as another mask, scale or activation",
    )
