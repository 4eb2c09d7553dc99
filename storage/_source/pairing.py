"""Several models side by side: their weights in one layout, and their configurations compared."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ...core._arrays.lazy import is_deferred
from ...core._models.architecture import Architecture, ModelError, architecture_of
from ...core._models.configs import Changes, Config, changes_between
from ...core._models.layouts import in_memory, live_architectures
from ...core._runtime.text import printable
from ...core._state.flat import Flat
from ...core._state.path_mapping import Remapped
from ...core._state.prune import detached
from ...core._tree.path_text import dotted
from .._errors import CheckpointError, UsageError
from .._foreign.refusals import blaming
from .._native.manifest import checksum
from .carried_files import MODULES, is_of_a_layer
from .model_files import ModelFiles
from .provenance import Models
from .source import Source


def in_one_layout(sources: Sequence[Source]) -> list[object]:
    """The sources' trees. Models' files get the layout of memory, if more weights pair that way."""
    trees = [source.tree for source in sources]
    models = [*map(_models_of, sources)] if len(sources) > 1 else []
    if not any(models):
        return trees
    flats = [*map(Flat.of, trees)]
    if all(x.paths == flats[0].paths and _shapes(x) == _shapes(flats[0]) for x in flats[1:]):
        return trees
    outlines = [*map(_outline, flats)]
    if all(x <= max(outlines, key=len) for x in outlines):
        return trees
    live = next(filter(None, map(live_architectures, flats)), {})
    stored = next((own for own in models if any(x.is_live for x in own.values())), {})
    moved = list(flats)
    for n, own in enumerate(models):
        if not flats[n].holders and not any(x.is_live for x in own.values()):
            is_worth_asking = stored or all(models) or "transformers" in sys.modules
            built = live or _built(stored or own if is_worth_asking else {})
            moved[n] = in_memory(flats[n], built).flat
    if len(set.intersection(*map(_outline, moved))) <= len(set.intersection(*outlines)):
        return trees
    pairs = zip(trees, flats, moved, strict=True)
    return [tree if new is old else Remapped(detached(new.root)) for tree, old, new in pairs]


def _models_of(source: Source) -> Models:
    with suppress(CheckpointError):  # without a sound configuration, the names decide
        return source.provenance.configs()
    return {}


def _shapes(flat: Flat) -> list[Any]:
    return [None if is_deferred(x) else getattr(x, "shape", None) for x in flat.leaves]


def _outline(flat: Flat) -> set[tuple[str, object]]:
    pairs = zip(flat.paths, _shapes(flat), strict=True)
    return {(dotted(path), x and tuple(x)) for path, x in pairs}


def _built(models: Models) -> dict[str, Architecture]:
    with suppress(ModelError):
        built = {prefix: architecture_of(model.config) for prefix, model in models.items()}
        return {prefix: model for prefix, model in built.items() if model}
    return {}


def config_changes(
    a: Source, b: Source, compare: Callable[[Config, Config], Changes] = changes_between
) -> Changes:
    """The settings in which the sources' models differ. One that has no configuration agrees."""
    olds = a.provenance.configs()
    news = b.provenance.configs() if olds else {}
    if len(olds) == len(news) == 1:
        olds, news = ({"": side.popitem()[1]} for side in (olds, news))
    return {
        prefix + key: pair
        for prefix in olds
        if prefix in news
        for key, pair in (
            compare(olds[prefix].config, news[prefix].config)
            | _layers(olds[prefix], news[prefix])
            | _adapters(olds[prefix], news[prefix])
        ).items()
    }


def _adapters(a: ModelFiles, b: ModelFiles) -> Changes:
    """How two adapters differ in the numbers that scale and train them, such as `lora_alpha`."""
    if not (a.adapter and b.adapter):
        return {}
    old, new = a.adapter["settings"], b.adapter["settings"]
    keys = (key for key in old if key in new and key != "inference_mode")
    return {
        k: (old[k], new[k]) for k in keys if isinstance(old[k], int | float) and old[k] != new[k]
    }


def _layers(a: ModelFiles, b: ModelFiles) -> Changes:
    """How two models of sentence-transformers differ in their further layers.

    Releases spell these layers' settings differently, so only those that both have are compared.
    """
    found: Changes = {}
    names = a.files | b.files if MODULES in a.files and MODULES in b.files else {}
    for name in (x for x in names if is_of_a_layer(x) and x != MODULES):
        old, new = a.files.get(name, b"{}"), b.files.get(name, b"{}")
        if name.endswith(".safetensors"):
            found[name] = checksum(old), checksum(new)
        else:
            with blaming(name):
                ours, theirs = json.loads(old), json.loads(new)
                found |= {
                    f"{name}: {key}": (ours[key], theirs[key]) for key in ours if key in theirs
                }
    return {name: pair for name, pair in found.items() if pair[0] != pair[1]}


def require_same_layers(sources: Sequence[Source]) -> None:
    """Refuse to combine models that differ in weights which are carried as files."""
    is_whole = sources[0].checkpoint and not sources[0].checkpoint.path.endswith(".safetensors")
    for other in sources[1:] if is_whole and _models_of(sources[0]) else ():
        changes = config_changes(sources[0], other, lambda a, b: {}) if _models_of(other) else {}
        if name := next((x for x in changes if x.endswith(".safetensors")), None):
            raise UsageError(
                printable(f"These models also differ in {name}, which would be copied from the ")
                + "first. Map each file of weights by itself."
            )
