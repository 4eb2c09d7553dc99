"""Restoring: match, then read and check everything, and only then touch the user's objects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import _arrays as arrays
from ..core._branch import Branch, expand
from ..core._collector import collector_paused
from ..core._flat import Flat
from ..core._grid import cells
from ..core._paths import describe, listing
from ..core._reshape import prune, rename
from ..core._select import Selector, SelectorError, Where
from ..core._spec import as_bytes, contiguous, same_bytes
from ..core._standins import Lacking, Unresolved
from ..core._warn import warn
from . import _holders as holders
from ._checkpoint import Checkpoint
from ._errors import MismatchError, UsageError
from ._hints import hint, unfillable
from ._loading import Want, load
from ._match import Match, TemplateMatch
from ._plan import Plan
from ._targets import Targets, Unfit


@dataclass(frozen=True)
class Request:
    like: Any = None
    where: Where = None
    rename: Mapping[str, str] | None = None
    strict: bool = True
    cast: bool = False
    to: str | None = None
    verify: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.cast, int | np.bool_ | None):
            raise UsageError(
                f"cast= is True or False; got {self.cast!r}. The dtypes are the template's. "
                "To choose one without a template, use pt.map."
            )


@collector_paused()
def _match(source: Any, request: Request, targets: Targets) -> Match:
    contents = source._contents if isinstance(source, Checkpoint) else None
    # Decoded anew, since a class may have been defined, or its cell run again, since the opening.
    saved = Flat(contents.decode(True) if contents else _detached(source))
    foreign = contents is not None and contents.manifest is None
    like = None if request.like is None else Flat.of(request.like)

    def attempt(rules: Mapping[str, str] | None, where: Where, using: Targets) -> Match:
        if like is None:
            return Match(prune(rename(saved, rules), where), using).without_template()
        selector = Selector(where, trial=using is not targets)
        return TemplateMatch(rename(saved, rules), like, using, selector, request.strict, foreign)

    try:
        match = attempt(request.rename, request.where, targets)
    except SelectorError as error:
        if request.rename:
            raise SelectorError(f"{error} Selectors see the paths after renaming.") from None
        raise
    if match.plan.unexpected:
        spare = Targets(request.to, request.cast)
        empty = unfillable(match.plan, like)
        options = hint(
            match.plan,
            request.rename,
            request.where,
            lambda a, b: attempt(a, b, spare).plan,
            excluding=not empty,
        )
        match.plan._hint = "\n".join(filter(None, [empty, options]))
    return match


def _detached(tree: Any) -> Any:
    """A live tree as a source: its objects are read from, and never loaded."""

    def visit(node: Any) -> Any:
        if type(node) is not Branch:
            return node
        lacking = node.origin if type(node.origin) is Lacking else None
        return Branch(node.kind, node.aux, node.keys, [*map(visit, node.children)], lacking)

    return visit(expand(tree))


def _is_refused(match: Match, request: Request) -> bool:
    return match.fatal or (request.strict and match.plan._troubled)


def plan(source: Any, request: Request) -> Plan:
    match = _match(source, request, Targets(request.to, request.cast))
    _compare_twins(match, reading=False)
    match.plan._refused = _is_refused(match, request)
    return match.plan


def restore(source: Any, request: Request) -> Any:
    targets = Targets(request.to, request.cast)
    match = _match(source, request, targets)
    _compare_twins(match, reading=True)
    found = match.plan
    name = source._contents.place if isinstance(source, Checkpoint) else "The source"
    if _is_refused(match, request):
        found._refused = True
        fit = "does not fit the template" if request.like is not None else "cannot be restored"
        remedy = "" if match.fatal else "\nTo keep the template's values there, pass strict=False."
        raise MismatchError(f"{name} {fit}:{found._problems('error.plan')}{remedy}", found)
    load(list(match.wants.values()), request.verify)
    builder = _Builder()
    result = builder.build(match.root)
    # A warning can be set to raise, so all come before anything is changed.
    if found._troubled:
        warn(f"{name} was restored in part:{found._problems('pt.plan(...)')}")
    if remarks := list(_remarks(match, targets, builder)):
        warn(" ".join(remarks))
    holders.load_all(builder.loads)
    return result


def _remarks(match: Match, targets: Targets, builder: _Builder) -> Iterator[str]:
    if match.emptied:
        yield (
            f"A saved None replaced the template's value at {listing(match.emptied)}. If the tree "
            "was filtered before it was saved, pass strict=False to keep the template's."
        )
    if targets.lacking:
        names = " and ".join(sorted(targets.lacking))
        yield f"Arrays of {names} were restored as NumPy arrays, since it is not installed."
    if builder.stand_ins:
        yield (
            f"Restored with stand-ins for {listing(list(builder.stand_ins))}. "
            "For the real ones, pass like=; for a class, it is enough to import it first."
        )
    if empty := list(holders.left_on_meta([holder for holder, _ in builder.loads])):
        yield (
            f"Left on the meta device, with no values: {listing(empty)}. Make buffers that are "
            "not saved on a real device, and restore an optimizer with or after its model."
        )


def _compare_twins(match: Match, *, reading: bool) -> None:
    for first_path, first, path, other in match.twins:
        if _differ(first, other, reading):
            match.plan.loaded.remove(path)
            reason = f"the template ties it to {describe(first_path)}, but the saved values differ"
            match._unfit(path, Unfit(reason, True))


def _differ(a: Any, b: Any, reading: bool) -> bool:
    if arrays.spec_of(a)[:2] != arrays.spec_of(b)[:2]:
        return True
    digests = [getattr(x, "_digest", None) for x in (a, b)]
    if None not in digests and a._cell == b._cell:
        return bool(digests[0] != digests[1])
    if not reading:
        return False
    readers = arrays.reader(a), arrays.reader(b)
    return not all(
        same_bytes(*(as_bytes(contiguous(read(box))) for read in readers))
        for _, box in cells(arrays.spec_of(a).shape, arrays.cell_of(a))
    )


class _Builder:
    """Makes the result's containers, and notes what is still to be loaded in place."""

    def __init__(self) -> None:
        self.loads: list[tuple[Any, Any]] = []
        self.stand_ins: dict[str, None] = {}
        self._shared: dict[tuple[int, ...], Any] = {}

    def build(self, node: Any) -> Any:
        cls = type(node)
        if cls is Want:
            return node.value
        if cls is holders.TrainedTensor:
            self.loads.append((node, {"value": node.want.value}))
            return node.tensor
        if cls is Unresolved:
            self.stand_ins[repr(node)] = None
        if cls is not Branch:
            return node.holder if cls is holders.Untouched else node
        children = [self.build(child) for child in node.children]
        if type(node.origin) is Lacking:
            self.stand_ins |= dict.fromkeys(node.origin.names)
        elif node.kind.name == "custom" and node.origin is not None and children:
            # A node that the template has twice, such as a shared parameter, stays one object.
            key = id(node.origin), *map(id, children)
            if key not in self._shared:
                self._shared[key] = node.kind.build(node.aux, list(children)), children
            return self._shared[key][0]
        built = node.kind.build(node.aux, children)
        if not node.stateful:
            return built
        self.loads.append((node.origin, built))
        return node.origin


def loaded(tree: Any) -> Any:
    """A tree with its lazy arrays read, each into the library that saved it."""
    return restore(tree, Request())
