"""One use of a magic: its words' values, and where its result goes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TextIO

from IPython.display import display

from .._namespace import undo
from .._training.capture import required_grads
from .._verbs.arguments import WordReader, arguments, assigned, keywords
from ..core._arrays.dispatch import is_array, spec_of
from ..core._arrays.lazy import is_deferred
from ..core._runtime.text import format_bytes, plural, printable
from ..core._state.flat import Flat
from ..core._state.selector import Where
from ..storage._save.receipt import Receipt
from .evaluate import Scope, variable_name
from .grammar import Command
from .shell import Shell


class _Gradients(Scope):
    """Reads a source as the gradients of that model."""

    def source(self, word: str) -> object:
        return required_grads(super().source(word), word)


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

    def arguments(self) -> dict[str, Any]:
        """Those for the verb's function. With `--grad`, each source gives its gradients."""
        verb, typed = self.command.verb, dict(self.command.options)
        reader: WordReader = self.scope
        if "grad" not in verb.parameters and typed.pop("--grad", []):
            reader = _Gradients(self.scope.names)
        return arguments(verb, assigned(verb, self.command.words) or {}, typed, reader)

    def keywords(self) -> dict[str, Any]:
        """The arguments that its options give, for a verb that reads its words itself."""
        return keywords(self.command.options, self.scope)

    @property
    def label(self) -> str:
        """A few words for this as a step of undo."""
        verb = self.command.name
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
