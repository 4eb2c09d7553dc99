"""Compare, map and restore. Each turns a form into a line of Python, and does what that does."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from typing import NamedTuple

from .._api import checkpoints, trees
from .._explorer import replies
from .._explorer.explorer import Explorer
from .._explorer.python_text import is_name, literal
from .._explorer.subjects import SavedSubject, Subject, absolute
from .._explorer.wire import RefusalError
from .._namespace import undo
from .._namespace.cell_function import compile_body
from ..core._arrays.dispatch import to_numpy
from ..core._arrays.lazy import is_lazy
from ..core._arrays.spec import Spec
from ..core._remedies import Message
from ..core._state.computed_array import call_on
from ..core._state.selector import Where
from ..storage._restore.restore import loaded
from ..storage._sources import has_checkpoint_suffix
from .chosen_leaves import ChosenLeaves
from .live_subject import evaluate, open_subject, root_variable
from .messages import CompareForm, MapForm, MappedLeaf, MapPreview, RestoreForm, RetryOptions

_PREVIEWED = 6


class Action(NamedTuple):
    """A form that is ready to run.

    Attributes:
        line: The Python that does the same.
        scope: A few words for the leaves that it is for.
        apply: Does it, and says what it did.
        preview: Shows what it would do, and changes nothing.
        variable: The variable that it sets.
        place: The absolute path or URL that it writes to.
    """

    line: str
    scope: str | None
    apply: Callable[[], str]
    preview: Callable[[], MapPreview | Message] | None = None
    variable: str | None = None
    place: str | None = None


def typed_path(text: str) -> str:
    """A path without the spaces or quotes that were pasted with it."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def keywords(options: Mapping[str, object]) -> str:
    """Options as the end of a call in Python."""
    return "".join(f", {name}={literal(x)}" for name, x in options.items() if x is not None)


def _variable(typed: str) -> str:
    if not is_name(name := typed.strip()):
        raise RefusalError(f"{name!r} is no name for a variable." if name else "Name a variable.")
    return name


def compare_action(explorer: Explorer, form: CompareForm, namespace: undo.Namespace) -> Action:
    word, main, ref = form["other"].strip(), explorer.main, None
    if not word:
        raise RefusalError("Name what to compare with.")
    root = root_variable(word)
    if live := root in namespace and (root == word or not has_checkpoint_suffix(word)):
        code = word
    else:
        word = typed_path(word)
        if isinstance(main, SavedSubject) and _names_a_step(word, main):
            ref, word = word, f"{main.location.rpartition('@')[0]}@{word}"
        code = literal(word)

    def apply() -> str:
        if ref is not None:
            explorer.compare_with(explorer.main_at(ref))
        else:
            source = evaluate(word, namespace) if live else word
            explorer.compare_with(open_subject(source, word, namespace))
        return ""

    return Action(f"pt.diff({code}, {main.code})", None, apply)


def _names_a_step(word: str, main: SavedSubject) -> bool:
    store = main.store
    return store is not None and (word.isdecimal() or word in ("latest", "best", *store.tags()))


def map_action(
    subject: Subject, chosen: ChosenLeaves, form: MapForm, namespace: dict[str, object]
) -> Action:
    if not form["expression"].strip():
        raise RefusalError("Write an expression of x.")
    try:
        body = ast.unparse(ast.parse(form["expression"].strip(), mode="eval"))
    except SyntaxError as error:
        raise RefusalError(f"That is not an expression: {error.msg}.") from None
    if body.startswith("lambda"):
        raise RefusalError("Write only what follows the colon, such as x * 0.5.")
    into = _variable(form["into"])
    function, with_path = compile_body(body, 1, namespace)
    head, option = ("path, x", ", with_path=True") if with_path else ("x", "")
    leaves, saved = subject.leaves, isinstance(subject, SavedSubject)

    def apply() -> str:
        tree = loaded(subject.tree()) if saved else subject.tree()
        mapped = trees.map(function, tree, where=chosen.where, with_path=with_path)
        undo.bind(namespace, into, mapped)
        return f"Mapped {chosen.words} into {into}."

    def preview() -> MapPreview:
        arrays = [i for i in chosen.indices if isinstance(leaves.specs[i], Spec)]
        shown: list[MappedLeaf] = []
        for i, leaf in zip(arrays, leaves.get(arrays[:_PREVIEWED]), strict=False):
            path = leaves.paths[i]
            if is_lazy(leaf):  # a path is restored first, and an open checkpoint gives NumPy
                leaf = loaded([leaf])[0] if saved else to_numpy(leaf)
            result = call_on(path, function, [path, leaf] if with_path else [leaf])
            before, after = replies.side_of(leaf), replies.side_of(result)
            shown.append({"path": path, "before": before, "after": after})
        if not shown:
            raise RefusalError("None of these leaves is an array.")
        return {"leaves": shown, "more": len(arrays) - len(shown)}

    line = f"{into} = pt.map(lambda {head}: {body}, {subject.code}{chosen.option}{option})"
    return Action(line, chosen.words, apply, preview, variable=into)


def restore_action(
    subject: Subject,
    chosen: ChosenLeaves,
    form: RestoreForm,
    options: RetryOptions,
    namespace: undo.Namespace,
) -> Action:
    saved = typed_path(form["source"])
    if not saved:
        raise RefusalError("Name a checkpoint, or a step as store@step.")
    into = _variable(form["into"])
    keeps = form["like"] and into in namespace
    where: Where
    if "where" in options:
        where, scope, option = options["where"], None, ""
        part = "" if where is None else "part of "
    else:
        where, scope, option = chosen.where, chosen.words, chosen.option
        part = "" if chosen.code is None else f"{chosen.words} of "

    def apply() -> str:
        like = namespace[into] if keeps else None
        undo.restore_into(
            namespace, into, _source(saved, subject), like, **{**options, "where": where}
        )
        return f"Restored {part}{saved} into {into}."

    def preview() -> Message:
        return checkpoints.plan(
            _source(saved, subject),
            namespace[into] if keeps else None,
            where=where,
            rename=options.get("rename"),
            strict=options.get("strict", True),
            cast=options.get("cast", False),
        )._message()

    like = f", like={into}" if keeps else ""
    line = f"{into} = pt.restore({literal(saved)}{like}{option}{keywords(options)})"
    return Action(line, scope, apply, preview, variable=into)


def _source(text: str, subject: Subject) -> object:
    """What `text` names. The browsed store opens its own steps, since it may hold credentials."""
    path, _, ref = text.rpartition("@")
    if isinstance(subject, SavedSubject) and subject.store and path:
        return subject.store.open(ref) if absolute(path) == subject.place else text
    return text
