"""A real JupyterLab or Notebook on 127.0.0.1, in a headless Chromium that reaches nothing else."""

import ast
import json
import os
import secrets
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright
from programs import program

PATIENCE_MS = 60_000
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
    "docmanager-extension/plugin": {"autosave": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--expose-app-in-browser",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.terminals_enabled=False",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    "--KernelManager.ip=127.0.0.1",
    "--LabApp.extension_manager=readonly",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
NOTEBOOK = {
    "nbformat": 4,
    "nbformat_minor": 4,
    "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    "cells": [
        {"cell_type": "code", "source": "", "metadata": {}, "outputs": [], "execution_count": None}
    ],
}
PANEL = "window.jupyterapp?.shell.currentWidget"
ROUTES = {"jupyterlab": "doc/tree", "notebook": "notebooks"}


class Lab:
    """A notebook of one cell.

    Attributes:
        errors: Uncaught errors of the page's scripts.
        requests: Every URL that the page asked for.
    """

    def __init__(self, page, url, folder):
        self.page, self.url, self.folder = page, url, folder
        self.errors, self.requests = [], []
        page.on("pageerror", lambda error: self.errors.append(f"{error}\n{error.stack}"))
        page.on("request", lambda request: self.requests.append(request.url))

    def wait_for_kernel(self):
        kernel = f"{PANEL}?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
        self.page.evaluate(f"{kernel}.info")

    def start_cell(self, code):
        self.page.evaluate(
            f"""code => {{
                const panel = {PANEL};
                panel.content.activeCell.model.sharedModel.setSource(code);
                window.cellDone = window.jupyterapp.commands.execute("notebook:run-cell");
            }}""",
            textwrap.dedent(code).strip(),
        )

    def show(self, code):
        """Run the cell with this code, and give the browser that it displays."""
        self.page.evaluate(f"{PANEL}.content.activeCell.model.clearExecution()")
        expect(self.page.locator(".pt-browser")).to_have_count(0)
        self.start_cell(code)
        shown = self.page.locator(".pt-browser, .jp-OutputArea [data-mime-type$='stderr']").first
        shown.wait_for()
        assert "pt-browser" in shown.get_attribute("class"), shown.inner_text()
        return self.page.locator(".pt-browser").first

    def run(self, code="", value="None", *, silent=False):
        """Run `code` as another cell would, and give the literal that `value` evaluates to."""
        reply = self.page.evaluate(
            f"""async ([code, value, silent]) => {{
                const request = {{ code, silent, user_expressions: {{ value }} }};
                const {{ kernel }} = {PANEL}.sessionContext.session;
                return (await kernel.requestExecute(request).done).content;
            }}""",
            [textwrap.dedent(code), f"repr({value})", silent],
        )
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
        found = reply["user_expressions"]["value"]
        assert found["status"] == "ok", "\n".join(found["traceback"])
        return ast.literal_eval(ast.literal_eval(found["data"]["text/plain"]))

    def value(self, expression):
        return self.run(value=expression, silent=True)

    def theme(self, name):
        """`name` is "Light" or "Dark"."""
        change = "theme => window.jupyterapp.commands.execute('apputils:change-theme', { theme })"
        self.page.evaluate(change, f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def restart_kernel(self):
        self.page.evaluate(f"{PANEL}.sessionContext.restartKernel()")
        self.wait_for_kernel()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def serving(arguments, folder, environment, log, is_ready):
    """Run `python -m` with these arguments, and wait until `is_ready()`."""
    command = [sys.executable, "-m", *arguments]
    with open(log, "w") as file:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | environment, stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + 2 * PATIENCE_MS / 1000
        while not is_ready():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def _server(folder, front_end):
    """Gives the server's URL and token."""
    own = folder / ".jupyter"
    for name, values in SETTINGS.items():
        file = own / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    (folder / "lab.ipynb").write_text(json.dumps(NOTEBOOK))
    token = secrets.token_hex(16)
    places = {f"JUPYTER_{kind.upper()}_DIR": own / kind for kind in ("config", "data", "runtime")}
    places |= {f"JUPYTERLAB_{kind.upper()}_DIR": own / kind for kind in ("settings", "workspaces")}
    environment = {name: str(path) for name, path in places.items()}
    environment |= {"IPYTHONDIR": str(own / "ipython"), "JUPYTER_TOKEN": token}
    arguments, log = [front_end, f"--port={free_port()}", *OPTIONS], own / "log"
    with serving(arguments, folder, environment, log, lambda: "is running at" in log.read_text()):
        # It moves on to another port if ours was taken meanwhile.
        info = json.loads(next((own / "runtime").glob("jpserver-*.json")).read_text())
        yield f"http://127.0.0.1:{info['port']}", token


@contextmanager
def open_page(*, width=1200, height=1200, scale=1):
    """An empty page of a Chromium that can reach only 127.0.0.1."""
    chromium = program("chromium")
    expect.set_options(timeout=PATIENCE_MS / 2)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[offline, "--no-proxy-server", "--disable-gpu"]
        )
        context = browser.new_context(
            viewport={"width": width, "height": height},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()
        browser.close()


@contextmanager
def open_lab(folder, *, front_end="jupyterlab", **window):
    """`folder` is the kernel's working directory, and takes Jupyter's own files."""
    program("chromium")  # without it, no server need start
    with _server(Path(folder), front_end) as (url, token), open_page(**window) as page:
        lab = Lab(page, url, Path(folder))
        lab.page.goto(f"{url}/{ROUTES[front_end]}/lab.ipynb?token={token}")
        lab.wait_for_kernel()
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
        yield lab
