"""The verbs that look at trees, or make new ones."""

from __future__ import annotations

import inspect
import os
from typing import TypedDict

import numpy as np
from IPython.display import display

from .._api import analysis, checkpoints, trees
from .._display import show as views
from .._display.messages import verified
from .._namespace import undo as _undo
from .._namespace.cell_function import compile_body
from .._namespace.mistake import Mistake
from .._widget import browse as browse_sources
from ..core._state.selector import Where
from ..core._tree.branch import BranchSource
from ..storage._runs import history
from ..storage._sources import as_tree, is_path, is_saved, near_hint, run_of, split_ref
from .call import Call, brief, say
from .short_errors import in_magic_words
from .words import is_quoted


def show(call: Call) -> object:
    (source,) = call.sources()
    return call.report(views.show(source, where=call.where(), depth=call.whole_number("--depth")))


def browse(call: Call) -> object:
    sources = call.sources()
    names = [
        repr(os.fspath(source)) if is_path(source) else word
        for source, word in zip(sources, call.command.words, strict=True)
    ]
    other_name = names[1] if len(names) > 1 else None
    return call.report(browse_sources(*sources, name=names[0], other_name=other_name))


def diff(call: Call) -> object:
    atol, rtol = (call.real_number(option) or 0 for option in ("--atol", "--rtol"))
    a, b = call.sources()
    return call.report(analysis.diff(a, b, where=call.where(), atol=atol, rtol=rtol))


def check(call: Call) -> object:
    (source,) = call.sources()
    return call.report(analysis.check(source, where=call.where()))


def log(call: Call) -> object:
    (source,) = call.sources()
    if is_path(source) and (found := split_ref(os.fspath(source)))[1] is not None:
        raise Mistake(f"log lists all the steps of a store. Leave out @{found[1]}")
    if (run := run_of(source)) is None:
        hint = near_hint(os.fspath(source)) if is_path(source) else ""
        raise Mistake(
            f"{call.command.words[0]} is not a store: a folder of steps, "
            f"as made by %pytree save state runs/exp.{hint}"
        )
    return call.report(history.log(run))


def verify(call: Call) -> None:
    (source,) = call.sources()
    name = os.fspath(source) if is_path(source) else call.command.words[0]
    if not is_saved(source) and not isinstance(source, BranchSource):
        raise Mistake(
            f"{name} is in memory, and verify tests a saved checkpoint. "
            f"To look for NaN and other trouble: %pytree check {name}"
        )
    checkpoint = checkpoints.open(source)
    checkpoints.verify(checkpoint)
    if checkpoint.step is not None:  # a bare store means one step, and not all
        name = f"Step {checkpoint.step} of {name}"
    say(verified(checkpoint, name))


def undo(call: Call) -> None:
    say(_undo.undo(force="--force" in call.command))


def _hand_over(call: Call, tree: object) -> object:
    """A new tree is bound or returned. With neither it is only described, to stay out of Out[]."""
    if call.target is not None:
        earlier = _holder_class(call)
        _undo.bind(call.shell.user_ns, call.target, tree)
        _say_bound(call, tree, earlier)
    elif not call.wanted:
        _preview(call, tree)
    return tree


def _holder_class(call: Call) -> type | None:
    """The class of what `-o` is about to replace, if that is a model, an optimizer or the like."""
    cls = type(call.shell.user_ns.get(call.target or ""))
    return cls if hasattr(cls, "load_state_dict") else None


def _say_bound(call: Call, tree: object, earlier: type | None) -> None:
    say(f"{call.target}: {brief(tree)}. %pytree undo takes this back.")
    if earlier is not None and not isinstance(tree, earlier):
        name = call.target
        remedy = f"use restore --like {name}"
        if call.command.verb != "restore":
            remedy = f"write -o new, then {name}.load_state_dict(new)"
        say(
            f"Note: {name} is now a plain {type(tree).__name__}, and no longer the "
            f"{earlier.__name__}. To load into that, undo and {remedy}"
        )


def _preview(call: Call, tree: object) -> None:
    # A lone string is a value here, and must not be opened as a path.
    display(views.show([tree] if is_path(tree) else tree))
    verb = call.command.verb
    assign = f", or write NAME = %pytree {verb} ..." if call.command.body is None else ""
    say(f"The result was not kept. To keep it, add -o NAME{assign}")


def _needs(function: object) -> int | None:
    """How many arguments a plain Python function requires."""
    if not inspect.isfunction(function):
        return None
    return int(function.__code__.co_argcount) - len(function.__defaults__ or ())


def map_(call: Call) -> object:
    command, scope = call.command, call.scope
    if command.body is not None:
        sources = call.sources()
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
    return _hand_over(call, trees.map(function, *sources, where=call.where(), with_path=with_path))


def select(call: Call) -> object:
    word, *selectors = call.command.words
    source, where = call.scope.source(word), call.where(*selectors)
    if where is None:
        raise Mistake(f"select needs a selector, as in %pytree select {word} *bias")
    if call.target is None and not call.wanted:
        display(views.show(source, where))
        say("To keep these leaves as a dict by path, add -o NAME")
        return None
    return _hand_over(call, trees.select(source, where))


class _RestoreOptions(TypedDict):
    where: Where
    rename: dict[str, str] | None
    strict: bool
    cast: bool
    to: str | None
    verify: bool


def restore(call: Call) -> object:
    command, scope = call.command, call.scope
    (source,) = call.sources()
    template = command.one("--like")
    like = None if template is None else as_tree(scope.source(template))
    options: _RestoreOptions = {
        "where": call.where(),
        "rename": {old: scope.text(new) for old, new in call.pairs("--rename").items()} or None,
        "strict": "--no-strict" not in command,
        "cast": "--cast" in command,
        "to": call.text("--to"),
        "verify": "--no-verify" not in command,
    }
    if "--dry-run" in command:
        plan = checkpoints.plan(
            source, like, **options
        )  # -o is left alone: a dry run changes nothing
        if not call.wanted:
            say(in_magic_words(plan._message()))
        return plan
    earlier = _holder_class(call)
    tree = _undo.restore_into(call.shell.user_ns, call.target, source, like, **options)
    holders = _undo.loaded_in_place(like)
    if call.target is not None:
        _say_bound(call, tree, earlier)
    elif holders:
        names = ", ".join(dict.fromkeys(map(_undo.kind_of, holders)))
        say(f"Loaded in place: {names}. %pytree undo takes this back.")
        if not call.wanted and _undo.has_plain_leaves(like):
            say(f"The other leaves of {template} were not kept. To keep them, add -o NAME")
    elif not call.wanted:
        _preview(call, tree)
    return tree
