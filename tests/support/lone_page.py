"""The explorer's page in Chromium with no notebook: its files as they are, on a new transport."""

import functools
import json
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from lab import open_page

from pytree_nb import _explorer
from pytree_nb._explorer.explorer import Explorer
from pytree_nb._explorer.subjects import open_saved
from pytree_nb._explorer.wire import explain

STATIC = Path(_explorer.__file__).parent / "static"
START = """async (request) => {
    const { App } = await import("/app.js");
    const ask = async (op, args) => {
        if (op === window.heldUp) await new Promise((go) => { window.release = go; });
        const { reply, error } = JSON.parse(await window.answer(op, JSON.stringify(args)));
        if (error) throw new Error(error);
        return { ...reply, buffer: new DataView(new Uint8Array(reply.buffer).buffer) };
    };
    const app = new App({ ask }, await ask("rows", JSON.parse(request)));
    app.start();
    document.body.replaceChildren(app.element);
}"""


class LonePage:
    """`errors` has the uncaught errors of the page's scripts."""

    def __init__(self, page, url):
        self.page, self._url, self.errors = page, url, []
        page.on("pageerror", lambda error: self.errors.append(error))
        page.expose_function("answer", self._answer)

    def _answer(self, op, args):
        try:
            reply = self._explorer.answer(op, json.loads(args))
        except Exception as error:
            return json.dumps({"error": explain(error)})
        return json.dumps({"reply": reply}, default=list)

    def show(self, *sources):
        """Browse a saved source, or compare two."""
        self._explorer = Explorer(*map(open_saved, sources))
        self.page.goto(self._url)
        for sheet in STATIC.glob("*.css"):
            self.page.add_style_tag(url=self._url + sheet.name)
        self.page.evaluate(START, json.dumps(self._explorer.first_request()))
        return self.page.locator(".pt-browser")

    @contextmanager
    def holding_up(self, op):
        """A request for `op` gets no answer until the end."""
        self.page.evaluate("op => { window.heldUp = op; }", op)
        yield
        self.page.evaluate("window.heldUp = null; window.release()")


@contextmanager
def open_lone_page(**window):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=STATIC)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, open_page(**window) as page:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield LonePage(page, f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
