"""The configuration and the small files that go with a model's weights."""

from __future__ import annotations

import copy
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...core._arrays.grid import Shape
from ...core._libraries.transformers_private import is_model
from ...core._models.layouts import modules_in
from ...core._quantized.weights import known_spec
from ...core._state.flat import Flat
from ...core._tree.path_text import dotted, unquoted
from ...core._warnings import warn
from .._errors import CheckpointError, UsageError, explained
from .._foreign.files import file_in, read_json
from .._foreign.refusals import blaming
from .._open.checkpoint import Checkpoint
from .._places.protocol import Readable
from .._places.schemes import is_http
from .carried_files import MODULES, carried_files, is_of_a_layer

CONFIG, GENERATION = "config.json", "generation_config.json"
_USUAL_FILE = re.compile(r"(model|(diffusion_)?pytorch_model|flax_model|tf_model)[.-].*")


class Weight(NamedTuple):
    """The shape and the dtype's name of one weight. That is "object" for what is no array."""

    shape: Shape
    dtype: str


@dataclass
class ModelFiles:
    """What goes into an exported folder besides the weights.

    Attributes:
        config: The parsed configuration. Empty if there is none.
        files: The contents of each file by name, including the configuration's original text.
        weights: By name, the weights that came with this configuration, if any.
        is_live: Whether those were a live model's, and so had its names in memory.
        adapter: If the live model had one active adapter of peft, what `live_adapter` gives.
    """

    config: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    is_live: bool = False
    adapter: dict[str, Any] | None = None

    def copy(self) -> ModelFiles:
        return replace(self, config=copy.deepcopy(self.config), files=dict(self.files))

    def with_config(self, config: dict[str, Any]) -> ModelFiles:
        if config == self.config:
            return self
        return replace(self, config=config, files=self.files | {CONFIG: json_bytes(config)})


def json_bytes(value: object) -> bytes:
    """JSON with the keys unsorted, since the order of a configuration's labels may matter."""
    return (json.dumps(value, indent=2) + "\n").encode()


def folder_of(checkpoint: Checkpoint) -> Readable:
    """The checkpoint itself if it is a folder, or else the folder that contains it."""
    place = checkpoint._contents.place
    with explained("open", place):
        return place if place.kind() == "folder" else place.parent()


def own_folder(checkpoint: Checkpoint) -> Readable | None:
    """The folder with the checkpoint's configuration, if it has one.

    A single file needs a usual name, or the config.json beside it may be another model's.
    """
    folder = folder_of(checkpoint)
    name = os.path.basename(str(checkpoint._contents.place))
    is_usual = folder is checkpoint._contents.place or _USUAL_FILE.fullmatch(name)
    with explained("open", folder):
        return folder if is_usual and folder.has(CONFIG) else None


def config_in(folder: Readable, name: str = CONFIG) -> dict[str, Any]:
    with blaming(str(folder.child(name))):
        config = read_json(file_in(folder, name))
    if not isinstance(config, dict):
        raise UsageError(f"{folder.child(name)} is not a model's configuration.")
    return config


def config_beside(checkpoint: Checkpoint) -> dict[str, Any]:
    """The configuration in `folder_of`, whichever model it is for. Empty if none can be read."""
    try:
        return config_in(folder_of(checkpoint))
    except CheckpointError:
        return {}


def settings_in(folder: Readable) -> ModelFiles:
    """The configuration, and any further layers, without the folder's other files."""
    with blaming(str(folder)):
        has_layers = not is_http(folder.path) and folder.has(MODULES)
        files = carried_files(folder, only=is_of_a_layer) if has_layers else {}
    return ModelFiles(config_in(folder), files)


def of_folder(folder: Readable, weights: object, config_name: str = CONFIG) -> ModelFiles:
    config = config_in(folder, config_name)
    with blaming(str(folder)):
        files = carried_files(folder)
    files[CONFIG] = files.pop(config_name, b"") or json_bytes(config)
    return ModelFiles(config, files, weights_of(Flat.of(weights).by_path))


def weights_of(leaves: Mapping[str, object]) -> dict[str, Weight]:
    """Each leaf's description, by its dotted name. Empty for a LoRA adapter."""
    found, last, weight = {}, None, Weight((), "object")
    for path, leaf in leaves.items():
        if (spec := known_spec(leaf)) is not last:  # alike arrays of a file share one
            last, weight = (
                spec,
                Weight(spec.shape, spec.shown_dtype) if spec else Weight((), "object"),
            )
        found[dotted(path)] = weight
    return {} if any(".lora_" in name for name in found) else found


def is_config(value: object) -> bool:
    return hasattr(type(value), "to_json_string") and hasattr(value, "model_type")


def of_config(text: bytes) -> ModelFiles:
    return ModelFiles(json.loads(text), {CONFIG: text})


def _is_published_model(module: object) -> bool:
    """Whether a module is a model of transformers or of diffusers."""
    diffusers = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    return is_model(module) or isinstance(module, diffusers)


def may_be_live() -> bool:
    """Whether a tree can hold such a model at all."""
    return "transformers" in sys.modules or "diffusers" in sys.modules


def of_live(flat: Flat) -> dict[str, ModelFiles]:
    """The files of each model in a live tree, by the prefix of its weights' paths."""
    found = {}
    for prefix, model in modules_in(flat, _is_published_model).items():
        try:
            (config, files), adapter = _live_files(model), live_adapter(model)
        except (TypeError, ValueError) as error:
            warn(f"A model's configuration is not kept, since it is no JSON: {error}")
            continue
        paths = ((unquoted(path), leaf) for path, leaf in flat.by_path.items())
        leaves = {path.removeprefix(prefix): x for path, x in paths if path.startswith(prefix)}
        found[prefix] = ModelFiles(config, files, weights_of(leaves), True, adapter)
    return found


def _live_files(model: Any) -> tuple[dict[str, Any], dict[str, bytes]]:
    # `fully_shard` gives a module a class of its own.
    name = next(x for x in type(model).__mro__ if not x.__module__.startswith("torch.")).__name__
    if is_model(model):
        config = json.loads(model.config.to_json_string()) | {"architectures": [name]}
    else:
        config = json.loads(model.to_json_string()) | {"_class_name": name}
    config.pop("_name_or_path", None)  # it may be a private path
    files = {CONFIG: json_bytes(config)}
    if (generation := getattr(model, "generation_config", None)) is not None:
        files[GENERATION] = generation.to_json_string().encode()
    return config, files


def live_adapter(model: Any) -> dict[str, Any] | None:
    """What a merge must know of the one active adapter in a model, besides its state dict."""
    if not (adapters := getattr(model, "peft_config", None)):
        return None
    layers = [x for x in model.modules() if hasattr(x, "base_layer")]
    if not layers or len(active := layers[0].active_adapters) != 1:
        return None
    settings = adapters[active[0]].to_dict() | {"base_model_name_or_path": None}
    settings["auto_mapping"] = {"base_model_class": type(model).__name__}
    trained = (name for name, x in model.named_parameters() if x.requires_grad)
    return {
        "name": active[0],
        "settings": json.loads(json.dumps(settings, default=sorted)),
        "trained": [name for name in trained if ".lora_" not in name],
        "merged": any(getattr(x, "merged_adapters", None) for x in layers),
    }
