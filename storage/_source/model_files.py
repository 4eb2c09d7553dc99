"""The configuration and the tokenizer's files that go with a model's weights."""

from __future__ import annotations

import copy
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import Shape
from ...core._state.flat import Flat
from ...core._tree.path_text import dotted
from .._errors import CheckpointError, Refusal, UsageError, explained
from .._foreign.files import file_in, read_json, visible_names
from .._foreign.refusals import blaming
from .._limits import MAX_BYTES
from .._open.checkpoint import Checkpoint
from .._places.protocol import Readable

CONFIG, GENERATION = "config.json", "generation_config.json"
TEMPLATES = "additional_chat_templates"
# Only what is listed is carried, so that no weights, pickles or indexes can come along.
_CARRIED = re.compile(
    r"(generation_config|\w*processor_config|special_tokens_map|added_tokens|normalizer|tekken"
    r"|\w*tokenizer\w*|[\w-]*vocab[\w-]*|emoji)\.json|chat_template\.(json|jinja)"
    r"|([\w-]*vocab[\w-]*|merges|dict)\.txt|bpe\.codes|[\w.-]+\.(spm|tiktoken)"
    r"|[\w.-]*(token|piece|spm|bpe)[\w.-]*\.model(\.v\w+)?"
)
_USUAL_FILE = re.compile(r"(model|pytorch_model|flax_model|tf_model)[.-].*")


@dataclass
class ModelFiles:
    """What goes into an exported folder besides the weights.

    Attributes:
        config: The parsed configuration. Empty if there is none.
        files: The contents of each file by name, including the configuration's original text.
        shapes: By name, the shapes of the weights that came with this configuration, if any.
    """

    config: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)

    def copy(self) -> ModelFiles:
        return ModelFiles(copy.deepcopy(self.config), dict(self.files), self.shapes)


def is_carried(name: str) -> bool:
    """Whether an export copies a file of this name from the model's folder."""
    return name == CONFIG or _CARRIED.fullmatch(name) is not None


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
    is_model = folder is checkpoint._contents.place or _USUAL_FILE.fullmatch(name)
    with explained("open", folder):
        return folder if is_model and folder.has(CONFIG) else None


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


def of_folder(folder: Readable, weights: object, config_name: str = CONFIG) -> ModelFiles:
    config = config_in(folder, config_name)
    with blaming(str(folder)):
        names = visible_names(folder)
        files = {name: _bytes_of(folder, name) for name in names if _CARRIED.fullmatch(name)}
        files[CONFIG] = _bytes_of(folder, config_name)
        more = []
        if any(b'"auto_map"' in data for name, data in files.items() if name.endswith(CONFIG)):
            more += [name for name in names if name.endswith(".py")]  # the model's own code
        if TEMPLATES in names:
            templates = visible_names(folder.follow(TEMPLATES))
            more += [f"{TEMPLATES}/{name}" for name in templates if name.endswith(".jinja")]
        files |= {name: _bytes_of(folder, name) for name in more}
    return ModelFiles(config, files, _shapes(weights))


def _bytes_of(folder: Readable, key: str) -> bytes:
    if (file := file_in(folder, key)).size > MAX_BYTES:
        raise Refusal(f"has {file.size:,} bytes in {key}, past the limit of {MAX_BYTES:,}.")
    return file.read(0, file.size).tobytes()


def _shapes(weights: object) -> dict[str, Shape]:
    """The shape of each array, by dotted name. Empty for a LoRA adapter."""
    leaves = Flat.of(weights).by_path
    found = {dotted(path): x.shape for path, x in leaves.items() if arrays.is_array(x)}
    return {} if any(".lora_" in name for name in found) else found


def is_config(value: object) -> bool:
    return hasattr(type(value), "to_json_string") and hasattr(value, "model_type")


def is_model(tree: object) -> bool:
    """Whether `tree` is a live model of transformers."""
    return is_config(getattr(tree, "config", None))


def of_config(text: bytes) -> ModelFiles:
    return ModelFiles(json.loads(text), {CONFIG: text})


def of_live(model: Any) -> ModelFiles:
    # Unwrap a compiled model, or one that peft has wrapped.
    inner = (x for x in getattr(model, "modules", tuple)() if hasattr(type(x), "can_generate"))
    model = next(inner, model)
    config = json.loads(model.config.to_json_string())
    if hasattr(type(model), "can_generate"):
        config["architectures"] = [type(model).__name__]
    found = of_config(json_bytes(config))
    if (generation := getattr(model, "generation_config", None)) is not None:
        found.files[GENERATION] = generation.to_json_string().encode()
    found.shapes = _shapes(model)
    return found
