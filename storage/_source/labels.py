"""Names for the indices of a model's arrays: its tokens, and its heads of attention."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...core._analysis.index_distance import Slicing
from ...core._arrays.grid import Shape
from ...core._models.configs import Config
from ...core._tree.path_text import dotted
from .._errors import CheckpointError, UsageError
from .source import Source

Tokens = Mapping[int, str]

_OF_TOKENS = re.compile(r"(?!.*pos).*(embed|wte|shared|lm_head|vocab|token|predictions|proj_out)")
_ATTENTION = re.compile(r"(?i).*(?:attn|attention)[^.]*\.(.+)\.(weight|bias|kernel)")
_INTO_HEADS = re.compile(r"(\w+\.)?([qkv](_proj|_lin)?|w[qkv]|(query|key|value)(_proj)?)")
_OUT_OF_HEADS = re.compile(r"(o|out)(_proj|_lin)?|wo|(output\.)?dense|c_proj")
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_WIDTHS = ("hidden_size", "n_embd", "d_model", "dim")
_CONV1D_TYPES = ("gpt2", "openai-gpt")


def tokens_in(files: Mapping[str, bytes]) -> Tokens:
    """The vocabulary in a tokenizer's files. It is empty if they have none that is plain text."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if "tokenizer.json" in files:
            whole = json.loads(files["tokenizer.json"])
            known = whole["model"]["vocab"]
            known = known if isinstance(known, dict) else {x[0]: i for i, x in enumerate(known)}
            known |= {x["content"]: x["id"] for x in whole.get("added_tokens", ())}
        elif "vocab.json" in files:
            known = json.loads(files["vocab.json"]) | json.loads(
                files.get("added_tokens.json", "{}")
            )
        else:
            known = {x.decode(): i for i, x in enumerate(files["vocab.txt"].splitlines()) if x}
        return {int(i): str(text) for text, i in known.items()}
    return {}


def _setting(config: Config, *keys: str) -> int:
    return next((x for key in keys if type(x := config.get(key)) is int and x > 0), 0)


def _settings_for(config: Config, name: str) -> Config:
    """The part of a configuration that describes the layer with this name."""
    tower = next((x for x in ("vision", "audio") if x in name.replace("visual", "vision")), "text")
    own = config.get(f"{tower}_config", config if tower == "text" else {})
    own = own if isinstance(own, Mapping) else {}
    side = "decoder" if "decoder." in name else "encoder"
    count = _setting(own, f"{side}_attention_heads")
    return {**own, _HEAD_COUNTS[0]: count} if count else own


def heads_of(config: Config, path: str, shape: Shape) -> Slicing | None:
    """How an array is cut into heads, if its name and the configuration tell that."""
    if not (found := _ATTENTION.fullmatch(name := dotted(path))) or len(shape) not in (1, 2):
        return None
    config, (layer, leaf) = _settings_for(config, name), found.groups()
    count, kind = _setting(config, *_HEAD_COUNTS), config.get("model_type")
    size = _setting(config, "head_dim", "d_kv") or (count and _setting(config, *_WIDTHS) // count)
    shared = _setting(config, "num_key_value_heads") or count
    outputs = len(shape) - 1 if leaf == "kernel" or kind in _CONV1D_TYPES else 0
    heads = [f"head {i}" for i in range(count if size and count <= max(shape) else 0)]
    if _OUT_OF_HEADS.fullmatch(layer) and len(shape) == 2:
        axis = 1 - outputs
    elif _INTO_HEADS.fullmatch(layer):
        axis, heads = outputs, heads if shape[outputs] == count * size else heads[:shared]
    elif (layer == "c_attn" and kind in _CONV1D_TYPES) or (layer, kind) == ("qkv_proj", "phi3"):
        parts = zip("qkv", (count, shared, shared), strict=True)
        axis, heads = outputs, [f"{part} {x}" for part, n in parts for x in heads[:n]]
    elif layer == "query_key_value" and kind in ("gpt_neox", "bloom"):
        axis, heads = outputs, [f"{part} {x}" for x in heads for part in "qkv"]
    else:
        return None
    return (
        Slicing(axis, size, heads.__getitem__)
        if heads and shape[axis] == len(heads) * size
        else None
    )


class Labels:
    """Tells how to cut each array of some models, and what to call its slices.

    Args:
        given: A label for each index, or a vocabulary. By default it is the models' own.
    """

    def __init__(
        self, sources: Sequence[Source], given: Sequence[str] | Tokens | None = None
    ) -> None:
        self._sources, self._given, self._is_used = sources, given, False

    def _first(self, get: Callable[[Source], Any]) -> Any:
        for source in self._sources:
            with suppress(CheckpointError):  # the figures are right without labels
                if found := get(source):
                    return found
        return {}

    @functools.cached_property
    def _config(self) -> Config:
        found: Config = self._first(lambda x: x.provenance.config())
        return found

    @functools.cached_property
    def _tokens(self) -> Tokens:
        if self._given is not None:
            return self._given if isinstance(self._given, Mapping) else {}
        found: Tokens = self._first(lambda x: tokens_in(x.provenance.files().files))
        return found

    def by_head(self, path: str, shape: Shape) -> Slicing | None:
        found = heads_of(self._config, path, shape)
        self._is_used |= found is not None
        return found

    def along(self, axis: int, path: str, shape: Shape) -> Slicing | None:
        if not -len(shape) <= axis < len(shape):
            return None
        given, axis, length = self._given, axis % len(shape), shape[axis]
        if isinstance(given, Sequence) and len(given) == length:
            self._is_used = True
            return Slicing(axis, 1, given.__getitem__)
        # An embedding may be padded, or lack a token that was added.
        is_named = _OF_TOKENS.match(path.lower()) and axis == shape.index(length)
        count = len(self._tokens) if is_named or given else 0
        if count and (count == length or (is_named and self._is_vocabulary(shape, axis, count))):
            self._is_used = True
            return Slicing(axis, 1, self._tokens.get)
        self._is_used |= given is None
        if (heads := heads_of(self._config, path, shape)) and heads.axis == axis:
            return Slicing(axis, 1, lambda i: heads.label(i // heads.width))
        return Slicing(axis)

    def _is_vocabulary(self, shape: Shape, axis: int, count: int) -> bool:
        """Whether an axis is that of `count` tokens. The configuration knows, if there is one."""
        size = _setting(_settings_for(self._config, ""), "vocab_size")
        is_near = shape[axis] == max(shape) and 0.9 * count <= shape[axis] <= 1.1 * count
        return shape[axis] == size if size else is_near

    def require_used(self, axis: int | None) -> None:
        """Raise if the option that the user gave has applied to no array."""
        if self._is_used:
            return
        if axis is None:
            raise UsageError(
                "No selected array is known to have heads. That takes a model's configuration, and "
                "the usual names for its layers of attention."
            )
        length = f" of length {len(self._given):,}, as the labels have" if self._given else ""
        raise UsageError(f"No selected array has an axis {axis}{length}.")
