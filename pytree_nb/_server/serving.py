"""Starting the server."""

from __future__ import annotations

import asyncio
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import NoReturn

from .._explorer.document import document
from ..storage._errors import UsageError
from ..storage._source.source import Source
from .launch import launched
from .pages import Pages

_MOST_REQUEST = 4 << 20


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
        with launched(url) if launch else nullcontext():
            await asyncio.Future[NoReturn]()

    with listener:
        listener.setblocking(False)
        asyncio.run(run())
