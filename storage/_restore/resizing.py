"""Saved arrays of another shape: which can give their overlap, and what is said of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import Box, Shape
from ...core._arrays.spec import Spec
from ...core._remedies import Message, Remedy
from ...core._runtime.text import format_shape, listing


class Resize(NamedTuple):
    """Two shapes with the same number of axes. `hollow` says that the template has no values."""

    saved: Shape
    wanted: Shape
    hollow: bool

    @staticmethod
    def of(saved: Spec, like: object) -> Resize | None:
        """None if the shapes are the same, or have no block in common."""
        wanted = arrays.spec_of(like)
        if saved.shape == wanted.shape or len(saved.shape) != len(wanted.shape):
            return None
        if saved.is_key or wanted.is_key:
            return None
        return Resize(saved.shape, wanted.shape, arrays.is_abstract(like))

    @property
    def grows(self) -> bool:
        return any(old < new for old, new in zip(self.saved, self.wanted, strict=True))

    @property
    def cuts(self) -> bool:
        return any(old > new for old, new in zip(self.saved, self.wanted, strict=True))

    @property
    def is_possible(self) -> bool:
        return not (self.hollow and self.grows)

    @property
    def is_plausible(self) -> bool:
        """Whether one axis alone differs, as it does for more tokens or classes."""
        return sum(old != new for old, new in zip(self.saved, self.wanted, strict=True)) == 1

    @property
    def may_be_transposed(self) -> bool:
        return sorted(self.saved) == sorted(self.wanted)

    def __str__(self) -> str:
        effects = ["saved values are cut off"] * self.cuts
        effects += ["the rest keeps the template's values"] * self.grows
        shapes = f"saved {format_shape(self.saved)}, template {format_shape(self.wanted)}"
        return f"{shapes}; {', and '.join(effects)}"


def beyond(box: Box, saved: Shape) -> Iterator[Box]:
    """Boxes that together are the part of `box` outside an array of the shape `saved`."""
    inside: list[slice] = []
    for axis, (part, length) in enumerate(zip(box, saved, strict=True)):
        if part.stop > length:
            yield (*inside, slice(max(part.start, length), part.stop), *box[axis + 1 :])
        if part.start >= length:
            return
        inside.append(slice(part.start, min(part.stop, length)))


def offer(resizes: Mapping[str, Resize]) -> Message:
    """The advice for shapes that were refused. It would apply to all, so all must be plausible."""
    found = resizes.values()
    if not found or not all(x.is_plausible and x.is_possible for x in found):
        return Message()
    effects = [" and keep the template's values in the rest"] * any(x.grows for x in found)
    effects += [", which cuts off saved values"] * any(x.cuts for x in found)
    return Message(
        "To load the block that overlaps", *effects, ", pass ", Remedy("resize", True), "."
    )


def objection(resizes: Mapping[str, Resize]) -> str:
    """Why these arrays must not be resized, if any looks transposed."""
    if not (turned := [path for path, resize in resizes.items() if resize.may_be_transposed]):
        return ""
    return (
        f"The saved shape of {listing(turned, 3)} is the template's in another order. Resizing "
        "would cut such an array, and does not transpose it; a rule of pt.Rules does. "
        "If you do mean to cut it, slice it with pt.map first."
    )
