"""The settings of a LoRA adapter, as peft writes them to adapter_config.json."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ...core._runtime.text import printable
from .._errors import UsageError

# The settings that we apply, and those that only chose layers or steered training.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out", "bias"),
    *("lora_bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights", "peft_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "task_type"),
    *("modules_to_tie", "target_modules_to_tie", "lora_dropout", "inference_mode", "revision"),
    *("base_model_name_or_path", "auto_mapping", "peft_version", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "loftq_config", "corda_config", "astra_config"),
    *("lora_ga_config", "target_parameters"),
}
_UNSUPPORTED_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "layer_replication": "layer replication",
    "trainable_token_indices": "trainable tokens",
    "alora_invocation_tokens": "activated LoRA",
    "megatron_config": "Megatron's parallel layers",
}
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_INITS_THAT_CHANGE_BASE = {"pissa": "PiSSA", "olora": "OLoRA", "loftq": "LoftQ", "corda": "CorDA"}
_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
"""The layers that peft trains whole for a task, whether or not the settings list them."""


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
        self.heads = _HEADS.get(self.task, ())
        mapping = config.get("auto_mapping")
        self.base_class = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        self._copied = (*map(str, config.get("modules_to_save") or ()), *self.heads)
        self._parameters = {*map(str, config.get("target_parameters") or ())}
        self._patterns = {key: self._parsed(key) for key in ("rank_pattern", "alpha_pattern")}

    def refusal(self, reason: str) -> UsageError:
        return UsageError(printable(f"Cannot merge {self.shown}: {reason}."))

    def unsupported(self, reason: str) -> UsageError:
        return self.refusal(f"{reason}. Merge it with peft")

    def _parsed(self, key: str) -> _Patterns:
        try:
            return _Patterns(self._config.get(key) or {})
        except (re.error, TypeError, AttributeError) as error:
            raise self.refusal(f"its {key} is malformed ({error})") from None

    def _value(self, module: str, patterns: str, default: str) -> float:
        """A module's rank or alpha."""
        value: Any = self._patterns[patterns].get(module, self._config.get(default, 8))
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self.refusal(f"its {default} for {module} is {value!r}, and not a number")
        return float(value)

    def scale(self, module: str, rank: float) -> float:
        """The factor of a layer's update, whose tensors have this rank."""
        if (stated := self._value(module, "rank_pattern", "r")) != rank or not rank:
            raise self.refusal(f"{module} has rank {rank:g}, but its settings give {stated:g}")
        alpha = self._value(module, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def copies(self, name: str) -> bool:
        """Whether a tensor lies in one of `modules_to_save`, which are trained as copies."""
        return _lies_in(name, self._copied)

    def trains_bias(self, is_adapted: bool) -> bool:
        """Whether the bias of a layer with or without an adapter is trained."""
        return self._config.get("bias") in ("all", "lora_only" if is_adapted else "all")

    def is_head(self, name: str) -> bool:
        """Whether a tensor lies in the head of the adapter's task, which a base need not have."""
        return _lies_in(name, self.heads)

    def targets_parameter(self, name: str) -> bool:
        """Whether a weight is one of `target_parameters`, which are adapted without their layer."""
        return bool(self._parameters) and not self._parameters.isdisjoint(_endings(name))


def _endings(name: str) -> list[str]:
    """`a.b.c`, `b.c` and `c`."""
    return [name.split(".", n)[-1] for n in range(name.count(".") + 1)]


def _lies_in(name: str, ends: tuple[str, ...]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:n]).endswith(ends) for n in range(1, len(parts)))


class _Patterns:
    """Values by patterns of the ends of modules' names. As in peft, the first match wins.

    Some tools list every module, so plain names are looked up, and not tried in turn.
    """

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = list(values.values())
        plain = {key: re.fullmatch(r"\^?[\w-]+(\.[\w-]+)+|\^?[\w-]+", key) for key in values}
        self._names = {key: n for n, key in enumerate(values) if plain[key]}
        others = ((n, key) for n, key in enumerate(values) if not plain[key])
        self._others = [(n, re.compile(rf"(.*\.)?({key})$")) for n, key in others]

    def get(self, module: str, default: object) -> object:
        ends = [f"^{module}", *_endings(module)]
        found = [self._names[end] for end in ends if end in self._names]
        found += [n for n, pattern in self._others if pattern.match(module)]
        return self._values[min(found)] if found else default
