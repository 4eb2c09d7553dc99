"""The configuration and the tokenizer's files that go with a model's weights."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import Shape
from ...core._remedies import Mention, Message
from ...core._state.flat import Flat
from ...core._state.path_mapping import PathMapping
from .._errors import CheckpointError, Refusal, UsageError, explained
from .._foreign.files import file_in, read_json, visible_names
from .._foreign.refusals import blaming
from .._limits import MAX_BYTES
from .._native.layouts import source_place
from .._open.checkpoint import Checkpoint
from .._places.protocol import Options, Readable
from .._sources import is_path, is_saved, open_source
from .names import dotted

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
        config: Empty if there is none.
        files: By name, with the configuration as it was found.
        shapes: Those of the weights that this configuration came with, if any, by name.
    """

    config: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)


class Derived(PathMapping):
    """A source that was made from a model, and has that model's configuration."""

    def __init__(self, root: object, model: object) -> None:
        self._top, self._model = root, model

    @property
    def _loose_keys(self) -> bool:
        return True

    def _root(self) -> object:
        return self._top

    def _below(self, path: str) -> Derived:
        return Derived(self._flat.nodes[path], None)

    def __repr__(self) -> str:
        return f"<merged source of {len(self):,} leaves>"


def is_carried(name: str) -> bool:
    return name == CONFIG or _CARRIED.fullmatch(name) is not None


def json_bytes(value: object) -> bytes:
    """Keys keep their order: that of a configuration's labels may matter to its reader."""
    return (json.dumps(value, indent=2) + "\n").encode()


def own_config(tree: object) -> dict[str, Any]:
    """The configuration of a source that is a model. It is empty for any other."""
    if isinstance(tree, Derived):
        return own_config(tree._model)
    if isinstance(tree, Checkpoint):
        folder = _own_folder(tree)
        return _config_in(folder, CONFIG) if folder else {}
    return _of_live(tree).config if _is_config(getattr(tree, "config", None)) else {}


def own_files(tree: object) -> ModelFiles:
    """Those of a source that is itself a model or a model's folder."""
    if isinstance(tree, Derived):
        return own_files(tree._model)
    if isinstance(tree, Checkpoint):
        folder = _own_folder(tree)
        return _of_folder(folder, tree) if folder else ModelFiles()
    return _of_live(tree) if _is_config(getattr(tree, "config", None)) else ModelFiles()


def named_files(source: object, options: Options) -> ModelFiles:
    """Those that `config_from` names. It is an error if there is no configuration."""
    if is_path(source):
        place = source_place(source, options)
        if "@" not in os.fsdecode(source) or place.is_local:  # else it may be a step on the Hub
            with explained("open", place):
                if place.kind() == "folder" and place.has(CONFIG):
                    return _of_folder(place, _weights_in(source, options))
                if place.kind() == "file" and re.search(r"(?<!\.index)\.json$", str(place)):
                    name = os.path.basename(str(place))
                    return _of_folder(place.parent(), None, name)
    if is_saved(source) or isinstance(source, Checkpoint):
        try:
            opened = open_source(source, options)
        except CheckpointError as error:
            raise UsageError(Message(Mention("config_from"), f" is no model: {error}")) from error
        if not (folder := folder_of(opened)).has(CONFIG):
            raise UsageError(
                Message(
                    f"There is no {CONFIG} in {folder}. Give ",
                    Mention("config_from"),
                    " the model that these weights are for; for an adapter, that is its base.",
                )
            )
        return _of_folder(folder, opened)
    if isinstance(source, Mapping) and "model_type" in source:
        return _of_config(json_bytes(dict(source)))
    if _is_config(source):
        return _of_config(source.to_json_string().encode())  # type: ignore[attr-defined]
    if (found := own_files(source)).config:
        return found
    raise UsageError(
        Message(
            Mention("config_from"),
            " takes a model's folder, hf://org/model, a run's step, or a model or configuration "
            f"of transformers; got {type(source).__name__}.",
        )
    )


def folder_of(checkpoint: Checkpoint) -> Readable:
    """The folder that it is, or in which it lies."""
    place = checkpoint._contents.place
    with explained("open", place):
        return place if place.kind() == "folder" else place.parent()


def _own_folder(checkpoint: Checkpoint) -> Readable | None:
    """A config.json beside a file with any other name may be that of another model."""
    folder = folder_of(checkpoint)
    name = os.path.basename(str(checkpoint._contents.place))
    is_model = folder is checkpoint._contents.place or _USUAL_FILE.fullmatch(name)
    with explained("open", folder):
        return folder if is_model and folder.has(CONFIG) else None


def _weights_in(path: object, options: Options) -> Checkpoint | None:
    """Only their names are wanted, so a folder without weights that we can read is no fault."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return open_source(path, options)
    except CheckpointError:
        return None


def _config_in(folder: Readable, name: str) -> dict[str, Any]:
    with blaming(str(folder.child(name))):
        config = read_json(file_in(folder, name))
    if not isinstance(config, dict):
        raise UsageError(f"{folder.child(name)} is not a model's configuration.")
    return config


def _of_folder(folder: Readable, weights: object, config_name: str = CONFIG) -> ModelFiles:
    config = _config_in(folder, config_name)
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
    leaves = Flat.of(weights).by_path
    found = {dotted(path): x.shape for path, x in leaves.items() if arrays.is_array(x)}
    return {} if any(".lora_" in name for name in found) else found


def _is_config(value: object) -> bool:
    return hasattr(type(value), "to_json_string") and hasattr(value, "model_type")


def _of_config(text: bytes) -> ModelFiles:
    return ModelFiles(json.loads(text), {CONFIG: text})


def _of_live(model: Any) -> ModelFiles:
    # A compiled model and an adapter's wrapper pass for the model within them.
    inner = (x for x in getattr(model, "modules", tuple)() if hasattr(type(x), "can_generate"))
    model = next(inner, model)
    config = json.loads(model.config.to_json_string())
    if hasattr(type(model), "can_generate"):
        config["architectures"] = [type(model).__name__]
    found = _of_config(json_bytes(config))
    if (generation := getattr(model, "generation_config", None)) is not None:
        found.files[GENERATION] = generation.to_json_string().encode()
    found.shapes = _shapes(model)
    return found
