"""What the usual names of weights suggest, for a model that transformers cannot be asked about."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from ...core._models.configs import Config
from ...core._remedies import Message, Remedy
from ...core._warnings import warn
from .._errors import UsageError

FLOATS = ("bfloat16", "float16", "float32", "float64")

_EMBEDDINGS = (
    *("shared.weight", "embed_tokens.weight", "wte.weight", "word_embeddings.weight"),
    *("tok_embeddings.weight", "tokens_embed.weight", "embed_in.weight", "embeddings.weight"),
)
_EMBEDDING = re.compile(rf"(.+\.)?({'|'.join(map(re.escape, _EMBEDDINGS))})")
_HEAD = re.compile(
    r"(language_model\.)?(lm_head(\.decoder)?|(cls\.)?predictions\.decoder|decoder|proj_out"
    r"|embed_out|vocab_projector|generator_lm_head|output_projection)\.weight"
)
_SHARING = re.compile(r"((?:model\.)?)(?:en|de)coder\.embed_tokens\.weight")
_HEAD_BIAS = re.compile(r"((?:cls\.)?predictions|lm_head)\.decoder\.bias")
_USUAL_PREFIXES = ("model", "transformer", "backbone", "roberta", "bert", "vit", "vision_model")


def is_head(name: str) -> bool:
    """Whether a weight is a language model's output layer, which may be tied to the embedding."""
    return _HEAD.fullmatch(name) is not None


def embedding_among(names: Iterable[str]) -> str | None:
    """The input embedding, unless several could be it."""
    # Most names fail by their ends, which is far quicker to see.
    found = [x for x in names if x.endswith(_EMBEDDINGS) and _EMBEDDING.fullmatch(x)]
    found = [name for name in found if is_shared(name)] or found
    return found[0] if len(found) == 1 else None


def is_of_tokens(name: str) -> bool:
    """Whether a weight is an embedding or a head, with a row for each token."""
    return is_head(name) or _EMBEDDING.fullmatch(name) is not None


def is_shared(name: str) -> bool:
    """Whether a weight is the embedding that an encoder and a decoder both use."""
    return name in ("shared.weight", "model.shared.weight")


def tied_to(name: str, embedding: str | None) -> str | None:
    """The weight from which a model that ties its embeddings fills this one, if there is any."""
    if found := _SHARING.fullmatch(name):
        return embedding if embedding == f"{found[1]}shared.weight" else None
    if found := _HEAD_BIAS.fullmatch(name):
        return f"{found[1]}.bias"
    return embedding if is_head(name) else None


def ties_embeddings(config: Config) -> bool | None:
    """The configuration's `tie_word_embeddings`. If that is None, most models do tie them."""
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and "tie_word_embeddings" in part:
            return bool(part["tie_word_embeddings"])
    return None


def is_of_diffusers(config: Config) -> bool:
    return "_class_name" in config and "model_type" not in config


def is_named_for_type(word: str, config: Config) -> bool:
    """Whether `word` is the start of the model's type, as "deberta" is of "deberta-v2"."""
    kind, word = (re.sub(r"[-_]", "", str(x)) for x in (config.get("model_type") or "", word))
    return len(word) > 2 and kind.startswith(word)


def is_base_prefix(word: str, config: Config) -> bool:
    """Whether a model with a head keeps its body under this name. Loading adds or drops it."""
    return word in _USUAL_PREFIXES or is_named_for_type(word, config)


def without_base_prefix(name: str, config: Config) -> str:
    first, _, rest = name.partition(".")
    return rest if is_base_prefix(first, config) else name


def refuse(cause: str, *, strict: bool) -> None:
    """Refuse a model that would load and compute wrong results. Without `strict`, only warn."""
    if strict:
        raise UsageError(
            Message(cause, " To go on all the same, pass ", Remedy("strict", False), ".")
        )
    warn(cause)
