"""The server's three routes, and who may use them."""

from __future__ import annotations

import asyncio
import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress

from tornado.web import Application, HTTPError, RequestHandler

from .._explorer.assets import as_json
from .._explorer.operations import Reply
from .._explorer.wire import explain
from .pages import Pages

# Any port, since `ssh -L` may forward another. Any other name may be DNS rebinding.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _GuardedHandler(RequestHandler):
    """Checks the host, the origin and the token of each request.

    There is no cookie, since a browser would send it to every other port of this host too.
    """

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        host, origin = (self.request.headers.get(name) for name in ("Host", "Origin"))
        if not _OWN_HOST.fullmatch(host or ""):
            raise HTTPError(403, reason="Use 127.0.0.1 or localhost as the host")
        if origin not in (None, f"http://{host}"):
            raise HTTPError(403, reason="The request comes from another site")
        (given, *_) = self.request.query_arguments.get("token") or [b""]
        if not secrets.compare_digest(given, self.settings["token"].encode()):
            raise HTTPError(403, reason="Open the whole URL that pytree-nb printed, with its token")

    async def reply(self, work: Callable[[Pages], Reply]) -> None:
        def answer() -> bytes:
            try:
                return as_json({"reply": work(self.settings["pages"])})
            except Exception as error:
                return as_json({"error": explain(error)})

        self.set_header("Content-Type", "application/json")
        with suppress(RuntimeError, asyncio.CancelledError):  # Ctrl-C is ending the server
            self.write(await asyncio.to_thread(answer))


class _DocumentHandler(_GuardedHandler):
    def get(self) -> None:
        self.write(self.settings["document"])


class _OpenHandler(_GuardedHandler):
    async def post(self) -> None:
        await self.reply(Pages.open)


class _AskHandler(_GuardedHandler):
    async def post(self) -> None:
        await self.reply(lambda pages: pages.answer(json.loads(self.request.body)))


def application(pages: Pages, document: str, token: str) -> Application:
    """The Tornado application. It logs no request, since each has the token in its URL."""
    routes = [("/", _DocumentHandler), ("/open", _OpenHandler), ("/ask", _AskHandler)]
    return Application(
        [*routes], pages=pages, document=document, token=token, log_function=lambda _: None
    )
