"""The explorer's page in Chromium with no notebook: its files as they are, on a new transport."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from lab import open_page
from playwright.sync_api import expect

import pytree_nb as pt
from pytree_nb import _explorer
from pytree_nb._explorer.explorer import Explorer
from pytree_nb._explorer.subjects import open_saved

STATIC = Path(_explorer.__file__).parent / "static"
START = """async (request) => {
    const { App } = await import("/app.js");
    const ask = async (op, args) => {
        const reply = JSON.parse(await window.answer(op, JSON.stringify(args)));
        return { ...reply, buffer: new DataView(new Uint8Array(reply.buffer).buffer) };
    };
    const app = new App({ ask }, await ask("rows", JSON.parse(request)));
    app.start();
    document.body.replaceChildren(app.element);
}"""


@pytest.fixture
def url():
    handler = functools.partial(SimpleHTTPRequestHandler, directory=STATIC)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_store_is_browsed_with_no_actions(url, tmp_path):
    for step in (10, 20):
        pt.Store(tmp_path).save({"w": np.full((2, 2), float(step))}, step)
    explorer, errors = Explorer(open_saved(tmp_path)), []

    def answer(op, args):
        return json.dumps(explorer.answer(op, json.loads(args)), default=list)

    with open_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.expose_function("answer", answer)
        page.goto(url)
        for sheet in STATIC.glob("*.css"):
            page.add_style_tag(url=url + sheet.name)
        page.evaluate(START, json.dumps(explorer.first_request()))
        page.locator('[data-step="10"]').click()
        expect(page.locator(".pt-row .pt-col-mean")).to_have_text("10")
        page.locator('[data-id="=w"]').click()
        expect(page.locator(".pt-heatmap")).to_have_attribute("aria-busy", "false")
        page.locator("canvas").hover(position={"x": 5, "y": 5})
        expect(page.locator(".pt-readout")).to_have_text("[0, 0] = 10.0")
        page.keyboard.type("msrdu?")
        expect(page.locator(".pt-help")).to_be_visible()
        expect(page.locator(".pt-verbs, form")).to_have_count(0)
        expect(page.locator(".pt-help")).not_to_contain_text("undo")
    assert errors == []
