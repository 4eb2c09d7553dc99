"""Restoring: match, then read and check everything, and only then touch the user's objects."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_float
from ...core._models.layouts import in_memory, live_architectures
from ...core._remedies import Mention, Message, Remedy, message_of
from ...core._runtime.gc_pause import collector_paused
from ...core._runtime.text import listing, quoted_path
from ...core._state.computed_array import holding_results
from ...core._state.exact_selectors import with_advice
from ...core._state.flat import Flat
from ...core._state.nameless import NamedLeaves, has_lost_type, named_like
from ...core._state.prune import detached, prune
from ...core._state.rename import Renaming, rename, renamed_path
from ...core._state.selector import Selector, SelectorError, parts_of
from ...core._state.widen import Widener
from ...core._tree.branch import Branch
from ...core._tree.path_text import child_path, dotted, unquoted
from ...core._tree.stand_ins import STAND_IN, MissingNames, Unresolved, class_name
from ...core._warnings import warn
from .._errors import CheckpointError, CorruptCheckpointError, MismatchError, UnreadableError
from .._open.checkpoint import Checkpoint, contents_of
from .._open.store_use import note_restore
from . import holders, moved_moments
from .advice import hint_for
from .holders import GeneratorLoad
from .in_place import Journal, Load, all_or_nothing, load_holder, modules_first
from .load_arrays import PendingArray, load
from .match import Match, Request
from .module_calls import LoadRejected
from .optimizers import Renumbered, renumbered
from .own_loading import prepare_own_loading, recorded_metadata
from .plan import Plan
from .target_spec import QuantizedLeaves, Targets, resize_advice, resize_objection
from .template_match import TemplateMatch

_NOT_STRICT = Remedy("strict", False)
_THE_REST = "restore the rest"


@collector_paused()
def _match(source: object, request: Request) -> Match:
    targets = request.targets()
    if isinstance(source, Checkpoint):
        source = source._of_process(request.process, None if request.rename else request.where)
    contents = contents_of(source)
    # Decode again: a class may have been defined or redefined since the checkpoint was opened.
    origin = Flat.of(contents.decode(True) if contents else source).as_stored()
    saved = origin if contents else Flat(detached(origin.root))
    like = None if request.like is None else Flat.of(request.like).as_stored()
    named = None if like is None or request.rename else named_like(saved, like)
    if named and named.miscount:
        return _miscounted(saved, targets, named)
    if named:
        saved = Flat(detached(named.flat.root))

    models = live_architectures(like) if like else {}
    renamed = (converted := in_memory(rename(saved, request.rename), models)).flat
    quantized = QuantizedLeaves(saved, like or saved)

    def attempt(asked: Request) -> Match:
        using = targets if asked is request else asked.targets()
        moved, spare, former = converted
        if asked.rename is not request.rename:
            moved, spare, former = in_memory(rename(saved, asked.rename), models)
        where = origin.selecting(asked.where)
        if like is None:
            return Match(prune(moved, where), using).without_template()
        selector = Selector(where, former)
        numbered = renumbered(moved, like, asked.rename)
        match = TemplateMatch(numbered.saved, like, using, selector, asked.strict, quantized)
        for paths in (match.plan.missing, match.plan.unexpected) if spare else ():
            paths[:] = [path for path in paths if dotted(path) not in spare]
        if isinstance(asked.rename, Renaming):
            kept = {x for x in asked.rename._kept(like) if not arrays.is_abstract(like.by_path[x])}
            match.plan.missing[:] = [path for path in match.plan.missing if path not in kept]
        _note_optimizer_problems(match, numbered, moved)
        prepare_own_loading(match, functools.cache(lambda: recorded_metadata(saved, asked.rename)))
        return match

    try:
        match = attempt(request)
    except SelectorError as error:
        if request.rename:
            raise SelectorError(f"{error} Selectors see the paths after renaming.") from None
        raise
    found = match.plan
    if word := _renamed_selector(request, renamed):
        match.refuse(
            f"The selector {word!r} is ambiguous: it names a prefix that is renamed, and also a "
            f"part of what lay under it. Selectors see the paths after renaming. For that part "
            f"write {word + '.'!r}; for all of it, exclude the rest of the checkpoint instead."
        )
    if named:
        _note_positional_mismatches(match, named)
    if untyped := [x.paths[0] for x in match.pending_arrays.values() if has_lost_type(x.leaf)]:
        found._warnings.append(
            Message(
                f"Restored as plain bytes: {listing(untyped)}. NumPy does not save the names of "
                "bfloat16, float8 and their kin. Give the dtype through ",
                Remedy("like"),
                ", or call .view(dtype) on the result.",
            )
        )
    takes_nothing = saved.leaves and request.where and not (found.loaded or found._has_problems)
    if takes_nothing and not any(map(Selector(request.where).takes_empty, renamed.empty)):
        match.refuse(Message("Nothing would be restored: ", Mention("where"), " takes no leaf."))
    if stranded := holders.stranded_optimizers(match.matched_holders):
        match.refuse(
            f"The optimizer at {listing(stranded)} trains parameters on the meta device, where its "
            "state would have no values. Restore it with its model, or after it."
        )
    if like is not None and not named and (found.unexpected or found.missing):
        found._hint, found._hint_suffices = hint_for(found, renamed, like, request, attempt)
    if not named or request.resize:  # by position, a new shape suggests the wrong model
        _note_resizes(match, request)
    if match.abstract:
        paths = list(dict.fromkeys([*(like.paths if like else ()), *renamed.paths]))
        cause = "There is nothing to read for an abstract array."
        advice = with_advice(cause, match.abstract, paths, request.where, verb=_THE_REST)
        found._hint = Message.joined("\n", [found._hint, advice])
    before = saved.by_path if isinstance(request.rename, Renaming) else None
    found._describe(renamed, like or renamed, before)
    return match


def _renamed_selector(request: Request, renamed: Flat) -> str | None:
    """A selector such as "model" beside the rename `{"model/": ""}`, if it still takes leaves."""
    rules = request.rename if isinstance(request.rename, Mapping) else {}
    words = (x for x in parts_of(request.where) if isinstance(x, str) and rules.get(f"{x}/") == "")
    return next((x for x in words if any(y.startswith(f"{x}.") for y in renamed.paths)), None)


def _note_resizes(match: Match, request: Request) -> None:
    """List the leaves that are resized, or advise `resize=True`."""
    found = match.plan
    if request.resize:
        resized = {path: match.resizes[path] for path in found.loaded if path in match.resizes}
        found.resized += resized
        found._reasons |= {path: str(resize) for path, resize in resized.items()}
        if reason := resize_objection(resized):
            match.refuse(reason)
    elif not found._hint_suffices:
        refused = {path: match.resizes[path] for path in found.mismatched if path in match.resizes}
        found._hint = Message.joined("\n", [found._hint, resize_advice(refused)])


def _miscounted(saved: Flat, targets: Targets, named: NamedLeaves) -> Match:
    """The failed match for a file without names that has too many or too few leaves."""
    match = Match(saved, targets)
    match.plan._hint = named.miscount
    match._add_mismatch("", "the numbers of leaves differ")
    return match


def _note_positional_mismatches(match: Match, named: NamedLeaves) -> None:
    found = match.plan
    for path in (path for path in found.loaded if path in named.misfits):
        match._add_mismatch(path, named.misfits[path])
    found.loaded[:] = [x for x in found.loaded if x not in named.kept and x not in named.misfits]
    if found.mismatched:
        found._hint = "The file has no names, so its leaves were paired by position."
    elif found.missing:
        found._hint = "Equinox saves nothing from within an object that JAX takes for a leaf."


def _note_optimizer_problems(match: TemplateMatch, numbered: Renumbered, renamed: Flat) -> None:
    """Add the problems of the selected optimizers to the match."""
    for path in (holding.path for holding in match.matched_holders if holding.touched):
        if reason := numbered.refusals.get(path):
            match._add_mismatch(child_path(path, "param_groups"), reason)
        for at, owner in numbered.ownerless.get(path, {}).items():
            if match._takes(at, renamed.by_path.get(at)):
                reason = f"it belongs to {owner}, which the template lacks"
                match._add_mismatch(at, reason, fatal=False)
    named = tuple(child_path(path, "") for path in numbered.named)
    loaded = map(match.saved_path, match.plan.loaded)
    if reason := moved_moments.objection(numbered.saved, loaded, named):
        match.refuse(reason)


def _is_refused(match: Match, request: Request) -> bool:
    return match.fatal or (request.strict and match.plan._has_certain_problems)


def plan(source: object, request: Request) -> Plan:
    match = _match(source, request)
    _compare_tied_pairs(match, reading=False)
    match.plan._refused = _is_refused(match, request)
    return match.plan


@holding_results()
@collector_paused()
def restore(source: object, request: Request, *, advise: bool = True) -> Any:
    match = _match(source, request)
    _compare_tied_pairs(match, reading=True)
    found = match.plan
    contents = contents_of(source)
    name = contents.place if contents else "The source"

    def refusal(cause: str = "") -> MismatchError:
        found._refused, found._offered = True, set()
        fit = "does not fit the template" if request.like is not None else "cannot be restored"
        text = Message(f"{name} {fit}:", found._problems("error.plan"), cause)
        if found.loaded and not match.fatal and not found._hint_suffices:
            text = Message(text, "\nTo keep the template's values there, pass ", _NOT_STRICT, ".")
        return MismatchError(text, found)

    if _is_refused(match, request):
        raise refusal()
    if request.cast:
        _widen(match)
    with _advising(match, request) if advise else nullcontext():
        load(list(match.pending_arrays.values()), request.verify)
    builder = _Builder(contents is not None and contents.manifest is None)
    result = builder.build(match.root)
    for pending in match.pending_arrays.values():
        pending.value = None  # so that a module's new values are freed as it takes them
    if remarks := list(_remarks(match, builder)):
        warn(Message.joined(" ", remarks))
    with all_or_nothing() as journal:
        loads = modules_first(builder.loads)
        complaints = "".join(_load(x, journal, match, request) for x in loads)
        if _is_refused(match, request):
            raise refusal(complaints)
        if found._has_problems:  # a warning can be set to raise
            problems = found._problems("pt.plan(...)")
            warn(Message(f"{name} was restored in part:", problems, complaints))
    if advise and contents:
        note_restore(contents, [x.holder for x in builder.loads])
    return result


def _widen(match: Match) -> None:
    """Compute a merge or a mean in the template's dtype if that is wider, as an export does."""
    widener = functools.cache(Widener)
    for pending in match.pending_arrays.values():
        if is_float(pending.spec):
            pending.leaf = widener(pending.spec.dtype).of(pending.leaf)


@contextmanager
def _advising(match: Match, request: Request) -> Iterator[None]:
    """Say how to go on without the leaves that cannot be read."""
    paths, where = match.plan.loaded, request.where
    try:
        yield
    except CorruptCheckpointError as error:
        if not error.paths:
            raise
        text = with_advice(message_of(error), error.paths, paths, where, verb=_THE_REST)
        raise CorruptCheckpointError(text, error.paths) from error.__cause__
    except UnreadableError as error:  # it has the file's paths, and not the template's
        renamed = {renamed_path(path, request.rename) for path in error.paths}
        unusable = [path for path in paths if unquoted(match.saved_path(path)) in renamed]
        raise CheckpointError(
            with_advice(error.cause, unusable, paths, where, verb=_THE_REST)
        ) from None


def _load(one: Load, journal: Journal, match: Match, request: Request) -> str:
    """Load one holder, and update the plan. Gives a module's complaint, if it has one."""
    try:
        answer = load_holder(one, journal, strict=request.strict, cast=request.cast)
    except LoadRejected as rejected:
        text = Message("Nothing was restored: ", message_of(rejected))
        raise MismatchError(text, match.plan) from None
    if one.offer is not None:
        match.plan._settle(one.offer.paths.values(), [one.offer.paths[x] for x in answer.accepted])
        if skipped := [one.offer.paths[key] for key in answer.skipped]:
            return (
                f"\n{type(one.holder).__name__}'s own loading code passed over {listing(skipped)}."
            )
    return answer.complaint


def _remarks(match: Match, builder: _Builder) -> Iterator[str]:
    yield from match.plan._warnings
    if match._targets.lacking:
        names = " and ".join(sorted(match._targets.lacking))
        yield f"Arrays of {names} were restored as NumPy arrays, since it is not installed."
    if builder.stand_ins:
        yield Message(
            f"Restored with stand-ins for {listing(list(builder.stand_ins))}. "
            "For the real ones, pass ",
            Remedy("like"),
            "." if builder.foreign else "; for a class, it is enough to import it first.",
        )
    if empty := list(holders.left_on_meta([x.holder for x in builder.loads])):
        yield (
            f"Left on the meta device, with no values: {listing(empty)}. The state dict does not "
            "hold these buffers, so make them on a real device."
        )


def _compare_tied_pairs(match: Match, *, reading: bool) -> None:
    for first_path, first, path, other in match.tied_pairs:
        if _differ(first, other, reading):
            match.plan.loaded.remove(path)
            match.plan.resized[:] = [x for x in match.plan.resized if x != path]
            reason = (
                f"the template ties it to {quoted_path(first_path)}, but the saved values differ"
            )
            match._add_mismatch(path, reason)


def _differ(a: Any, b: Any, reading: bool) -> bool:
    if arrays.spec_of(a)[:2] != arrays.spec_of(b)[:2]:
        return True
    digests = [getattr(x, "_digest", None) for x in (a, b)]
    if None not in digests and a._cell == b._cell:
        return bool(digests[0] != digests[1])
    return reading and not arrays.same_values(a, b)


class _Builder:
    """Makes the result's containers, and notes what is still to be loaded in place.

    Attributes:
        foreign: Whether the source is another tool's file, whose classes are never looked up.
    """

    def __init__(self, foreign: bool) -> None:
        self.foreign = foreign
        self.loads: list[Load] = []
        self.stand_ins: dict[str, None] = {}
        self._shared: dict[tuple[int, ...], tuple[object, list[object]]] = {}

    def build(self, node: object) -> object:
        if type(node) is PendingArray:
            return node.value
        if type(node) is holders.TrainedTensor:
            self.loads.append(Load(node, {"value": node.pending.value}))
            return node.array
        if type(node) is GeneratorLoad:
            self.loads.append(Load(node.own, node.saved.state_dict()))
            return node.own.generator
        if type(node) is Unresolved:
            self.stand_ins[repr(node)] = None
        if type(node) is not Branch:
            return self._holder(node) if type(node) is holders.MatchedHolder else node
        children = [x.value if type(x) is PendingArray else self.build(x) for x in node.children]
        if type(node.origin) is MissingNames:
            self.stand_ins |= dict.fromkeys(node.origin.names)
        elif self.foreign and node.kind is STAND_IN:
            self.stand_ins[class_name(node)] = None
        elif node.kind.name == "custom" and node.origin is not None and children:
            # A node that the template has twice, such as a shared parameter, stays one object.
            key = id(node.origin), *map(id, children)
            if key not in self._shared:
                self._shared[key] = node.kind.build(node.aux, list(children)), children
            return self._shared[key][0]
        return node.kind.build(node.aux, children)

    def _holder(self, holding: holders.MatchedHolder) -> object:
        if holding.touched:
            if offer := holding.offer:
                offer = replace(offer, given={k: self.build(x) for k, x in offer.given.items()})
            self.loads.append(Load(holding.holder, self.build(holding.state), offer))
        return holding.holder


def loaded(tree: object) -> Any:
    """A tree with its lazy arrays read, each into the library that saved it."""
    return restore(tree, Request(), advise=False)  # its paths need not be the user's
