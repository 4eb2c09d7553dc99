"""The Compare form's action."""

from __future__ import annotations

from .._explorer.explorer import Explorer
from .._explorer.subjects import SavedSubject, Subject
from .._explorer.wire import RefusalError
from .._namespace.variables import Namespace
from ..storage._formats import has_checkpoint_suffix
from ..storage._runs.refs import step_number
from ..storage._source.source import resolve
from .actions import Action, options_for, typed_path
from .live_subject import evaluate, open_subject, root_variable
from .messages import CompareForm
from .secret_urls import location_code


def compare_action(
    form: CompareForm, explorer: Explorer, namespace: Namespace, library: str
) -> Action:
    """The action of the Compare form. In a store, a step or a tag wins over a variable."""
    typed, main = form["other"].strip(), explorer.main
    if not typed:
        raise RefusalError("Name what to compare with.")
    root, word = root_variable(typed), typed_path(typed)
    ref = _ref(word, main)
    live = ref is None and root in namespace and (root == typed or not has_checkpoint_suffix(typed))
    if ref is not None and isinstance(main, SavedSubject):
        word = main.location_of(ref)
    options = options_for(word, main)

    def apply() -> str:
        if ref is not None:
            explorer.compare_with(explorer.main_at(ref))
            said = f"{typed} is taken as a step. For the variable, write ({typed})."
            return said if typed in namespace else ""
        name = root if root is not None and typed == f"({root})" else typed
        source = evaluate(typed, namespace) if live else resolve(word, options)
        explorer.compare_with(open_subject(source, name, namespace))
        return ""

    before = typed if live else location_code(namespace, word, options)
    return Action(f"{library}.diff({before}, {main.code})", None, apply)


def _ref(word: str, main: Subject) -> int | str | None:
    """The step of the browsed store that `word` names."""
    if not isinstance(main, SavedSubject) or main.run is None:
        return None
    ref = word.removeprefix("@")
    if ref in ("latest", "best", *main.run.tags()):
        return ref
    if (number := step_number(ref)) is not None:
        return number
    return ref if ref != word else None
