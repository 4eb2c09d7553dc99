"""Map, save and restore. Each turns a form into a line of Python, and does what that line does."""

from __future__ import annotations

import ast
import functools
import os
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

import pytree_nb as pt

from .._explorer import replies
from .._explorer.subjects import SavedSubject, Subject, absolute
from .._explorer.weak_leaves import is_name, literal
from .._explorer.wire import Json, RefusalError
from .._namespace import undo
from .._namespace.cell_function import compile_body
from ..core._arrays.dispatch import to_numpy
from ..core._arrays.lazy import is_lazy
from ..core._arrays.spec import Spec
from ..core._state.computed_array import call_on
from ..storage._destination import saves_to_store
from ..storage._resolve import is_url
from ..storage._restore.restore import loaded
from .chosen_leaves import ChosenLeaves

_PREVIEWED = 6


class Action(NamedTuple):
    """`apply` says what it did."""

    line: str
    apply: Callable[[], str]
    preview: Callable[[], Json] = dict


def typed_path(text: str) -> str:
    """A path as pasted: with spaces or quotes around it."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _target(fields: Json) -> str:
    name: str = fields["into"].strip()
    if not is_name(name):
        raise RefusalError(f"{name!r} is no name for a variable." if name else "Name a variable.")
    return name


def map_action(source: Subject, scope: ChosenLeaves, fields: Json, namespace: Any) -> Action:
    if not fields["expression"].strip():
        raise RefusalError("Write an expression of x.")
    try:
        body = ast.unparse(ast.parse(fields["expression"].strip(), mode="eval"))
    except SyntaxError as error:
        raise RefusalError(f"That is not an expression: {error.msg}.") from None
    if body.startswith("lambda"):
        raise RefusalError("Write only what follows the colon, such as x * 0.5.")
    into = _target(fields)
    function, with_path = compile_body(body, 1, namespace)
    head, option = ("path, x", ", with_path=True") if with_path else ("x", "")
    leaves = source.leaves

    def apply() -> str:
        mapped = pt.map(function, source.in_memory(), where=scope.where, with_path=with_path)
        undo.bind(namespace, into, mapped)
        return f"Mapped {scope.words} into {into}."

    def preview() -> Json:
        arrays = [i for i in scope.indices if isinstance(leaves.specs[i], Spec)]
        shown = []
        for i, leaf in zip(arrays, leaves.get(arrays[:_PREVIEWED]), strict=False):
            path = leaves.paths[i]
            if is_lazy(leaf):  # a path is restored first, and an open checkpoint gives NumPy
                leaf = loaded([leaf])[0] if isinstance(source, SavedSubject) else to_numpy(leaf)
            result = call_on(path, function, [path, leaf] if with_path else [leaf])
            before, after = replies.side_of(leaf), replies.side_of(result)
            shown.append({"path": path, "before": before, "after": after})
        if not shown:
            raise RefusalError("None of these leaves is an array.")
        return {"leaves": shown, "more": len(arrays) - len(shown)}

    line = f"{into} = pt.map(lambda {head}: {body}, {source.code}{scope.option}{option})"
    return Action(line, apply, preview)


def save_action(source: Subject, scope: ChosenLeaves, fields: Json, namespace: Any) -> Action:
    path, step_text = typed_path(fields["path"]), fields["step"].strip()
    if not path:
        raise RefusalError("Name a file or a store.")
    place = absolute(path)
    if not saves_to_store(path):
        if step_text:
            raise RefusalError(f"{path} is one checkpoint, and only a store has steps.")
        line = f"pt.save({source.tree_code}, {literal(path)}{scope.option})"
        return Action(line, functools.partial(_save_file, source, scope, path, place))
    if step_text and not step_text.isdecimal():
        raise RefusalError(f"A step is a whole number, not {step_text!r}.")
    step = int(step_text) if step_text else None
    arguments = source.tree_code + ("" if step is None else f", {step}") + scope.option
    line = f"pt.Store({literal(path)}).save({arguments})"
    return Action(line, functools.partial(_save_step, source, scope, path, step))


def _save_file(source: Subject, scope: ChosenLeaves, path: str, place: str) -> str:
    pt.save(source.tree(), place, where=scope.where)
    if is_url(place):
        return f"Saved {scope.words} to {path}."
    written = _stamp(place)

    def remove() -> None:
        if not os.path.lexists(place):
            return
        if _stamp(place) != written:
            raise undo.UndoError(f"{path} has changed since it was saved, so it stays.")
        (shutil.rmtree if os.path.isdir(place) else os.remove)(place)

    undo.record(f"{path} is deleted", remove)
    return f"Saved {scope.words} to {path}."


def _stamp(place: str) -> list[tuple[str, int, int]]:
    """Differs once anything was written at or below `place`."""
    below = (os.path.join(top, name) for top, _, names in os.walk(place) for name in names)
    files = sorted(below) if os.path.isdir(place) else [place]
    return [(file, (found := os.lstat(file)).st_ino, found.st_mtime_ns) for file in files]


def _save_step(source: Subject, scope: ChosenLeaves, path: str, wanted: int | None) -> str:
    store = pt.Store(absolute(path))
    step = store.save(source.tree(), wanted, where=scope.where)
    written = store.open(step).time

    def remove() -> None:
        if step not in store.steps():
            return
        if store.open(step).time != written or step in store.tags().values():
            raise undo.UndoError(f"Step {step} was saved again or tagged since, so it stays.")
        store.delete(step)

    undo.record(f"step {step} of {path} is deleted", remove)
    return f"Saved {scope.words} as step {step} of {path}."


def restore_action(source: Subject, scope: ChosenLeaves, fields: Json, namespace: Any) -> Action:
    saved = typed_path(fields["source"])
    if not saved:
        raise RefusalError("Name a checkpoint, or a step as store@step.")
    into = _target(fields)
    keeps = fields["like"] and into in namespace

    def opened() -> Any:
        return source.opened(saved) if isinstance(source, SavedSubject) else saved

    def apply() -> str:
        like = namespace[into] if keeps else None
        undo.restore_into(namespace, into, opened(), like, where=scope.where)
        return f"Restored {'' if scope.code is None else f'{scope.words} of '}{saved} into {into}."

    def preview() -> Json:
        plan = pt.plan(opened(), namespace[into] if keeps else None, where=scope.where)
        return {"text": str(plan)}

    like = f", like={into}" if keeps else ""
    return Action(f"{into} = pt.restore({literal(saved)}{like}{scope.option})", apply, preview)


ACTIONS = {"map": map_action, "save": save_action, "restore": restore_action}
