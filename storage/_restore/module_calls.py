"""Calling a module's `load_state_dict`, and finding out what it really took."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...core._arrays import dispatch as arrays
from ...core._arrays import torch_adapter
from ...core._arrays.convert import OutOfRangeError, converted
from ...core._arrays.memory import as_bytes, contiguous
from ...core._json.encode import same_value
from ...core._libraries.torch_types import Module, Tensor
from ...core._remedies import Message, Remedy
from ...core._runtime.text import listing
from ...core._state.torch_parameters import identity
from .._native.manifest import checksum
from .holders import LoadOffer
from .own_loading import BATCH_COUNTER, overrides_load_state_dict, submodules


class LoadResult(NamedTuple):
    """What a module did with an offer.

    Attributes:
        accepted: The offered keys that the module resolved.
        complaint: The module's error, if it declined the whole offer.
        skipped: The keys that it did not object to, but for which it seems to have loaded nothing.
    """

    accepted: Sequence[str] = ()
    complaint: str = ""
    skipped: Sequence[str] = ()


class LoadRejected(Exception):
    """A module did not take what the match said it would."""


class BadCast(LoadRejected):
    """A module would convert a saved tensor unasked, or to a dtype that cannot hold it."""


def own_tensors(module: Module) -> list[tuple[str, Tensor]]:
    options = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]


def load_module(module: Module, state: Mapping[str, object], assign: bool = False) -> None:
    options = {"assign": True} if assign else {}
    if overrides_load_state_dict(module):
        module.load_state_dict(state, **options)
    else:
        lacking, unused = module.load_state_dict(state, strict=False, **options)
        _require_loaded(module, state, {*lacking, *unused})


def _require_loaded(module: Module, state: Mapping[str, object], ignored: set[str]) -> None:
    """Raise if a key that the module ignored differs from the module's own value.

    A 4-bit layer lists its scales in its state dict, but does not load them.
    """
    now = module.state_dict() if ignored else {}
    if wrong := sorted(key for key in ignored if not _equal(now, state, key)):
        raise LoadRejected(
            f"{type(module).__name__}.load_state_dict() does not load {listing(wrong, 5)}."
        )


def _equal(now: Mapping[str, object], state: Mapping[str, object], key: str) -> bool:
    if key not in now or key not in state:
        return False
    a, b = now[key], state[key]
    if torch_adapter.is_tensor(a) and torch_adapter.is_tensor(b):
        return identity(a) == identity(b) or torch_adapter.are_equal(a, b)
    return bool(same_value(a, b))


class _LoadObserver:
    """The last pre-hook of each submodule. It sees the state dict that PyTorch is about to copy."""

    def __init__(self, state: Mapping[str, object], offer: LoadOffer, cast: bool) -> None:
        self._state, self._offer, self._cast = state, offer, cast
        self._paths = {id(value): offer.paths[key] for key, value in offer.given.items()}
        self._reports: dict[int, list[str]] = {}
        self.filled: set[str] = set()

    def hook(self, part: Module, given: dict[str, object], prefix: str, *rest: Any) -> None:
        # PyTorch's lists of missing and unexpected keys, which an override may not return.
        self._reports.update({id(keys): keys for keys in rest[2:4]})
        for key, tensor in ((prefix + name, x) for name, x in own_tensors(part)):
            if not torch_adapter.is_tensor(value := given.get(key)):
                continue
            if key in self._offer.kept:  # a renamed key may land outside the selection
                given[key] = self._state[key]
            elif identity(value) != identity(tensor):
                self.filled.add(key)
                if id(value) in self._paths and value.dtype != tensor.dtype:
                    self._require_cast(self._paths[id(value)], value, key, tensor)

    def _require_cast(self, path: str, value: Tensor, key: str, tensor: Tensor) -> None:
        if not self._cast:
            raise BadCast(
                Message(
                    f"{path} is saved as {value.dtype}, and the module loads it into {key}, "
                    f"which is {tensor.dtype}; pass ",
                    Remedy("cast", True),
                    " to convert it.",
                )
            )
        try:
            converted(arrays.to_numpy(value), torch_adapter.spec(tensor).dtype, path)
        except OutOfRangeError as error:
            raise BadCast(f"{error} The module loads it into {key}.") from None

    def ignored(self) -> set[str]:
        return {key for keys in self._reports.values() for key in keys}


def _digest(leaf: object) -> object:
    if not torch_adapter.owns(leaf) or torch_adapter.spans_processes(leaf):
        return None
    return arrays.spec_of(leaf).shape, checksum(as_bytes(contiguous(arrays.to_numpy(leaf))).data)


def load_offer(module: Module, state: Any, offer: LoadOffer, cast: bool) -> LoadResult:
    """Load a module with the offered keys as the file has them, and see which of them it takes."""
    offered = copy.copy(state)
    own = {key: offered.pop(key) for key in offer.paths if key in state}
    before = {key: _digest(leaf) for key, leaf in own.items()}
    offered.update(offer.given)
    if offer.metadata:
        offered._metadata = offer.metadata
    observer = _LoadObserver(state, offer, cast)
    with ExitStack() as hooks:
        for _, part in submodules(module):
            hooks.enter_context(part.register_load_state_dict_pre_hook(observer.hook))
        options = {} if overrides_load_state_dict(module) else {"strict": False}
        module.load_state_dict(offered, **options)
    _require_loaded(module, offered, observer.ignored() - offer.paths.keys())
    now = module.state_dict()
    changed = {key for key in own if _digest(now.get(key)) != before[key]}
    filled = changed | (observer.filled & own.keys())
    return _outcome(offer, set(own), filled, observer.ignored())


def _outcome(offer: LoadOffer, own: set[str], filled: set[str], ignored: set[str]) -> LoadResult:
    """Sort the offered keys into accepted, skipped and declined.

    Some modules take any state dict and load what happens to fit, so a key is not accepted just
    because the module did not complain.
    """
    extra = offer.paths.keys() - own
    unfilled = {key for key in own - filled if not key.endswith(BATCH_COUNTER)}
    declined = ignored | (unfilled & offer.given.keys())
    if extra and unfilled and not filled:
        declined |= extra | unfilled
    skipped = (unfilled if filled else unfilled | extra) - declined
    accepted = [key for key in offer.paths if key not in declined and key not in skipped]
    return LoadResult(accepted, skipped=[key for key in offer.paths if key in skipped])
