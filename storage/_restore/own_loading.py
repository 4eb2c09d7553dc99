"""What a restore leaves to an object's own loading code.

A module may rename keys, resize buffers or upgrade old versions as it loads. That code cannot be
tried without changing the module, so a match only notes what to offer it.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping

from ...core._arrays import dispatch as arrays
from ...core._libraries.torch_private import (
    has_hooks_after_loading,
    has_loading_hooks,
    loading_method,
)
from ...core._libraries.torch_types import Module
from ...core._state.flat import Flat
from ...core._state.rename import Rename, Renaming, renamed_path
from ...core._state.torch_parameters import is_module
from ...core._tree.branch import Branch, children_by_key
from ...core._tree.path_text import child_path, unquoted
from ...core._tree.state_node_types import MappingShape
from .holders import LoadOffer, MatchedHolder, on_meta
from .target_spec import LeafMismatch
from .template_match import TemplateMatch

Metadata = dict[str, dict[str, object]]

_NORMS = ("torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")
"""Their loading code changes no value and no key. It only lets old files lack `BATCH_COUNTER`."""
BATCH_COUNTER = "num_batches_tracked"
_LOAD_OPTIONS = ("assign_to_params_buffers", "device")
"""Entries of `_metadata` that say how to load, and not what was saved."""


def overrides_load_state_dict(module: Module) -> bool:
    plain = sys.modules["torch.nn"].Module.load_state_dict
    return type(module).load_state_dict is not plain or "load_state_dict" in vars(module)


def own_loaders(module: Module) -> tuple[str, ...]:
    """The key prefixes of the submodules that load in a way of their own."""
    if overrides_load_state_dict(module):
        return ("",)
    plain = loading_method(sys.modules["torch.nn"].Module)

    def is_own(part: Module) -> bool:
        method = loading_method(type(part))
        overridden = method is not plain and method.__module__ not in _NORMS
        return overridden or has_loading_hooks(part)

    return tuple(prefix for prefix, part in submodules(module) if is_own(part))


def submodules(module: Module) -> list[tuple[str, Module]]:
    """Each submodule, with the prefix of its keys."""
    return [(_prefix(name), x) for name, x in module.named_modules(remove_duplicate=False)]


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def _metadata(node: object) -> Metadata:
    shape = node.aux if type(node) is Branch else None
    found = shape.static.get("_metadata") if isinstance(shape, MappingShape) else None
    entries = found.items() if isinstance(found, Mapping) else ()
    return {name: x for name, x in entries if type(name) is str and isinstance(x, dict)}


def recorded_metadata(saved: Flat, rules: Rename) -> Metadata:
    """The entries of each saved state dict's `_metadata`, by the start of their leaves' paths."""
    found = {
        child_path(path, _prefix(name)): entry
        for path, node in saved.nodes.items()
        for name, entry in _metadata(node).items()
    }
    if isinstance(rules, Renaming):
        return _moved_with_leaves({unquoted(at): x for at, x in found.items()}, saved, rules)
    return {renamed_path(start, rules): entry for start, entry in found.items()}


def _moved_with_leaves(entries: Metadata, saved: Flat, rules: Renaming) -> Metadata:
    """Move each submodule's entry to where the rules move its leaves, if all go to one place."""
    goals: dict[str, set[str]] = {start: set() for start in entries}
    for path in saved.paths if entries else ():
        old, new = unquoted(path), renamed_path(path, rules)
        for start in ("", *(old[: cut.end()] for cut in re.finditer(r"[/.]", old))):
            if start in goals and new.endswith(rest := old[len(start) :]):
                goals[start].add(new.removesuffix(rest))
    staying = {at: entries[at] for at, found in goals.items() if not found or at in found}
    return staying | {min(found): entries[at] for at, found in goals.items() if len(found) == 1}


def _saved_entry(saved: Mapping[str, object], own: Mapping[str, object]) -> dict[str, object]:
    entry = {name: x for name, x in saved.items() if name not in _LOAD_OPTIONS}
    return entry | {name: own[name] for name in _LOAD_OPTIONS if name in own}


def _set_metadata(state: Branch, metadata: Metadata) -> None:
    state.aux = state.aux._replace(static=state.aux.static | {"_metadata": metadata})


def prepare_own_loading(match: TemplateMatch, recorded: Callable[[], Metadata]) -> None:
    """Give each holder of a match the saved `_metadata`, and each module its offer."""
    for holding in match.matched_holders:
        if is_module(holding.holder):
            _prepare_module(match, holding, recorded)
        elif own := _metadata(holding.state):
            _set_metadata(holding.state, _selected_metadata(match, holding.path, own, recorded()))


def _selected_metadata(match: TemplateMatch, path: str, own: Metadata, saved: Metadata) -> Metadata:
    """The `_metadata` for a holder such as a TensorDict, which keeps batch sizes and text there."""
    above = unquoted(child_path(path, ""))
    below = {start.removeprefix(above): x for start, x in saved.items() if start.startswith(above)}
    there = {start.removesuffix("."): x for start, x in below.items() if "/" not in start}
    found = dict(own)
    for name in filter(lambda x: there and match._selector.takes_empty(above + x), own | there):
        if name in own and name in there:
            found[name] = _saved_entry(there[name], own[name])
        elif "_non_tensor" in own.get(name, there.get(name, {})):
            (match.plan.missing if name in own else match.plan.unexpected).append(above + name)
    return found


def _prepare_module(
    match: TemplateMatch, holding: MatchedHolder, saved: Callable[[], Metadata]
) -> None:
    scope, state = own_loaders(holding.holder), holding.state
    if match.plan._has_problems:  # a post-hook may remove missing or unexpected keys
        scope += tuple(at for at, x in submodules(holding.holder) if has_hooks_after_loading(x))
    if not scope and not match.plan.missing:
        return
    named = zip(children_by_key(state), state.named(), strict=True)
    paths = {key: child_path(holding.path, text) for key, (text, _) in named if type(key) is str}
    above = child_path(holding.path, "")
    inside = (path.removeprefix(above) for path in match.plan.loaded if path.startswith(above))
    taken = {above + rest.partition("/")[0] for rest in inside}
    kept = {key for key, path in paths.items() if path not in taken}
    if _metadata(state):
        _set_metadata(state, _versions(holding, saved(), kept, ()))
    tensors = children_by_key(match._like.holders[holding.path]).values()
    if match.fatal or any(map(on_meta, tensors)):
        return
    offer = _offer(match, holding, paths, scope)
    if offer.paths:
        offer.kept = kept - offer.paths.keys()
        offer.metadata = _versions(holding, saved(), offer.kept, offer.paths)
        holding.offer, holding.touched = offer, True
        match.plan._offered.update(offer.paths.values())


def _versions(
    holding: MatchedHolder, saved: Metadata, kept: Collection[str], offered: Collection[str]
) -> Metadata:
    """The `_metadata` to load: a submodule's saved version, unless it keeps a value of its own."""
    above, found = unquoted(child_path(holding.path, "")), dict(_metadata(holding.state))
    keeping, differing = _owners(kept), _owners(offered)
    for name, own in found.items():
        entry = saved.get(above + _prefix(name), {} if name in differing else own)
        found[name] = dict(own) if name in keeping else _saved_entry(entry, own)
    return found


def _owners(keys: Iterable[str]) -> set[str]:
    """The names of the submodules that these keys lie in."""
    split = (key.split(".") for key in keys)
    return {".".join(parts[:length]) for parts in split for length in range(len(parts))}


def _offer(
    match: TemplateMatch, holding: MatchedHolder, paths: Mapping[str, str], scope: tuple[str, ...]
) -> LoadOffer:
    plan, offer, own = match.plan, LoadOffer(), children_by_key(holding.state)
    missing, mismatched = set(plan.missing), set(plan.mismatched)
    for key, path in paths.items():
        if path in missing and (key.startswith(scope) or key.rpartition(".")[2] == BATCH_COUNTER):
            offer.paths[key] = path
        elif path in mismatched and key.startswith(scope):
            saved = match.saved_leaf(path)
            if arrays.is_array(saved) and arrays.library_of(own[key]) == "torch":
                _offer_value(match, offer, key, path, own[key])
    above = unquoted(child_path(holding.path, ""))
    if not scope:
        return offer
    for path in plan.unexpected:
        key = unquoted(path).removeprefix(above)
        if unquoted(path).startswith(above) and "/" not in key and key.startswith(scope):
            _offer_value(match, offer, key, path, None)
    return offer


def _offer_value(match: TemplateMatch, offer: LoadOffer, key: str, path: str, like: object) -> None:
    if (leaf := match.saved_leaf(path)) is None:
        return
    try:
        if like is not None:
            leaf = match._pending_of_any_shape(path, leaf, like)
        elif arrays.is_array(leaf):
            leaf = match._pending(path, leaf, None, "torch", path)
    except LeafMismatch:
        return  # the plan goes on listing it as a problem
    offer.paths[key], offer.given[key] = path, leaf
