"""Refusing weight names that `from_pretrained` would ignore, leaving the model's weights random."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from ...core._analysis.prefix import find_prefix
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.text import listing, printable
from ...core._state.exact_selectors import excluding
from ...core._state.flat import Flat
from ...core._state.rename import RenameError, rename, renamed_path
from ...core._tree.path_text import dotted, unquoted
from .._errors import UsageError
from .._source.model_files import ModelFiles
from .._source.source import resolve
from .conventions import (
    Config,
    embedding_among,
    is_base_prefix,
    is_head,
    is_named_for_type,
    refuse,
    tied_to,
    without_base_prefix,
)

_WRAPPERS = ("_orig_mod.", "module.")  # of torch.compile and of DistributedDataParallel
_RANDOM = "from_pretrained would leave the model's weights random"
_KERNELS = (".kernel", ".kernel.value")


def with_own_names(model: ModelFiles, source: object, taken: Flat) -> ModelFiles:
    """`model`, with the names of a source that is a whole model of the same type and depth.

    transformers names some families' weights in one way on disk and another in memory, and loads
    both.
    """
    config = resolve(source).provenance.config()
    if not config or _outline(config) != _outline(model.config):
        return model
    own = Flat.of(source)
    if own.paths != taken.paths or _wrapper(own):
        return model
    return replace(model, shapes={dotted(path): () for path in own.paths})


def _outline(config: Config) -> dict[str, object]:
    """A configuration's model type and numbers of layers, and those of its sub-configurations."""
    found: dict[str, object] = {"model_type": config.get("model_type")}
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict) and "model_type" in value:
            found[key] = _outline(value)
        elif key.endswith(("_layers", "_layer", "depth", "depths")) and value:
            found[key] = value
    return found


def check_keys(whole: Flat, taken: Flat, model: ModelFiles, *, renamed: bool, strict: bool) -> None:
    """Refuse wrong names. Without `strict`, those that only seem wrong give a warning."""
    names = [dotted(path) for path in taken.paths]
    if adapted := next((x for x in names if ".lora_" in x or ".base_layer." in x), None):
        raise UsageError(
            f"The source holds a LoRA adapter, as at {printable(adapted)}, so {_RANDOM}. "
            "Export pt.merge_lora(base, adapter)."
        )
    known = model.shapes.keys()
    if known and all(name in known or is_head(name) for name in names):
        _require_whole(names, model, strict)
        return
    prefix = _prefix_by_model(taken, model) if known else None
    wrapper = None if _is_body_and_head(taken, names) else _wrapper(taken)
    if wrapper and not (prefix or "").startswith(wrapper) and "/" not in (prefix or ""):
        prefix = wrapper
    if prefix and ("/" in prefix or prefix.startswith(_WRAPPERS)):
        raise UsageError(_advice(whole, taken, prefix, "lie", renamed))
    if prefix := prefix or (None if known else _likely_prefix(taken, model.config)):
        refuse(_advice(whole, taken, prefix, "seem to lie", renamed), strict=strict)
    elif known and 2 * _matches(names, model) < min(len(names), len(known)):
        ours = next(name for name in names if not _matches([name], model))
        theirs = f"The model's weights have names such as {next(iter(known))!r}"
        refuse(_other_layout(theirs, ours), strict=strict)
    elif kernels := [x for x in names if x.endswith(_KERNELS) and x not in known]:
        theirs = "PyTorch's layers have a weight and no kernel"
        refuse(_other_layout(theirs, kernels[0]), strict=strict)
    else:
        _require_whole(names, model, strict)


def _other_layout(theirs: str, ours: str) -> Message:
    cause = printable(f"{theirs}, and these have {ours!r}, so perhaps {_RANDOM}. ")
    return Message(cause, "Give them the model's names with ", Mention("rename"), ".")


def _require_whole(names: Collection[str], model: ModelFiles, strict: bool) -> None:
    """Refuse to leave out a layer of the model's body. Its heads may differ with the task."""
    known, config = model.shapes, model.config
    body = [x for x in known if without_base_prefix(x, config) != x] or known
    layers = {x.removesuffix("weight") for x in body if x.endswith(".weight")}
    present = {without_base_prefix(_as_loaded(x), config) for x in names}
    embedding = embedding_among(known)
    missing = [
        name
        for name in (layer + end for layer in sorted(layers) for end in ("weight", "bias"))
        if name in known and (own := without_base_prefix(name, config)) not in present
        if "pooler" not in own and tied_to(name, embedding or name) is None
    ]
    if missing:
        cause = (
            f"The model has {listing(missing, 4)}, which these weights lack, so {_RANDOM} there."
        )
        refuse(printable(cause), strict=strict)


def _as_loaded(name: str) -> str:
    """Loading gives the layer norms of early BERT models their usual names."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return name.replace("LayerNorm.beta", "LayerNorm.bias")


def _matches(names: Collection[str], model: ModelFiles) -> int:
    """How many of these names the model has, ignoring the base prefix."""
    known = {without_base_prefix(name, model.config) for name in model.shapes}
    return len(known & {without_base_prefix(name, model.config) for name in names})


def _prefix_by_model(flat: Flat, model: ModelFiles) -> str | None:
    """The prefix without which the names are the model's. Loading adds or drops a base prefix."""
    found = find_prefix(flat.paths, (without_base_prefix(x, model.config) for x in model.shapes))
    if found is None or found.new:
        return None
    last = dotted(found.old).split(".")[-2]
    if is_base_prefix(last, model.config):
        return found.old[: -len(last) - 1] or None
    return found.old


def _is_body_and_head(flat: Flat, names: list[str]) -> bool:
    """Whether the tree is like {"model": body, "lm_head": head}, whose keys are the model's own."""
    return any(is_head(name) and "/" in path for name, path in zip(names, flat.paths, strict=True))


def _wrapper(flat: Flat) -> str | None:
    """The prefix of the largest state dict in the tree, or None if it has none.

    That is its path, followed by any prefix from torch.compile or DistributedDataParallel.
    """
    counts: Counter[str] = Counter()
    for path in flat.paths:
        above, slash, key = unquoted(path).rpartition("/")
        own = ""
        while found := next((x for x in _WRAPPERS if key.startswith(x, len(own))), None):
            own += found
        is_layer = any(part.isdecimal() for part in above.split("/")[1:])
        if ("." in key or path.rpartition("/")[0] in flat.holders) and not is_layer:
            counts[above + slash + own] += 1
    return max(counts, key=counts.__getitem__, default="") or None


def _likely_prefix(flat: Flat, config: Config) -> str | None:
    """A first key that no model would have. It serves when the model's own names are unknown."""
    first = unquoted(flat.paths[0])
    word = dotted(first).partition(".")[0]
    prefix = first[: len(word) + 1]
    if prefix == word or not all(unquoted(path).startswith(prefix) for path in flat.paths):
        return None
    is_one_layer = all(dotted(path).count(".") == 1 for path in flat.paths)
    if is_one_layer or is_named_for_type(word, config):
        return None
    nested = prefix.endswith("/") and not is_base_prefix(word, config)
    bodies = (is_base_prefix(dotted(path).split(".")[1], config) for path in flat.paths)
    return prefix if nested or any(bodies) else None


def _advice(whole: Flat, taken: Flat, prefix: str, verb: str, renamed: bool) -> Message:
    cause = printable(f"The model's weights {verb} under {prefix!r}. With those names, {_RANDOM}.")
    if renamed:
        return Message(cause, " Make ", Mention("rename"), " strip that as well.")
    rules = {prefix: ""}
    remedies = [Remedy("rename", rules)]
    kept = {renamed_path(x, rules) for x in taken.paths if unquoted(x).startswith(prefix)}
    try:
        paths = rename(whole, rules).paths
    except RenameError:  # another leaf is in the way, which the next call will say
        paths = []
    if unwanted := {path for path in paths if unquoted(path) not in kept}:
        remedies.append(Remedy("where", excluding(paths, unwanted) or ...))
    elif taken is not whole:
        remedies.append(Remedy("where", None))
    return Message(cause, " Export with ", Message.joined(", ", remedies), ".")
