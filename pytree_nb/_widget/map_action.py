"""The Map form's action."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable
from typing import TypeVar

from .._api import trees
from .._explorer import replies
from .._explorer.subjects import SavedSubject, Subject
from .._explorer.wire import RefusalError, explain
from .._namespace import undo
from .._namespace.cell_function import compile_body
from ..core._arrays.dispatch import to_numpy
from ..core._arrays.dtypes import is_float
from ..core._arrays.lazy import is_lazy
from ..core._arrays.spec import Spec
from ..core._remedies import Message, Remedy, message_of
from ..core._state.exact_selectors import MOST_PARTS, including, narrowed, takes_exactly, texts_of
from ..core._state.mapped_calls import call_on, own_copy
from ..core._state.selector import Selector, Where
from ..core._warnings import PytreeWarning
from ..storage._restore.map_in_place import InPlaceMap
from ..storage._restore.restore import loaded
from .actions import Action, FormContext, keywords, own_name, refuse_to_replace_objects, variable
from .messages import MapForm, MappedLeaf, MapPreview

T = TypeVar("T")
_PREVIEWED = 6


def map_action(form: MapForm, context: FormContext) -> Action:
    """The action of the Map form. A model that is mapped into its own name changes in place."""
    subject, namespace = context.subject, context.namespace
    chosen, expression = context.chosen.unless_retried(context.options), _parsed(form["expression"])
    into, body = form["into"].strip(), ast.unparse(expression)
    in_place = subject.leaves.has_objects and into == own_name(subject)
    if not in_place:
        refuse_to_replace_objects(variable(into), namespace, "Name another variable.")
    function, with_path = compile_body(body, 1, namespace)
    # Only a call can write to x.
    copy = not in_place and any(isinstance(node, ast.Call) for node in ast.walk(expression))

    def change() -> str:
        job = InPlaceMap(subject.tree(), chosen.where)
        label = f"map of {subject.title}"
        undo.load(namespace, None, job.holders, lambda: job.apply(function, (), with_path), label)
        return f"Mapped {chosen.words} of {subject.title} in place."

    def make() -> str:
        tree = loaded(subject.tree()) if isinstance(subject, SavedSubject) else subject.tree()
        mapped = trees.map(function, tree, where=chosen.where, with_path=with_path, copy=copy)
        undo.bind(namespace, into, mapped, f"map into {into}")
        note = f" It holds plain arrays, and {subject.title} itself stays as it is."
        return f"Mapped {chosen.words} into {into}.{note if subject.leaves.has_objects else ''}"

    def preview(where: Where = chosen.where) -> MapPreview:
        shown = _preview(subject, _arrays(context, where), function, with_path)
        if in_place:  # it may refuse any leaf, so all are tried
            with warnings.catch_warnings(action="ignore", category=PytreeWarning):
                InPlaceMap(subject.tree(), where).results(function, (), with_path)
        return shown

    def or_floats(stage: Callable[[], T]) -> Callable[[], T]:
        return lambda: _offering_floats(stage, preview, context, chosen.where)

    flags = {"with_path": with_path, "in_place": in_place, "copy": copy}
    rest = chosen.option + keywords({name: on or None for name, on in flags.items()})
    head = "path, x" if with_path else "x"
    line = f"{context.library}.map(lambda {head}: {body}, {subject.code}{rest})"
    if in_place:
        return Action(line, chosen.words, or_floats(change), or_floats(preview), in_place=True)
    return Action(
        f"{into} = {line}", chosen.words, or_floats(make), or_floats(preview), variable=into
    )


def _parsed(typed: str) -> ast.expr:
    if not typed.strip():
        raise RefusalError("Write an expression of x.")
    try:
        expression = ast.parse(typed.strip(), mode="eval").body
    except SyntaxError as error:
        raise RefusalError(f"That is not an expression: {error.msg}.") from None
    if isinstance(expression, ast.Lambda):
        raise RefusalError("Write only what follows the colon, such as x * 0.5.")
    return expression


def _arrays(context: FormContext, where: Where) -> dict[int, Spec]:
    """The arrays among the chosen leaves that `where` takes, by their indices."""
    leaves, selector = context.subject.leaves, Selector(where)
    indices = context.chosen.indices if selector.has_functions else range(len(leaves.paths))
    taken = (i for i in indices if selector.has_functions or selector.takes_empty(leaves.paths[i]))
    return {i: spec for i in taken if isinstance(spec := leaves.specs[i], Spec)}


def _preview(
    subject: Subject, arrays: dict[int, Spec], function: Callable[..., object], with_path: bool
) -> MapPreview:
    """Show the first arrays, and one of each other dtype. One of each other kind is tried too."""
    if not arrays:
        raise RefusalError("None of these leaves is an array.")
    first, by_size = list(arrays)[:_PREVIEWED], sorted(arrays, key=lambda i: -arrays[i].nbytes)
    kinds = {
        (x.library, x.shown_dtype, len(x.shape)): i for i in by_size + first for x in [arrays[i]]
    }
    shown: list[MappedLeaf] = []
    dtypes: set[str] = set()
    for i in dict.fromkeys([*first, *kinds.values()]):
        path, (leaf,) = subject.leaves.paths[i], subject.leaves.get([i])
        if is_lazy(leaf):  # a path is restored first, and an open checkpoint gives NumPy
            leaf = loaded([leaf])[0] if isinstance(subject, SavedSubject) else to_numpy(leaf)
        result = call_on(path, function, [path, own_copy(leaf)] if with_path else [own_copy(leaf)])
        if i in first or arrays[i].shown_dtype not in dtypes:
            dtypes.add(arrays[i].shown_dtype)
            before, after = replies.side_of(leaf), replies.side_of(result)
            shown.append({"path": path, "before": before, "after": after})
    return {"leaves": shown, "more": len(arrays) - len(shown)}


def _offering_floats(
    stage: Callable[[], T], attempt: Callable[[Where], object], context: FormContext, where: Where
) -> T:
    """Call `stage`. If it fails, and `attempt` does not on the floats alone, offer those."""
    try:
        return stage()
    except Exception as error:
        if any(remedy.value is not ... for remedy in message_of(error).remedies):
            raise
        if (floats := _floats_alone(context, where)) is None:
            raise
        try:
            attempt(floats)
        except Exception:
            raise error from None
        advice = Message("\nIt works on the floats alone, with ", Remedy("where", floats), ".")
        raise RefusalError(Message(explain(error), advice)) from None


def _floats_alone(context: FormContext, where: Where) -> list[str] | None:
    """A selector for the floats among the arrays that `where` takes, if there are others too."""
    paths, arrays = context.subject.leaves.paths, _arrays(context, where)
    floats = {paths[i] for i, spec in arrays.items() if is_float(spec)}
    if not floats or len(floats) == len(arrays):
        return None
    others = [paths[i] for i in arrays if paths[i] not in floats]
    # Counters have one name in every layer.
    endings = dict.fromkeys(f"!*{re.split('[./]', path)[-1]}" for path in others)
    listed = [paths[i] for i in _arrays(context, None)]
    texts = texts_of(where) or []
    for found in ([*texts, *endings], narrowed(where, [*floats, *others], others)):
        if 0 < len(found) <= MOST_PARTS and takes_exactly(found, listed, floats):
            return found
    return including(listed, floats) or [f"re:^({'|'.join(map(re.escape, sorted(floats)))})$"]
