"""A quantized weight that was found in a tree, and what it takes to decode one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._arrays.dispatch import is_array, spec_of, tie_key
from .._arrays.lazy import Packing, is_deferred, packing_of
from .._arrays.spec import Spec
from .._state.transform import Transform, Transformed

Siblings = Mapping[str, Any]
"""The children of one node, by their keys."""


class UndecodableError(ValueError):
    """A weight is quantized, and its values cannot be told for certain."""


@dataclass(frozen=True)
class Records:
    """What a source says of itself outside its leaves.

    Attributes:
        metadata: A checkpoint's.
        config: Gives the model's configuration, as in a config.json. It may cost a request.
    """

    metadata: Mapping[str, Any] = field(default_factory=dict)
    config: Callable[[], Mapping[str, Any]] = dict

    def settings(self) -> Mapping[str, Any]:
        """The `quantization_config`, which a live model has as an object."""
        found = self.config().get("quantization_config")
        return found if isinstance(found, Mapping) else getattr(found, "__dict__", {})


class Decoded(Transformed):
    """The float32 values of a weight. The first input is its codes."""

    def __init__(self, stored_type: str, transform: Transform, inputs: Sequence[object]) -> None:
        super().__init__(transform, inputs)
        self._stored_type = stored_type

    @property
    def _packing(self) -> Packing:
        stored = (packing_of(x) or spec for x, spec in zip(self._inputs, self._specs, strict=True))
        return Packing(self._stored_type, sum(x.nbytes for x in stored))

    @property
    def _origin(self) -> object:
        """Equal for two weights that are tied. None if this one is tied to none."""
        keys = tuple(map(tie_key, self._inputs))
        return None if None in keys else (self._transform, keys)


class Quantized(NamedTuple):
    """A quantized weight among siblings. Finding one reads no array.

    Attributes:
        scheme: What messages call it, such as "bitsandbytes NF4".
        codes: The key of the sibling that holds the codes. Empty for a weight that is one object.
        others: The keys of the other siblings that are part of it.
        decode: None if we do not decode the scheme. It may raise `UndecodableError`.
        name: The weight's own key, if that is not `codes`.
    """

    scheme: str
    codes: str
    others: Sequence[str] = ()
    decode: Callable[[Records], Decoded] | None = None
    name: str | None = None


def known_spec(leaf: object) -> Spec | None:
    """The spec of an array, unless it would cost a computation."""
    return spec_of(leaf) if is_array(leaf) and not is_deferred(leaf) else None


def dtype_name(leaf: object) -> str:
    """The name of an array's dtype, or no text where `known_spec` has none."""
    return spec.shown_dtype if (spec := known_spec(leaf)) else ""


def array_in(siblings: Siblings, key: str) -> Any:
    if not is_array(siblings.get(key)):
        raise UndecodableError(f"its array {key!r} is missing")
    return siblings[key]
