"""Comparing leaves that are the codes of quantized weights, and the notes that explain them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from .._arrays.dispatch import is_abstract
from .._arrays.dtypes import number_kind
from .._arrays.lazy import packing_of
from .._arrays.spec import Spec
from .._quantized.search import LocatedWeight, quantized_weights
from .._quantized.weights import known_spec
from .._runtime.text import listing, plural
from .._state.flat import Flat
from .._tree.branch import Branch, BranchSource
from .._tree.path_text import child_path
from .array_distance import Change, Compared, comparison
from .reduce import Operands, reduce_all

_NAMES = ("a", "b")


class Codes(NamedTuple):
    """The leaves of one tree that are parts of quantized weights, by path.

    Attributes:
        parts: The weight of each such leaf.
        codes: The paths among them that hold codes, as opposed to scales and settings.
    """

    parts: Mapping[str, LocatedWeight]
    codes: Collection[str]

    @staticmethod
    def of(flat: Flat, shown: Mapping[str, str] | None = None) -> Codes:
        """Find the codes in `flat`. `shown` maps reported paths to `flat`'s, if they differ."""
        parts: dict[str, LocatedWeight] = {}
        codes = set()
        # Codes may be stored as ordinary floats, and then only their scales' names show them.
        is_plain = all(map(_is_ordinary, flat.leaves)) and not any(
            path.endswith(("_scale_inv", "SCB")) for path in flat.paths
        )
        for found in () if is_plain else quantized_weights(flat.root):
            parts |= dict.fromkeys([found.path, *found.others], found)
            codes.add(found.path)
            if type(node := flat.nodes.get(found.path)) is Branch:
                inner = Flat(node).by_path
                parts |= {child_path(found.path, path): found for path in inner}
                codes |= {child_path(found.path, p) for p, x in inner.items() if _is_no_scale(x)}
        if shown is None or not parts:
            return Codes(parts, codes)
        own = [(path, stored) for path, stored in shown.items() if stored in parts]
        return Codes({p: parts[q] for p, q in own}, {p for p, q in own if q in codes})


def _is_ordinary(leaf: object) -> bool:
    """Whether `leaf` surely holds no codes. Most trees have only such leaves and need no search."""
    spec = leaf if type(leaf) is np.ndarray else known_spec(leaf)
    if spec is None:
        return type(leaf) in (bool, int, float, str)
    return spec.dtype.itemsize > 1 and (len(spec.shape) < 2 or number_kind(spec.dtype) == "f")


def _is_no_scale(leaf: object) -> bool:
    spec = known_spec(leaf)
    return spec is not None and (spec.dtype.itemsize == 1 or number_kind(spec.dtype) == "i")


def compare_codes(jobs: dict[str, Operands], executor: Executor | None) -> dict[str, Compared]:
    """Compare codes for equality only, since distances and tolerances mean nothing for them."""
    compared, alike = {}, {}
    for path, job in jobs.items():
        x, y = map(known_spec, job)
        if x and y and x.dtype != y.dtype and x.shape == y.shape and not any(map(is_abstract, job)):
            compared[path] = Compared(x, y, Change())
        else:
            alike[path] = job
    for path, found in reduce_all(comparison(0, 0), alike, "comparing", executor).items():
        change = found.change and Change(differing=found.change.differing)
        compared[path] = Compared(found.before, found.after, change)
    return compared


def quantized_notes(
    sides: tuple[Codes, Codes], differing: Collection[str]
) -> tuple[str, list[str]]:
    """A suffix for a diff's title, and its notes, if a differing path is in a quantized weight."""
    met = [[x for path, x in side.parts.items() if path in differing] for side in sides]
    if not any(met):
        return "", []
    schemes = listing(list(dict.fromkeys(x.weight.scheme for side in met for x in side)), 3)
    who = "Both hold" if all(met) else "The first holds" if met[0] else "The second holds"
    notes = ["Codes and scales are not weights, so no row of theirs gives a weight's error."]
    if all(x.weight.decode for side in met for x in side):
        calls = [f"pt.dequantize({x})" if side else x for x, side in zip(_NAMES, met, strict=True)]
        words = [x if x in _NAMES else f"({x})" for x in calls]
        notes.append(
            f"To compare the weights (put a path in quotes): pt.diff({', '.join(calls)}) "
            f"or %pytree diff {' '.join(words)}"
        )
    else:
        notes.append(
            "pt.dequantize does not decode this scheme. Decode it with the library that made it."
        )
    return f". {who} quantized codes: {schemes}", notes


def may_be_codes(a: Spec, b: Spec) -> bool:
    """Whether one is a matrix of bytes and the other of floats, as after quantizing."""
    kinds = {(number_kind(x.dtype), x.dtype.itemsize == 1 and x.dtype != bool) for x in (a, b)}
    return len(a.shape) > 1 and kinds == {("i", True), ("f", False)}


def suspect_notes(unscaled: list[str], turned: list[str]) -> list[str]:
    """The notes for leaves that `may_be_codes`, and for decoded ones whose axes are swapped."""
    notes = []
    if unscaled:
        notes.append(
            f"{plural(len(unscaled), 'leaf has', 'leaves have')} 8-bit integers on one side and "
            f"floats on the other: {listing(unscaled, 2)}. If those are quantized codes, the "
            "figures are not errors of the weights. pt.dequantize needs their scales too."
        )
    if turned:
        notes.append(
            f"{plural(len(turned), 'quantized leaf is', 'quantized leaves are')} transposed: "
            f"{listing(turned, 2)}. Square ones may be too, and their figures then mean nothing."
        )
    return notes


def why_unpaired(a: object, b: object) -> list[str]:
    """The note for two trees that have no array in common, if exactly one is a GGUF file."""
    formats = [getattr(x, "format", None) for x in (a, b) if isinstance(x, BranchSource)]
    if formats.count("gguf") != 1:
        return []
    return [
        "GGUF has names and layouts of its own, so no path pairs. Compare it with the F16, BF16 "
        "or F32 GGUF file that it was made from, or give rules for its names."
    ]


def stored_type(leaf: object) -> str | None:
    """The name of the type from which a lazy array is decoded, such as "Q4_K"."""
    return packing.name if (packing := packing_of(leaf)) else None


def inner_tensors(leaf: Any) -> tuple[dict[str, object], object] | None:
    """The tensors and the settings in a tensor of torchao, which cannot compare itself."""
    if not type(leaf).__module__.startswith("torchao.") or not hasattr(leaf, "__tensor_flatten__"):
        return None
    names, settings = leaf.__tensor_flatten__()
    return {name: getattr(leaf, name) for name in names}, settings
