"""The ways to fill one layer of the target with weights of the reference, the likeliest first."""

from __future__ import annotations

import difflib
import functools
import itertools
import math
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._training.jax_layers import Place
from ..core._analysis.repeated_layers import role_of
from ..core._arrays.grid import Shape
from ..core._arrays.spec import Array
from .layouts import PLAIN, Form, Layout, layouts
from .runner import Runner, Slot
from .trace import Seen

_MOST_JOINED = 4
_MOST_SIBLINGS = 6


class Port(NamedTuple):
    """Where one slot of the target comes from. Without sources, it keeps its own values.

    Attributes:
        sources: One slot of the reference, or several that are joined.
        part: The range along the layout's `PART` that is cut from a fused source.
    """

    sources: tuple[Slot, ...] = ()
    layout: Layout = Layout((), (), ())
    part: range | None = None


@dataclass(eq=False)
class Option:
    """A port for each slot of one layer, from these calls of the reference."""

    calls: tuple[Seen, ...]
    form: Form
    ports: dict[Slot, Port]
    reference: Runner
    target: Runner

    @functools.cached_property
    def weights(self) -> dict[Slot, Array]:
        def values(own: Array, port: Port) -> Array:
            sources = [*map(self.reference.weight, port.sources)]
            return port.layout.apply(sources, port.part, own.shape) if sources else own

        return {slot: values(self.target.weight(slot), port) for slot, port in self.ports.items()}

    @property
    def sources(self) -> list[Slot]:
        return [slot for port in self.ports.values() for slot in port.sources]

    def habits(self, layer: str) -> Iterator[Hashable]:
        """What a later layer of the same kind is likely to repeat."""
        yield role_of(layer), _roles(self.calls)
        for slot, port in self.ports.items():
            yield from _habits(slot, port)


def _roles(calls: Sequence[Seen]) -> tuple[str, ...]:
    return tuple(role_of(x.place.name) for x in calls)


def _last_name(path: str) -> str:
    return re.split(r"[./]", path.removesuffix("/value"))[-1].lower()


def _habits(slot: Slot, port: Port) -> tuple[Hashable, ...]:
    """From the same role's very port down to the same pattern for a leaf of the same name."""
    pattern, role = port.layout[:2], role_of(slot.path)
    names = _last_name(slot.path), *(_last_name(x.path) for x in port.sources)
    sources = tuple(role_of(x.path) for x in port.sources)
    return (role, sources, pattern, port.part), (names, pattern), names, (names[0], pattern)


@functools.lru_cache(1 << 12)
def _likeness(a: str, b: str) -> float:
    """How alike two names are. It only decides what is tried first."""
    return difflib.SequenceMatcher(None, a, b).ratio() + (a[:1] == b[:1])


class Options:
    """The options for some slots of the target, given the ports and habits of earlier layers."""

    def __init__(
        self,
        runners: tuple[Runner, Runner],
        slots: Sequence[Slot],
        taken: Mapping[Slot, list[Port]],
        habits: Collection[Hashable],
    ) -> None:
        self._reference, self._target = runners
        self.slots = sorted(slots, key=lambda x: -self._target.weight(x).size)
        self.lengths = self._target.weight(self.slots[0]).squeeze().shape
        self._taken, self._habits = taken, habits

    def ranked(self, layer: str, calls: Sequence[Seen]) -> list[Seen]:
        """The first call of each layer that has weights left, by name and else in order."""
        firsts: dict[Place, Seen] = {}
        found = [x for x in calls if firsts.setdefault(x.place, x) is x and self._free(x)]
        return sorted(found, key=lambda x: -_likeness(_last_name(layer), _last_name(x.place.name)))

    def fits(self, call: Seen) -> bool:
        """Whether a call has a weight left of the largest slot's size."""
        return math.prod(self.lengths) in self._reference.sizes(self._free(call))

    def may_be_fused(self, call: Seen) -> bool:
        """Whether a call has a matrix left that may be a part of the largest slot, or hold it."""
        size, olds = math.prod(self.lengths), map(self._reference.weight, self._free(call))
        sizes = [x.size for x in olds if x.squeeze().ndim > 1 and self.lengths[1:]]
        return any(max(size, n) % min(size, n) == 0 for n in sizes)

    def _free(self, call: Seen) -> list[Slot]:
        return [x for x in call.own if self._room(x)]

    def _room(self, slot: Slot) -> bool:
        ports, size = self._taken.get(slot, []), self._reference.weight(slot).size
        return sum(len(x.part) * x.layout.unit if x.part else size for x in ports) < size

    def groups(
        self, layer: str, calls: Sequence[Seen], *, any_input: bool
    ) -> list[tuple[tuple[Seen, ...], bool]]:
        """The calls to take weights from, and whether to cut them: each alone, or several joined.

        Unless `any_input`, only calls that had the same input are joined.
        """
        size, found = sum(self._target.sizes(self.slots)), list[tuple[Seen, ...]]()
        for call in calls:
            others = (x for x in calls[:_MOST_SIBLINGS] if x is not call)
            beside = [x for x in others if any_input or x.is_beside(call)]
            orders = (itertools.permutations(beside, n) for n in range(_MOST_JOINED - 1, 0, -1))
            joins = ((call, *x) for x in itertools.chain(*orders))
            found.append((call,))
            found += (x for x in joins if sum(sum(self._reference.sizes(y.own)) for y in x) <= size)

        def rank(way: tuple[tuple[Seen, ...], bool]) -> tuple[bool, bool]:
            """A leaf that is partly cut comes first, and then the role's habit."""
            is_new = not any(x in self._taken for x in way[0][0].own)
            return is_new, (role_of(layer), _roles(way[0])) not in self._habits

        return sorted([*((x, False) for x in found), *(((x,), True) for x in calls)], key=rank)

    def of(self, calls: tuple[Seen, ...], form: Form, *, cut: bool = False) -> Iterator[Option]:
        """The options that take their weights from these calls. With `cut`, parts of them."""
        free = [self._free(x) for x in calls]
        bundles: list[tuple[Slot, ...]] = [(slot,) for own in free for slot in own]
        for slot in free[0] if calls[1:] else ():
            alike = [x for own in free for x in own if _last_name(x.path) == _last_name(slot.path)]
            bundles += [tuple(alike)] if len(alike) == len(calls) else []
        choices: list[list[Port]] = []
        for slot in self.slots:
            forms = dict.fromkeys([form, PLAIN] if choices else [form])
            found = [y for x in bundles for f in forms for y in self._ports(slot, x, f, cut)]
            if calls and not choices and not found:
                return
            choices.append(sorted(dict.fromkeys(found), key=functools.partial(self._rank, slot)))
        for ports in _distinct(choices, frozenset()):
            used = {x for port in ports for x in port.sources}
            if all(used.intersection(x.own) for x in calls) and cut == any(x.part for x in ports):
                by_slot = dict(zip(self.slots, ports, strict=True))
                yield Option(calls, form, by_slot, self._reference, self._target)

    def _rank(self, slot: Slot, port: Port) -> tuple[object, ...]:
        likeness = _likeness(_last_name(slot.path), _last_name(port.sources[0].path))
        return *(x not in self._habits for x in _habits(slot, port)), -likeness

    def _ports(self, slot: Slot, bundle: tuple[Slot, ...], form: Form, cut: bool) -> Iterator[Port]:
        new, olds = self._target.weight(slot), [*map(self._reference.weight, bundle)]
        size, earlier = (
            sum(x.size for x in olds),
            [y for x in bundle for y in self._taken.get(x, ())],
        )
        if size > new.size and cut and not bundle[1:]:
            known = [earlier[0].layout] if earlier else _cuts(olds[0].shape, new.shape, form)
            for layout in (x for x in known if x.shape_after(new.size) == new.shape):
                parts = _parts(size // layout.unit, new.size // layout.unit, earlier)
                yield from (Port(bundle, layout, x) for x in parts)
        elif size == new.size and not earlier and bundle[1:]:
            for layout in _cuts(new.shape, max(olds, key=lambda x: x.size).shape, form):
                if all(layout.shape_after(x.size) == x.shape for x in olds):
                    yield Port(bundle, layout.reversed())
        elif size == new.size and not earlier and form.groups == 1:
            for axis in [None] if form == PLAIN else range(olds[0].ndim):
                found = layouts(olds[0].shape, new.shape, form, axis, False)
                yield from (Port(bundle, x) for x in found)


def _cuts(fused: Shape, part: Shape, form: Form) -> Iterator[Layout]:
    """The layouts of a part that is cut from any one dimension."""
    for axis, length in enumerate(fused):
        own, spare = divmod(length * math.prod(part), math.prod(fused))
        if not spare:
            found = layouts((*fused[:axis], own, *fused[axis + 1 :]), part, form, axis, True)
            yield from (x for x in found if math.prod(fused) % x.unit == 0)


def _parts(total: int, length: int, earlier: Sequence[Port]) -> list[range]:
    """Where a part may lie: at a multiple of its length from either end, or beside another."""
    taken = [x.part for x in earlier if x.part]
    starts = {*range(0, total - length + 1, length), *range(total - length, -1, -length)}
    starts |= {n for x in taken for n in (x.stop, x.start - length) if 0 <= n <= total - length}
    free = (n for n in starts if all(n >= x.stop or n + length <= x.start for x in taken))
    return [range(n, n + length) for n in sorted(free, key=lambda n: (n % length > 0, n))]


def _distinct(choices: Sequence[list[Port]], used: frozenset[Slot]) -> Iterator[tuple[Port, ...]]:
    """One port from each list, with no source twice. A slot with none left keeps its own."""
    if not choices:
        yield ()
        return
    for port in [x for x in choices[0] if used.isdisjoint(x.sources)] or [Port()]:
        yield from ((port, *x) for x in _distinct(choices[1:], used.union(port.sources)))
