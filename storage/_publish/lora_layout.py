"""Whether an adapted matrix is stored as [out, in], as Linear has it, or as GPT-2's [in, out].

peft goes by a layer's class, which no file records. Its `fan_in_fan_out` is that of the last layer
that it adapted, and so is wrong for some layers of a model that has both kinds.
"""

from __future__ import annotations

from typing import Any

from ...core._arrays import dispatch as arrays
from .lora_adapter import Adapter, plain_name
from .lora_base import Base

# All that use Conv1D in transformers, and all the layers for which they use it.
_FAMILIES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_LAYERS = ("c_attn", "c_fc", "c_proj", "q_attn")


class Layout:
    """Tells which of an adapter's layers are transposed."""

    def __init__(self, base: Base, adapter: Adapter, sources: list[Any]) -> None:
        self._base, self._adapter = base, adapter
        self._live = {
            plain_name(name): type(module).__name__ == "Conv1D"
            for source in sources
            for name, module in getattr(source, "named_modules", tuple)()
            if type(module).__name__ in ("Conv1D", "Linear") and not hasattr(module, "base_layer")
        }
        self._by_shape: dict[str, bool] = {}
        for name in base.paths:
            module, _, last = name.rpartition(".")
            if last == "weight" and len(shape := base.shape(name)) == 2 and shape[0] != shape[1]:
                layer = adapter.layers.get(module)
                if layer and not layer.is_embedding:
                    self._by_shape[module] = arrays.spec_of(layer.parts["B"]).shape[0] == shape[1]
                elif f"{module}.bias" in base.paths:
                    self._by_shape[module] = base.shape(f"{module}.bias") == shape[1:]
        self._squares: dict[str, bool] = {}

    def is_transposed(self, module: str) -> bool:
        """For a square matrix, whose shape fits either way."""
        if module in self._live:
            return self._live[module]
        if (last := module.rpartition(".")[2]) not in self._squares:
            self._squares[last] = self._by_name(last)
        return self._squares[last]

    def _by_name(self, last: str) -> bool:
        config, settings = self._base.config, self._adapter.settings
        kind = "auto_map" not in config and config.get("model_type")
        like_gpt2 = {x for name, x in self._by_shape.items() if name.endswith(_LAYERS)}
        if kind in _FAMILIES or like_gpt2 == {True}:
            return last in _LAYERS
        seen = set(self._by_shape.values())
        if True not in seen and (not settings.transposed or (kind and seen)):
            return False
        adapted = {x for name, x in self._by_shape.items() if name in self._adapter.layers}
        if adapted - {settings.transposed} or len(seen) > 1:
            raise settings.refusal(
                f"its layers {last} are square, in a model with layers both as Linear and as "
                "Conv1D, so the files do not say which these are. Pass the base as a live model"
            )
        return settings.transposed
