"""Checks of where gradients go: to no optimizer, nowhere, or on into the next step."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ...core._analysis.check import Fault
from ...core._analysis.name_heuristics import is_expert
from ...core._arrays.torch_adapter import is_tensor
from ...core._runtime.text import plural
from ...core._tree.path_text import heads
from ..samples import is_plain, local, sample
from .view import STEPS, Check, View, layer_of, nn

_SELDOM = 1000
"""The steps for which an expert, or another layer out of a list, may go unchosen."""

_DEEPEST = 4


def _parameters_in(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The parameters in a layer's plain attribute, where PyTorch does not look for any."""
    if isinstance(value, nn().Module):
        yield from value.named_parameters(name)
    elif is_tensor(value):
        # `nn.Parameter(x).to(device)` is a tensor that is computed from a parameter.
        node = getattr(value, "grad_fn", None)
        for _ in range(_DEEPEST):
            if len(inputs := [x for x, _ in getattr(node, "next_functions", ()) if x]) == 1:
                node = inputs[0]
        if isinstance(leaf := getattr(node, "variable", value), nn().Parameter):
            yield name, leaf
    elif type(value) in (list, tuple, dict) and depth < _DEEPEST and len(value) <= 10_000:
        for key, x in value.items() if type(value) is dict else enumerate(value):
            yield from _parameters_in(f"{name}.{key}", x, depth + 1)


def _unregistered(view: View) -> dict[str, Any]:
    known, found = set(map(id, view.model.parameters())), dict[str, Any]()
    inherited = vars(nn().Module())
    for path, layer in view.layers.items():
        for key, value in vars(layer).items():
            if key not in inherited and not isinstance(value, int | float | str | None):
                own = _parameters_in(f"{path}.{key}".removeprefix("."), value)
                found |= {name: x for name, x in own if id(x) not in known}
    return found


def not_optimized(view: View) -> Check:
    hidden = _unregistered(view)
    loose = {k: x for k, x in view.named.items() if id(x) not in view.held} | hidden
    suspects = {k: x for k, x in loose.items() if x.requires_grad and x.grad is not None}
    suspects = view.reporter.unsaid("not_optimized", suspects)
    before = {name: sample(x) for name, x in suspects.items() if is_plain(x)}
    if not before:
        return
    step, since, reached = view.step, view.since(), set[int]()
    with ExitStack() as stack:  # a gradient that it has may be an old one
        for name in before:
            hook = suspects[name].register_post_accumulate_grad_hook(lambda x: reached.add(id(x)))
            stack.enter_context(hook)
        for _ in range(STEPS):
            yield
    found = {
        name: [x]
        for name, values in before.items()
        # A program may update a parameter by itself.
        if id(x := suspects[name]) in reached and (id(x) in view.held or sample(x).equal(values))
    }
    names, among = view.in_no_other_optimizer(found), [*view.named, *hidden]
    seen = "it gets gradients, and is not registered in the model, so no checkpoint has it"
    seen += since
    view.reporter.report("not_optimized", seen, step, [x for x in names if x in hidden], among)
    seen = f"it gets gradients, and is in no optimizer{since}"
    view.reporter.report("not_optimized", seen, step, [x for x in names if x not in hidden], among)


def _may_be_unchosen(view: View, name: str, used: set[str]) -> bool:
    """Whether a parameter is in an expert, or in one of a list of layers of which another runs."""
    lists = nn().ModuleList, nn().ModuleDict, nn().ParameterList, nn().ParameterDict
    unused = next((x for x in heads(name) if x not in used), name)
    return is_expert(name) or isinstance(view.layers.get(layer_of(unused)), lists)


def _is_zero(gradient: Any) -> bool:
    return gradient is None or (is_plain(gradient) and not local(gradient).any())


def no_gradient(view: View) -> Check:
    since: dict[str, int] = {}
    had: set[str] = set()
    calls: dict[str, set[int]] = {}
    said: list[Fault] = []

    def still_waiting(named: dict[str, Any]) -> dict[str, Any]:
        had.update(name for name, x in named.items() if x.grad is not None)
        return {name: x for name, x in named.items() if name not in had}

    def see(name: str, *_: object) -> None:
        calls[name].add(view.step)

    while True:
        lacking = still_waiting(view.trained())
        waiting = view.reporter.unsaid("no_gradient", lacking)
        since = {name: since.get(name, view.step) for name in waiting}
        calls = {layer_of(name): set() for name in waiting}
        with view.hooked(calls, see):
            for _ in range(STEPS):
                if waiting:
                    yield
                    waiting = still_waiting({k: x for k, x in waiting.items() if x.requires_grad})
        used = {head for name in had if waiting for head in heads(name)}
        if names := [
            name
            for name in waiting
            if (len(calls[layer_of(name)]) == STEPS and not is_expert(name))  # it ran at each step
            or not _may_be_unchosen(view, name, used)
            or view.step - since[name] >= _SELDOM
        ]:
            first = min(since[name] for name in names)
            seen = f"it has had no gradient in {plural(view.step - first + 1, 'step')}"
            said += filter(None, [view.report("no_gradient", seen, first, names)])
        for _ in view.next_survey():
            yield
            if lacking and len(lacking) > len(lacking := still_waiting(lacking)):
                for found in (x for x in said if had.issuperset(x.paths)):
                    view.reporter.withdraw(found)


def only_zeros(view: View) -> Check:
    """The gradients are all zero from the start, as after `zero_grad(set_to_none=False)`."""
    step, own, found = view.step, view.trained(), None
    while True:
        gradients = [x.grad for x in own.values() if x.grad is not None]
        if not gradients or not all(map(_is_zero, reversed(gradients))):
            break
        if not found and view.step >= step + STEPS and not view.reporter.has("dead_units"):
            found = view.report("no_gradient", "its gradient is zero at every step", step, own)
        if view.step < step + STEPS:
            yield
        else:
            yield from view.next_survey()
    view.reporter.withdraw(found)
    while True:
        yield


class _Carry:
    """Tells whether the gradients that a step left were cleared before more were added.

    It looks from the hooks of two parameters. A sharded one has no hook that runs before its
    gradient is added to, but the other's may.
    """

    def __init__(self, probes: list[Any]) -> None:
        self._probes, self._left = probes, [sample(x.grad) for x in probes]
        self.was_cleared = self.was_kept = self.was_added_to = False

    def look(self, _: object = None) -> None:
        for x, left in zip(self._probes, self._left, strict=True):
            if self.was_cleared or x.grad is None or not (now := sample(x.grad)).any():
                self.was_cleared = True
            else:
                self.was_kept |= now.equal(left)

    def after_adding(self, _: object) -> None:
        self.was_added_to = True
        self.look()


def _probes(parameters: list[Any]) -> list[Any]:
    """The first and the last of the parameters whose gradient is not zero."""
    usable = [x for x in parameters if is_plain(x.grad)]
    ends = (next((x for x in way if sample(x.grad).any()), None) for way in (usable, usable[::-1]))
    return [*{id(x): x for x in ends if x is not None}.values()]


def not_zeroed(view: View) -> Check:
    """Runs after each step, which may have changed or cleared the gradients."""
    own, since = view.reporter.unsaid("not_zeroed", view.trained()), view.since()
    # A loop may clear them at every second or fourth step. It does that from the start.
    for _ in range(1 if view.has_settled else STEPS):
        if not (probes := _probes([*own.values()])):
            return
        left = {name: weakref.ref(x.grad) for name, x in own.items() if x.grad is not None}
        carry = _Carry(probes)
        with ExitStack() as stack:
            for x in probes:
                if x.requires_grad:
                    stack.enter_context(x.register_hook(view.safely(carry.look)))
                    after = view.safely(carry.after_adding)
                    stack.enter_context(x.register_post_accumulate_grad_hook(after))
            yield
        if carry.was_kept and carry.was_added_to and not carry.was_cleared:
            names = [k for k, x in left.items() if x() is not None and x() is own[k].grad]
            seen = f"its new gradient was added to that of the step before{since}"
            view.report("not_zeroed", seen, view.step, names)
            return
