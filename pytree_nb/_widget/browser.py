"""The widget, which carries requests and replies between the page and a `NotebookExplorer`."""

from __future__ import annotations

import functools
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Mapping

import anywidget
import traitlets
from IPython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from .._explorer import assets
from .._explorer.explorer import Explorer
from .._explorer.operations import Reply, validated
from .._explorer.sweep import sweep_or_subject
from .._explorer.wire import RefusalError, explain
from .._namespace import changes
from ..core._runtime.gc_pause import collector_paused
from ..core._state.selector import suggest
from ..storage._source.source import Source
from .live_subject import open_gradients, open_subject
from .messages import Envelope, NotebookPage
from .notebook_explorer import NotebookExplorer
from .still import still_of

_in_marimo: weakref.WeakSet[Browser] = weakref.WeakSet()


class Browser(anywidget.AnyWidget):  # type: ignore[misc]
    """The widget that `browse` gives.

    Attributes:
        selection: The paths of the selected leaves. It can be assigned to, and observed.
    """

    _esm = assets.script("_widget/static/index.js")
    _css = assets.styles("_widget/static/actions.css")
    _first = traitlets.Dict().tag(sync=True)
    _still = traitlets.Unicode().tag(sync=True)
    _own_id = traitlets.Unicode().tag(sync=True)
    selection = traitlets.List(traitlets.Unicode())

    def __init__(self, notebook: NotebookExplorer) -> None:
        self._notebook: NotebookExplorer | None = notebook
        self._shell = get_ipython()
        # ipykernel 7 may run our handler on another thread, beside a cell.
        self._lock = threading.RLock()
        self._published = notebook.explorer.selection_version
        self._has_released = self._publishing = self._still_lacks_figures = False
        own_id = uuid.uuid4().hex  # the page needs it before any message can reach it
        state = {"_first": notebook.first_page(), "_still": f"pt-still-{own_id}", "_own_id": own_id}
        super().__init__(model_id=own_id, **state)
        self.on_msg(self._on_request)
        changes.listeners.append(self._after_change)
        if self._shell is not None:
            self._shell.events.register("post_run_cell", self._after_cell)
        elif getattr(self.comm, "kernel", None) == "marimo":
            _in_marimo.add(self)

    def __repr__(self) -> str:
        title = self._notebook.explorer.main.title if self._notebook else "nothing: it is closed"
        return f"<browser of {title}; run this cell in a notebook to see it>"

    def _ipython_display_(self) -> None:
        if self._notebook is not None:
            with self._lock:
                if self._has_released:
                    self._first = self._notebook.first_page()
                self._show_still(self._first, update=False)
        data, metadata = self._repr_mimebundle_()
        display(data, metadata=metadata, raw=True)

    def _show_still(self, page: NotebookPage, *, update: bool) -> None:
        self._still_lacks_figures = page["overview"]["pending"] > 0
        still = still_of(page, self._still)
        display(still, raw=True, display_id=self._still, update=update)

    @traitlets.validate("selection")  # type: ignore[untyped-decorator]
    def _select(self, proposal: Mapping[str, list[str]]) -> list[str]:
        paths = proposal["value"]
        with self._lock:
            if self._publishing or self._notebook is None:
                return paths
            explorer = self._notebook.explorer
            for path in paths:
                if explorer.table.find(path) is None:
                    hint = suggest(path, explorer.table.paths)
                    raise ValueError(f"{explorer.main.title} has no leaf at {path!r}.{hint}")
            explorer.selection = paths
            self._published = explorer.selection_version
            self.send({"event": "changed"})
            return explorer.selection

    def _after_cell(self, result: object = None) -> None:
        if (notebook := self._notebook) is None:
            return
        if not self._has_released:  # with the cell's temporaries gone, refcounts show the owners
            notebook.release_shared()
            self._has_released = True
        self._after_change()

    def _after_change(self) -> list[str]:
        if self._notebook is not None and self._notebook.code_ran():
            self.send({"event": "stale"})
        return []

    def _on_request(self, _: object, message: object, buffers: object) -> None:
        try:
            request = validated(message, Envelope, "request")
        except RefusalError as error:
            self.send({"error": str(error)})
            return
        address = {"view": request["view"], "id": request["id"]}
        self.send(address | {"begun": True})
        try:
            with self._lock:
                result = dict(self._answer(request["op"], request["args"]))
        except (Exception, KeyboardInterrupt) as error:
            self.send(address | {"error": explain(error)})
        else:
            buffer = result.pop("buffer", None)
            self.send(address | {"result": result}, None if buffer is None else [buffer])

    def _answer(self, op: str, args: object) -> Reply:
        if (notebook := self._notebook) is None:
            raise RuntimeError("This browser is closed.")
        if self._shell is None and not self._has_released:
            notebook.release_shared()
            self._has_released = True
        notices = notebook.follower.notices
        reply, explorer = notebook.answer(op, args), notebook.explorer
        if op != "rows" and notices != notebook.follower.notices:
            self.send({"event": "changed"})
        if self._still_lacks_figures and op == "rows" and notebook.is_measured:
            self._show_still(notebook.first_page(), update=True)
        if self._published != explorer.selection_version:
            self._published, self._publishing = explorer.selection_version, True
            try:
                self.selection = explorer.selection
            finally:
                self._publishing = False
        return reply

    def close(self) -> None:
        """Take the browser off the page, and free all that it holds."""
        if getattr(self, "_notebook", None) is not None:
            self._notebook = None
            changes.listeners.remove(self._after_change)
            if self._shell is not None:
                self._shell.events.unregister("post_run_cell", self._after_cell)
            self.layout.close()
        super().close()


def _close_abandoned() -> None:
    """Close the browsers of marimo cells that ran again. marimo closes only their comms."""
    for browser in list(_in_marimo):
        if getattr(browser.comm, "_closed", False):
            browser.close()


def _callers_globals() -> dict[str, object]:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "pytree_nb":
        frame = frame.f_back
    return frame.f_globals


def open_browser(
    source: Source,
    other: Source | None,
    name: str | None,
    other_name: str | None,
    grad: bool,
    actions: bool | None,
) -> Browser:
    """A browser whose variables are the notebook's or, outside IPython, the caller's globals."""
    _close_abandoned()
    shell = get_ipython()
    namespace = _callers_globals() if shell is None else shell.user_ns
    with collector_paused():
        opened = open_gradients if grad else open_subject
        second = None if other is None else opened(other, other_name, namespace)
        first = functools.partial(opened, name=name, namespace=namespace)
        explorer = Explorer(first(source) if second else sweep_or_subject(source, first), second)
        allowed = _viewer_can_run_code() if actions is None else bool(actions)
        return Browser(NotebookExplorer(explorer, namespace, actions=allowed))


def _viewer_can_run_code() -> bool:
    """Whether the page is a notebook that its viewer edits, and not an app for visitors.

    Only the hosts that are known to run the viewer's own cells count. Shiny and Panel show widgets
    with no shell, and Solara with an imitation of one. Voilà has a real shell, but passes on no
    cell from the page.
    """
    if (marimo := sys.modules.get("marimo")) is not None and marimo.running_in_notebook():
        return bool(marimo.app_meta().mode == "edit")
    return isinstance(get_ipython(), InteractiveShell) and "VOILA_BASE_URL" not in os.environ
