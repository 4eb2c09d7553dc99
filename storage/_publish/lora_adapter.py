"""Reading a LoRA adapter, and telling what each of its tensors is for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import Shape
from ...core._runtime.text import listing, printable
from ...core._state.flat import Flat
from ...core._tree.path_text import dotted
from .._errors import UsageError
from .._foreign.files import file_in, read_json
from .._foreign.refusals import blaming
from .._open.checkpoint import Checkpoint
from .._source.model_files import folder_of, live_adapter
from .._source.source import Source
from .conventions import is_of_tokens
from .lora_settings import LoraSettings

PEFT_PREFIX = "base_model.model."
SETTINGS = "adapter_config.json"
_PART = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB])|(B\.bias))")
_NESTING = re.compile(r"((?:\.base_layer)*)\.lora_")
_TWICE = (
    "The model's adapter is merged into its weights already, and would be added twice. "
    "Call its unmerge_adapter() first."
)
_OTHER_TOOLS = {
    r"\.(hada_w1_a|lokr_w1)": "LyCORIS",
    r"\.lora_(down|up)\.weight$": "kohya's scripts or ComfyUI",
    r"[._]lora\.(down|up)\.weight$|^(unet|transformer|text_encoder\w*)\..*\.lora_A\.": "diffusers",
    r"\.weight\.lora_a$": "llama.cpp",
    r"\.lora_a\.weight$": "torchtune",
    r"\.lora_a$": "MLX",
}
"""Whose LoRA file has a name like this. Each scales and names layers in its own way."""


@dataclass
class LoraLayer:
    """The tensors of one adapted layer: "A", "B" and perhaps "B.bias".

    Attributes:
        module: The layer's name in the model.
        trained_as: Its name in the adapter's file, to which the settings refer.
        depth: The number of peft's wrappers around this one's, where it adapts several weights.
    """

    module: str
    trained_as: str
    depth: int
    is_embedding: bool
    parts: dict[str, Any] = field(default_factory=dict)


@dataclass
class LoraAdapter:
    """An adapter's tensors, by the names that they have in the model.

    Attributes:
        layers: By the module's name. Fused experts have one for each weight.
        saved: Whole tensors that were loaded into the model's own, such as biases and embeddings.
        copies: The tensors of `modules_to_save`. They replace the model's, and so undo a tie.
        frozen: If the whole model is at hand, its other weights.
    """

    settings: LoraSettings
    layers: dict[str, list[LoraLayer]] = field(default_factory=dict)
    saved: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Any] = field(default_factory=dict)
    frozen: dict[str, Any] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.layers, *self.saved, *self.copies]

    def renamed(self, names: Mapping[str, str]) -> LoraAdapter:
        return LoraAdapter(
            self.settings,
            {names[k]: [replace(x, module=names[k]) for x in xs] for k, xs in self.layers.items()},
            {names[name]: leaf for name, leaf in self.saved.items()},
            {names[name]: leaf for name, leaf in self.copies.items()},
            self.frozen,
        )

    def supply(self, names: Iterable[str]) -> None:
        """Take these weights, which the base lacks, from the adapter's own model if it has them."""
        for name in names:
            if (leaf := self.saved.pop(name, self.frozen.get(name))) is not None:
                self.copies.setdefault(name, leaf)


def plain_name(name: str) -> str:
    """A name without the levels that peft's wrappers add."""
    name = name.removeprefix(PEFT_PREFIX)
    return re.sub(r"\.(base_layer|original_module|modules_to_save)(?=\.|$)", "", name)


def read_adapter(given: Source, base_shapes: set[Shape]) -> LoraAdapter:
    source = tensors = given.tree
    if whole := _in_whole_model(given):
        adapter, tensors = _of_whole_model(given, *whole, base_shapes)
    elif given.checkpoint is not None:
        adapter = LoraAdapter(_settings_beside(given.checkpoint))
    else:
        raise UsageError(
            f"An adapter is a folder or a step with an {SETTINGS}, or a PeftModel; got "
            f"{type(source).__name__}, which does not say how its tensors are scaled."
        )
    settings, layers = adapter.settings, dict[tuple[str, int], LoraLayer]()
    for path, leaf in Flat.of(tensors).by_path.items():
        if not arrays.is_array(leaf):
            raise settings.refusal(f"its {path} is no array")
        if found := _PART.fullmatch(name := plain_name(dotted(path))):
            module, depth = found[1], _NESTING.findall(dotted(path))[-1].count(".")
            new = LoraLayer(module, module, depth, bool(found[3]))
            layer = layers.setdefault((module, depth), new)
            layer.parts[found[2] or found[3] or found[4]] = leaf
        elif ".lora_" in name:
            raise settings.unsupported(f"its tensor {name} is no part of a plain LoRA")
        elif settings.copies(name) and ".original_module." not in path:
            adapter.copies[name] = leaf
        else:
            adapter.saved[name] = leaf
    for (module, _), layer in layers.items():
        adapter.layers.setdefault(module, []).append(layer)
        if lacking := sorted({"A", "B"} - layer.parts.keys()):
            raise settings.refusal(f"it lacks lora_{lacking[0]} of {module}")
    if not adapter.layers:
        raise settings.refusal("it holds no lora_A or lora_B")
    return adapter


def _settings_beside(checkpoint: Checkpoint) -> LoraSettings:
    config: dict[str, Any] = {}
    with blaming(str(folder := folder_of(checkpoint))):
        if has_settings := folder.has(SETTINGS):
            with blaming(str(folder.child(SETTINGS))):
                config = dict(read_json(file_in(folder, SETTINGS)))
    names = [dotted(path) for path in checkpoint]
    for pattern, tool in _OTHER_TOOLS.items() if "peft_type" not in config else ():
        if name := next(filter(re.compile(pattern).search, names), None):
            raise UsageError(
                printable(f"{checkpoint._name} is a LoRA file of {tool}, with names like {name}. ")
                + "Only peft's adapters are merged. Merge it with the tool that wrote it."
            )
    if not has_settings and any(".lora_" in name for name in names):
        raise UsageError(
            f"{folder} has no {SETTINGS}, which says how the adapter's tensors are scaled. "
            "peft's save_pretrained writes one."
        )
    if not has_settings:
        raise UsageError(
            f"{folder} has no {SETTINGS}, so it is no adapter of peft's. "
            "The base comes first: merge_lora(base, adapter)."
        )
    return LoraSettings(config, checkpoint._name)


def _in_whole_model(source: Source) -> tuple[str, dict[str, Any]] | None:
    """The prefix and the adapter of a live PeftModel, or of one that was saved whole."""
    if isinstance(getattr(model := source.tree, "peft_config", None), dict):
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        if (adapter := live_adapter(inner)) is None:
            raise UsageError("The model has several active adapters, or none. Use set_adapter.")
        return "" if inner is model else PEFT_PREFIX, adapter
    models = source.provenance.configs() if source.checkpoint is not None else {}
    found = {prefix: x.adapter for prefix, x in models.items() if x.adapter}
    if len(found) > 1:
        keys = [prefix.rpartition("/")[0] for prefix in found]
        raise UsageError(
            printable(f"{source.name} holds several adapters: {listing(keys)}. Pass one of them, ")
            + f"as pt.open({source.name!r})[{keys[0]!r}]"
        )
    return next(((dotted(prefix), adapter) for prefix, adapter in found.items()), None)


def _of_whole_model(
    source: Source, prefix: str, record: dict[str, Any], base_shapes: set[Shape]
) -> tuple[LoraAdapter, dict[str, object]]:
    """The adapter in a model, and the tensors that training has changed."""
    own, trained = record["name"], set(record["trained"])
    adapter = LoraAdapter(LoraSettings(record["settings"], source.name or f"the adapter {own!r}"))
    leaves = {dotted(path): leaf for path, leaf in Flat.of(source.tree).by_path.items()}
    state: dict[str, object] = {}
    for name in (x.removeprefix(prefix) for x in leaves if x.startswith(prefix)):
        leaf, is_adapted = leaves[prefix + name], ".base_layer." in name
        if found := re.fullmatch(r"(.*\.(?:lora_\w+|modules_to_save))\.([^.]+)(.*)", name):
            state |= {found[1] + found[3]: leaf} if found[2] == own else {}
        elif arrays.is_array(leaf) and ".original_module." not in name:
            is_bias = name.endswith("bias") and adapter.settings.trains_bias(is_adapted)
            has_grown = is_of_tokens(plain_name(name)) and tuple(leaf.shape) not in base_shapes
            if not (name in trained or is_bias or has_grown):
                adapter.frozen[plain_name(name)] = leaf
            elif is_adapted and record["merged"]:
                raise UsageError(_TWICE)
            else:
                state[name] = leaf
    return adapter, state


def refuse_merged(model: Any) -> None:
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise UsageError(_TWICE)
