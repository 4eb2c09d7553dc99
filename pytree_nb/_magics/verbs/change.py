"""The verbs that make a new tree or change one, and `undo`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TypedDict

import numpy as np
from IPython.display import display

from ..._api import checkpoints, trees
from ..._display import show as views
from ..._namespace import undo as _undo
from ..._namespace.cell_function import compile_body
from ..._namespace.mistake import Mistake
from ..._namespace.names import near_variable
from ..._namespace.objects import (
    has_plain_leaves,
    kinds_of,
    loaded_in_place,
    objects_in,
)
from ..._training.capture import required_grads
from ...core._state.compute_dtype import float_dtype
from ...core._state.rename import Rename
from ...core._state.selector import Where
from ...storage._restore.map_in_place import InPlaceMap
from ...storage._sources import as_tree
from ..call import Call, say
from ..short_errors import in_magic_words
from ..words import is_quoted
from .results import hand_over, preview, say_bound


def undo(call: Call) -> None:
    if "--forget" in call.command:
        _undo.forget()
        say("Nothing is kept for undo any more.")
    else:
        say(_undo.undo(force="--force" in call.command))


def _needs(function: object) -> int | None:
    """How many arguments a plain Python function requires."""
    if not inspect.isfunction(function):
        return None
    return int(function.__code__.co_argcount) - len(function.__defaults__ or ())


def map_(call: Call) -> object:
    command, scope = call.command, call.scope
    if command.body is not None:
        words, sources = command.words, call.sources()
        if inspect.isroutine(sources[0]) or isinstance(sources[0], np.ufunc):
            raise Mistake(
                "With %%pytree map the cell's body is the function, and the line names only trees. "
                f"For {command.words[0]}, use one %."
            )
        function, with_path = compile_body(command.body, len(sources), scope.names)
    else:
        first, *words = command.words
        function, with_path = scope.evaluate(first), "--with-path" in command
        if not callable(function):
            hint = "parentheses, not quotes" if is_quoted(first) else "first place"
            raise Mistake(
                f"{first} is a {type(function).__name__}, not a function. "
                f"The function goes in {hint}: %pytree map (lambda x: x * 2) params"
            )
        sources = [scope.source(word) for word in words]
        if not with_path and _needs(function) == len(sources) + 1:
            raise Mistake(
                f"The function takes {len(sources) + 1} arguments, and gets one for each tree. "
                "Name another tree, or add --with-path to call it as fn(path, x)."
            )
    if "--in-place" in command:
        return _map_in_place(call, function, sources, with_path)
    copy = command.body is not None  # a cell may write to x
    tree = trees.map(
        function,
        *sources,
        where=call.where(),
        with_path=with_path,
        copy=copy,
        compute=call.text("--compute"),
    )
    if objects_in(sources[0]) and not _replaces(call, sources[0]):
        say(f"{words[0]} itself stays as it is. To change it, map with --in-place.")
    return hand_over(call, tree)


def _replaces(call: Call, source: object) -> bool:
    return call.target is not None and call.shell.user_ns.get(call.target) is source


def _map_in_place(
    call: Call, function: Callable[..., object], sources: list[object], with_path: bool
) -> object:
    if call.target is not None:
        raise Mistake("--in-place changes the source itself, so leave out -o.")
    first, *rest = map(as_tree, sources)
    job, name = InPlaceMap(first, call.where()), call.text("--compute")
    dtype = float_dtype(name) if name else None
    _undo.load(
        {}, None, job.holders, lambda: job.apply(function, rest, with_path, dtype), call.label
    )
    if job.holders:
        say(f"Changed in place: {kinds_of(job.holders)}. %pytree undo takes this back.")
    else:
        say("Nothing was changed: no array is selected.")
    return first


def select(call: Call) -> object:
    word, *selectors = call.command.words
    source, where = call.scope.source(word), call.where(*selectors)
    source = required_grads(source, word) if "--grad" in call.command else source
    if where is None:
        raise Mistake(f"select needs a selector, as in %pytree select {word} *bias")
    if call.target is None and not call.wanted:
        display(views.show(source, where))
        say("To keep these leaves as a dict by path, add -o NAME")
        return None
    return hand_over(call, trees.select(source, where))


class _RestoreOptions(TypedDict):
    where: Where
    rename: Rename
    strict: bool
    cast: bool
    resize: bool
    to: str | None
    verify: bool
    process: int | None


def restore(call: Call) -> object:
    command, scope = call.command, call.scope
    (source,) = call.sources()
    template = command.one("--like")
    like = None if template is None else as_tree(scope.source(template))
    options: _RestoreOptions = {
        "where": call.where(),
        "rename": call.rename(),
        "strict": "--no-strict" not in command,
        "cast": "--cast" in command,
        "resize": "--resize" in command,
        "to": call.text("--to"),
        "verify": "--no-verify" not in command,
        "process": call.whole_number("--process"),
    }
    if "--dry-run" in command:
        plan = checkpoints.plan(
            source, like, **options
        )  # -o is left alone: a dry run changes nothing
        if not call.wanted:
            say(in_magic_words(plan._message()))
        return plan
    names, target, holders = call.shell.user_ns, call.target, loaded_in_place(like)
    earlier = names.get(target or "")
    near = near_variable(target, names) if target and target not in names else None
    tree = _undo.load(
        names, target, holders, lambda: checkpoints.restore(source, like, **options), call.label
    )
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
