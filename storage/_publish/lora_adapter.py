"""Reading a LoRA adapter: its settings, and what each of its tensors is for."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import Shape
from ...core._runtime.text import printable
from ...core._state.flat import Flat
from ...core._tree.path_text import dotted
from .._errors import UsageError
from .._foreign.files import file_in, read_json
from .._foreign.refusals import blaming
from .._open.checkpoint import Checkpoint
from .._source.model_files import folder_of
from .._source.source import resolve

# The settings that we apply, and those that only chose layers or steered training.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out", "bias"),
    *("lora_bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights", "peft_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "task_type"),
    *("modules_to_tie", "target_modules_to_tie", "lora_dropout", "inference_mode", "revision"),
    *("base_model_name_or_path", "auto_mapping", "peft_version", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "loftq_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
_UNSUPPORTED_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "layer_replication": "layer replication",
    "target_parameters": "LoRA on parameters",
    "trainable_token_indices": "trainable tokens",
    "alora_invocation_tokens": "activated LoRA",
    "megatron_config": "Megatron's parallel layers",
}
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_INITS_THAT_CHANGE_BASE = {"pissa": "PiSSA", "olora": "OLoRA", "loftq": "LoftQ", "corda": "CorDA"}


class LoraSettings:
    """The contents of adapter_config.json. It raises for an adapter that we cannot merge."""

    def __init__(self, config: Mapping[str, Any], shown: str) -> None:
        self._config, self.shown = config, shown
        kind = config.get("peft_type")
        if (kind := getattr(kind, "value", kind)) != "LORA":
            raise self.unsupported(f"its peft_type is {kind}, and only LORA is merged")
        if (start := config.get("init_lora_weights")) not in _PLAIN_INITS:
            name = _INITS_THAT_CHANGE_BASE.get(str(start).lower().partition("_")[0])
            why = f"{name}, which changed the base" if name else "which may have changed the base"
            raise self.unsupported(f"it has init_lora_weights={start!r}, {why}")
        for key, value in config.items():
            if value and key not in _UNDERSTOOD:
                what = _UNSUPPORTED_VARIANTS.get(key, "a setting that pytree-nb does not know")
                raise self.unsupported(f"it uses {what} ({key})")
        self.transposed = bool(config.get("fan_in_fan_out"))
        self.keeps_ties = bool(config.get("ensure_weight_tying"))
        task = config.get("task_type")
        self.task = str(getattr(task, "value", task) or "")

    def refusal(self, reason: str) -> UsageError:
        return UsageError(printable(f"Cannot merge {self.shown}: {reason}."))

    def unsupported(self, reason: str) -> UsageError:
        return self.refusal(f"{reason}. Merge it with peft")

    def _value(self, module: str, patterns: str, default: str) -> float:
        """A module's rank or alpha. As in peft, the first matching pattern wins."""
        try:
            by_pattern = self._config.get(patterns) or {}
            keys = (key for key in by_pattern if re.match(rf"(.*\.)?({key})$", module))
            value = by_pattern.get(next(keys, module), self._config.get(default, 8))
        except (re.error, TypeError, AttributeError) as error:
            raise self.refusal(f"its {patterns} is malformed ({error})") from None
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self.refusal(f"its {default} for {module} is {value!r}, and not a number")
        return float(value)

    def scale(self, module: str, rank: int) -> float:
        """The factor of a layer's update, whose tensors have this rank."""
        if (stated := self._value(module, "rank_pattern", "r")) != rank or not rank:
            raise self.refusal(f"{module} has rank {rank}, but its settings give {stated:g}")
        alpha = self._value(module, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def copies(self, name: str) -> bool:
        """Whether a tensor lies in one of `modules_to_save`, which are trained as copies."""
        parts = name.split(".")
        above = [".".join(parts[:i]) for i in range(1, len(parts))]
        ends = tuple(map(str, self._config.get("modules_to_save") or ()))
        return any(module.endswith(ends) for module in above)


PEFT_PREFIX = "base_model.model."
_SETTINGS = "adapter_config.json"
_PART = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB])|(B\.bias))")


@dataclass
class LoraLayer:
    """The tensors of one adapted layer: "A", "B" and perhaps "B.bias"."""

    is_embedding: bool
    parts: dict[str, Any] = field(default_factory=dict)


@dataclass
class LoraAdapter:
    """An adapter's tensors, by the names that they have in the model.

    Attributes:
        layers: By the module's name.
        saved: Whole tensors that were loaded into the model's own, such as biases and embeddings.
        copies: The tensors of `modules_to_save`. They replace the model's, and so undo a tie.
    """

    settings: LoraSettings
    layers: dict[str, LoraLayer] = field(default_factory=dict)
    saved: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Any] = field(default_factory=dict)


def plain_name(name: str) -> str:
    """A name without the levels that peft's wrappers add."""
    name = name.removeprefix(PEFT_PREFIX)
    return re.sub(r"\.(base_layer|original_module|modules_to_save)(?=\.|$)", "", name)


def read_adapter(source: Any, base_shapes: set[Shape]) -> LoraAdapter:
    tensors: object = source
    if (saved := resolve(source).checkpoint) is not None:
        adapter = LoraAdapter(_settings_beside(saved))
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
            layer = adapter.layers.setdefault(found[1], LoraLayer(bool(found[3])))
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


def _of_live(model: Any, base_shapes: set[Shape]) -> tuple[LoraAdapter, object]:
    active = model.active_adapters
    names = active() if callable(active) else active
    if len(names) != 1:
        raise UsageError(
            f"The model has {len(names)} active adapters. Choose one with set_adapter."
        )
    settings = LoraSettings(model.peft_config[names[0]].to_dict(), f"the adapter {names[0]!r}")
    # Without `save_embedding_layers`, peft would ask the Hub whether the vocabulary has grown.
    embedding = getattr(model, "get_input_embeddings", lambda: None)()
    weight = getattr(embedding, "weight", None)
    resized = weight is not None and tuple(weight.shape) not in base_shapes
    state = importlib.import_module("peft").get_peft_model_state_dict(
        model, adapter_name=names[0], save_embedding_layers=resized
    )
    if resized:
        refuse_merged(model)
    return LoraAdapter(settings), state


def refuse_merged(model: Any) -> None:
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise UsageError(
            "The model's adapter is merged into its weights already, and would be added twice. "
            "Call its unmerge_adapter() first."
        )
