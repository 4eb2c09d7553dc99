"""Starting the server, and opening its page in the user's web browser."""

from __future__ import annotations

import asyncio
import html
import secrets
import socket
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from .._explorer.assets import document
from ..storage._errors import UsageError
from ..storage._source.source import Source
from .pages import Pages

_MOST_REQUEST = 4 << 20
_REDIRECT = """\
<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={url}">
<title>pytree-nb</title>
<a href="{url}">Open pytree-nb</a>
"""


def serve(
    sources: Sequence[Source], port: int, ready: Callable[[str], None], *, launch: bool = False
) -> NoReturn:
    """Serve until interrupted. Port 0 is any that is free.

    `ready` gets the URL. With `launch`, the user's web browser then opens it.
    """
    if find_spec("tornado") is None:
        raise ImportError("browse needs Tornado, which comes with the extra named serve.")
    from tornado.httpserver import HTTPServer

    from .handlers import application

    pages, token = Pages(sources), secrets.token_urlsafe(24)
    title = pages.explorer().main.title  # so a bad source fails here, and not in the page
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise UsageError(
            f"Cannot use port {port}: {cause}. Leave out --port to take any."
        ) from None

    async def run() -> NoReturn:
        routes = application(pages, document(title, "_server/static/index.js"), token)
        HTTPServer(routes, max_body_size=_MOST_REQUEST).add_socket(listener)
        ready(url := f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}")
        with _launched(url) if launch else nullcontext():
            await asyncio.Future[NoReturn]()

    with listener:
        listener.setblocking(False)
        asyncio.run(run())


@contextmanager
def _launched(url: str) -> Iterator[None]:
    """Open `url` in the web browser, through a redirecting file that only this user can read.

    Other users can see a program's arguments, so the token must not be among them.
    """
    with tempfile.TemporaryDirectory(prefix="pytree-nb-") as folder:
        file = Path(folder, "open.html")
        file.touch(0o600)
        file.write_text(_REDIRECT.format(url=html.escape(url)), encoding="utf-8")
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
        yield
