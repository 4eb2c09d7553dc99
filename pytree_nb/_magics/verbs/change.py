"""The verbs that make a new tree or change one, and `undo`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from IPython.display import display

from ..._api import analysis, checkpoints, transforms, trees
from ..._namespace import undo as _undo
from ..._namespace.cell_function import compile_body
from ..._namespace.mistake import Mistake
from ..._namespace.variables import (
    has_plain_leaves,
    kinds_of,
    loaded_in_place,
    near_variable,
    objects_in,
)
from ..._verbs.arguments import keywords, with_rules_applied
from ..._verbs.options import RENAMING
from ...core._rules.rules import Rules
from ...core._state.mapped_calls import compute_dtype
from ...storage._restore.map_in_place import InPlaceMap
from ...storage._source.source import resolve
from ..call import Call, hand_over, preview, say, say_bound
from ..words import is_quoted
from .read import as_declared, plan


def undo(call: Call) -> None:
    if "--forget" in call.command:
        _undo.forget()
        say("Nothing is kept for undo any more.")
    else:
        say(_undo.undo(force="--force" in call.command))


def _required_arguments(function: object) -> int | None:
    """How many arguments a plain Python function requires. None for another callable."""
    if not inspect.isfunction(function):
        return None
    return int(function.__code__.co_argcount) - len(function.__defaults__ or ())


def map_(call: Call) -> object:
    command, scope = call.command, call.scope
    words = command.words if command.body is not None else command.words[1:]
    function = None if command.body is not None else _function(call, len(words))
    found = {"source": [*map(scope.source, words)], **call.keywords()}
    arguments = with_rules_applied(command.verb, found)
    sources = arguments.pop("source")
    if function is None:
        if inspect.isroutine(sources[0]) or isinstance(sources[0], np.ufunc):
            raise Mistake(
                "With %%pytree map the cell's body is the function, and the line names only trees. "
                f"For {words[0]}, use one %."
            )
        function, arguments["with_path"] = compile_body(
            command.body or "", len(sources), scope.names
        )
    if "--in-place" in command:
        return _map_in_place(call, function, sources, arguments)
    copy = command.body is not None  # a cell may write to x
    tree = trees.map(function, *sources, copy=copy, **arguments)
    if objects_in(sources[0]) and not _replaces(call, sources[0]):
        say(f"{words[0]} itself stays as it is. To change it, map with --in-place.")
    return hand_over(call, tree)


def _function(call: Call, trees: int) -> Callable[..., object]:
    word = call.command.words[0]
    example = "%pytree map (lambda x: x * 2) params"
    try:
        function: Callable[..., object] = call.scope.evaluate(word)
    except Mistake as error:
        raise Mistake(f"{error} The function comes first, as in {example}") from None
    if not callable(function):
        hint = "parentheses, not quotes" if is_quoted(word) else "first place"
        raise Mistake(
            f"{word} is a {type(function).__name__}, not a function. "
            f"The function goes in {hint}: {example}"
        )
    if "--with-path" not in call.command and _required_arguments(function) == trees + 1:
        raise Mistake(
            f"The function takes {trees + 1} arguments, and gets one for each tree. "
            "Name another tree, or add --with-path to call it as fn(path, x)."
        )
    return function


def _replaces(call: Call, source: object) -> bool:
    return call.target is not None and call.shell.user_ns.get(call.target) is source


def _map_in_place(
    call: Call, function: Callable[..., object], sources: list[object], arguments: dict[str, Any]
) -> object:
    if call.target is not None:
        raise Mistake("--in-place changes the source itself, so leave out -o.")
    first, *rest = (resolve(x, arguments.get("storage_options")).tree for x in sources)
    job, with_path = InPlaceMap(first, arguments.get("where")), arguments.get("with_path", False)
    dtype = compute_dtype(arguments["compute"]) if "compute" in arguments else None
    _undo.load(
        {}, None, job.holders, lambda: job.apply(function, rest, with_path, dtype), call.label
    )
    if job.holders:
        say(f"Changed in place: {kinds_of(job.holders)}. %pytree undo takes this back.")
    else:
        say("Nothing was changed: no array is selected.")
    return first


def remap(call: Call) -> object:
    if (body := call.command.body) is None:
        if call.command.options.keys().isdisjoint(RENAMING):
            raise Mistake(
                "remap needs rules: --rules FILE, or as the body of %%pytree remap SOURCE"
            )
        return as_declared(call)
    typed = dict(call.command.options)
    rules = Rules(f"\n{body}")  # so that an error counts the cell's first line too
    rules = rules.inverse() if typed.pop("--inverse", None) else rules
    source = call.scope.source(call.command.words[0])
    tree = transforms.remap(source, rules, **keywords(typed, call.scope))
    return hand_over(call, tree, stats=False)


def select(call: Call) -> object:
    command = call.command
    word, *selectors = command.words
    if not (where := [*selectors, *command.options.get("--where", ())]):
        raise Mistake(f"select needs a selector, as in %pytree select {word} *bias")
    options = command.options | {"--where": where}
    arguments = replace(call, command=replace(command, words=[word], options=options)).arguments()
    if call.target is None and not call.wanted:
        display(analysis.show(**arguments))
        say("To keep these leaves as a dict by path, add -o NAME")
        return None
    return hand_over(call, trees.select(**arguments))


def restore(call: Call) -> object:
    if "--dry-run" in call.command:
        return plan(call)
    arguments, template = call.arguments(), call.command.one("--like")
    like = arguments.get("like")
    names, target, holders = call.shell.user_ns, call.target, loaded_in_place(like)
    earlier = names.get(target or "")
    near = near_variable(target, names) if target and target not in names else None
    tree = _undo.load(names, target, holders, lambda: checkpoints.restore(**arguments), call.label)
    if target is not None:
        say_bound(call, tree, earlier)
        if near and not holders:
            say(f"Note: {target} is a new variable, and {near} is as it was.")
    elif holders:
        say(f"Loaded in place: {kinds_of(holders)}. %pytree undo takes this back.")
        if not call.wanted and has_plain_leaves(like):
            say(f"The other leaves of {template} were not kept. To keep them, add -o NAME")
    elif not call.wanted:
        preview(call, tree)
    return tree
