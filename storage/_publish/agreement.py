"""Making a configuration say what the exported weights are: their ties, dtype and vocabulary."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_float
from ...core._arrays.lazy import is_lazy
from ...core._arrays.spec import Spec
from ...core._runtime.text import printable
from ...core._warnings import warn
from .._source.model_files import ModelFiles
from .conventions import (
    FLOATS,
    embedding_among,
    is_shared,
    refuse,
    tied_to,
    ties_embeddings,
    without_base_prefix,
)

_TIE = "tie_word_embeddings"


def _parts(config: dict[str, Any], key: str) -> Iterator[dict[str, Any]]:
    """The configuration and its sub-configurations, where they have `key`."""
    inner = (x for name, x in config.items() if name.endswith("_config") and isinstance(x, dict))
    return (part for part in (config, *inner) if key in part)


def settle_ties(
    leaves: dict[str, object],
    config: dict[str, Any],
    spill: Callable[[Any], object],
    *,
    strict: bool,
) -> None:
    """Drop each weight that loading fills from another, or else make the configuration untie.

    A tie that transformers may not know stays as two copies, which load in any case.
    """
    if (stated := ties_embeddings(config)) is False:
        return
    embedding, repeated, differing = embedding_among(leaves), [], []
    for name in leaves:
        if (owner := tied_to(name, embedding)) is None or owner not in leaves:
            continue
        key = arrays.tie_key(leaves[name])
        if key is not None and key == arrays.tie_key(leaves[owner]):
            repeated.append(name)
        elif config:
            for x in (name, owner):  # they are read to be compared, and again to be written
                leaves[x] = spill(leaves[x]) if is_lazy(leaves[x]) else leaves[x]
            if not arrays.same_values(leaves[name], leaves[owner]):
                differing.append((name, owner))
            elif stated:
                repeated.append(name)
    if differing:
        _untie(leaves, config, *differing[0], strict)
        return
    for name in repeated:
        del leaves[name]
    if repeated and config and stated is None:
        config[_TIE] = True  # not every class ties by default


def _untie(
    leaves: dict[str, object], config: dict[str, Any], name: str, owner: str, strict: bool
) -> None:
    cause = printable(f"The configuration ties {name} to {owner}, but their values differ.")
    if is_shared(owner):  # there the same switch scales T5's logits, and ties BART's encoder
        # A configuration of transformers 5 is not meant for older versions in any case.
        is_new = re.match(r"([5-9]|[1-9][0-9]+)\.", str(config.get("transformers_version")))
        loading = "transformers 5 loads both, and older versions only one."
        refuse(f"{cause} {loading}", strict=strict and not is_new)
        return
    if ties_embeddings(config):
        warn(f"{cause} Both are written, and the exported one has {_TIE}: false.")
    for part in (config, *_parts(config, _TIE)):
        part[_TIE] = False
    bias = name.removesuffix("weight") + "bias"
    if (source := tied_to(bias, None)) is not None and source in leaves:
        leaves.setdefault(bias, leaves[source])


def settle_dtype(specs: Mapping[str, Spec], config: dict[str, Any], *, chosen: bool) -> None:
    """Update the stated dtype. Loading casts to it, so a stale one would round the weights."""
    sizes: Counter[str] = Counter()
    for spec in filter(is_float, specs.values()):
        sizes[spec.dtype.name] += spec.size
    if (name := max(sizes, key=sizes.__getitem__, default=None)) not in FLOATS:
        return
    if chosen and "torch_dtype" not in config:
        config["dtype"] = name
    for key in ("dtype", "torch_dtype"):
        for part in _parts(config, key):
            if chosen or (part[key] and (part is config or str(part[key]) not in sizes)):
                part[key] = name


def settle_quantization(
    specs: Mapping[str, Spec], config: dict[str, Any], found: bool, *, strict: bool
) -> bool:
    """Whether the weights are quantized. If not, drop `quantization_config`."""
    stated = [*_parts(config, "quantization_config")]
    # A scheme that we do not know still keeps its matrices as integers or as 8-bit floats.
    coded = any(
        len(x.shape) > 1 and x.dtype.name not in (*FLOATS, "bool", "int64") and "weight" in name
        for name, x in specs.items()
    )
    if not found and not (stated and coded):
        for part in stated:
            del part["quantization_config"]
        return False
    if config and not stated:
        refuse(
            "These weights are quantized, and the configuration does not say so: from_pretrained "
            "would take their codes for weights. Export pt.dequantize(source).",
            strict=strict,
        )
    return True


def settle_vocabulary(specs: Mapping[str, Spec], model: ModelFiles) -> None:
    """Update `vocab_size` if the embedding was resized since the configuration was written."""
    new, old = embedding_among(specs), embedding_among(model.shapes)
    if not new or not old or len({without_base_prefix(x, model.config) for x in (new, old)}) > 1:
        return
    before, after = model.shapes[old], specs[new].shape
    if before == after or len(before) != 2 or before[1:] != after[1:]:
        return
    if parts := [x for x in _parts(model.config, "vocab_size") if x["vocab_size"] == before[0]]:
        for part in parts:
            part["vocab_size"] = after[0]
        warn(
            f"{printable(new)} has {after[0]:,} rows, so the exported vocab_size is that and not "
            f"{before[0]:,}. Save the tokenizer that has those tokens into the folder."
        )
