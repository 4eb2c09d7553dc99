"""Keeping a restore from casting or resizing the codes of quantized weights into weights."""

from __future__ import annotations

from functools import cached_property

from ...core._analysis.quantized_codes import Codes
from ...core._arrays import dispatch as arrays
from ...core._rules.leaves import Rearranged
from ...core._state.flat import Flat
from .target_spec import Unfit, described


def _schemes(flat: Flat) -> dict[int, str]:
    """The scheme of each leaf that holds codes, by the leaf's id."""
    found = Codes.of(flat, dict(zip(flat.paths, flat.paths, strict=True)))
    return {id(flat.by_path[path]): found.parts[path].weight.scheme for path in found.codes}


class QuantizedLeaves:
    """The codes in a source and in a template. They are looked for only if two arrays differ.

    Args:
        saved: The source before any rename, which may part codes from their scales.
    """

    def __init__(self, saved: Flat, like: Flat) -> None:
        self._trees = saved, like

    @cached_property
    def _found(self) -> list[dict[int, str]]:
        return list(map(_schemes, self._trees))

    def _saved_scheme(self, leaf: object) -> str | None:
        if type(leaf) is Rearranged and id(leaf) not in self._found[0]:
            return self._saved_scheme(leaf._inputs[0])
        return self._found[0].get(id(leaf))

    def require_alike(self, saved: object, like: object, resize: bool) -> None:
        """Raise `Unfit` unless both arrays are weights, or are codes that mean the same."""
        old, new = arrays.spec_of(saved), arrays.spec_of(like)
        if old[:2] == new[:2]:
            return
        theirs, ours = self._saved_scheme(saved), self._found[1].get(id(like))
        if theirs == ours:
            return
        if ours:
            advice = (
                f"the template holds quantized codes there ({ours}). Restore into the model "
                "before it is quantized, from pt.dequantize(source) if the source is too"
            )
        else:
            advice = f"these are quantized codes ({theirs}). Restore pt.dequantize(source)"
        both = f"saved {described(saved)}, template {described(like)}"
        raise Unfit(f"{both}; {advice}", resize or old.shape == new.shape)
