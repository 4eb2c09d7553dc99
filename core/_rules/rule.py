"""One rule: `LEFT => RIGHT | PATTERN, LENGTHS`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from .._runtime.text import listing, printable, shorten
from .._state.rename import RenameError
from .axes import REST, PatternSide, parse_axes
from .path_pattern import Field, Matcher, PathPattern, RuleError


@dataclass(frozen=True)
class Rule:
    """A parsed rule. It has passed all the checks that need no leaves.

    Attributes:
        right: None for a rule that drops its leaves.
        written: The sides of its einops pattern, if it has one.
        backwards: Whether it is the inverse of what its line says.
        keeps: Whether it is `=> PATH`, the mirror of one that drops. `left` is then that path.
    """

    line: int
    left: PathPattern
    right: PathPattern | None
    written: tuple[PatternSide, PatternSide] | None
    sizes: Mapping[str, int]
    backwards: bool = False
    keeps: bool = False

    def __str__(self) -> str:
        if self.keeps:
            return f"=> {self.left.text}"
        axes = [" -> ".join(map(str, self.written))] if self.written else []
        axes += [f"{name}={size}" for name, size in self.sizes.items()]
        paths = f"{self.left.text} => {self.right.text if self.right else ''}".strip()
        return f"{paths} | {', '.join(axes)}" if axes else paths

    def error(self, problem: str) -> RenameError:
        return line_error(self.line, str(self), problem, backwards=self.backwards)

    def inverse(self) -> Rule | None:
        if self.right is None:
            return replace(self, keeps=False, backwards=True) if self.keeps else None
        written = self.written and (self.written[1], self.written[0])
        back = replace(
            self, left=self.right, right=self.left, written=written, backwards=not self.backwards
        )
        if problem := _likely_typo(self.right, self.left) or _repeated(self.right, self.left):
            raise back.error(problem)
        return back

    def _alone(self, own: PathPattern | None, other: PathPattern | None) -> list[Field]:
        if own is None or other is None:
            return []
        return [x for x in own.fields.values() if x.name not in other.fields]

    @cached_property
    def joined(self) -> list[Field]:
        """The names that are only on the left. The leaves for all their values become one."""
        return self._alone(self.left, self.right)

    @cached_property
    def kept_names(self) -> list[str]:
        """The other names on the left. Leaves that agree in these are made together."""
        return [name for name, field in self.left.fields.items() if field not in self.joined]

    @cached_property
    def cut(self) -> list[Field]:
        """The names that are only on the right. A leaf is cut into one for each of their values."""
        return self._alone(self.right, self.left)

    @cached_property
    def matcher(self) -> Matcher:
        """The matcher of the left side. A name on both sides may be declared on either."""
        others = self.right.fields if self.right else {}
        fields = self.left.fields.items()
        return self.left.matcher({k: others.get(k, x) if x == Field(k) else x for k, x in fields})

    def carried(self, values: Mapping[str, str]) -> list[dict[str, str]]:
        """The values for the right side. Where both sides list them, they pair by position.

        A value that the left side repeats has several partners, each of which gets the leaf.
        """
        choices = {}
        for name, field in self.right.fields.items() if self.right else ():
            if name in values:
                pairs = zip(self.left.fields[name].values, field.values, strict=False)
                choices[name] = [new for old, new in pairs if old == values[name]] or [values[name]]
        return [dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values())]

    @cached_property
    def sides(self) -> tuple[PatternSide, PatternSide] | None:
        """The einops pattern. By default, the joined or cut names are the leading axes."""
        if self.written or not (self.joined or self.cut):
            return self.written
        parts = [(x.name,) for x in (*self.joined, *self.cut) if x.sizes]
        before, after = ([(x.name,) for x in own if not x.sizes] for own in (self.cut, self.joined))
        return PatternSide((*before, *parts, REST)), PatternSide((*after, *parts, REST))

    def check(self) -> None:
        if self.right is None:
            if self.written or self.sizes:
                does = "keeps" if self.keeps else "drops"
                raise RuleError(f"it {does} its leaves, so it can have no pattern")
            return
        if problem := _likely_typo(self.left, self.right) or _repeated(self.left, self.right):
            raise RuleError(problem)
        for name in self.left.fields.keys() & self.right.fields.keys():
            _check_carried(self.left.fields[name], self.right.fields[name])
        if self.written is None and self.joined and self.cut:
            left, right = self.joined[0].name, self.cut[0].name
            names = f"{{{left}}} is on the left alone and {{{right}}} on the right"
            raise RuleError(
                f"{names}. To carry a name over, spell it alike. Else add a pattern after |"
            )
        if unknown := self.sizes.keys() - {x for side in self.sides or () for x in side.names}:
            raise RuleError(f"its pattern has no axis {listing(sorted(unknown))}")
        if self.sides:
            before, after = self.sides
            inputs, outputs = _axes(before, self.joined, "left"), _axes(after, self.cut, "right")
            if lone := sorted(inputs ^ outputs):
                names = listing(lone).replace(REST, "...")
                raise RuleError(
                    f"{names} must stand on both sides of ->, or else on one side of it and, in "
                    "braces, on the other side of =>"
                )


def _likely_typo(old: PathPattern, new: PathPattern) -> str:
    """A message about a likely typo in the new path, or "". One in the old path matches no leaf."""
    stray = next((x for x in new.unusual if x not in old.unusual), None)
    if stray is None:
        return ""
    mend = "For a comment, put a space before it" if stray == "#" else "Delete it"
    return f"the new name would have {stray!a} in it. {mend}. To keep it, put \\ before it"


def _repeated(old: PathPattern, new: PathPattern) -> str:
    """A message about a list that repeats a value, or "". Only one that is copied from may."""
    listed = {name for name, field in new.fields.items() if field.values}
    for field in (*new.fields.values(), *(x for x in old.fields.values() if x.name not in listed)):
        if len(set(field.values)) < len(field.values):
            return f"the values of {{{field.name}}} must differ, but for a left list with a partner"
    return ""


def _check_carried(left: Field, right: Field) -> None:
    if left.sizes or right.sizes:
        raise RuleError(f"{{{left.name}}} is on both sides, so its parts can have no lengths")
    if left.values and right.values and len(left.values) != len(right.values):
        raise RuleError(f"the two lists of {{{left.name}}} differ in length")


def _axes(side: PatternSide, fields: list[Field], which: str) -> set[str]:
    """The axes of all the leaves on one side together."""
    if sum(bool(field.sizes) for field in fields) > 1:
        raise RuleError(f"only one name on the {which} can have parts of given lengths")
    for field in fields:
        if field.any_text:
            raise RuleError(f"{{{field.name}*}} cannot become an axis, so it must be on both sides")
        if field.sizes and field.name not in side.names:
            raise RuleError(f"unequal parts need {field.name} as an axis on the {which} of ->")
        if not field.sizes and field.name in side.names:
            raise RuleError(
                f"{{{field.name}}} counts the leaves on the {which}, so none has that axis"
            )
    return side.names | {field.name for field in fields}


def line_error(line: int, text: str, problem: str, *, backwards: bool = False) -> RenameError:
    which = "The inverse of the rule" if backwards else "The rule"
    stop = "" if problem.endswith(("?", ".")) else "."
    return RenameError(f"{which} on line {line}, {printable(shorten(text, 200))}: {problem}{stop}")


def parse_rule(line: int, text: str) -> Rule:
    """Parse one line, which is not blank and has had its comment removed."""
    paths, bar, axes = text.partition("|")
    try:
        if paths.count("=>") != 1:
            raise RuleError("a rule is OLD => NEW, and its pattern of axes comes after |")
        left, right = (side.strip() for side in paths.split("=>"))
        if not left and not right:
            raise RuleError("it has no path")
        if "->" in right:
            raise RuleError("put | before the pattern of axes")
        if right and "" in right.split("/"):
            raise RuleError(
                "the new path has an empty key. A rule names whole leaves, as a/{x*} does"
            )
        written, sizes = parse_axes(axes) if bar else (None, {})
        new = PathPattern(right) if left and right else None
        rule = Rule(line, PathPattern(left or right), new, written, sizes, keeps=not left)
        rule.check()
    except RuleError as problem:
        raise line_error(line, " ".join(text.split()), str(problem)) from None
    return rule
