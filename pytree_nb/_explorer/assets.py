"""The page's scripts and style sheets, as two texts: for anywidget, a served page or a report.

anywidget imports its one module from a blob URL, against which `./other.js` does not resolve, and
no URL of a notebook's server is the same in JupyterLab, VS Code and Colab. So the modules travel
inside that one, and `static/loader.js` gives each a blob URL of its own. That asks nothing of a
front end that anywidget does not, and the browser itself links the modules: there is no bundler
whose idea of JavaScript could differ from that of `tsc`.
"""

from __future__ import annotations

import graphlib
import json
import posixpath
import re
from importlib import resources

_LOADER = "_explorer/static/loader.js"
_STYLES = [f"_explorer/static/{x}.css" for x in ("base", "table", "pane", "timeline", "maps")]
# The formatter starts each import on a line of its own, and uses double quotes.
_IMPORT = re.compile(r'^import [\w\s{},*]+ from "([^"]+)(?=";$)', re.MULTILINE)


def _read(name: str) -> str:
    return resources.files("pytree_nb").joinpath(*name.split("/")).read_text("utf-8")


def _pieces(name: str) -> list[str]:
    """A module's text, cut so that every second piece is the name of a module that it imports."""
    text, pieces, start = _read(name), [], 0
    for found in _IMPORT.finditer(text):
        imported = posixpath.normpath(posixpath.join(posixpath.dirname(name), found[1]))
        pieces += [text[start : found.start(1)], imported]
        start = found.end(1)
    return [*pieces, text[start:]]


def script(entry: str) -> str:
    """One module that holds all the others. Its `page` renders as the module `entry` does."""
    modules: dict[str, list[str]] = {}
    waiting = [entry]
    while waiting:
        if (name := waiting.pop()) not in modules:
            modules[name] = _pieces(name)
            waiting += modules[name][1::2]
    order = graphlib.TopologicalSorter({name: x[1::2] for name, x in modules.items()})
    ordered = [(name, modules[name]) for name in order.static_order()]
    texts = json.dumps(ordered).replace("<", "\\u003c")  # it may stand in a <script> element
    return f"{_read(_LOADER)}\nconst page = pageOf({texts});\nexport default page;\n"


def styles(*more: str) -> str:
    return "\n".join(map(_read, [*_STYLES, *more]))
