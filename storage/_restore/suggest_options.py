"""The options that would make a checkpoint fit its template.

Each offer is tried first. It pairs leaves only where one pairing fits, and loads no leaf beyond
those that the user selected.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ...core._arrays.dispatch import is_array
from ...core._remedies import Message, Remedy
from ...core._runtime.text import listing, printable
from ...core._state.align import namesakes, variable_paths
from ...core._state.exact_selectors import excluding, including, texts_of
from ...core._state.flat import Flat
from ...core._state.rename import Rename, RenameError, Renaming, rename, renamed_path, rule_for
from ...core._state.selector import Selector, SelectorError, Where
from ...core._state.torch_parameters import is_optimizer
from ...core._tree.branch import Branch
from ...core._tree.node_types import NONE
from ...core._tree.path_text import child_path, heads, unquoted
from . import suggest_renames as pairing
from .match import Match, Request
from .plan import Plan

_MOST_RULES = 4


class Hint(NamedTuple):
    """Advice for a restore that does not fit. If `complete`, its options make it work."""

    text: str = ""
    complete: bool = False


@dataclass
class Adviser:
    """Finds the hint for one restore.

    `saved` is the checkpoint before any rename, and `moved` after that of the request `asked`.
    `plan` is what came of that request.
    """

    saved: Flat
    moved: Flat
    like: Flat
    asked: Request
    plan: Plan
    attempt: Callable[[Request], Match]

    def __post_init__(self) -> None:
        """Where the checkpoint has bare arrays, see the template's variables of NNX as such."""
        boxed = any(path.endswith("/value") for path in self.moved.paths)
        paired = namesakes(self.like, self.moved)
        self._bare = {
            path: short
            for path, short in variable_paths(self.like.root).items()
            if not boxed or unquoted(paired.get(path, path)) == unquoted(short)
        }
        if self._bare:
            self.like = Flat(_unboxed(self.like.root, "", set(self._bare.values())))
            self.plan = self._in_bare_paths(self.plan)

    def _in_bare_paths(self, plan: Plan) -> Plan:
        lists = plan.loaded, plan.missing, plan.unexpected, plan.mismatched
        return Plan(*([self._bare.get(path, path) for path in paths] for paths in lists))

    def hint(self) -> Hint:
        moved = self.moved
        found = self._remedy(moved)
        if not (unfillable := self._unfillable(moved)):
            return found
        renames = any(remedy.option == "rename" for remedy in Message(found.text).remedies)
        return Hint(Message(unfillable, "\n", found.text) if renames else unfillable)

    def _remedy(self, moved: Flat) -> Hint:
        if isinstance(self.asked.rename, Renaming):  # we add no prefix to rules
            return self._offer(self.asked.rename, moved, {})
        theirs, ours = set(map(unquoted, moved.paths)), set(map(unquoted, self.like.paths))
        # A selector may name only one side's paths. The other side is then searched whole.
        spare = self.plan.unexpected or [p for p in moved.paths if unquoted(p) not in ours]
        wanted = self.plan.missing or [p for p in self.like.paths if unquoted(p) not in theirs]
        new = _some(self.like, wanted)
        old = pairing.without_moments(_some(moved, spare), new)
        rivals = pairing.rivals(old, new)
        if not rivals[0]:
            return self._offer(self.asked.rename, moved, {})
        pairs = pairing.certain_pairs(old, new)
        # Shapes alone are evidence only if they account for everything. An old head and a new one
        # may well share a shape.
        named = {a: b for a, b in pairs.items() if not pairing.rests_on_shape(a, b)}
        for chosen in (pairs, named):
            rules = self._rules(chosen, old)
            if not rules or (after := self._renamed(rules)) is None:
                continue
            origins = self._origins
            now = {p: renamed_path(origins.get(unquoted(p), p), rules) for p in old}
            filled = set(now.values())
            unused = {p: x for p, x in old.items() if now[p] not in ours}
            unfilled = {p: x for p, x in new.items() if unquoted(p) not in filled}
            whole = not any(map(is_array, (*unused.values(), *unfilled.values())))
            shifted = pairing.differ_in_numbers([now[p] for p in unused], unfilled)
            # A second model, such as an average, fits as well whatever it is called.
            rivalled = pairing.could_fill(unused, {p: new[p] for p in chosen.values()})
            if shifted or rivalled or not (whole or chosen == named):
                continue
            if (offer := self._offer(rules, after, now)).text:
                doubt = _in_doubt(*pairing.rivals(unused, unfilled))
                return offer._replace(text=Message.joined("\n", [offer.text, doubt]))
        return Hint(_in_doubt(*rivals))

    def _unfillable(self, moved: Flat) -> str:
        """A sentence on a template's empty containers, where leaving out would lose state."""
        empty = {path for path, node in self.like.empty.items() if node.kind is not NONE}
        above = {p: head for p in self.plan.unexpected for head in heads(p)[:-1] if head in empty}
        if not (found := list(dict.fromkeys(above.values()))):
            return ""
        where = Remedy("where", including(moved.paths, above) or ...)
        remedy: str = Message(
            "Restore that part by itself, with ", where, " and ", Remedy("like", None)
        )
        if any(path.rpartition("/")[2] == "state" for path in found):
            remedy = "In the template, put the optimizer itself in place of its state_dict()"
        cause = f"The template is empty at {listing(found)}, where the checkpoint is not. "
        return Message(cause, remedy, ".")

    @cached_property
    def _origins(self) -> dict[str, str]:
        """The saved paths, by what the user's own rules make of them."""
        return {renamed_path(path, self.asked.rename): path for path in self.saved.paths}

    def _renamed(self, rules: Mapping[str, str]) -> Flat | None:
        try:
            return rename(self.saved, rules)
        except RenameError:
            return None

    def _rules(self, pairs: Mapping[str, str], old: pairing.Leaves) -> dict[str, str]:
        """The user's rules, and a few more that carry out all these pairs. Else none."""
        origins = self._origins
        matched = _some(self.like, [p for p in self.like.paths if unquoted(p) in origins])
        if not pairs or pairing.may_be_shifted(pairs.items(), old, matched):
            return {}
        goals = {origins.get(unquoted(a), a): b for a, b in pairs.items()}
        more = dict(pairing.prefix_rule(*pair) for pair in goals.items())
        if len(more) > _MOST_RULES:
            return {}
        own = self.asked.rename
        rules = {**(own if isinstance(own, Mapping) else {}), **more}
        goals |= {origins[unquoted(path)]: path for path in matched}
        if any(renamed_path(a, rules) != unquoted(b) for a, b in goals.items()):
            return {}
        used = {rule_for(path, rules) for path in self.saved.paths}
        return {start: end for start, end in rules.items() if start in used}

    def _offer(self, rules: Rename, after: Flat, now: Mapping[str, str]) -> Hint:
        """`after` is the checkpoint renamed by `rules`, and `now` has the paths that they move."""
        plan, asked = self.plan, self.asked
        selected = {*plan.loaded, *plan.missing, *plan.mismatched, *plan.unexpected}
        meant = {now.get(path, unquoted(path)) for path in selected}
        moved = (renamed_path(self._origins.get(unquoted(p), p), rules) for p in plan.unexpected)
        meant |= set(filter(self._is_in_optimizer, moved))
        for where in self._selectors(after, meant):
            request = replace(asked, rename=rules, where=where)
            for trial in (request, replace(request, cast=True)):
                match = self._tried(trial)
                if match is None or match.fatal or not match.plan.loaded:
                    continue
                if self._takes_what_was_meant(found := self._in_bare_paths(match.plan), meant):
                    return self._worded(trial, found)
        return Hint()

    @cached_property
    def _optimizer_states(self) -> tuple[str, ...]:
        paths = (path for path, x in self.like.holders.items() if is_optimizer(x.origin))
        return tuple(unquoted(child_path(path, "state/")) for path in paths)

    def _is_in_optimizer(self, path: str) -> bool:
        """A new optimizer has no state in the template, and takes the saved one all the same."""
        return path.startswith(self._optimizer_states)

    def _selectors(self, after: Flat, meant: set[str]) -> Iterable[Where]:
        """Those that may take the template's leaves among `meant`, and no others."""
        paths = list(dict.fromkeys([*self.like.paths, *after.paths]))
        ours = set(map(unquoted, self.like.paths)) & meant
        ours |= set(filter(self._is_in_optimizer, meant))
        taken = {path for path in paths if unquoted(path) in ours}
        others = set(paths) - taken
        texts = texts_of(self.asked.where)
        if texts is not None:
            selected = list(filter(Selector(texts).takes_empty, paths))
            if excludes := excluding(selected, others):
                yield [*texts, *excludes]
        yield self.asked.where
        if not others:
            yield None
        shorter = [x for x in (excluding(paths, others), including(paths, taken)) if x]
        whole = taken.issuperset(self.like.paths)  # excludes keep the template's empty nodes
        yield from shorter if whole else reversed(shorter)

    def _tried(self, request: Request) -> Match | None:
        try:
            return self.attempt(request)
        except (RenameError, SelectorError):
            return None

    def _takes_what_was_meant(self, found: Plan, meant: set[str]) -> bool:
        taken = set(map(unquoted, [*found.loaded, *found.missing, *found.mismatched]))
        ours = [
            (unquoted(path), tie) for path, tie in zip(self.like.paths, self.like.ties, strict=True)
        ]
        ties = {tie for path, tie in ours if path in meant}  # a tied parameter loads as a whole
        allowed = meant | {path for path, tie in ours if tie in ties}
        return {path for path, _ in ours if path in meant} <= taken <= allowed

    def _worded(self, request: Request, found: Plan) -> Hint:
        asked, options = self.asked, []
        if request.rename != asked.rename:
            options.append(Remedy("rename", request.rename))
        elif found._troubled or request.cast != asked.cast:
            return Hint()  # the error's own remedies are as good
        if request.where is not asked.where:
            options.append(Remedy("where", request.where or None))
        if request.rename == asked.rename:
            return (
                Hint(Message("Leave the unexpected ones out with ", options[0], "."), True)
                if options
                else Hint()
            )
        options += [Remedy("cast", True)] * (request.cast != asked.cast)
        if not found._troubled:
            return Hint(
                Message("They would match with ", Message.joined(" and ", options), "."), True
            )
        options += [Remedy("strict", False)] * asked.strict
        left = printable(listing([*found.missing, *found.mismatched, *found.unexpected], 3))
        together = Message.joined(" and ", options)
        return Hint(Message(f"All but {left} would match with ", together, "."), True)


def _unboxed(node: object, path: str, variables: set[str]) -> object:
    if type(node) is not Branch:
        return node
    if path in variables:
        return node.children[0]
    return node.holding([_unboxed(x, child_path(path, key), variables) for key, x in node.named()])


def _in_doubt(saved: list[str], wanted: list[str]) -> str:
    return printable(
        f"No rename is offered from {listing(saved, 6)} to {listing(wanted, 6)}: "
        "names and shapes do not show for certain which is which."
    ) * bool(saved)


def _some(flat: Flat, paths: Iterable[str]) -> dict[str, object]:
    return {path: flat.by_path[path] for path in paths if path in flat.by_path}
