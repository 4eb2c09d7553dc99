"""Checks of layers: their mode, their running statistics and their units."""

from __future__ import annotations

import sys
from typing import Any

from ...core._analysis.faults import is_mostly_dead
from ...core._state.torch_parameters import plain_name
from ...core._tree.path_text import heads
from ..samples import is_plain, local, sample
from .view import STEPS, Check, View, layer_of, nn

_FEWEST_INPUTS = 32
"""The inputs, and later in a run the steps, for which a unit must give zero to count as dead."""


def _has_statistics(layer: Any) -> bool:
    return bool(getattr(layer, "track_running_stats", False)) and is_plain(layer.running_mean)


def _depends_on_mode(layer: Any) -> bool:
    rate = getattr(layer, "p" if "Dropout" in type(layer).__name__ else "dropout", None)
    return _has_statistics(layer) or (isinstance(rate, float) and rate > 0)


def _parameters_around(view: View, name: str) -> list[Any]:
    """A layer's parameters or, if it has none, those of the nearest layer around it that has."""
    found = (
        [*view.layers[x].parameters()] for x in reversed(["", *heads(name)]) if x in view.layers
    )
    return next(filter(None, found), [])


def eval_mode(view: View) -> Check:
    trained: set[str] = set()
    since: dict[str, int] = {}
    modes: list[bool] | None = None
    while True:
        if view.is_survey:
            layers = {name: x for name, x in view.layers.items() if _depends_on_mode(x)}
            layers, modes = view.reporter.unsaid("eval_mode", layers), None
            # A loop restores the modes, and with them this fault.
            if not view.has_settled and not view.model.training and layers and view.had_trained():
                trained.update(layers)
        if modes != (modes := [x.training for x in layers.values()]):
            trained.update(name for name, x in layers.items() if x.training)
            if trained and (view.model.training or len(trained) == len(layers)):
                view.note_training()
            off = (name for name, x in layers.items() if name in trained and not x.training)
            since = {name: since.get(name, view.step) for name in off}
        if due := [name for name, step in since.items() if view.step - step >= STEPS - 1]:
            names = [
                name
                for name in due
                # A layer that is in eval() within one that is not was put there on purpose.
                if not view.layers[layer_of(name)].training
                and any(
                    id(x) in view.held and x.requires_grad and x.grad is not None
                    for x in _parameters_around(view, name)
                )
            ]
            seen = "it trained in training mode, and now goes on training in eval()"
            view.report_layers("eval_mode", seen, min(map(since.pop, due)), names)
            trained.difference_update(due)
        yield


def frozen_drifts(view: View) -> Check:
    layers = {k: x for k, x in view.layers.items() if x.training and _has_statistics(x)}
    around = {k: _parameters_around(view, k) for k in view.reporter.unsaid("frozen_drifts", layers)}

    def frozen() -> dict[str, list[Any]]:
        return {
            name: own
            for name, own in around.items()
            if own and not any(x.requires_grad or not is_plain(x) for x in own)
        }

    step, around = view.step, frozen()
    before = {k: (sample(layers[k].running_mean), [*map(sample, x)]) for k, x in around.items()}
    for _ in range(STEPS if around else 0):
        yield
        around = frozen()
    drifting = {
        name: own
        for name, own in around.items()
        if not sample(layers[name].running_mean).equal(before[name][0])
        # A moving average of another model requires no gradient, and is not frozen.
        and all(sample(x).equal(values) for x, values in zip(own, before[name][1], strict=True))
    }
    seen = "its parameters are frozen, and its running statistics still change"
    view.report_layers("frozen_drifts", seen, step, view.in_no_other_optimizer(drifting))


def broken_buffers(view: View) -> Check:
    """NaN or Inf in running statistics, or NaN in another buffer that once had none."""
    was_finite: set[str] = set()
    while True:
        buffers = {plain_name(k): x for k, x in view.model.named_buffers() if is_plain(x)}
        names = []
        for name, x in view.reporter.unsaid("nan", buffers).items():
            if "running_" in name:
                names += [] if local(x).isfinite().all() else [name]
            elif not sample(x).isnan().any():
                was_finite.add(name)
            elif name in was_finite:
                names.append(name)
        if names and all(sample(x).isfinite().all() for x in view.named.values() if is_plain(x)):
            seen = "it holds NaN or Inf, while the weights are finite"
            view.reporter.report("nan", seen, view.step, names, [*view.named, *buffers])
        yield from view.next_survey()


def _unit_axes(layer: Any) -> tuple[int, int] | None:
    """The axis of a layer's units in its weight, and in its output."""
    # Reading the attribute would run a parametrization, and spectral_norm's changes its state.
    weight, name = dict(layer.named_parameters(recurse=False)).get("weight"), type(layer).__name__
    if weight is None or hasattr(weight, "placements"):
        return None
    if name == "Conv1D":  # that of transformers, a linear layer with its weight transposed
        return 1, -1
    if isinstance(layer, nn().Linear | nn().LayerNorm):
        return 0, -1
    is_convolution = isinstance(layer, nn().Conv1d | nn().Conv2d | nn().Conv3d)
    return (0, 1) if is_convolution or "BatchNorm" in name or name == "GroupNorm" else None


class _Units:
    """The units of one layer that have had no gradient, and no output above zero."""

    def __init__(self, layer: Any, axes: tuple[int, int]) -> None:
        self._weight, self._axes, self.inputs = layer.weight, axes, 0
        self.dead = self._weight.new_ones(self._weight.shape[axes[0]]).bool()
        self.see_gradient()

    def _by_unit(self, values: Any, axis: int) -> Any:
        return values.detach().movedim(axis, 0).reshape(len(self.dead), -1)

    def see_gradient(self) -> None:
        if is_plain(self._weight.grad):
            self.dead &= (self._by_unit(self._weight.grad, self._axes[0]) == 0).all(1)

    def see_output(self, output: Any) -> None:
        axis = self._axes[1]
        if not is_plain(output) or output.dim() <= axis:
            return
        if output.numel() and output.shape[axis] == len(self.dead):
            self.dead &= (self._by_unit(output, axis) < 0).all(1)
            self.inputs += output.numel() // len(self.dead)

    @property
    def are_suspect(self) -> bool:
        return is_mostly_dead(int(self.dead.sum()), len(self.dead))


def dead_units(view: View) -> Check:
    """Outputs below zero are dead only if they also get no gradient. That shows a ReLU follows."""
    step, suspects = view.step, dict[str, _Units]()
    until = step + (_FEWEST_INPUTS if view.has_settled else STEPS)  # later, many are nearly dead
    for name, layer in view.reporter.unsaid("dead_units", view.layers).items():
        if (axes := _unit_axes(layer)) and id(layer.weight) in view.held:
            gradient = layer.weight.grad
            if is_plain(gradient) and 2 * (found := sample(gradient)).count_nonzero() < len(found):
                suspects[name] = _Units(layer, axes)

    def see(name: str, layer: Any, output: object, _: object) -> None:
        if name in suspects and sys.modules["torch"].is_grad_enabled():
            suspects[name].see_output(output)

    suspects = {name: x for name, x in suspects.items() if x.are_suspect}
    with view.hooked(suspects, see):
        while suspects and view.step < step + _FEWEST_INPUTS:
            yield
            for units in suspects.values():
                units.see_gradient()
            suspects = {name: x for name, x in suspects.items() if x.inputs and x.are_suspect}
            if view.step >= until and all(x.inputs >= _FEWEST_INPUTS for x in suspects.values()):
                break
    # One batch says nothing about the others.
    if suspects and not view.reporter.has("same_input"):
        dead = sum(int(x.dead.sum()) for x in suspects.values())
        count = sum(len(x.dead) for x in suspects.values())
        seen = (
            f"{dead:,} of {count:,} units were below zero for every input of "
            f"{view.step - step} steps, and got no gradient"
        )
        view.report_layers("dead_units", seen, step, suspects)
