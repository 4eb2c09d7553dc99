"""The browser as an HTML document that needs no other file, and replies as its script gets them."""

from __future__ import annotations

import base64
import gzip
import hashlib
import html
import json

from . import assets

MARK = '<!doctype html>\n<meta name="generator" content="pytree-nb">\n'


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def as_json(value: object) -> bytes:
    """With each `buffer` in base 64, which `static/json.js` turns back."""
    return json.dumps(value, default=_base64, allow_nan=False, separators=(",", ":")).encode()


def document(title: str, entry: str, *, styles: str = "", data: object = None) -> str:
    """A page that gives `data` to the `render` of the module `entry`. Only its own script runs."""
    script = f"{assets.script(entry)}\npage.render(document.querySelector('#data').textContent);\n"
    style = assets.styles("_explorer/static/window.css", *filter(None, [styles]))
    own = [f"'sha256-{_base64(hashlib.sha256(x.encode()).digest())}'" for x in (script, style)]
    policy = f"default-src 'none'; script-src {own[0]} blob:; style-src {own[1]}; img-src data:"
    policy += "; connect-src 'self'" * (data is None)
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
<script type="module">{script}</script>
"""
