"""The page's scripts and style sheets, packed for anywidget or into one HTML document.

anywidget imports its one module from a blob URL, against which `./other.js` does not resolve, and
no URL of a notebook's server is the same in JupyterLab, VS Code and Colab. So the modules travel
inside that one, and `static/loader.js` gives each a blob URL of its own. This needs nothing of a
front end that anywidget does not need. The browser itself links the modules, so there is no bundler
whose idea of JavaScript could differ from that of `tsc`.
"""

from __future__ import annotations

import base64
import graphlib
import gzip
import hashlib
import html
import json
import posixpath
import re
from importlib import resources

_LOADER = "_explorer/static/loader.js"
_SHEETS = ("base", "table", "pane", "timeline", "maps", "sweep")
_STYLES = [f"_explorer/static/{name}.css" for name in _SHEETS]
# The formatter starts each import on a line of its own, and uses double quotes.
_IMPORT = re.compile(r'^import [\w\s{},*]+ from "([^"]+)(?=";$)', re.MULTILINE)
MARK = '<!doctype html>\n<meta name="generator" content="pytree-nb">\n'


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


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def as_json(value: object) -> bytes:
    """`value` as JSON, with each `buffer` in base 64, which `static/json.js` decodes."""
    return json.dumps(value, default=_base64, allow_nan=False, separators=(",", ":")).encode()


def document(title: str, entry: str, *more_styles: str, data: object = None) -> str:
    """A page that gives `data` to the `render` of the module `entry`. Only its own script runs."""
    code = f"{script(entry)}\npage.render(document.querySelector('#data').textContent);\n"
    style = styles("_explorer/static/window.css", *more_styles)
    own = [f"'sha256-{_base64(hashlib.sha256(x.encode()).digest())}'" for x in (code, style)]
    policy = f"default-src 'none'; script-src {own[0]} blob:; style-src {own[1]}; img-src data:"
    if data is None:  # a served page fetches its replies
        policy += "; connect-src 'self'"
    return f"""{MARK}<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(title)}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<body>
<noscript>This page needs JavaScript. Save it, and open it in a browser.</noscript>
<script type="text/plain" id="data">{_base64(gzip.compress(as_json(data), 6, mtime=0))}</script>
<script type="module">{code}</script>
"""
