"""Refusing weights that would not load whole, with the options that would mend them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._libraries.transformers_private import is_installed
from ...core._models.architecture import INSTALL, Misfit, ModelError, is_known
from ...core._models.configs import Config, ineffective
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.text import listing, printable
from .._source.model_files import ModelFiles, weights_of
from .conventions import embedding_among, is_of_diffusers, refuse, tied_to, ties_embeddings
from .conventions import without_base_prefix as in_body
from .fitting import Fit, Fitter
from .layer_settings import layer_numbers
from .selection import Selection


def _sentences(misfit: Misfit, name_of: Callable[[str], str]) -> str:
    def named(names: list[str]) -> str:
        return listing([*map(name_of, names[:4]), *names[4:]], 4)

    found = []
    if misfit.missing:
        found.append(f"They lack {named(misfit.missing)}, which loading would leave random.")
    if misfit.unexpected:
        found.append(f"The model has no place for {listing(misfit.unexpected, 4)}.")
    if misfit.reshaped:
        (name, (ours, theirs)), *more = misfit.reshaped.items()
        others = f" {len(more):,} more have another shape too." if more else ""
        found.append(f"{name} is {[*ours]}, where the model has {[*theirs]}.{others}")
    return printable(" ".join(found))


def _general_advice(
    misfit: Misfit, selection: Selection, *, has_more_layers: bool = False
) -> Message:
    if misfit.missing and misfit.unexpected:
        return Message(" Give them the model's names with ", Mention("rename"), ".")
    if misfit.unexpected and not misfit.reshaped and not has_more_layers:
        return selection.leaving_out(misfit.unexpected)
    return Message(" Change the configuration with ", Mention("config"), ".")


def require_fit(
    fit: Fit, fitter: Fitter, asked: Config, selection: Selection, *, strict: bool
) -> None:
    """Refuse weights that transformers would not load whole. `asked` is the user's `config=`."""
    if not fit.misfit:
        return
    if (changes := fitter.mending(fit)) is None:
        # Another class with a head would compute something else from the same weights.
        others = (x.model.name for x in fitter.of_each_class(fit.config, fit) if not x.misfit)
        fitting = [name for name in others if name.endswith("Model") and "Head" not in name]
        changes = {"architectures": fitting} if len(fitting) == 1 else None
    lists = layer_numbers(fit.model.tensors) | layer_numbers(fit.model.published.leaves)
    more = lists.keys() & layer_numbers(dict.fromkeys(fit.misfit.unexpected))
    is_layer = any(name.endswith(".weight") for name in fit.misfit.unexpected)
    advice = _general_advice(fit.misfit, selection, has_more_layers=bool(more) and is_layer)
    if changes:
        who = "Without that they are another class, and" if "architectures" in changes else "They"
        advice = Message(f" {who} fit with ", Remedy("config", {**asked, **changes}), ".")
    missing = {name: fit.model.tensors[name] for name in fit.misfit.missing}
    with suppress(ModelError):  # then only their names in memory are known
        missing |= fit.model.saved(missing).leaves
    keeping = selection.keeping([*missing])
    cause = f"These weights are no whole {fit.model.name} of this configuration. "
    refuse(Message(cause, _sentences(fit.misfit, fit.on_disk_as), keeping, advice), strict=strict)


def require_effect(config: Config, asked: Config, result: Config, *, strict: bool) -> None:
    """Refuse a `config=` that transformers would not read, as after a typo."""
    found = None
    with suppress(Exception):  # it rejects one of the two configurations
        found = ineffective(config, asked, result)
    if found:
        cause = " sets {}, which transformers does not read there. This model has {}."
        refuse(Message(Mention("config"), printable(cause.format(*found))), strict=strict)


def missing_layers(fit: Fit) -> Misfit:
    """For quantized weights, whose names and shapes are their scheme's: the layers with nothing."""
    names = [*fit.loaded.leaves, *fit.model.loaded(_as_weights(fit.on_disk)).leaves]
    layers = {name[:n] for name in names for n, letter in enumerate(name) if letter == "."}
    return Misfit([x for x in fit.misfit.missing if x.rpartition(".")[0] not in layers], [], {})


def _as_weights(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """One array of each layer under the name of its weight, which loading knows how to rename."""
    return {f"{name.rpartition('.')[0]}.weight": x for name, x in leaves.items()}


def require_as_before(
    leaves: Mapping[str, Any],
    model: ModelFiles,
    selection: Selection,
    *,
    is_changed: bool,
    strict: bool,
) -> None:
    """Where transformers cannot be asked, refuse what differs from the configuration's own weights.

    Args:
        is_changed: Whether the user has changed the configuration since.
    """
    config = model.config
    ask = "" if is_installed() else f" {INSTALL}, which can check such weights."
    # transformers may have this model, and then its names in memory need not be those on disk.
    is_unchecked = bool(ask) and "model_type" in config and len(config) > 1
    has_loader = is_known(config) or is_of_diffusers(config) or "auto_map" in config
    if is_unchecked and (model.is_live or not model.weights):
        refuse(f"Only transformers knows which weights this model needs. {INSTALL}.", strict=strict)
    elif is_changed and (is_unchecked or has_loader):
        cause = " cannot be checked against the weights of this model."
        refuse(Message(Mention("config"), cause, ask), strict=strict)
    elif model.weights not in ({}, weights_of(leaves)) and (misfit := _difference(leaves, model)):
        cause = "These weights differ from those that came with the configuration. "
        advice = _general_advice(misfit, selection) if misfit.unexpected and not ask else ""
        refuse(Message(cause, _sentences(misfit, str), advice, ask), strict=strict)


def _difference(leaves: Mapping[str, Any], model: ModelFiles) -> Misfit:
    config = model.config
    ours = {in_body(name, config): name for name in leaves}
    theirs = {in_body(name, config): name for name in model.weights}
    embedding = embedding_among(model.weights)
    pairs = ((name, model.weights[theirs[key]]) for key, name in ours.items() if key in theirs)
    shapes = {
        name: (shape, old.shape)
        for name, old in pairs
        if old.dtype != "object" and (shape := arrays.spec_of(leaves[name]).shape) != old.shape
    }

    def is_tied(name: str) -> bool:
        return tied_to(name, embedding) is not None

    def follows_vocabulary(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        has_rows = is_tied(name) or embedding_among([name]) is not None
        return has_rows and found == (config.get("vocab_size"), *wanted[1:])

    ties = ties_embeddings(config) is not False
    return Misfit(
        [x for key, x in theirs.items() if key not in ours and not (ties and is_tied(x))],
        [x for key, x in ours.items() if key not in theirs and not is_tied(x)],
        {k: x for k, x in shapes.items() if not follows_vocabulary(k, *x)},
    )
