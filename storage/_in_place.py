"""Loading live objects, all or nothing."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from ..core import _torch
from ..core._encode import same_value
from ..core._parameters import identity, is_module, is_uninitialized
from ..core._paths import listing, printable
from ..core._table import shorten
from . import _snapshots as snapshots
from ._holders import Offer, on_meta
from ._own_loading import has_own_entry, own_loaders, submodules
from ._signals import signals_deferred

Journal: TypeAlias = list[snapshots.Step]
"""What would take back each change so far, oldest first."""

_TRIES = 5
"""How often one step of a journal is started, if Ctrl-C keeps coming."""


class Load(NamedTuple):
    holder: Any
    state: Any
    offer: Offer | None = None


class Answer(NamedTuple):
    """The keys of an offer that a module took, or what it said in declining them all."""

    accepted: Sequence[str] = ()
    complaint: str = ""


class Rejected(Exception):
    """A module did not take what the match said it would."""


class _NeedsCast(Rejected):
    pass


@contextmanager
def all_or_nothing() -> Iterator[Journal]:
    """A handler that saves on SIGTERM waits too, or it would save half of each model."""
    with signals_deferred():
        yield from _journalled()


def _journalled() -> Iterator[Journal]:
    journal: Journal = []
    try:
        yield journal
    except BaseException as error:
        for step in reversed(journal):
            if failure := _run(step):
                error.add_note(
                    f"An object may be partly loaded: putting it back failed with {failure}."
                )
        raise
    finally:
        journal.clear()  # a traceback would keep the old values alive


def _run(step: snapshots.Step) -> str | None:
    # This stays on the caller's thread, which has its CUDA stream and its inference mode.
    for _ in range(_TRIES):
        with suppress(KeyboardInterrupt):
            try:
                step()
            except Exception as error:
                return printable(shorten(repr(error), 300))
            return None
    return "KeyboardInterrupt"


def modules_first(loads: Iterable[Load]) -> list[Load]:
    """An optimizer follows its parameters' device, and so is loaded after them."""
    return sorted(loads, key=lambda load: not is_module(load.holder))


def load_holder(load: Load, journal: Journal, *, strict: bool = True, cast: bool = False) -> Answer:
    """Load one object. `load.state` is used up. If `strict`, a declined offer loads nothing."""
    holder, state, offer = load
    if not is_module(holder):
        journal.append(snapshots.of_holder(holder))
        holder.load_state_dict(state)
        return Answer()
    first = _prepare(holder, state, journal)
    complaint = ""
    if offer is not None:
        try:
            return Answer(_load_offer(holder, state, offer, cast))
        except _NeedsCast:
            raise
        except Exception as error:
            said = " ".join(f"{type(error).__name__}: {error}".split())
            complaint = f"\nThe module declined them with {printable(shorten(said, 400))}"
        if strict:
            return Answer((), complaint)
        for step in reversed(journal[first:]):
            step()
    _load_module(holder, state, _adopt_all(holder, state, journal))
    return Answer((), complaint)


def put_back(held: Sequence[tuple[Any, Any]]) -> list[list[str]]:
    """Load each holder with a copy of its earlier state. Gives the keys that had no values."""
    loads, kept = [], []
    for holder, earlier in held:
        state, empty = copy.copy(earlier), []
        if is_module(holder):
            now = holder.state_dict()
            empty = [k for k, x in state.items() if _is_empty(x) and not _is_empty(now.get(k, x))]
            state.update({key: now[key] for key in empty})
        loads.append(Load(holder, state))
        kept.append(empty)
    with all_or_nothing() as journal:
        for load in modules_first(loads):
            load_holder(load, journal)
    return kept


def _is_empty(leaf: Any) -> bool:
    return on_meta(leaf) or is_uninitialized(leaf)


def _tensors(module: Any) -> list[tuple[str, Any]]:
    options = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]


def _prepare(module: Any, state: Any, journal: Journal) -> int:
    """Remember all that a load can change. Gives the length of the journal at which that ends.

    Where PyTorch would only copy a tensor, that is done here, one tensor at a time. Each new value
    is freed once the old one is kept, so the two together take the room of one model.
    """
    scope, copied = own_loaders(module), dict[int, Any]()
    later: dict[int, Any] = {}
    parts = submodules(module)
    for prefix, part in parts:
        for name, tensor in _tensors(part):
            key = prefix + name
            if prefix.startswith(scope) or (key in state and not _torch.owns(tensor)):
                later[id(tensor)] = tensor
            elif key in state and _torch.owns(state[key]) and not tensor.is_meta:
                state[key] = _copy_in(tensor, state[key], copied, journal)
    first = len(journal)
    journal.append(snapshots.of_attributes(part for _, part in parts))
    journal += [snapshots.of_extra_state(x) for at, x in parts if f"{at}_extra_state" in state]
    journal += [snapshots.of_tensor(tensor) for tensor in later.values()]
    return first


def _copy_in(tensor: Any, value: Any, copied: dict[int, Any], journal: Journal) -> Any:
    if id(tensor) not in copied and identity(value) != identity(tensor):
        journal.append(snapshots.of_tensor(tensor))
        if value.shape != tensor.shape:  # `copy_` would broadcast, where the module refuses
            return value
        copied[id(tensor)] = tensor.detach().copy_(value.detach())
    return copied.get(id(tensor), value)


def _load_module(module: Any, state: Mapping[str, Any], assign: bool = False) -> None:
    options = {"assign": True} if assign else {}
    if has_own_entry(module):
        module.load_state_dict(state, **options)
    else:
        lacking, unused = module.load_state_dict(state, strict=False, **options)
        _require_loaded(module, state, {*lacking, *unused})


def _require_loaded(module: Any, state: Mapping[str, Any], passed_over: set[str]) -> None:
    """A 4-bit layer lists its scales in its state dict, but loads none: they must be its own."""
    now = module.state_dict() if passed_over else {}
    if wrong := sorted(key for key in passed_over if not _equal(now, state, key)):
        raise Rejected(
            f"{type(module).__name__}.load_state_dict() does not load {listing(wrong, 5)}."
        )


def _equal(now: Mapping[str, Any], state: Mapping[str, Any], key: str) -> bool:
    if key not in now or key not in state:
        return False
    a, b = now[key], state[key]
    if _torch.is_tensor(a) and _torch.is_tensor(b):
        return identity(a) == identity(b) or _torch.are_equal(a, b)
    return bool(same_value(a, b))


def _load_offer(module: Any, state: Any, offer: Offer, cast: bool) -> list[str]:
    offered = copy.copy(state)
    for key in offer.paths:
        offered.pop(key, None)
    offered.update(offer.given)
    if offer.metadata:
        offered._metadata = offer.metadata
    paths = {id(value): offer.paths[key] for key, value in offer.given.items()}
    reports: dict[int, list[str]] = {}

    def watch(part: Any, given: Any, prefix: str, *rest: Any) -> None:
        # PyTorch's lists of missing and unexpected keys, which an override may not return.
        reports.update({id(keys): keys for keys in rest[2:4]})
        if not cast:
            _require_dtypes(paths, part, given, prefix)

    with ExitStack() as hooks:
        for _, part in submodules(module):
            hooks.enter_context(part.register_load_state_dict_pre_hook(watch))
        module.load_state_dict(offered, **({} if has_own_entry(module) else {"strict": False}))
    passed_over = {key for keys in reports.values() for key in keys}
    _require_loaded(module, offered, passed_over - offer.paths.keys())
    return [key for key in offer.paths if key not in passed_over]


def _require_dtypes(paths: Mapping[int, str], part: Any, state: Any, prefix: str) -> None:
    """Only now is it known where a renamed key goes, and PyTorch would cast it in silence."""
    for name, tensor in _tensors(part):
        value = state.get(prefix + name)
        if id(value) in paths and _torch.is_tensor(value) and value.dtype != tensor.dtype:
            raise _NeedsCast(
                f"{paths[id(value)]} is saved as {value.dtype}, and the module loads it into "
                f"{prefix + name}, which is {tensor.dtype}; pass cast=True to convert it."
            )


def _adopt_all(module: Any, state: Any, journal: Journal) -> bool:
    """If `module` is on the meta device, give it its tensors, and say so."""
    if not any(map(on_meta, (*module.parameters(), *module.buffers()))):
        return False
    own = module.state_dict(keep_vars=True)
    if not any(map(on_meta, own.values())):
        return False
    made: dict[int, Any] = {}
    for name, old in own.items():
        if _torch.owns(old):
            if id(old) not in made:
                made[id(old)] = _adopt(old, state[name], journal)
            state[name] = made[id(old)]
    return True


def _adopt(old: Any, value: Any, journal: Journal) -> Any:
    """`old` with the values of `value`. It stays the same object, which an optimizer may hold."""
    torch = sys.modules["torch"]
    if not old.is_meta:
        old.detach().copy_(value)
        return old
    new = value.detach()
    if isinstance(old, torch.nn.Parameter):
        new = torch.nn.Parameter(new, old.requires_grad)
    vars(new).update(vars(old))
    journal.append(lambda: old.is_meta or torch.utils.swap_tensors(old, new))
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # a view or a weak reference pins the old tensor
        return new
    return old
