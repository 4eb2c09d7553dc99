"""Writing a LoRA adapter's two files, as peft would."""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.spec import Array, Spec
from ...core._runtime.text import printable
from ...core._tree.path_text import heads
from .._errors import ExistsError, UsageError, already_exists
from .._places import local_files
from .._places.protocol import Writable
from .._source.model_files import json_bytes
from .export_model import safetensors_exporter
from .folder import refuse_working_directory
from .lora_adapter import PEFT_PREFIX, SETTINGS
from .lora_plan import TunedModel

_WEIGHTS = "adapter_model.safetensors"


def check_folder(place: Writable, overwrite: bool) -> bool:
    """Whether an adapter in the folder would be replaced. Raises if it may not be written."""
    refuse_working_directory(place)
    if (kind := place.kind()) is None or (kind == "folder" and not place.names()):
        return False
    if kind == "file" or not {*place.names()} <= {SETTINGS, _WEIGHTS}:
        raise ExistsError(f"{place} exists, and holds more than an adapter. Choose another folder.")
    if not overwrite:
        raise already_exists(place)
    return True


def _endings(names: set[str]) -> Counter[str]:
    """For each text, how many layers peft would take for it, since it matches the ends of names."""
    return Counter(name[i:] for name in names for i in range(len(name)))


class AdapterWriter:
    """Collects an adapter's tensors. The factors wait in a temporary file, to spare memory.

    Attributes:
        in_place: The weights that peft will load into the base's own layers.
    """

    def __init__(self, pair: TunedModel, place: Writable) -> None:
        self._pair, self._place = pair, place
        self._specs: dict[str, Spec] = {}
        self._offsets: dict[str, int] = {}
        self._leaves: dict[str, object] = {}
        self._ranks: dict[str, int] = {}
        self._copied: list[str] = []
        self._endings = _endings(pair.layer_names())
        self.in_place: list[str] = []

    def __enter__(self) -> AdapterWriter:
        self._file = tempfile.TemporaryFile(dir=self._place.path)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add_layer(self, name: str, left: Array, right: Array) -> None:
        """Add a LoRA layer for a weight whose change is `left @ right`."""
        module, kind = name.removesuffix(".weight"), self._pair.kind(name)
        a, b = (left.T, right.T) if kind in ("transposed", "embedding") else (right, left)
        if kind == "convolution":
            kernel = arrays.spec_of(self._pair.news[name]).shape[1:]
            a, b = a.reshape(-1, *kernel), b.reshape(*b.shape, *[1] * (len(kernel) - 1))
        for letter, values in (("A", a), ("B", b)):
            part = f"lora_embedding_{letter}" if kind == "embedding" else f"lora_{letter}.weight"
            key = f"{PEFT_PREFIX}{module}.{part}"
            self._specs[key], self._offsets[key] = (
                Spec(values.shape, values.dtype),
                self._file.tell(),
            )
            np.save(self._file, np.ascontiguousarray(values), allow_pickle=False)
        self._ranks[module] = len(a)

    def add_whole(self, names: list[str]) -> None:
        """Add these weights, with their layers as `modules_to_save` where peft can do that."""
        pair, chosen, within = self._pair, {*names}, dict[str, list[str]]()
        for name in pair.news:
            for layer in heads(name)[:-1]:
                within.setdefault(layer, []).append(name)
        for name in names:
            module, _, last = name.rpartition(".")
            own = within.get(module, [])
            is_plain = all(x.rpartition(".")[0] == module and len(pair.ties[x]) == 1 for x in own)
            if module in self._ranks:
                self._add_leaf(f"{module}.base_layer.{last}", pair.news[name])
            elif own and is_plain and self._is_copyable(module):
                self._copied.append(module)
                for x in own:
                    self._add_leaf(
                        x, pair.news[x] if x in chosen else pair.olds.get(x, pair.news[x])
                    )
                continue
            elif name in pair.untied:
                raise UsageError(
                    f"No adapter was written: the base ties {printable(name)} to another weight, "
                    "the fine-tune does not, and peft cannot part them."
                )
            else:
                self._add_leaf(name, pair.news[name])
            self.in_place.append(name)

    def _is_copyable(self, module: str) -> bool:
        """Whether peft would wrap this layer and no other, and its model would still run."""
        layer, is_numbered = self._pair.modules.get(module), module.isdecimal()
        is_container = type(layer).__name__ in ("ParameterList", "ParameterDict")
        return self._endings[module] == 1 and not is_numbered and not is_container

    def _add_leaf(self, name: str, leaf: object) -> None:
        self._leaves[PEFT_PREFIX + name] = leaf
        self._specs[PEFT_PREFIX + name] = arrays.spec_of(leaf)

    def _blocks(self, key: str) -> Iterator[Array]:
        if key in self._leaves:
            yield from arrays.blocks_of(self._leaves[key])
        else:
            self._file.seek(self._offsets[key])
            yield np.load(self._file, allow_pickle=False)

    def _settings(self, base: str | None) -> dict[str, Any]:
        pair, ranks = self._pair, self._ranks
        ((usual, _),) = Counter(ranks.values()).most_common(1)
        others = {f"^{module}": rank for module, rank in ranks.items() if rank != usual}
        is_exact = all(self._endings[module] == 1 for module in ranks)
        biases = [x.removesuffix(".bias") for x in self.in_place if x.endswith(".bias")]
        model, hub = pair.model, re.fullmatch(r"hf://([\w.-]+(?:/[\w.-]+)?)/?", base or "")
        is_causal = model is not None and model.name.endswith(("ForCausalLM", "LMHeadModel"))
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if is_causal else None,
            "base_model_name_or_path": hub and hub[1],  # a path may be private
            "auto_mapping": model
            and {"base_model_class": model.name, "parent_library": type(model.model).__module__},
            "inference_mode": True,
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": others,
            "alpha_pattern": others,
            "target_modules": [*ranks] if is_exact else "|".join(map(re.escape, ranks)),
            "fan_in_fan_out": any(pair.kind(f"{x}.weight") == "transposed" for x in ranks),
            "bias": "none" if not biases else "lora_only" if ranks.keys() >= {*biases} else "all",
            "modules_to_save": [*dict.fromkeys(self._copied)] or None,
        }

    def write(self, base: str | None) -> int:
        """Write both files, and give the size of the tensors. `base` is the base model's path."""
        path = self._place.child(_WEIGHTS).path
        safetensors_exporter().write(path, self._specs, {"format": "pt"}, self._blocks)
        local_files.sync_file(path)
        self._place.write(SETTINGS, json_bytes(self._settings(base)))
        return sum(x.nbytes for x in self._specs.values())
