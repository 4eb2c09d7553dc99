"""A real marimo on 127.0.0.1, in a headless Chromium that reaches nothing else."""

import re
import secrets
import socket
import textwrap
from contextlib import contextmanager

from lab import free_port, open_page, serving
from programs import program

SETTINGS = """
[display]
theme = "system"
[runtime]
auto_instantiate = true
"""


def _notebook(cells):
    # marimo works out for itself which variables a cell takes and gives.
    bodies = (textwrap.indent(textwrap.dedent(cell).strip(), "    ") for cell in cells)
    functions = "".join(f"@app.cell\ndef _():\n{body}\n    return\n\n" for body in bodies)
    return f"import marimo\n\napp = marimo.App()\n\n{functions}"


def _url(log):
    """The server's address, once it listens: it prints that a little before."""
    if found := re.search(r"URL: http://.+:(\d+)(.*)\n", log.read_text()):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", int(found[1]))) == 0:
                return f"http://127.0.0.1:{found[1]}{found[2]}"
    return None


@contextmanager
def open_marimo(folder, cells, *, mode="edit", **window):
    """Gives the page, whose theme follows `emulate_media`, and a list of its uncaught errors."""
    program("chromium")  # without it, no server need start
    (folder / "cells.py").write_text(_notebook(cells))
    (folder / ".marimo.toml").write_text(SETTINGS)
    environment = {f"XDG_{kind}_HOME": str(folder) for kind in ("CACHE", "CONFIG", "STATE")}
    environment |= {
        "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1",
        "NO_COLOR": "1",
        "PYTHONUNBUFFERED": "1",
    }
    arguments = ["marimo", mode, "cells.py", "--headless", "--host=127.0.0.1"]
    arguments += [f"--port={free_port()}", "--token", f"--token-password={secrets.token_hex(16)}"]
    log, errors = folder / "log", []
    with (
        serving(arguments, folder, environment, log, lambda: _url(log)),
        open_page(**window) as page,
    ):
        page.on("pageerror", lambda error: errors.append(f"{error}\n{error.stack}"))
        page.goto(_url(log))
        yield page, errors
