"""Running any verb by its declaration, and `browse`, `plan` and `verify`, which need more."""

from __future__ import annotations

from ..._api import checkpoints
from ..._display.messages import verdict
from ..._namespace.mistake import Mistake
from ..._widget import browse as browse_sources
from ...storage._source.source import is_path, resolve
from ..call import Call, hand_over, say
from ..short_errors import in_magic_words


def as_declared(call: Call) -> object:
    """Call the verb's function, and show its result, bind it, or say what was written."""
    verb, arguments = call.command.verb, call.arguments()
    assert verb.function is not None
    if verb.gives == "view":
        return call.report(verb.function(**arguments))
    if verb.gives == "tree":  # its preview reads no weights
        return hand_over(call, verb.function(**arguments), stats=False)
    destination = arguments[verb.destination]
    if not is_path(destination):
        raise Mistake(f"The last word must be a path to write to; got {call.command.words[-1]}.")
    with call.receipt.of_save_to(str(destination)):
        verb.function(**arguments)
    say(f"Wrote {destination}.")
    return None


def browse(call: Call) -> object:
    name, other_name, *_ = *call.command.words, None
    return call.report(browse_sources(**call.arguments(), name=name, other_name=other_name))


def plan(call: Call) -> object:
    found = checkpoints.plan(**call.arguments())
    if call.command.name == "plan":  # in a dry run of restore, -o is left alone
        call.bind(found)
    if not call.wanted:
        say(in_magic_words(found._message()))
    return found


def verify(call: Call) -> None:
    arguments = call.arguments()
    source = resolve(arguments["source"], arguments.get("storage_options"))
    name = call.command.words[0] if source.text is None else str(source.name)
    if not source.is_saved and source.checkpoint is None:
        raise Mistake(
            f"{name} is in memory, and verify tests a saved checkpoint. "
            f"To look for NaN and other trouble: %pytree check {name}"
        )
    say(verdict(checkpoints.verified(source), name))
