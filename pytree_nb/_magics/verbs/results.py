"""What becomes of a tree that a verb has made: it is bound, returned, or only shown."""

from __future__ import annotations

from IPython.display import display

from ..._api import analysis
from ..._namespace.variables import (
    kinds_of,
    objects_lost,
)
from ...storage._source.source import is_path
from ..call import Call, brief, say


def hand_over(call: Call, tree: object, *, stats: bool | None = None) -> object:
    """A new tree is bound or returned. With neither it is only described, to stay out of Out[]."""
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
