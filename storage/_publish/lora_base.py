"""Finding an adapter's layers in a base model, whose file may name and tie them in its own way."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.grid import Shape
from ...core._libraries.transformers_private import is_installed
from ...core._models.architecture import CONV1D_LAYERS, INSTALL, Architecture, is_conv1d
from ...core._models.configs import Config
from ...core._quantized.search import quantized_weights
from ...core._runtime.text import printable
from ...core._state.flat import Flat
from ...core._state.prune import detached
from ...core._state.spill import Spill
from ...core._tree.path_text import dotted
from .._errors import UsageError
from .conventions import embedding_among, tied_to, ties_embeddings
from .lora_adapter import LoraAdapter, LoraLayer, plain_name, refuse_merged

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


def plain_base(tree: Any, what: str = "base") -> Flat:
    """The base's own weights, each with a known shape. Raises if they are quantized."""
    flat = Spill().settled_tree(_unwrapped(tree, Flat(detached(Flat.of(tree).root))))
    if found := quantized_weights(flat.root):
        raise UsageError(
            printable(
                f"The {what} model is quantized ({found[0].weight.scheme}, at {found[0].path}). "
            )
            + f"Pass pt.dequantize({what}) in its place."
        )
    return flat


class BaseModel:
    """A base model's leaves, by the names that the adapter's model has for them.

    Attributes:
        model: If transformers has loaded the base, that model. The leaves then include tied names.
        paths: Each leaf's path in the source, by its name.
        added: What the adapter's names have in front of the source's, as "transformer." for GPT-2.
        dropped: What the source's names have in front of the adapter's.
    """

    def __init__(self, flat: Flat, config: Config, model: Architecture | None = None) -> None:
        self.flat, self.config, self.model = flat, config, model
        self.paths = {dotted(path): path for path, x in flat.by_path.items() if arrays.is_array(x)}
        self.added = self.dropped = ""

    def align(self, modules: Collection[str]) -> None:
        """Adopt the adapter's names, if they differ from the base's by a leading component."""
        own = {name.rpartition(".")[0] for name in self.paths}
        votes = Counter({("", ""): sum(module in own for module in modules)})
        for module in modules:
            first, _, rest = module.partition(".")
            votes[f"{first}.", ""] += rest in own
        for name in own:
            first, _, rest = name.partition(".")
            votes["", f"{first}."] += rest in modules
        most = max(votes.values())
        best, *others = [key for key in votes if votes[key] == most]
        if others and any(best):
            choices = " or ".join("".join(x) for x in (best, *others))
            raise UsageError(printable(f"The adapter fits the base under {choices}. Choose one."))
        self.added, self.dropped = best
        self.paths = {self._aligned(name): path for name, path in self.paths.items()}

    def _aligned(self, name: str) -> str:
        if self.dropped:
            return name.removeprefix(self.dropped)
        return name if tied_to(name, "?") == "?" else self.added + name  # a head is outside

    def leaf(self, name: str) -> Any:
        return self.flat.by_path[self.paths[name]]

    def shape(self, name: str) -> Shape:
        return arrays.spec_of(self.leaf(name)).shape

    def find(self, name: str) -> str | None:
        """The leaf from which loading fills this weight of the model."""
        old = re.sub(r"LayerNorm\.\w+$", lambda x: _OLD_NAMES.get(x[0], x[0]), name)
        return next((x for x in (name, old, self.owner(name)) if x in self.paths), None)

    def own_name(self, name: str) -> str:
        """The model's name for what the adapter calls `name`."""
        return self.dropped + name.removeprefix(self.added)

    def has(self, name: str) -> bool:
        """Whether the model has a place for this weight, which the base's files may lack."""
        return self.model is not None and self.own_name(name) in self.model.tensors

    @cached_property
    def embedding(self) -> str | None:
        own = self.model and self.model.embedding
        return self._aligned(own) if own in self.flat.by_path else embedding_among(self.paths)

    def owner(self, name: str) -> str | None:
        """The weight to which the configuration ties this one."""
        owner = tied_to(name, self.embedding) if tied_to(name, "shared.weight") else None
        shares = "embed_tokens" in name  # an encoder and a decoder always share this
        return owner if shares or ties_embeddings(self.config) is not False else None

    def ties(self, touched: Collection[str]) -> dict[str, list[str]]:
        """For each name in `touched`, the names that share its array in the loaded model."""
        keys = {name: arrays.tie_key(self.leaf(name)) or name for name in self.paths}
        for name in self.paths if self.config else ():
            owner = self.owner(name)
            if owner is None or owner not in keys or keys[name] == keys[owner]:
                continue
            # A file may hold a tie as two copies, and only their values can tell.
            matters = name in touched or owner in touched
            if matters and arrays.same_values(self.leaf(name), self.leaf(owner)):
                keys[name] = keys[owner]
        groups: dict[object, list[str]] = {}
        for name, key in keys.items():
            groups.setdefault(key, []).append(name)
        return {name: groups[keys[name]] for name in touched}


def _unwrapped(tree: Any, flat: Flat) -> Flat:
    """The base without an adapter's layers, which peft adds to a live model in place."""
    if not any(".base_layer." in path for path in flat.paths):
        return flat
    if not hasattr(tree, "modules"):
        raise UsageError(
            "The base holds an adapter's layers, which may be merged already. "
            "Pass the model that the adapter was trained on."
        )
    refuse_merged(tree)
    return Flat(
        {
            plain_name(path): leaf
            for path, leaf in flat.by_path.items()
            if ".lora_" not in path and ".modules_to_save." not in path
        }
    )


def modules_of(sources: list[Any]) -> dict[str, Any]:
    """The submodules of those sources that are modules, without peft's wrappers, by name."""
    return {
        plain_name(name): module
        for source in sources
        for name, module in getattr(source, "named_modules", tuple)()
        if not hasattr(module, "base_layer")
    }


class MatrixLayout:
    """Tells which weight a layer adapts, and whether it is stored as [out, in] or as [in, out].

    peft goes by a layer's class, which no file records. Its `fan_in_fan_out` is that of the last
    layer that it adapted, and so is wrong for some layers of a model that has both kinds.

    Args:
        modules: The model's layers, if it is live or transformers has it.
    """

    def __init__(self, base: BaseModel, adapter: LoraAdapter, modules: dict[str, Any]) -> None:
        self._base, self._adapter, self._modules = base, adapter, modules
        self._parameters: dict[str, list[str]] = {}
        self._by_shape: dict[str, bool] = {}
        for name in base.paths:
            module, _, last = name.rpartition(".")
            if adapter.settings.targets_parameter(name):
                self._parameters.setdefault(module, []).append(last)
            elif last == "weight" and len(shape := base.shape(name)) == 2 and shape[0] != shape[1]:
                layer = next(iter(adapter.layers.get(module, ())), None)
                if layer and not layer.is_embedding:
                    self._by_shape[module] = arrays.spec_of(layer.parts["B"]).shape[0] == shape[1]
                elif f"{module}.bias" in base.paths:
                    self._by_shape[module] = base.shape(f"{module}.bias") == shape[1:]
        self._squares: dict[str, bool] = {}

    def _module(self, name: str) -> Any:
        return self._modules.get(name, self._modules.get(self._base.own_name(name)))

    def _unknown(self, what: str) -> UsageError:
        needs_extra = self._base.config and not is_installed()
        advice = INSTALL if needs_extra else "Pass the base as a live model"
        return self._adapter.settings.refusal(f"{what}. {advice}")

    def parameter(self, layer: LoraLayer) -> str | None:
        """The weight that a layer adapts, if that is one of `target_parameters`.

        peft wraps a module once for each such weight, in the module's order.
        """
        names = self._parameters.get(layer.module, [])
        if len(names) > 1:
            if (module := self._module(layer.module)) is None:
                raise self._unknown(f"the files do not give the order of {layer.module}'s weights")
            names = [name for name, _ in module.named_parameters(recurse=False) if name in names]
        if layer.depth >= max(len(names), 1):
            raise self._unknown(f"the base lacks a weight of {layer.module} that it adapts")
        return f"{layer.module}.{names[-1 - layer.depth]}" if names else None

    def is_transposed(self, name: str, *, is_stack: bool) -> bool:
        """For a square matrix, or a stack of them, whose shape does not tell."""
        if (module := self._module(name)) is not None:
            return bool(getattr(module, "is_transposed", False)) if is_stack else is_conv1d(module)
        if is_stack:
            raise self._unknown(f"the experts of {name} are square, and may lie either way")
        if (last := name.rpartition(".")[2]) not in self._squares:
            self._squares[last] = self._by_name(last)
        return self._squares[last]

    def _by_name(self, last: str) -> bool:
        config, settings = self._base.config, self._adapter.settings
        if {x for name, x in self._by_shape.items() if name.endswith(CONV1D_LAYERS)} == {True}:
            return last in CONV1D_LAYERS
        seen, kind = (
            set(self._by_shape.values()),
            "auto_map" not in config and config.get("model_type"),
        )
        if True not in seen and (not settings.transposed or (kind and seen)):
            return False
        adapted = {x for name, x in self._by_shape.items() if name in self._adapter.layers}
        if adapted - {settings.transposed} or len(seen) > 1:
            raise self._unknown(
                f"its layers {last} are square, in a model with layers both as Linear and as "
                "Conv1D, so the files do not say which these are"
            )
        return settings.transposed
