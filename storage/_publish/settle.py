"""What an export writes: weights in the published layout, and a configuration that fits."""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import dtype_from_json, is_float
from ...core._arrays.spec import DType, Spec
from ...core._models.architecture import Architecture, architecture_of
from ...core._models.configs import Config, settings_of, with_changes
from ...core._quantized.search import quantized_weights
from ...core._remedies import Mention, Message
from ...core._runtime.text import printable
from ...core._state.spill import Spill
from ...core._state.widen import Widener
from ...core._tree.branch import expand
from ...core._warnings import warn
from .._errors import UsageError
from .._foreign.refusals import blaming
from .._source.model_files import GENERATION, ModelFiles, json_bytes
from . import agreement, misfits
from .conventions import embedding_among, is_head, refuse, tied_to, ties_embeddings
from .fitting import Fit, Fitter, best_fit
from .layer_settings import LayerSettings, Reordering
from .selection import Selection

Leaves = dict[str, Any]
_FLOAT32 = dtype_from_json("float32")


@dataclass(frozen=True)
class Wishes:
    """The options of an export that bear on its weights and its configuration."""

    changes: Config
    dtype: DType | None
    strict: bool


class Settled(NamedTuple):
    leaves: Leaves
    specs: dict[str, Spec]
    model: ModelFiles
    is_quantized: bool


def settled(
    leaves: Leaves,
    model: ModelFiles,
    live: Architecture | None,
    moves: set[Reordering],
    wishes: Wishes,
    spill: Spill,
    selection: Selection,
) -> Settled:
    """Convert and check the weights, and make the configuration agree with them."""
    config, strict = with_changes(model.config, wishes.changes), wishes.strict
    config.pop("transformers_weights", None)  # it names a file of the old folder
    has_codes = bool(quantized_weights(expand(leaves)))
    is_quantized = agreement.settle_quantization(leaves, config, model, has_codes, strict=strict)
    if is_quantized and wishes.dtype is not None:
        why = " would spoil the scales of quantized weights. Export pt.dequantize(source)."
        raise UsageError(Message(Mention("dtype"), why))

    keeps_names = not model.is_live and leaves.keys() <= model.weights.keys()
    per_layer = LayerSettings(model.config, wishes.changes, moves)
    fitter = Fitter(leaves, per_layer, keeps_names=keeps_names, live=live, original=model.weights)
    if fit := _checked(fitter, config, model, wishes, selection, is_quantized=is_quantized):
        leaves, config = dict(fit.on_disk), fit.config
        ties = {fit.on_disk_as(name): fit.on_disk_as(x) for name, x in fit.model.ties.items()}
    else:
        leaves = fitter.published(live) if live else leaves
        ties = _usual_ties(leaves, config)
    _warn_of_vocabulary(with_changes(model.config, wishes.changes), config)
    agreement.settle_ties(leaves, ties, config, spill.of, is_certain=bool(fit), strict=strict)

    specs = {name: arrays.spec_of(leaf) for name, leaf in leaves.items()}
    if (dtype := wishes.dtype) is not None:
        _narrow_or_widen(leaves, specs, dtype, _float32_names(fit, model, dtype))
    if config and not is_quantized:
        agreement.settle_dtype(specs, config, dtype)
    model = _with_tokens(model.with_config(config), wishes.changes)
    return Settled(leaves, specs, model, is_quantized)


def _with_tokens(model: ModelFiles, changes: Config) -> ModelFiles:
    """A changed token goes into the settings for generating text too, which have their own copy."""
    tokens = {key: x for key, x in changes.items() if key.endswith("_token_id")}
    if not tokens or GENERATION not in model.files:
        return model
    with blaming(GENERATION):
        generation = json.loads(model.files[GENERATION]) | tokens
    return replace(model, files=model.files | {GENERATION: json_bytes(generation)})


def _checked(
    fitter: Fitter,
    config: dict[str, Any],
    model: ModelFiles,
    wishes: Wishes,
    selection: Selection,
    *,
    is_quantized: bool,
) -> Fit | None:
    """Refuse weights that would not load whole. Gives their fit, if transformers could judge it."""
    leaves, changes, strict = fitter.leaves, wishes.changes, wishes.strict
    fitter.start_from(model.config, changes)
    if unknown := fitter.per_layer.unknown(config):
        cause = (
            f"{printable(unknown[0])} has a value for each layer. Give those of the new layers in "
        )
        refuse(Message(cause, Mention("config"), "."), strict=strict)
    fit = fitter.attempt(config) if is_quantized else best_fit(fitter, config, changes)
    if fit and fit.misfit and "auto_map" in config:  # its own code may differ from the library's
        fit = None
    if fit is None or (is_quantized and model.weights):
        agreement.settle_vocabulary(leaves, model.weights, config)
        weights = model.weights if is_quantized else agreement.as_decoded(model.weights)
        before = ModelFiles(config, {}, weights, model.is_live)
        misfits.require_as_before(
            leaves, before, selection, is_changed=bool(changes), strict=strict
        )
    if fit is not None:
        if changes:
            misfits.require_effect(model.config, changes, fit.config, strict=strict)
        judged = fit._replace(misfit=misfits.missing_layers(fit)) if is_quantized else fit
        misfits.require_fit(judged, fitter, changes, selection, strict=strict)
    return fit


def _narrow_or_widen(leaves: Leaves, specs: dict[str, Spec], dtype: DType, kept: set[str]) -> None:
    """Give the specs of floats this dtype, or float32 if they are `kept`. Writing casts them."""
    widener = Widener(dtype if dtype.itemsize > 4 else _FLOAT32)
    for name in [name for name, spec in specs.items() if is_float(spec)]:
        if specs[name].dtype != (wanted := _FLOAT32 if name in kept else dtype):
            leaves[name] = widener.of(leaves[name])
            specs[name] = specs[name]._replace(dtype=wanted)


def _usual_ties(leaves: Leaves, config: Config) -> dict[str, str]:
    """The ties that the weights' names suggest, where transformers cannot be asked."""
    if ties_embeddings(config) is False:
        return {}
    embedding = embedding_among(leaves)
    biases = (name.removesuffix("weight") + "bias" for name in filter(is_head, leaves))
    names = [*leaves, *biases]
    return {name: owner for name in names if (owner := tied_to(name, embedding))}


def _warn_of_vocabulary(old: Config, new: Config) -> None:
    before = settings_of(old)
    for key, size in settings_of(new).items():
        if key.endswith("vocab_size") and before.get(key) != size:
            return warn(
                f"The embedding has {size:,} rows, so the exported {key} is that too. "
                "The folder needs the tokenizer that has those tokens."
            )


def _float32_names(fit: Fit | None, model: ModelFiles, dtype: DType) -> set[str]:
    """The weights that the model holds in float32 when the others are in this narrower dtype."""
    if dtype.itemsize >= _FLOAT32.itemsize:
        return set()
    if fit is None:
        sizes: Counter[str] = Counter()
        for weight in model.weights.values():
            sizes[weight.dtype] += math.prod(weight.shape)
        is_narrow = sizes["float16"] + sizes["bfloat16"] > sizes["float32"]
        return {name for name, x in model.weights.items() if is_narrow and x.dtype == "float32"}
    narrow = architecture_of(fit.config, fit.model.name, dtype.name)
    names = narrow.float32_names(dtype.name) if narrow else ()
    return {old for name in names for old in fit.loaded.sources.get(name, ())}
