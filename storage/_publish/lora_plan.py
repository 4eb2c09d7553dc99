"""Deciding how an adapter can hold each weight of a fine-tune, by the names that peft will see."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_float
from ...core._models.architecture import CONV1D_LAYERS, Architecture, architecture_of
from ...core._models.layouts import live_architectures
from ...core._state.flat import Flat
from ...core._state.torch_parameters import is_module
from ...core._tree.path_text import dotted
from .._errors import UsageError
from .._source.pairing import in_one_layout
from .._source.source import Source
from .lora_base import modules_of, plain_base
from .lora_loading import LoadedBase

LayerKind = Literal["linear", "transposed", "embedding", "convolution"]

_KINDS: Mapping[str, LayerKind] = {
    "Linear": "linear",
    "Conv1D": "transposed",
    "Embedding": "embedding",
    **{f"Conv{n}d": "convolution" for n in (1, 2, 3)},
}
_EMBEDDING = re.compile(r"(\w*emb(ed(ding)?s?)?(_tokens|_positions|_in)?|wte|wpe|shared)")


def _architecture(base: Source, tuned: Source) -> Architecture | None:
    """The fine-tuned model's class comes first, since it may have a new head."""
    for source in (tuned, base):
        if live := live_architectures(Flat.of(source.tree)).get(""):
            return live
        models = source.provenance.configs()
        if [*models] == [""] and (model := architecture_of(models[""].config)):
            return model
    return None


def _arrays(flat: Flat) -> dict[str, Any]:
    return {dotted(path): x for path, x in flat.by_path.items() if arrays.is_array(x)}


def _kind_of(module: Any) -> LayerKind | None:
    """None for a layer whose own `forward` an adapter would miss, or that is never called."""
    # MultiheadAttention reads the weight of its `out_proj`, which has a class of its own.
    if (
        type(module).__name__ == "NonDynamicallyQuantizableLinear"
        or getattr(module, "groups", 1) != 1
    ):
        return None
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return _KINDS.get(owner.__name__)


class TunedModel:
    """A base and its fine-tune, side by side.

    Attributes:
        olds: The base's arrays, by their names in the loaded model. `news` has the fine-tune's.
        modules: The model's layers by name. It is empty if only the weights are known.
        model: The model, if transformers has it.
    """

    def __init__(self, base: Source, tuned: Source) -> None:
        if any(".lora_" in path for path in Flat.of(tuned.tree).paths):
            raise UsageError(
                "The fine-tune has an adapter already. To change its rank, pass "
                "pt.merge_lora(base, adapter) in its place."
            )
        flats = [plain_base(base.tree), plain_base(tuned.tree, "tuned")]
        self.model = _architecture(base, tuned)
        loaded = (
            [LoadedBase(x, {}, self.model, is_live=False).leaves for x in flats]
            if self.model
            else []
        )
        if self.model and all(loaded):
            self.olds, self.news = loaded
            self.modules = modules_of([self.model.model])
        else:
            self.model = None
            self.olds, self.news = (_arrays(plain_base(x)) for x in in_one_layout([base, tuned]))
            self.modules = modules_of([x.tree for x in (base, tuned) if is_module(x.tree)])
        groups: dict[object, list[str]] = {}
        for name, leaf in self.news.items():
            held = self.model.tensors[name] if self.model else self.olds.get(name, leaf)
            key = id(held) if self.model else arrays.tie_key(held) or name
            groups.setdefault(key, []).append(name)
        self.ties = {name: group for group in groups.values() for name in group}
        self._has_conv1d = any(map(self._is_transposed, self.news))

    def _is_transposed(self, name: str) -> bool:
        """Whether its bias shows a weight to be stored as [in, out]."""
        module, shape = name.removesuffix(".weight"), arrays.spec_of(self.news[name]).shape
        bias = self.news.get(f"{module}.bias") if module.endswith(CONV1D_LAYERS) else None
        return bias is not None and arrays.spec_of(bias).shape == shape[1:] != shape[:1]

    def is_paired(self, name: str) -> bool:
        old = self.olds.get(name)
        return (
            old is not None and arrays.spec_of(old).shape == arrays.spec_of(self.news[name]).shape
        )

    def kind(self, name: str) -> LayerKind | None:
        """The kind of layer whose weight this is, if a LoRA can take its change.

        A tied weight has none: peft would add its update twice on merging, or else to one use only.
        """
        module, _, last = name.rpartition(".")
        spec = arrays.spec_of(self.news[name])
        if last != "weight" or not module or len(spec.shape) < 2 or not spec.size:
            return None
        if not self.is_paired(name) or len(self.ties[name]) > 1 or not is_float(spec):
            return None
        if self.modules:
            return _kind_of(self.modules[module]) if module in self.modules else None
        if len(spec.shape) > 2:
            return None
        if _EMBEDDING.fullmatch(module.rpartition(".")[2]):
            return "embedding"
        return "transposed" if self._has_conv1d and module.endswith(CONV1D_LAYERS) else "linear"

    def layer_names(self) -> set[str]:
        """The name of every layer, with those that have no weights if they are known."""
        parts = (name.split(".") for name in self.news)
        return {*self.modules, *(".".join(x[:n]) for x in parts for n in range(1, len(x)))}
