"""The Map form's action."""

from __future__ import annotations

import ast
from collections.abc import Callable

from .._api import trees
from .._explorer import replies
from .._explorer.subjects import SavedSubject
from .._explorer.wire import RefusalError
from .._namespace import undo
from .._namespace.cell_function import compile_body
from ..core._arrays.dispatch import to_numpy
from ..core._arrays.lazy import is_lazy
from ..core._arrays.spec import Spec
from ..core._state.mapped_calls import call_on, own_copy
from ..core._state.selector import Selector
from ..storage._restore.map_in_place import InPlaceMap
from ..storage._restore.restore import loaded
from .actions import Action, FormContext, keywords, own_name, refuse_to_replace_objects, variable
from .messages import MapForm, MappedLeaf, MapPreview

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

    def preview() -> MapPreview:
        return _preview(context, function, with_path)

    flags = {"with_path": with_path, "in_place": in_place, "copy": copy}
    rest = chosen.option + keywords({name: on or None for name, on in flags.items()})
    head = "path, x" if with_path else "x"
    line = f"{context.library}.map(lambda {head}: {body}, {subject.code}{rest})"
    if in_place:
        return Action(line, chosen.words, change, preview, in_place=True)
    return Action(f"{into} = {line}", chosen.words, make, preview, variable=into)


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


def _preview(context: FormContext, function: Callable[..., object], with_path: bool) -> MapPreview:
    leaves, saved = context.subject.leaves, isinstance(context.subject, SavedSubject)
    takes = Selector(context.options.get("where")).takes_empty
    chosen = (i for i in context.chosen.indices if takes(leaves.paths[i]))
    arrays = [i for i in chosen if isinstance(leaves.specs[i], Spec)]
    shown: list[MappedLeaf] = []
    for i, leaf in zip(arrays, leaves.get(arrays[:_PREVIEWED]), strict=False):
        path = leaves.paths[i]
        if is_lazy(leaf):  # a path is restored first, and an open checkpoint gives NumPy
            leaf = loaded([leaf])[0] if saved else to_numpy(leaf)
        result = call_on(path, function, [path, own_copy(leaf)] if with_path else [own_copy(leaf)])
        before, after = replies.side_of(leaf), replies.side_of(result)
        shown.append({"path": path, "before": before, "after": after})
    if not shown:
        raise RefusalError("None of these leaves is an array.")
    return {"leaves": shown, "more": len(arrays) - len(shown)}
