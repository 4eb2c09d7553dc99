"""A LoRA adapter's settings, as peft writes them to adapter_config.json."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ...core._runtime.text import printable
from .._errors import UsageError

# Those that we apply, and those that only chose layers or steered training or initialization.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out", "bias"),
    *("lora_bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights", "peft_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "task_type"),
    *("modules_to_tie", "target_modules_to_tie", "lora_dropout", "inference_mode", "revision"),
    *("base_model_name_or_path", "auto_mapping", "peft_version", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "loftq_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "layer_replication": "layer replication",
    "target_parameters": "LoRA on parameters",
    "trainable_token_indices": "trainable tokens",
    "alora_invocation_tokens": "activated LoRA",
    "megatron_config": "Megatron's parallel layers",
}
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_CHANGING_BASE = {"pissa": "PiSSA", "olora": "OLoRA", "loftq": "LoftQ", "corda": "CorDA"}


class LoraSettings:
    """The settings of an adapter that we can merge. Any other is refused here."""

    def __init__(self, config: Mapping[str, Any], shown: str) -> None:
        self._config, self.shown = config, shown
        kind = config.get("peft_type")
        if (kind := getattr(kind, "value", kind)) != "LORA":
            raise self.unsupported(f"its peft_type is {kind}, and only LORA is merged")
        if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
            name = _CHANGING_BASE.get(str(start).lower().partition("_")[0])
            why = f"{name}, which changed the base" if name else "which may have changed the base"
            raise self.unsupported(f"it has init_lora_weights={start!r}, {why}")
        for key, value in config.items():
            if value and key not in _UNDERSTOOD:
                what = _VARIANTS.get(key, "a setting that pytree-nb does not know")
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
        """peft takes the first pattern that matches the end of the name, from a dot on."""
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
