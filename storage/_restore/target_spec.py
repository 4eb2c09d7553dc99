"""What one saved array is to become: its library, dtype and place."""

from __future__ import annotations

import functools
import importlib

import numpy as np

from ...core._analysis.quantized_codes import Codes
from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_ml, is_numeric, number_kind
from ...core._arrays.spec import NO_TRAITS, Spec
from ...core._remedies import Mention, Message, Remedy
from ...core._rules.leaves import Rearranged
from ...core._state.flat import Flat
from ...core._state.nameless import described
from .._errors import UsageError

_OF_VALUES = ("key_impl", "key_rank", "torch_dtype")


class Unfit(Exception):
    """A saved leaf cannot fill its place. If `fatal`, not even `strict=False` passes over it."""

    def __init__(self, reason: str, fatal: bool) -> None:
        super().__init__(reason)
        self.fatal = fatal


class Targets:
    """Chooses each array's library and dtype. `lacking` has the libraries that NumPy replaced."""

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
        self._known: dict[object, Spec] = {}

    def spec(
        self, saved: Spec, like: object = None, library: str | None = None, *, resize: bool = False
    ) -> Spec:
        """`like` is the template's array, if any. `library` overrules even `to=`."""
        if like is not None:
            return self._spec(saved, arrays.spec_of(like), like, library, resize)
        if (library or self.to or "numpy") == saved.library == "numpy":
            return saved
        key = saved.dtype, saved.library, library, str(saved.traits)
        if key not in self._known:  # the shape changes nothing, and the rest repeats
            self._known[key] = self._spec(saved, saved, None, library, False)
        return Spec(saved.shape, *self._known[key][1:])

    def _spec(
        self, saved: Spec, wanted: Spec, like: object, library: str | None, resize: bool
    ) -> Spec:
        library = library or self.to or wanted.library
        if not self._installed(library):
            self.lacking.add(library)
            library = "numpy"
        traits = dict(saved.traits) if library == saved.library else {}
        if like is not None and self._needs_cast(saved, wanted, like, resize):
            traits = {k: v for k, v in traits.items() if k not in (*_OF_VALUES, "weak_type")}
        if library == wanted.library:
            traits |= {k: v for k, v in wanted.traits.items() if k in _OF_VALUES}
        dtype = wanted.dtype
        if library != "numpy":
            importlib.import_module(library)
            dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
            if reason := arrays.ADAPTERS[library].cannot_hold(dtype, traits):
                raise Unfit(Message(f"{reason}, or restore it with ", Remedy("to", "numpy")), True)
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
            raise Unfit(both, False)
        if saved.dtype != wanted.dtype and not _can_cast(saved, wanted):
            if saved.dtype.kind == "V" and not saved.dtype.names and not is_ml(saved.dtype):
                raise Unfit(
                    f"{both}; these are plain bytes, which is how NumPy writes bfloat16 and "
                    "float8. Give the template the dtype that was saved, and cast afterwards",
                    True,
                )
            raise Unfit(f"{both}, and no cast leads from one to the other", True)
        if not self.cast:
            raise Unfit(Message(f"{both}; pass ", Remedy("cast", True), " to convert it"), True)
        return True

    def as_array(self, number: object, like: object) -> object:
        """A saved Python number, for a template that has an array with no axes there."""
        wanted = arrays.spec_of(like)
        if wanted.shape or not is_numeric(wanted):
            raise Unfit(f"saved {described(number)}, template {described(like)}", False)
        with np.errstate(all="ignore"):
            try:
                exact = np.asarray(number, wanted.dtype)
                if exact.item() == number or (number != number and exact != exact):
                    return exact
            except (OverflowError, TypeError, ValueError):
                pass
        if np.asarray(number).dtype.hasobject:
            raise Unfit(f"the saved integer does not fit in {wanted.dtype}", True)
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
        saved: The source before any rename, which may part codes from their scales.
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
