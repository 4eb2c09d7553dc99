"""The Restore form's action."""

from __future__ import annotations

from typing import Any

from .._api import checkpoints
from .._explorer.python_text import is_name
from .._explorer.subjects import SavedSubject, Subject
from .._explorer.wire import RefusalError
from .._namespace import undo
from .._namespace.variables import has_plain_leaves, loaded_in_place, near_variable
from ..core._remedies import Message
from ..core._url_secrets import without_secrets
from ..storage._source.source import resolve
from .actions import (
    Action,
    FormContext,
    keywords,
    options_for,
    own_name,
    refuse_to_replace_objects,
    typed_path,
    variable,
)
from .live_subject import LiveSubject
from .messages import RestoreForm
from .secret_urls import location_code

_KEEP = "“keep its structure”"


def restore_action(form: RestoreForm, context: FormContext) -> Action:
    subject, _, options, namespace, library = context
    chosen, saved = context.chosen.unless_retried(options), typed_path(form["source"])
    if not saved:
        raise RefusalError("Name a checkpoint, or a step as store@step.")
    if isinstance(subject, SavedSubject) and saved == subject.location:  # as the form starts
        saved = subject.whole_location
    into, shown = form["into"].strip(), without_secrets(saved)
    name = _target_variable(into, form["like"], context)
    exists = name is None or name in namespace
    # A part such as `state.params` may be frozen, so a new variable gets its structure.
    borrows = not exists and _is_a_part(subject)
    keeps, storage_options = form["like"] and (exists or borrows), options_for(saved, subject)
    arguments: dict[str, Any] = {**options, "where": chosen.where}

    def template() -> object:
        return None if not keeps else subject.tree() if borrows or not name else namespace[name]

    def apply() -> str:
        source, like = resolve(saved, storage_options), template()

        def restore() -> object:
            return checkpoints.restore(source, like, **arguments)

        undo.load(namespace, name, loaded_in_place(like), restore, f"restore into {into}")
        what = shown if chosen.code is None else f"{chosen.words} of {shown}"
        if not exists:
            like_it = f", with the structure of {subject.title}" if keeps else ""
            return f"Read {what} into a new variable, {into}{like_it}. No other has changed."
        lost = name is None and has_plain_leaves(like)
        left = " Only its objects were loaded: other leaves need a variable's name."
        return f"Restored {what} into {into}.{left if lost else ''}"

    def preview() -> Message:
        source, like = resolve(saved, storage_options), template()
        found = checkpoints.plan(source, like, **arguments)
        return found._message()

    rest = chosen.option + keywords({k: x for k, x in options.items() if k != "where"})
    like = f", like={subject.code if borrows else into}" if keeps else ""
    line = f"{library}.restore({location_code(namespace, saved, storage_options)}{like}{rest})"
    line = line if name is None else f"{name} = {line}"
    return Action(line, chosen.words, apply, preview, variable=name, in_place=keeps)


def _is_a_part(subject: Subject) -> bool:
    """Whether it is a tree of plain arrays that an expression looks up within a variable."""
    is_inner = isinstance(subject, LiveSubject) and subject.root not in (None, subject.code)
    return is_inner and not subject.leaves.has_objects


def _target_variable(into: str, keeps: bool, context: FormContext) -> str | None:
    """The variable to set. None to load a model that is browsed under an expression."""
    if keeps and not is_name(into) and into == own_name(context.subject):
        return None
    if into == context.subject.code and _is_a_part(context.subject):
        raise RefusalError(
            f"{into} is a part of a variable, and cannot be set here. Name a new variable, "
            "which gets its structure."
        )
    name, namespace = variable(into), context.namespace
    if not keeps:
        refuse_to_replace_objects(name, namespace, f"To load into it, tick {_KEEP}.")
    elif name not in namespace and (near := near_variable(name, namespace)):
        raise RefusalError(
            f"There is no variable {name}. Did you mean {near}? To make a new one, untick {_KEEP}."
        )
    return name
