"""Opening the user's web browser, with no token in its arguments, which other users can see."""

from __future__ import annotations

import html
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_REDIRECT = """\
<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={url}">
<title>pytree-nb</title>
<a href="{url}">Open pytree-nb</a>
"""


@contextmanager
def launched(url: str) -> Iterator[None]:
    """Open `url` through a file that redirects to it, in a folder that only this user can read."""
    with tempfile.TemporaryDirectory(prefix="pytree-nb-") as folder:
        file = Path(folder, "open.html")
        file.touch(0o600)
        file.write_text(_REDIRECT.format(url=html.escape(url)), encoding="utf-8")
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
        yield
