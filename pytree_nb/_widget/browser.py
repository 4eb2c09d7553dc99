"""The widget: it carries requests between the page and a `Explorer`."""

from __future__ import annotations

import functools
import sys
import threading
from importlib import resources
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython

from .._explorer.explorer import Explorer
from .._explorer.subjects import open_source
from .._explorer.wire import Json, explain
from .._namespace.undo import Namespace
from ..core._runtime.gc_pause import collector_paused
from ..core._state.selector import suggest

# One module is made of these, so each sees the names of the others and there is nothing to build.
_SCRIPTS = (
    "dom format kernel scroller charts columns table paint heatmap pane timeline actions app"
)
_STYLES = "base table pane timeline actions"


def _joined(names: str, suffix: str) -> str:
    def read(name: str) -> str:
        package = "_widget" if name in ("kernel", "actions") else "_explorer"
        return (resources.files("pytree_nb") / package / "static" / f"{name}.{suffix}").read_text()

    return "\n".join(map(read, names.split()))


class Browser(anywidget.AnyWidget):  # type: ignore[misc]
    """The widget that `browse` gives.

    Attributes:
        selection: The paths of the selected leaves. It can be assigned to, and observed.
    """

    _esm = _joined(_SCRIPTS, "js")
    _css = _joined(_STYLES, "css")
    _first = traitlets.Dict().tag(sync=True)
    selection = traitlets.List(traitlets.Unicode())

    def __init__(self, session: Explorer, shell: Any) -> None:
        self._session: Explorer | None = session
        self._shell = shell
        # ipykernel 7 may run our handler on another thread, beside a cell.
        self._turn = threading.RLock()
        self._published = session.selection_version
        self._settled = self._publishing = False
        super().__init__(_first=session.first_page())
        self.on_msg(self._on_request)
        if shell is not None:
            shell.events.register("post_run_cell", self._after_cell)

    def __repr__(self) -> str:
        title = self._session.main.title if self._session else "nothing: it is closed"
        return f"<browser of {title}; run this cell in a notebook to see it>"

    @traitlets.validate("selection")  # type: ignore[untyped-decorator]
    def _select(self, proposal: Any) -> Any:
        paths = proposal["value"]
        with self._turn:
            if self._publishing or (session := self._session) is None:
                return paths
            for path in paths:
                if session.table.find(path) is None:
                    hint = suggest(path, session.table.paths, patterns=False)
                    raise ValueError(f"{session.main.title} has no leaf at {path!r}.{hint}")
            session.selection = paths
            self._published = session.selection_version
            self.send({"event": "changed"})
            return session.selection

    def _after_cell(self, result: Any = None) -> None:
        if (session := self._session) is None:
            return
        if self._settled:
            session.cell_ended()
            self.send({"event": "stale"})
        else:  # by now it shows which arrays have another owner
            session.settle()
            self._settled = True

    def _on_request(self, _: Any, message: Json, buffers: Any) -> None:
        reply = {"view": message["view"], "id": message["id"]}
        self.send(reply | {"begun": True})
        try:
            with self._turn:
                result = self._answer(message["op"], message["args"])
        except (Exception, KeyboardInterrupt) as error:
            self.send(reply | {"error": explain(error)})
        else:
            buffer = result.pop("buffer", None)
            self.send(reply | {"result": result}, None if buffer is None else [buffer])

    def _answer(self, op: str, args: Json) -> Json:
        if (session := self._session) is None:
            raise RuntimeError("This browser is closed.")
        if self._shell is None and not self._settled:
            session.settle()
            self._settled = True
        result = session.answer(op, args)
        if self._published != session.selection_version:
            self._published, self._publishing = session.selection_version, True
            try:
                self.selection = session.selection
            finally:
                self._publishing = False
        return result

    def close(self) -> None:
        """Take the browser off the page, and free all that it holds."""
        if getattr(self, "_session", None) is not None:
            self._session = None
            if self._shell is not None:
                self._shell.events.unregister("post_run_cell", self._after_cell)
            self.layout.close()
        super().close()


def _callers_globals() -> Namespace:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "pytree_nb":
        frame = frame.f_back
    return frame.f_globals


def browse(
    source: Any, other: Any = None, *, name: str | None = None, other_name: str | None = None
) -> Browser:
    """An interactive browser of a source or a whole store, or of what changed from it to `other`.

    `name` and `other_name` are the Python expressions for live trees. A variable's name is found
    without them.
    """
    shell = get_ipython()
    namespace = _callers_globals() if shell is None else shell.user_ns
    opened = functools.partial(open_source, namespace=namespace)
    with collector_paused():
        second = None if other is None else opened(other, other_name)
        return Browser(Explorer(opened(source, name), second, namespace), shell)
