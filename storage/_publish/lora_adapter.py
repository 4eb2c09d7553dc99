"""Reading a LoRA adapter: its settings, and what each of its tensors is for."""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass, field
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import Shape
from ...core._state.flat import Flat
from ...core._tree.path_text import dotted
from .._errors import UsageError
from .._foreign.files import file_in, read_json
from .._foreign.refusals import blaming
from .._open.checkpoint import Checkpoint
from .._source.model_files import folder_of
from .._source.source import resolve
from .lora_config import LoraSettings

PEFT_PREFIX = "base_model.model."
_SETTINGS = "adapter_config.json"
_PART = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB])|(B\.bias))")


@dataclass
class Layer:
    """The tensors of one adapted layer: "A", "B" and perhaps "B.bias"."""

    is_embedding: bool
    parts: dict[str, Any] = field(default_factory=dict)


@dataclass
class Adapter:
    """An adapter's tensors, by the names that they have in the model.

    Attributes:
        layers: By the module's name.
        saved: Whole tensors that were loaded into the model's own, such as biases and embeddings.
        copies: Those of `modules_to_save`. They replace the model's, and so undo a tie.
    """

    settings: LoraSettings
    layers: dict[str, Layer] = field(default_factory=dict)
    saved: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Any] = field(default_factory=dict)


def plain_name(name: str) -> str:
    """A name without the levels that peft's wrappers add."""
    name = name.removeprefix(PEFT_PREFIX)
    return re.sub(r"\.(base_layer|original_module|modules_to_save)(?=\.|$)", "", name)


def read_adapter(source: Any, base_shapes: set[Shape]) -> Adapter:
    tensors: object = source
    if (saved := resolve(source).origin) is not None:
        adapter = Adapter(_settings_beside(saved))
    elif isinstance(getattr(source, "peft_config", None), dict):
        adapter, tensors = _of_live(source, base_shapes)
    else:
        raise UsageError(
            f"An adapter is a folder or a step with an {_SETTINGS}, or a PeftModel; got "
            f"{type(source).__name__}, which does not say how its tensors are scaled."
        )
    settings = adapter.settings
    for path, leaf in Flat.of(tensors).by_path.items():
        if not arrays.is_array(leaf):
            raise settings.refusal(f"its {path} is no array")
        if found := _PART.fullmatch(name := plain_name(dotted(path))):
            layer = adapter.layers.setdefault(found[1], Layer(bool(found[3])))
            layer.parts[found[2] or found[3] or found[4]] = leaf
        elif ".lora_" in name:
            raise settings.unsupported(f"its tensor {name} is no part of a plain LoRA")
        elif settings.copies(name) and ".original_module." not in path:
            adapter.copies[name] = leaf
        else:
            adapter.saved[name] = leaf
    for module, layer in adapter.layers.items():
        if lacking := sorted({"A", "B"} - layer.parts.keys()):
            raise settings.refusal(f"it lacks lora_{lacking[0]} of {module}")
    if not adapter.layers:
        raise settings.refusal("it holds no lora_A or lora_B")
    return adapter


def _settings_beside(checkpoint: Checkpoint) -> LoraSettings:
    with blaming(str(folder := folder_of(checkpoint))):
        if not folder.has(_SETTINGS):
            raise UsageError(
                f"{folder} has no {_SETTINGS}, so it is no adapter of peft's. "
                "The base comes first: merge_lora(base, adapter)."
            )
    with blaming(str(folder.child(_SETTINGS))):
        config = dict(read_json(file_in(folder, _SETTINGS)))
    return LoraSettings(config, checkpoint._name)


def _of_live(model: Any, base_shapes: set[Shape]) -> tuple[Adapter, object]:
    active = model.active_adapters
    names = active() if callable(active) else active
    if len(names) != 1:
        raise UsageError(
            f"The model has {len(names)} active adapters. Choose one with set_adapter."
        )
    settings = LoraSettings(model.peft_config[names[0]].to_dict(), f"the adapter {names[0]!r}")
    # Left to itself, peft would ask the Hub whether the vocabulary has grown.
    embedding = getattr(model, "get_input_embeddings", lambda: None)()
    weight = getattr(embedding, "weight", None)
    resized = weight is not None and tuple(weight.shape) not in base_shapes
    state = importlib.import_module("peft").get_peft_model_state_dict(
        model, adapter_name=names[0], save_embedding_layers=resized
    )
    if resized:
        refuse_merged(model)
    return Adapter(settings), state


def refuse_merged(model: Any) -> None:
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise UsageError(
            "The model's adapter is merged into its weights already, and would be added twice. "
            "Call its unmerge_adapter() first."
        )
