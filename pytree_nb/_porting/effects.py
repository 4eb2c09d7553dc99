"""Making sure that an example can tell right rules from wrong ones.

With a single token, query and key have no effect, and any rules for them would pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core._arrays.spec import Array
from ..core._runtime.progress import progress
from .attempt import Attempt
from .options import Port
from .runner import Call, Runner, Slot
from .step import Setting, Step

_COLOURS = 3
"""A constant as small as this may be the mean of images, which the other model spells out."""


def vary_constants(reference: Runner) -> list[str]:
    """Give random values to the leaves that have none yet, such as the scales of a new model."""
    random, varied = np.random.default_rng(0), {}
    for path, x in reference.own.items():
        if (
            reference.ties[path] == path
            and x.size > _COLOURS
            and np.ptp(x) <= 1e-2 * abs(x.flat[0])
        ):
            spread = 0.2 / np.sqrt(x.size / max(x.shape))
            varied[path] = x + random.uniform(-spread, spread, x.shape).astype(x.dtype)
    reference.replace(varied)
    return [*varied]


class _Piece(NamedTuple):
    """A range along one axis of a slot, where that axis has so many `steps` of `stride` values."""

    slot: Slot
    steps: int = 1
    stride: int = 1
    part: range = range(1)

    def scrambled(self, runner: Runner) -> Array:
        whole = runner.weight(self.slot).copy()
        values = whole.reshape(-1, self.steps, self.stride)[:, self.part.start : self.part.stop]
        values[...] = np.roll(values, 1) if values.size > 1 else values + 1
        return whole


def _pieces(reference: Runner, port: Port) -> list[_Piece]:
    if port.part is None:
        return [*map(_Piece, port.sources)]
    count = reference.weight(port.sources[0]).size // port.layout.unit
    return [_Piece(port.sources[0], count, port.layout.stride(port.layout.before), port.part)]


def _probes(reference: Runner, step: Step, later: Step | None) -> Iterator[list[_Piece]]:
    """What to scramble for one step: each matrix, or all the vectors of a norm together."""
    ports = [x for x in step.option.ports.values() if x.sources]
    sizes = [sum(reference.sizes(x.sources)) for x in ports]
    larger = [x for x, size in zip(ports, sizes, strict=True) if size > min(sizes)]
    pieces = [x for port in larger or ports for x in _pieces(reference, port)]
    shape = reference.weight(pieces[0].slot).shape if pieces else ()
    is_mixed = later and any(x.is_float for x in step.trials.inputs)  # unlike a table's rows
    given = [x for x in later.trials.inputs[:1] if x.is_float] if later and is_mixed else []
    is_whole = len(shape) == 2 and pieces == [_Piece(pieces[0].slot)]
    if is_whole and any(x.size < step.trials.output_size for x in given):
        # It may be fused in both models, with a query and a key in it.
        length, stride = max(shape), shape[1] if shape[0] > shape[1] else 1
        for start, stop in itertools.pairwise(length * n // 3 for n in range(4)):
            yield [_Piece(pieces[0].slot, length, stride, range(start, stop))]
    elif larger or len(ports) == 1:
        yield from ([x] for x in pieces)
    elif pieces:
        yield pieces


def without_effect(setting: Setting, attempt: Attempt, outputs: list[str]) -> set[str]:
    """The reference's ported leaves that can be scrambled without moving these outputs."""
    trace, reference = setting.reference, setting.reference.runner
    pairs = itertools.zip_longest(attempt.steps, attempt.steps[1:])
    probes = [x for step, later in pairs for x in _probes(reference, step, later)]
    found = _idle_in_their_layers(setting, {x for y in attempt.steps for x in y.option.sources})
    with progress("checking that each layer matters", len(probes)) as advance:
        for pieces in probes:
            reference.load({x.slot: x.scrambled(reference) for x in pieces})
            moved = reference.run()
            if not any(moved[x].moved(trace.outputs[x]) > setting.rtol for x in outputs):
                found += [x.slot for x in pieces]
            advance(1)
    reference.load({})
    return {x.path for x in found}


def _idle_in_their_layers(setting: Setting, ported: set[Slot]) -> list[Slot]:
    """The slots that do not even move their own layer's output.

    One such vector in a layer is placed by elimination. A key's bias never has an effect.
    """
    reference = setting.reference.runner
    idle = {x.place: ported.intersection(x.slots) for x in setting.reference.basic if x.slots[1:]}

    def around(call: Call) -> object:
        if slots := idle.get(call.place):
            sound = call.outputs(call.run({}))
            for slot in [*slots]:
                moved = call.outputs(call.run({slot: _Piece(slot).scrambled(reference)}))
                if any(x.moved(y) > setting.rtol for x, y in zip(moved, sound, strict=False)):
                    slots.remove(slot)
        return call.run({})

    reference.run(around)
    doubtful = (
        x for x in idle.values() if len(x) > 1 or any(reference.weight(y).ndim > 1 for y in x)
    )
    return [slot for slots in doubtful for slot in sorted(slots)]
