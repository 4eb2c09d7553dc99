"""How the faults of training relate to a run's leaves, and to its other findings."""

from __future__ import annotations

from ...core._analysis.check import Fault, Finding
from ...core._state.selector import Selector
from ...core._tree.path_text import dotted

_EFFECTS = {
    "no_gradient": ("all_zero",),
    "not_optimized": ("all_zero", "stopped_changing"),
    "not_updated": ("all_zero", "stopped_changing"),
    "rounded_away": ("stopped_changing",),
    "nan": ("nan", "inf"),
}
"""For a kind of fault, the other findings that follow from it in the same leaves."""


def is_about(found: Fault, selector: Selector) -> bool:
    """Whether a selector takes any of a fault's paths, under any name that a store has for it."""
    tops = ("", "weights/", "grads/", "updates/", "buffers/", "activations/", "model/")
    return any(selector.takes_empty(top + path) for path in found.paths for top in tops)


def not_explained(findings: list[Finding], faults: list[Fault], ignored: set[str]) -> list[Finding]:
    """The findings without those that only say again what a fault says, or would say."""
    causes: dict[str, set[str]] = {}
    for x in faults:
        for kind in _EFFECTS.get(x.kind, ()):
            causes.setdefault(kind, set()).update(map(dotted, x.paths))
    has_dead_units = "dead_units" in {*ignored, *(x.kind for x in faults)}

    def is_explained(x: Finding) -> bool:
        words = dotted(x.path).split(".")
        endings = (".".join(words[i:]) for i in range(len(words)))
        # No gradient passes dead units, so all the layers before them have none.
        is_cut_off = (
            (has_dead_units or "no_gradient" in ignored)
            and x.kind == "all_zero"
            and x.step is not None
        )
        return is_cut_off or not causes.get(x.kind, set()).isdisjoint(endings)

    return [x for x in findings if not is_explained(x)]
