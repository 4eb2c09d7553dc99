"""One use of a magic: its words' values, and where its result goes."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from IPython.display import display

from .._namespace import undo
from .._namespace.mistake import Mistake
from .._training.capture import required_grads
from ..core._arrays.dispatch import is_array, spec_of
from ..core._arrays.lazy import is_deferred
from ..core._rules.rules import Rules
from ..core._runtime.text import format_bytes, plural, printable
from ..core._state.flat import Flat
from ..core._state.rename import Rename
from ..core._state.selector import Where
from ..storage._save.receipt import Receipt
from .evaluate import Scope, pair, variable_name
from .grammar import OPTIONS, Command
from .shell import Shell


@dataclass(frozen=True, slots=True)
class Call:
    """A command in its setting.

    Attributes:
        wanted: Whether the line uses the result, as `x = %pytree ...` does.
        receipt: How far the verb's save has come, if it saves.
    """

    command: Command
    scope: Scope
    shell: Shell
    wanted: bool = False
    receipt: Receipt = field(default_factory=Receipt)

    @property
    def target(self) -> str | None:
        """The variable named by `-o`."""
        word = self.command.one("-o")
        return None if word is None else variable_name(self.scope.text(word))

    def sources(self) -> list[object]:
        return [self.scope.source(x, maybe_verb=self.command.implied) for x in self.command.words]

    def graded(self) -> list[object]:
        """The sources, or with `--grad` their gradients."""
        if "--grad" not in self.command:
            return self.sources()
        return list(map(required_grads, self.sources(), self.command.words))

    def where(self, *more: str) -> Where:
        parts = [self.scope.selector(word) for word in (*more, *self.command.all("--where"))]
        nested = (part if isinstance(part, list | tuple) else [part] for part in parts)
        return [one for part in nested for one in part] if parts else None

    def text(self, option: str) -> str | None:
        word = self.command.one(option)
        if word is None:
            return None
        text, choices = str(self.scope.value(word)), OPTIONS[option].choices
        if choices and text not in choices:
            raise Mistake(f"{option} takes one of {', '.join(choices)}; got {text}.")
        return text

    def whole_number(self, option: str) -> int | None:
        word = self.command.one(option)
        return None if word is None else self.scope.number(word, option, int)

    def real_number(self, option: str) -> float | None:
        word = self.command.one(option)
        return None if word is None else self.scope.number(word, option, float)

    def pairs(self, option: str) -> dict[str, str]:
        """The keys of a repeated KEY=VALUE option, each with its value as typed."""
        found: dict[str, str] = {}
        for word in self.command.all(option):
            key, value = pair(word, option, OPTIONS[option].value)
            if (key := self.scope.text(key)) in found:
                raise Mistake(f"{option} gives {key} twice.")
            found[key] = value
        return found

    def rename(self) -> Rename:
        """What `--rules` and `--inverse`, or `--rename`, give as `rename=`."""
        word, pairs = self.command.one("--rules"), self.pairs("--rename")
        if word is None:
            if "--inverse" in self.command:
                raise Mistake("--inverse turns rules round, so it needs --rules.")
            return {old: self.scope.text(new) for old, new in pairs.items()} or None
        if pairs:
            raise Mistake("Give --rules or --rename, and not both.")
        found = self.scope.file_or_value(word)
        if isinstance(found, str) and "=>" not in found:
            found = Path(found)
        if not isinstance(found, Rules | str | os.PathLike):
            raise Mistake(
                f"--rules takes a file or pt.Rules, but {word} is a {type(found).__name__}."
            )
        rules = found if isinstance(found, Rules) else Rules(found)
        return rules.inverse() if "--inverse" in self.command else rules

    @property
    def label(self) -> str:
        """A few words for this as a step of undo."""
        verb = self.command.verb
        return f"{verb} in place" if self.target is None else f"{verb} into {self.target}"

    def bind(self, result: object) -> None:
        """Set the variable that `-o` names, if any."""
        if self.target is not None:
            undo.bind(self.shell.user_ns, self.target, result, self.label)

    def report(self, result: object) -> object:
        """Hand over a result that shows itself. Displayed, not returned, it shows mid-cell too."""
        self.bind(result)
        if not self.wanted:
            display(result)
        return result


def say(text: str, stream: TextIO | None = None) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=stream)


def brief(tree: object, where: Where = None) -> str:
    """Such as `160 leaves, 522.7 MiB`. No values are read or computed."""
    flat = Flat.of(tree)
    chosen = flat.select(where)
    leaves = plural(len(chosen), "leaf", "leaves")
    arrays = [flat.leaves[i] for i in {flat.ties[i] for i in chosen} if is_array(flat.leaves[i])]
    if any(map(is_deferred, arrays)):
        return f"{leaves}, computed when read"
    return f"{leaves}, {format_bytes(sum(spec_of(x).nbytes for x in arrays))}"
