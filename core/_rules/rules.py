"""`Rules`: reading them from text, and applying them to a tree."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._runtime.text import listing, nearest, printable
from .._state.align import variable_paths
from .._state.flat import Flat
from .._state.rename import RenameError, Renaming, with_leaves_moved
from .._tree.path_text import parents, unquoted
from .leaves import LeafMaker, MatchedLeaf
from .path_pattern import RuleError
from .rule import Rule, parse_rule

_MOST_BYTES = 4 << 20
_COMMENT = re.compile(r"(^|\s)#.*")


class Rules(Renaming):
    """Rules that rename, transpose, reshape, split, fuse, stack and unstack leaves.

    Each line is `OLD => NEW`, and may go on with `|` and an einops pattern. Pass them to
    `pt.remap`, or as `rename=`. The manual's page on porting has the whole language.

    Args:
        text: The rules, or the `pathlib.Path` of a UTF-8 file of them.

    >>> import numpy as np, pytree_nb as pt
    >>> rules = pt.Rules("h.{i}.fc.weight => blocks/fc/kernel | out in -> i in out")
    >>> layers = {f"h.{i}.fc.weight": np.zeros((3, 2)) for i in range(4)}
    >>> pt.remap(layers, rules)["blocks/fc/kernel"].shape
    (4, 2, 3)
    >>> print(rules.inverse())
    blocks/fc/kernel => h.{i}.fc.weight | i in out -> out in
    """

    __module__ = "pytree_nb"

    _remarks: Sequence[str] = ()
    """Comments to print above the rules."""

    def __init__(self, text: str | os.PathLike[str]) -> None:
        if isinstance(text, os.PathLike):
            text = _read(Path(text))
        if not isinstance(text, str):
            raise TypeError(f"Rules are text, or the Path of a file; got {type(text).__name__}.")
        if len(text) > _MOST_BYTES:
            raise RenameError(f"The rules pass the limit of {_MOST_BYTES >> 20} MiB.")
        if "=>" not in text and text.strip().endswith(".rules"):
            raise RenameError(f"For a file, write pt.Rules(pathlib.Path({text.strip()!r})).")
        lines = (_COMMENT.sub("", x) for x in re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")))
        self._rules = [parse_rule(n, line) for n, line in enumerate(lines, 1) if line.strip()]

    def inverse(self) -> Rules:
        """The rules that lead back. One that drops is left out, and one that keeps then drops."""
        back = Rules("")
        back._rules = [inverse for rule in self._rules if (inverse := rule.inverse())]
        return back

    def __len__(self) -> int:
        return len(self._rules)

    def __str__(self) -> str:
        return "\n".join([*(f"# {x}" for x in self._remarks), *map(str, self._rules)])

    def __repr__(self) -> str:
        lines = filter(None, str(self).split("\n"))
        return 'Rules("""' + "".join(f"\n    {printable(x)}" for x in lines) + '\n""")'

    def _first_match(self, forms: list[str]) -> tuple[Rule, dict[str, str]] | None:
        """The first rule that matches any spelling of a leaf's path."""
        for rule in self._rules:
            for form in () if rule.keeps else forms:
                if readings := rule.matcher.readings(form):
                    if len(readings) > 1 and rule.right:
                        ways = (", ".join(f"{k}={x!r}" for k, x in one.items()) for one in readings)
                        raise rule.error(f"{form} fits it in two ways: {' and '.join(ways)}")
                    return rule, readings[0]
        return None

    def _new_path(self, path: str) -> str:
        found = self._first_match([unquoted(path)])
        if found is None or found[0].right is None or found[0].cut:
            return unquoted(path)
        return found[0].right.filled(found[0].carried(found[1])[0])

    def _kept(self, template: Flat) -> set[str]:
        matchers = [rule.matcher for rule in self._rules if rule.keeps]
        forms = spellings_of(template) if matchers else {}
        return {k for k, own in forms.items() if any(x.readings(y) for x in matchers for y in own)}

    def _apply(self, flat: Flat) -> Flat:
        groups: dict[tuple[object, ...], tuple[Rule, list[MatchedLeaf]]] = {}
        spellings = spellings_of(flat)
        for path, leaf in flat.by_path.items():
            if found := self._first_match(spellings[path]):
                rule, values = found
                key = rule.line, *map(values.__getitem__, rule.kept_names)
                groups.setdefault(key, (rule, []))[1].append(MatchedLeaf(path, leaf, values))
        self._require_all_used({rule.line for rule, _ in groups.values()}, spellings)
        taken = {old.path: None for _, group in groups.values() for old in group}
        kept = [path for path in (*flat.paths, *flat.empty) if path not in taken]
        return with_leaves_moved(flat, taken, list(_new_leaves(list(groups.values()), kept)))

    def _require_all_used(self, used: set[int], spellings: dict[str, list[str]]) -> None:
        unused = [rule for rule in self._rules if rule.line not in used and not rule.keeps]
        if not unused:
            return
        rule = unused[0]
        lines = listing([str(x.line) for x in unused[1:]])
        others = f"rules on lines {lines} are" if unused[2:] else f"rule on line {lines} is"
        more = f" The {others} unused too." if lines else ""
        for forms in spellings.values():
            if any(map(rule.matcher.readings, forms)) and (first := self._first_match(forms)):
                raise rule.error(
                    f"line {first[0].line} takes its leaves, such as {forms[0]}.{more}"
                )
        example = re.sub(r"\{[^{}]*\}", "0", rule.left.text)
        paths = [forms[0] for forms in spellings.values()]
        inside = next(filter(rule.matcher.greedy.search, paths), None)
        such = f" The source has {inside or nearest(example, paths) or paths[0]}." if paths else ""
        raise rule.error(f"it matches no whole path.{such}{more}")


def _read(path: Path) -> str:
    with path.expanduser().open(encoding="utf-8-sig") as file:
        try:
            return file.read(_MOST_BYTES + 1)
        except UnicodeDecodeError:
            raise RenameError(
                f"{printable(str(path))} is not UTF-8 text. Save it as that."
            ) from None


def spellings_of(flat: Flat) -> dict[str, list[str]]:
    """The paths by which a rule may match each leaf. Flax NNX's `/value` is optional."""
    variables, found = variable_paths(flat.root), {}
    for path in flat.paths:
        forms = [unquoted(path)]
        if path in variables:
            forms.insert(0, unquoted(variables[path]))
        elif path.endswith("/value") and len(flat.nodes[path.removesuffix("/value")].children) == 1:
            forms.append(forms[0].removesuffix("/value"))  # as other tools save such a node
        found[path] = forms
    return found


def _new_leaves(
    groups: list[tuple[Rule, list[MatchedLeaf]]], kept: list[str]
) -> Iterator[tuple[str, str, object]]:
    """Yield each new leaf as `(path of its first old leaf, new path, leaf)`."""
    maker = LeafMaker()
    owners = {unquoted(path): f"{path}, which no rule takes," for path in kept}
    nodes = {head: owner for path, owner in owners.items() for head in parents(path)}
    for rule, group in groups:
        if rule.right is None:
            continue
        first, seen = group[0].path, dict[tuple[str, ...], str]()
        for old in group:
            if (twin := seen.setdefault(tuple(old.values.values()), old.path)) != old.path:
                raise rule.error(f"it cannot tell {twin} from {old.path}")
        try:
            made = list(maker.leaves(rule, group))
        except RuleError as problem:
            raise rule.error(str(problem)) from None
        for path, leaf in made:
            if "" in path.split("/"):
                raise rule.error(f"it gives {first} the path {path!r}, which has an empty key")
            above = (owners[head] for head in parents(path) if head in owners)
            if rival := owners.get(path) or nodes.get(path) or next(above, None):
                raise rule.error(f"it puts {first} at {path}, where {rival} is in the way")
            owners[path] = f"{first}, by line {rule.line},"
            nodes |= dict.fromkeys(parents(path), owners[path])
            yield first, path, leaf
