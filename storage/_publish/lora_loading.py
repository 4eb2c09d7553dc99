"""A base as transformers loads it, which is what an adapter's names refer to, and the way back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ...core._models.architecture import (
    Architecture,
    Conversion,
    ModelError,
    architecture_of,
    classes_for,
    stated_class,
)
from ...core._models.configs import Config
from ...core._models.layouts import loaded_if_on_disk
from ...core._state.flat import Flat
from ...core._state.rename import with_leaves_moved
from ...core._tree.path_text import dotted, unquoted
from .lora_adapter import LoraAdapter

_TASKS = {
    "SEQ_CLS": "FOR_SEQUENCE_CLASSIFICATION_",
    "TOKEN_CLS": "FOR_TOKEN_CLASSIFICATION_",
    "QUESTION_ANS": "FOR_QUESTION_ANSWERING_",
    "CAUSAL_LM": "FOR_CAUSAL_LM_",
    "SEQ_2_SEQ_LM": "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
}


def _candidates(config: Config, adapter: LoraAdapter) -> Iterator[Architecture]:
    """The models that the adapter may have been trained on, the likeliest first."""
    settings = adapter.settings
    of_task = classes_for(config, _TASKS[settings.task]) if settings.task in _TASKS else []
    names = [stated_class(config), settings.base_class, *of_task]
    for name in dict.fromkeys([*(of_task if settings.heads else ()), *names]):
        if name and (model := architecture_of(config, name)):
            yield model


def _has_all(model: Architecture, adapter: LoraAdapter) -> bool:
    """Whether the model has every layer of the adapter, which may be one of its body alone."""
    known = {*model.tensors, *(name.rpartition(".")[0] for name in model.tensors)}
    names, prefix = adapter.names, model.prefix
    return (
        known.issuperset(names)
        or known.issuperset(prefix + name for name in names)
        or known.issuperset(name.removeprefix(prefix) for name in names)
    )


def _with_present_names(model: Architecture, adapter: LoraAdapter) -> LoraAdapter:
    """An adapter of an earlier release of transformers, renamed as that release's weights are."""
    olds = {f"{name}.weight": name for name in adapter.layers}
    olds |= {name: name for name in (*adapter.saved, *adapter.copies)}
    with suppress(ModelError):
        loaded = model.loaded(dict.fromkeys(olds, np.empty(())))
        pairs = ((olds[old], new) for new, (old, *_) in loaded.sources.items())
        names = {x: y.removesuffix(".weight") if x in adapter.layers else y for x, y in pairs}
        return adapter if loaded.moved else adapter.renamed(names)
    return adapter


class LoadedBase:
    """A base's weights under the names of the model that the adapter was trained on.

    Attributes:
        leaves: The model's state dict, with its tied names. Its arrays are lazy, or the base's own.
        unused: The names for which the model has no place.
        has_new_head: Whether the result is a model of another class than the base.
    """

    def __init__(self, flat: Flat, config: Config, model: Architecture, *, is_live: bool) -> None:
        self._flat, self.model, self._is_live = flat, model, is_live
        self._paths = {dotted(path): path for path in flat.paths}
        own = {name: flat.by_path[path] for name, path in self._paths.items()}
        self._loaded = loaded_if_on_disk(model, own) or Conversion.of_nothing(own)
        self.leaves = {k: x for k, x in self._loaded.leaves.items() if k in model.tensors}
        others = self._loaded.leaves.keys() - self.leaves
        self.unused = sorted(others - model.ignored(others))
        for name, owner in model.ties.items():
            if (leaf := self.leaves.get(owner, self.leaves.get(name))) is not None:
                self.leaves = {owner: leaf, name: leaf} | self.leaves
        self._is_other_class, self.has_new_head = model.name != stated_class(config), False

    @classmethod
    def of(
        cls, flat: Flat, config: Config, adapter: LoraAdapter, *, is_live: bool
    ) -> tuple[LoadedBase, LoraAdapter] | None:
        """None if transformers has no model with the adapter's layers, or the base is not that."""
        for model in _candidates(config, adapter):
            named = adapter if _has_all(model, adapter) else _with_present_names(model, adapter)
            if (
                _has_all(model, named)
                and (base := cls(flat, config, model, is_live=is_live)).leaves
            ):
                return base, named
        return None

    def written_back(self, merged: Mapping[str, Any]) -> object:
        """The base's own tree, with the weights that differ in this new state dict."""
        sources, ties = self._loaded.sources, self.model.ties
        changed = {name: x for name, x in merged.items() if x is not self.leaves.get(name)}
        untied = {name: merged[name] for name, x in ties.items() if x in merged.keys() & changed}
        new = {
            name: leaf
            for name, leaf in (changed | untied).items()
            if name not in sources and leaf is not merged.get(ties.get(name, ""))
        }
        self.has_new_head = self._is_other_class and any(name not in ties for name in new)
        olds = self._on_disk({name: x for name, x in changed.items() if name in sources})
        paths = {name: unquoted(path) for name, path in self._paths.items()}
        if new:  # a body may lack its prefix only if no head lies beside it
            bare = (old for name, (old, *_) in sources.items() if self.model.prefix + old == name)
            paths |= {name: self.model.prefix + name for name in bare}
        used = {old for name in self.leaves.keys() & sources for old in sources[name]}
        kept = [name for name in paths if name in used or not self.has_new_head]
        flat, at = self._flat, self._paths
        moved = [(at[x], paths[x], olds.get(x, flat.by_path[at[x]])) for x in kept]
        new = new if self._is_live else self.model.saved(new).leaves
        moved += [(flat.paths[-1], name, leaf) for name, leaf in new.items()]
        return with_leaves_moved(flat, flat.by_path, moved).root

    def _on_disk(self, changed: dict[str, Any]) -> dict[str, Any]:
        """Changed weights by the base's names. One may give several there, or be a part of one."""
        loaded = self._loaded
        found = {loaded.sources[k][0]: x for k, x in changed.items() if k not in loaded.moved}
        olds = {old for name in changed.keys() & loaded.moved for old in loaded.sources[name]}
        parts = (name for name in loaded.moved if not olds.isdisjoint(loaded.sources[name]))
        return found | self.model.restored(
            loaded, {x: changed.get(x, self.leaves[x]) for x in parts}
        )
