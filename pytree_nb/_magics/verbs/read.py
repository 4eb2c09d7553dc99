"""Running any verb by its declaration, and the few that need a little more."""

from __future__ import annotations

import io
from typing import Any

from IPython.display import Image, display

from ..._api import checkpoints
from ..._display.messages import tagged, verdict
from ..._namespace.mistake import Mistake
from ..._verbs.arguments import value_of, view_of
from ..._widget import browse as browse_sources
from ...storage._source.source import is_path, resolve
from ..call import Call, hand_over, say
from ..short_errors import in_magic_words


def as_declared(call: Call) -> object:
    """Call the verb's function, and show its result, bind it, or say what was written."""
    verb, arguments = call.command.verb, call.arguments()
    assert verb.function is not None
    if verb.gives == "view":
        result = call.report(view_of(verb.function(**arguments), call.command.options, call.scope))
        if metric := call.command.options.get("--plot"):
            _show_plot(result, value_of("--plot", metric, call.scope))
        return result
    if verb.gives == "tree":  # its preview reads no weights
        return hand_over(call, verb.function(**arguments), stats=False)
    destination = arguments[verb.destination]
    if not is_path(destination):
        raise Mistake(f"The last word must be a path to write to; got {call.command.words[-1]}.")
    with call.receipt.of_save_to(str(destination)):
        verb.function(**arguments)
    say(f"Wrote {destination}.")
    return None


def _show_plot(table: Any, metric: str) -> None:
    try:
        figure = table.plot(metric).figure
    except ValueError as error:
        raise Mistake(str(error)) from None
    from matplotlib import pyplot

    pyplot.close(figure)  # or the notebook would show it again at the end of the cell
    figure.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
    display(Image(picture.getvalue()))


def tag(call: Call) -> object:
    verb, arguments = call.command.verb, call.arguments()
    assert verb.function is not None
    say(tagged(call.command.name, arguments["name"], step := verb.function(**arguments)))
    return step


def browse(call: Call) -> object:
    name, other_name, *_ = *call.command.words, None
    return call.report(browse_sources(**call.arguments(), name=name, other_name=other_name))


def plan(call: Call) -> object:
    (arguments := call.arguments()).pop("dry_run", None)
    found = checkpoints.plan(**arguments)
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
