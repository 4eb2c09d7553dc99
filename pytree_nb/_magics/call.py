"""One use of a magic: its words' values, and where its result goes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TextIO

from IPython.display import display

from .._api import analysis
from .._namespace import undo
from .._namespace.variables import kinds_of, objects_lost
from .._training.capture import required_grads
from .._verbs.arguments import WordReader, arguments, assigned, keywords
from ..core._arrays.dispatch import is_array, spec_of
from ..core._arrays.lazy import is_deferred
from ..core._runtime.text import format_bytes, plural, printable
from ..core._state.flat import Flat
from ..core._state.selector import Where
from ..storage._save.receipt import Receipt
from ..storage._source.source import is_path
from .evaluate import Scope, variable_name
from .grammar import Command
from .shell import Shell


class _GradientScope(Scope):
    """Reads a source as the gradients of that model."""

    def source(self, word: str) -> object:
        return required_grads(super().source(word), word)


@dataclass(frozen=True, slots=True)
class Call:
    """A parsed command, with the variables and the shell that it runs in.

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
        """The function's arguments. With `--grad`, each source gives its gradients."""
        verb, typed = self.command.verb, dict(self.command.options)
        reader: WordReader = self.scope
        if "grad" not in verb.parameters and typed.pop("--grad", []):
            reader = _GradientScope(self.scope.names)
        return arguments(verb, assigned(verb, self.command.words) or {}, typed, reader)

    def keywords(self) -> dict[str, Any]:
        """The arguments that its options give, for a verb that reads its words itself."""
        return keywords(self.command.options, self.scope)

    @property
    def label(self) -> str:
        """The label of this call as a step of undo."""
        verb = self.command.name
        return f"{verb} in place" if self.target is None else f"{verb} into {self.target}"

    def bind(self, result: object) -> None:
        """Set the variable that `-o` names, if any."""
        if self.target is not None:
            undo.bind(self.shell.user_ns, self.target, result, self.label)

    def report(self, result: object) -> object:
        """Bind a view, and display it unless the line uses it.

        A view that was only returned would not show in the middle of a cell.
        """
        self.bind(result)
        if not self.wanted:
            display(result)
        return result


def say(text: str, stream: TextIO | None = None) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=stream)


def brief(tree: object, where: Where = None) -> str:
    """A summary such as `160 leaves, 522.7 MiB`. No values are read or computed."""
    flat = Flat.of(tree)
    chosen = flat.select(where)
    leaves = plural(len(chosen), "leaf", "leaves")
    arrays = [flat.leaves[i] for i in {flat.ties[i] for i in chosen} if is_array(flat.leaves[i])]
    if any(map(is_deferred, arrays)):
        return f"{leaves}, computed when read"
    return f"{leaves}, {format_bytes(sum(spec_of(x).nbytes for x in arrays))}"


def hand_over(call: Call, tree: object, *, stats: bool | None = None) -> object:
    """Bind or return a new tree. If the line does neither, preview it, so Out[] holds nothing."""
    if call.target is not None:
        earlier = call.shell.user_ns.get(call.target)
        call.bind(tree)
        say_bound(call, tree, earlier)
    elif not call.wanted:
        preview(call, tree, stats=stats)
    return tree


def say_bound(call: Call, tree: object, earlier: object) -> None:
    name = call.target
    say(f"{name}: {brief(tree)}. %pytree undo takes this back.")
    if lost := objects_lost(earlier, tree):
        remedy = "map with --in-place in the place of -o"
        if call.command.name != "map":
            remedy = f"use restore --like {name}"
        now = f"is now a plain {type(tree).__name__}, and no longer"
        if lost[0] is not earlier:
            now = "no longer holds"
        say(f"Note: {name} {now} the {kinds_of(lost)}. To load into that, undo and {remedy}")


def preview(call: Call, tree: object, *, stats: bool | None = None) -> None:
    # A lone string is a value here, and must not be opened as a path.
    display(analysis.show([tree] if is_path(tree) else tree, stats=stats))
    verb = call.command.name
    assign = f", or write NAME = %pytree {verb} ..." if call.command.body is None else ""
    say(f"The result was not kept. To keep it, add -o NAME{assign}")
