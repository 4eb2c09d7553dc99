"""The Save form's action, and how undo takes a saved file or step back."""

from __future__ import annotations

import os
import shutil
from typing import Any

from .._api import checkpoints
from .._explorer.python_text import literal
from .._explorer.subjects import absolute
from .._explorer.wire import RefusalError
from .._namespace import undo
from ..storage._places.schemes import is_url
from ..storage._runs.refs import step_number
from ..storage._source.locations import saves_to_store
from ..storage._store import Store
from .actions import Action, FormContext, keywords, options_for, typed_path
from .messages import SaveForm


def save_action(form: SaveForm, context: FormContext) -> Action:
    """A save to a file or a store.

    With `overwrite` it adds no step to undo: what it replaced is gone, and to delete what it
    wrote would leave neither.
    """
    subject, _, options, _, library = context
    chosen = context.chosen.unless_retried(options)
    path, step_text = typed_path(form["path"]), form["step"].strip()
    if not path:
        raise RefusalError("Name a file or a store.")
    storage_options = options_for(path, subject)
    place, to_store = absolute(path), saves_to_store(path, storage_options)
    if step_text and not to_store:
        raise RefusalError(f"{path} is one checkpoint, and only a store has steps.")
    wanted, overwrite = step_number(step_text), options.get("overwrite", False)
    if step_text and wanted is None:
        raise RefusalError(f"A step is a whole number, not {step_text!r}.")
    ending = ", overwriting. This cannot be undone." if overwrite else "."

    def save() -> str:
        arguments: dict[str, Any] = {**options, "where": chosen.where, "step": wanted}
        store = Store(place, storage_options=storage_options) if to_store else None
        arguments["storage_options"] = storage_options
        step = checkpoints.save(subject.tree(), store or place, **arguments)
        if store and step is not None and not overwrite:
            _add_undo_of_step(path, store, step)
        elif step is None and not overwrite and not is_url(place):
            _add_undo_of_file(path, place)
        where = f"to {path}" if step is None else f"as step {step} of {path}"
        return f"Saved {chosen.words} {where}{ending}"

    rest = chosen.option + keywords({"step": wanted, **options, "where": None})
    line = f"{library}.save({subject.tree_code(library)}, {literal(path)}{rest})"
    return Action(line, chosen.words, save, place=place)


def _add_undo_of_file(path: str, place: str) -> None:
    written = _stamp(place)

    def remove() -> None:
        if not os.path.lexists(place):
            return
        if _stamp(place) != written:
            raise undo.UndoError(f"{path} has changed since it was saved, so it stays.")
        (shutil.rmtree if os.path.isdir(place) else os.remove)(place)

    undo.add_callback(f"save to {path}", f"{path} is deleted", remove)


def _stamp(place: str) -> list[tuple[str, int, int]]:
    """A value that changes once anything is written at or below `place`."""
    below = (os.path.join(top, name) for top, _, names in os.walk(place) for name in names)
    files = sorted(below) if os.path.isdir(place) else [place]
    return [(file, (found := os.lstat(file)).st_ino, found.st_mtime_ns) for file in files]


def _add_undo_of_step(path: str, store: Store, step: int) -> None:
    written = store.open(step).time

    def remove() -> None:
        if step not in store.steps():
            return
        if store.open(step).time != written or step in store.tags().values():
            raise undo.UndoError(f"Step {step} was saved again or tagged since, so it stays.")
        store.delete(step)

    undo.add_callback(f"save to {path}@{step}", f"step {step} of {path} is deleted", remove)
