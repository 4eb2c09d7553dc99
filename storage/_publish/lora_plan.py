"""Deciding how an adapter can hold each weight of a fine-tune, by the names that peft will see."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from ...core._analysis.name_heuristics import is_parameter
from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_float
from ...core._models.architecture import CONV1D_LAYERS, Architecture, architecture_of
from ...core._models.layouts import live_architectures
from ...core._state.flat import Flat
from ...core._state.torch_parameters import is_module, plain_name
from ...core._tree.path_text import dotted, heads
from .._errors import UsageError
from .._source.model_files import ModelFiles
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
_EMBEDDING = re.compile(
    r"(\w*emb(ed(ding)?s?)?(_tokens|_positions|_in)?|wte|wpe|shared|tok(en)?s?)"
)


_LINEAR = re.compile(
    r".*(fc|lin|proj|dense|head|mlp|att|classifier).*|[qkvo]|w[qkvo\d]|gate|up|down"
)
_MAMBA_TYPES = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")
"""The models in which peft refuses to adapt the layers `out_proj` and `conv1d`."""


class _Side:
    """The base or the fine-tune: the one model in a source, without any wrappers' names.

    Attributes:
        model: The model, if transformers has it.
        outside: The weights that the source has beside that model.
    """

    def __init__(self, source: Source, what: str) -> None:
        flat, models = plain_base(source.tree, what), source.provenance.configs()
        # A module of the user's own is adapted as a whole, whatever models lie within it.
        if is_module(source.tree) and any(map(plain_name, models)):
            models = {}
        ((prefix, files),) = models.items() if len(models) == 1 else [("", ModelFiles())]
        named = [(dotted(path), x) for path, x in flat.by_path.items() if arrays.is_array(x)]
        start, self.config = dotted(prefix), files.config
        self.leaves = {
            plain_name(k.removeprefix(start)): x for k, x in named if k.startswith(start)
        }
        self.outside = [k for k, _ in named if not k.startswith(start) and is_parameter(k)]
        if len(models) > 1 or any(
            re.search(r"(^|\.)(state\.\d+|param_groups)\.", x) for x in self.leaves
        ):
            raise UsageError(
                f"The {what} source holds more than one model's weights. Pass the model alone, as "
                'in pt.open(path)["model"].'
            )
        live = live_architectures(Flat.of(source.tree)).get(prefix)
        is_usable = live is not None and all(plain_name(x) == x for x in live.tensors)
        self.model = live if is_usable else architecture_of(self.config)
        own = modules_of([source.tree] if is_module(source.tree) else [])
        self.modules = {plain_name(name): x for name, x in own.items()}


@functools.cache
def _code_of(cls: type) -> tuple[str, str]:
    """The source of a module's `forward`, and that of all its methods that may run in one."""
    texts = {}
    for name, method in ((k, x) for base in cls.__mro__[::-1] for k, x in vars(base).items()):
        if inspect.isfunction(method) and method.__module__ != "torch.nn.modules.module":
            with suppress(OSError):
                texts[name] = (
                    "" if re.search("init|reset|load", name) else inspect.getsource(method)
                )
    return texts.get("forward", ""), "".join(texts.values())


def _is_bypassed(parent: Any, name: str) -> bool:
    """Whether a layer's parent uses it in a way that peft's wrapper would miss, or would break."""
    cls: Any = type(parent)
    (forward, code), own = _code_of(cls), re.escape(f"self.{name}.")
    reads_weight = re.search(rf"{own}weight\b(?!\.(dtype|device|shape|size))", code)
    reads_setting = re.search(f"{own}(stride|kernel_size|padding|dilation|num_embeddings)", code)
    return bool(reads_setting or (reads_weight and f"self.{name}(" not in forward))


class TunedModel:
    """A base and its fine-tune, side by side.

    Attributes:
        olds: The base's arrays, by their names in the loaded model. `news` has the fine-tune's.
        modules: The model's layers by name. It is empty if only the weights are known.
        model: The model, if transformers has it. The fine-tune's class comes first.
        ties: For each name, all those that share its array both in the base and in the fine-tune.
        untied: The names that share an array in the base only.
        strays: The names for which the other side, or the model, has no place.
    """

    def __init__(self, base: Source, tuned: Source) -> None:
        if any(".lora_" in path for path in Flat.of(tuned.tree).paths):
            raise UsageError(
                "The fine-tune has an adapter already. To change its rank, pass "
                "pt.merge_lora(base, adapter) in its place."
            )
        old, new = _Side(base, "base"), _Side(tuned, "tuned")
        self.configs, self.model = (old.config, new.config), new.model or old.model
        self.olds, self.news, self.modules = old.leaves, new.leaves, old.modules | new.modules
        self.strays: list[str] = []
        loaded = [
            LoadedBase(Flat(x.leaves), {}, self.model, is_live=False)
            for x in (old, new)
            if self.model
        ]
        if self.model and all(x.leaves for x in loaded):
            self.olds, self.news = (x.leaves for x in loaded)
            self.modules, self.strays = modules_of([self.model.model]), loaded[1].unused
        else:
            self.model = None
        self.strays += new.outside
        self.strays += (name for name in self.olds if name not in self.news)
        self.ties: dict[str, list[str]] = {}
        self.untied: set[str] = set()
        self._find_ties(old.model if self.model else None)
        self._has_conv1d = any(map(self._is_transposed, self.news))

    def _find_ties(self, base: Architecture | None) -> None:
        """The base's ties count, since peft adapts the base."""
        tensors = self.model.tensors if self.model else {}
        if base and base.tensors.keys() >= tensors.keys():
            tensors = base.tensors
        groups: dict[object, list[str]] = {}
        for name, leaf in self.news.items():
            key = id(tensors[name]) if tensors else arrays.tie_key(self.olds.get(name, leaf))
            groups.setdefault(key or name, []).append(name)
        for group in groups.values():
            first, *others = (self.news[name] for name in group)
            if all(x is first or arrays.same_values(x, first) for x in others):
                self.ties |= dict.fromkeys(group, group)
            else:
                self.ties |= {name: [name] for name in group}
                self.untied.update(group)
            if old := [self.olds[name] for name in group if name in self.olds]:
                self.olds |= {name: old[0] for name in group if name not in self.olds}

    def _kind_of(self, name: str) -> LayerKind | None:
        """None for a layer whose LoRA would not be used, or that peft does not adapt."""
        module, (parent, _, last) = self.modules[name], name.rpartition(".")
        if self.configs[0].get("model_type") in _MAMBA_TYPES and last in ("out_proj", "conv1d"):
            return None
        if getattr(module, "groups", 1) != 1 or _is_bypassed(self.modules.get(parent), last):
            return None
        return _KINDS.get(next(x for x in type(module).__mro__ if "forward" in vars(x)).__name__)

    def _is_transposed(self, name: str) -> bool:
        """Whether its bias shows a weight to be stored as [in, out]."""
        module, shape = name.removesuffix(".weight"), arrays.spec_of(self.news[name]).shape
        bias = self.news.get(f"{module}.bias") if module.endswith(CONV1D_LAYERS) else None
        return bias is not None and arrays.spec_of(bias).shape == shape[1:] != shape[:1]

    def is_shared(self, name: str) -> bool:
        """Whether the base uses this weight in several places."""
        return len(self.ties[name]) > 1 or name in self.untied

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
        if not self.is_paired(name) or self.is_shared(name) or not is_float(spec):
            return None
        if self.modules:
            return self._kind_of(module) if module in self.modules else None
        if len(spec.shape) > 2:
            return None
        own, has_bias = module.rpartition(".")[2], f"{module}.bias" in self.news
        if _EMBEDDING.fullmatch(own) and not has_bias:
            return "embedding"
        if not has_bias and not _LINEAR.fullmatch(own):  # it could be either
            return None
        return "transposed" if self._has_conv1d and module.endswith(CONV1D_LAYERS) else "linear"

    def layer_names(self) -> set[str]:
        """The name of every layer, with those that have no weights if they are known."""
        return {*self.modules, *(layer for name in self.news for layer in heads(name)[:-1])}
