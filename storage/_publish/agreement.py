"""Making a configuration say what the exported weights are: their ties, dtype and vocabulary."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_float, name_of
from ...core._arrays.lazy import is_lazy
from ...core._arrays.spec import DType, Spec
from ...core._runtime.text import printable
from ...core._warnings import warn
from .._source.model_files import ModelFiles, Weight, weights_of
from .conventions import (
    FLOATS,
    embedding_among,
    is_head,
    is_of_diffusers,
    is_shared,
    refuse,
    ties_embeddings,
    without_base_prefix,
)

_TIE = "tie_word_embeddings"
_PLAIN = (*FLOATS, "bool", "int64")
_CODES = re.compile(r"(.*?)\._?q?weight([._].*)?")


def _parts(config: dict[str, Any], key: str) -> Iterator[dict[str, Any]]:
    """The configuration and its sub-configurations, where they have `key`."""
    inner = (x for name, x in config.items() if name.endswith("_config") and isinstance(x, dict))
    return (part for part in (config, *inner) if key in part)


def settle_ties(
    leaves: dict[str, object],
    ties: Mapping[str, str],
    config: dict[str, Any],
    spill: Callable[[Any], object],
    *,
    is_certain: bool,
    strict: bool,
) -> None:
    """Drop each weight that loading fills from another, or else make the configuration untie.

    Args:
        ties: For each name that loading may fill, the name that it fills it from.
        is_certain: Whether those are the model's own. If not, a tie that the configuration does
            not state stays as two copies, which load in any case.
    """
    stated, repeated, differing = ties_embeddings(config), [], []
    for name, owner in ties.items():
        if stated is False and is_head(name):  # transformers 5 ties T5's head unless it differs
            continue
        if name in leaves and owner not in leaves and is_certain:
            leaves[owner] = leaves[name]  # before release 5, loading fills only the other way
        if name not in leaves or owner not in leaves:
            continue
        key = arrays.tie_key(leaves[name])
        if key is not None and key == arrays.tie_key(leaves[owner]):
            repeated.append(name)
        elif config:
            for x in (name, owner):  # they are read to be compared, and again to be written
                leaves[x] = spill(leaves[x]) if is_lazy(leaves[x]) else leaves[x]
            if not arrays.same_values(leaves[name], leaves[owner]):
                differing.append((name, owner))
            elif stated or is_certain:
                repeated.append(name)
    if differing:
        if _untie(config, *differing[0], strict):
            leaves |= {k: leaves[x] for k, x in ties.items() if k not in leaves and x in leaves}
        return
    for name in repeated:
        del leaves[name]
    if repeated and config and stated is None and not is_certain:
        config[_TIE] = True  # not every class ties by default


def _untie(config: dict[str, Any], name: str, owner: str, strict: bool) -> bool:
    """Switch the ties off, and say whether that could be done."""
    cause = printable(f"The configuration ties {name} to {owner}, but their values differ.")
    if is_shared(owner):  # there the same switch scales T5's logits, and ties BART's encoder
        # A configuration of transformers 5 is not meant for older versions in any case.
        is_new = re.match(r"([5-9]|[1-9][0-9]+)\.", str(config.get("transformers_version")))
        if not is_new:
            refuse(
                f"{cause} transformers 5 loads both, and older versions only one.", strict=strict
            )
        return False
    if ties_embeddings(config):
        warn(f"{cause} Both are written, and the exported one has {_TIE}: false.")
    for part in (config, *_parts(config, _TIE)):
        part[_TIE] = False
    return True


def settle_dtype(specs: Mapping[str, Spec], config: dict[str, Any], chosen: DType | None) -> None:
    """Update the stated dtype. Loading casts to it, so a stale one would round the weights."""
    sizes: Counter[str] = Counter()
    for spec in filter(is_float, specs.values()):
        sizes[name_of(spec.dtype)] += spec.size
    name = max(sizes, key=sizes.__getitem__, default=None) if chosen is None else chosen.name
    if name not in FLOATS or is_of_diffusers(config):
        return
    if chosen is not None and "torch_dtype" not in config:
        config["dtype"] = name
    for key in ("dtype", "torch_dtype"):
        for part in _parts(config, key):
            is_stale = part[key] and (part is config or str(part[key]) not in sizes)
            if chosen is not None or is_stale:
                part[key] = name


def _has_codes(weights: Mapping[str, Weight], axes: int) -> bool:
    """Whether an array of so many axes has integers or 8-bit floats, as all codes do."""
    return any(len(x.shape) >= axes and x.dtype not in _PLAIN for x in weights.values())


def settle_quantization(
    leaves: Mapping[str, object],
    config: dict[str, Any],
    model: ModelFiles,
    found: bool,
    *,
    strict: bool,
) -> bool:
    """Whether the weights are quantized. If they no longer are, drop `quantization_config`.

    Some models are stored as floats and quantize as they run. They keep their settings.
    """
    stated = [*_parts(config, "quantization_config")]
    if not found and not (stated and _has_codes(weights_of(leaves), 2)):
        was_floats = bool(model.weights) and not _has_codes(model.weights, 0)
        for part in stated:
            is_online = (part["quantization_config"] or {}).get("quantization_mode") == "online"
            if not was_floats and not is_online:
                del part["quantization_config"]
        return False
    if config and not stated:
        refuse(
            "These weights are quantized, and the configuration does not say so: from_pretrained "
            "would take their codes for weights. Export pt.dequantize(source).",
            strict=strict,
        )
    return True


def settle_vocabulary(
    leaves: Mapping[str, object], original: Mapping[str, Weight], config: dict[str, Any]
) -> None:
    """Update `vocab_size` if the embedding was resized since the configuration was written."""
    new, old = embedding_among(leaves), embedding_among(original)
    if not new or not old or len({without_base_prefix(x, config) for x in (new, old)}) > 1:
        return
    before, after = original[old].shape, arrays.spec_of(leaves[new]).shape
    if len(before) == 2 and before[1:] == after[1:]:
        for part in _parts(config, "vocab_size"):
            part["vocab_size"] = after[0] if part["vocab_size"] == before[0] else part["vocab_size"]


def as_decoded(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The weights of a quantized model once they are decoded. The shapes of those are not known."""
    coded = (name for name, x in weights.items() if x.dtype not in _PLAIN)
    layers = {found[1] for name in coded if (found := _CODES.fullmatch(name))}

    def is_part(name: str) -> bool:
        found = _CODES.fullmatch(name)
        return (found[1] if found else name.rpartition(".")[0]) in layers and name[-5:] != ".bias"

    rest = {name: x for name, x in weights.items() if not (layers and is_part(name))}
    return rest | {f"{layer}.weight": Weight((), "object") for layer in layers}
