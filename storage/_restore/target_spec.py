"""What one saved array is to become: its library, dtype and shape."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...core._analysis.quantized_codes import Codes
from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_ml, is_numeric, number_kind
from ...core._arrays.grid import Shape
from ...core._arrays.spec import NO_TRAITS, Spec
from ...core._remedies import Mention, Message, Remedy
from ...core._rules.leaves import Rearranged
from ...core._runtime.text import format_shape, listing
from ...core._state.flat import Flat
from ...core._state.nameless import described
from .._errors import UsageError

_VALUE_TRAITS = ("key_impl", "key_rank", "torch_dtype")


class LeafMismatch(Exception):
    """A saved leaf does not fit the template. If `fatal`, not even `strict=False` skips it."""

    def __init__(self, reason: str, fatal: bool) -> None:
        super().__init__(reason)
        self.fatal = fatal


class Targets:
    """Chooses each array's library and dtype. `lacking` collects the libraries not installed."""

    def __init__(self, to: str | None, cast: bool, resize: bool = False) -> None:
        if to is not None and to not in arrays.LIBRARIES:
            raise UsageError(
                Message(Mention("to"), f" is one of 'numpy', 'jax' and 'torch'; got {to!r}.")
            )
        self._installed = functools.cache(arrays.is_installed)
        if to is not None and not self._installed(to):
            raise UsageError(Message(Mention("to", to), f" needs {to}, which is not installed."))
        self.to, self.cast, self.resize = to, cast, resize
        self.lacking: set[str] = set()
        self._cache: dict[object, Spec] = {}

    def spec(
        self, saved: Spec, like: object = None, library: str | None = None, *, resize: bool = False
    ) -> Spec:
        """The result's spec. `like` is the template's array, if any. `library` overrules `to=`."""
        if like is not None:
            return self._spec(saved, arrays.spec_of(like), like, library, resize)
        if (library or self.to or "numpy") == saved.library == "numpy":
            return saved
        key = saved.dtype, saved.library, library, str(saved.traits)
        if key not in self._cache:  # the result does not depend on the shape
            self._cache[key] = self._spec(saved, saved, None, library, False)
        return Spec(saved.shape, *self._cache[key][1:])

    def _spec(
        self, saved: Spec, wanted: Spec, like: object, library: str | None, resize: bool
    ) -> Spec:
        library = library or self.to or wanted.library
        if not self._installed(library):
            self.lacking.add(library)
            library = "numpy"
        traits = dict(saved.traits) if library == saved.library else {}
        if like is not None and self._needs_cast(saved, wanted, like, resize):
            traits = {k: v for k, v in traits.items() if k not in (*_VALUE_TRAITS, "weak_type")}
        if library == wanted.library:
            traits |= {k: v for k, v in wanted.traits.items() if k in _VALUE_TRAITS}
        dtype = wanted.dtype
        if library != "numpy":
            importlib.import_module(library)
            dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
            if reason := arrays.ADAPTERS[library].cannot_hold(dtype, traits):
                raise LeafMismatch(
                    Message(f"{reason}, or restore it with ", Remedy("to", "numpy")), True
                )
        if resize:  # the saved sharding need not divide the new shape
            traits.pop("mesh", None)
        return Spec(wanted.shape, dtype, library, traits or NO_TRAITS)

    def _needs_cast(self, saved: Spec, wanted: Spec, like: object, resize: bool) -> bool:
        both = f"saved {saved.shown_dtype}{list(saved.shown_shape)}, template {described(like)}"
        saved = saved._replace(shape=wanted.shape) if resize else saved
        # Random keys and PyTorch's own dtypes are plain integers in another library.
        bare = saved.library != wanted.library and not wanted.is_key and saved[:2] == wanted[:2]
        if bare or (saved.shape, saved.shown_dtype) == (wanted.shape, wanted.shown_dtype):
            return False
        if saved.shape != wanted.shape:
            raise LeafMismatch(both, False)
        if saved.dtype != wanted.dtype and not _can_cast(saved, wanted):
            if saved.dtype.kind == "V" and not saved.dtype.names and not is_ml(saved.dtype):
                raise LeafMismatch(
                    f"{both}; these are plain bytes, which is how NumPy writes bfloat16 and "
                    "float8. Give the template the dtype that was saved, and cast afterwards",
                    True,
                )
            raise LeafMismatch(f"{both}, and no cast leads from one to the other", True)
        if not self.cast:
            raise LeafMismatch(
                Message(f"{both}; pass ", Remedy("cast", True), " to convert it"), True
            )
        return True

    def as_array(self, number: object, like: object) -> object:
        """A saved Python number, for a template that has an array with no axes there."""
        wanted = arrays.spec_of(like)
        if wanted.shape or not is_numeric(wanted):
            raise LeafMismatch(f"saved {described(number)}, template {described(like)}", False)
        with np.errstate(all="ignore"):
            try:
                exact = np.asarray(number, wanted.dtype)
                if exact.item() == number or (number != number and exact != exact):
                    return exact
            except (OverflowError, TypeError, ValueError):
                pass
        if np.asarray(number).dtype.hasobject:
            raise LeafMismatch(f"the saved integer does not fit in {wanted.dtype}", True)
        return np.asarray(number)


def _can_cast(saved: Spec, wanted: Spec) -> bool:
    if is_numeric(saved) and is_numeric(wanted):
        return number_kind(saved.dtype) != "c" or number_kind(wanted.dtype) == "c"
    return saved.dtype.kind == wanted.dtype.kind and np.can_cast(saved.dtype, wanted.dtype)


def _schemes(flat: Flat) -> dict[int, str]:
    """The scheme of each leaf that holds codes, by the leaf's id."""
    found = Codes.of(flat)
    return {id(flat.by_path[path]): found.parts[path].weight.scheme for path in found.codes}


class QuantizedLeaves:
    """Keeps a restore from casting or resizing the codes of quantized weights into weights.

    The codes are looked for only if two arrays differ.

    Args:
        saved: The source before any rename, which may separate codes from their scales.
    """

    def __init__(self, saved: Flat, like: Flat) -> None:
        self._trees = saved, like

    @functools.cached_property
    def _found(self) -> list[dict[int, str]]:
        return list(map(_schemes, self._trees))

    def _saved_scheme(self, leaf: object) -> str | None:
        if type(leaf) is Rearranged and id(leaf) not in self._found[0]:
            return self._saved_scheme(leaf._inputs[0])
        return self._found[0].get(id(leaf))

    def require_alike(self, saved: object, like: object, resize: bool) -> None:
        """Raise `LeafMismatch` unless both arrays are weights, or are codes that mean the same."""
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
        raise LeafMismatch(f"{both}; {advice}", resize or old.shape == new.shape)


class Resize(NamedTuple):
    """A saved shape, and the template's of the same rank. An `abstract` template has no values."""

    saved: Shape
    wanted: Shape
    abstract: bool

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
        return not (self.abstract and self.grows)

    @property
    def is_plausible(self) -> bool:
        """Whether one axis alone differs, as it does for more tokens or classes."""
        return sum(old != new for old, new in zip(self.saved, self.wanted, strict=True)) == 1

    @property
    def may_be_transposed(self) -> bool:
        return sorted(self.saved) == sorted(self.wanted)

    def __str__(self) -> str:
        effects = []
        if self.cuts:
            effects.append("saved values are cut off")
        if self.grows:
            effects.append("the rest keeps the template's values")
        shapes = f"saved {format_shape(self.saved)}, template {format_shape(self.wanted)}"
        return f"{shapes}; {', and '.join(effects)}"


def resize_advice(resizes: Mapping[str, Resize]) -> Message:
    """The advice to pass `resize=True`. It applies to all arrays, so all must be plausible."""
    found = resizes.values()
    if not found or not all(x.is_plausible and x.is_possible for x in found):
        return Message()
    keeps = " and keep the template's values in the rest" if any(x.grows for x in found) else ""
    cuts = ", which cuts off saved values" if any(x.cuts for x in found) else ""
    action = f"To load the block that overlaps{keeps}{cuts}"
    return Message(action, ", pass ", Remedy("resize", True), ".")


def resize_objection(resizes: Mapping[str, Resize]) -> str:
    """Why these arrays must not be resized, if any looks transposed."""
    if not (turned := [path for path, resize in resizes.items() if resize.may_be_transposed]):
        return ""
    return (
        f"The saved shape of {listing(turned, 3)} is the template's in another order. Resizing "
        "would cut such an array, and does not transpose it; a rule of pt.Rules does. "
        "If you do mean to cut it, slice it with pt.map first."
    )
