"""`pytree-nb browse`: who gets an answer, and what no request can do."""

import asyncio
import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import asyncssh
import numpy as np
import psutil
import pytest
from programs import program
from served import COMMAND, serving
from widget_page import LISTING

import pytree_nb as pt
from pytree_nb._explorer.wire import RefusalError
from pytree_nb._server.pages import MOST_PAGES, Pages
from pytree_nb.storage._source.source import resolve

ROWS = {"listing": LISTING, "start": 0, "count": 9, "visible": [0, 9]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    pt.save({"secret": np.ones(2)}, folder / "other.h5")
    for step in (1, 2):
        pt.Store(folder / "run").save({"w": np.full(2, float(step))}, step)
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with serving("run", cwd=folder) as found:
        yield urlsplit(found)


def send(url, route, body=None, *, query=None, port=None, **headers):
    connection = HTTPConnection("127.0.0.1", port or url.port, timeout=30)
    target = f"{route}?{url.query if query is None else query}"
    connection.request("GET" if body is None else "POST", target, body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def asker(url):
    page = json.loads(send(url, "/open", "")[1])["reply"]["page"]
    return lambda op, **args: json.loads(
        send(url, "/ask", json.dumps({"page": page, "op": op, "args": args}))[1]
    )


def test_it_listens_on_loopback_alone(url):
    listening = (x for x in psutil.net_connections() if x.status == "LISTEN")
    assert [x.laddr.ip for x in listening if x.laddr.port == url.port] == ["127.0.0.1"]


@pytest.mark.parametrize(("route", "body"), [("/", None), ("/open", ""), ("/ask", "{}")])
def test_each_route_needs_the_token_its_own_host_and_its_own_origin(url, route, body):
    assert re.fullmatch(r"token=[\w-]{32}", url.query)
    own = f"localhost:{url.port + 1}"
    assert send(url, route, body, Host=own, Origin=f"http://{own}")[0] == 200
    for query in ("", "token=", url.query[:-1], "token=%ff"):
        assert send(url, route, body, query=query)[0] == 403
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80"):
        assert send(url, route, body, Host=host, Origin=f"http://{host}")[0] == 403
    for origin in ("null", "http://example.test", f"http://127.0.0.1:{url.port + 1}"):
        assert send(url, route, body, Origin=origin)[0] == 403


def test_no_request_runs_code_writes_or_opens_another_source(url, folder):
    before = {x: x.stat().st_mtime_ns for x in folder.rglob("*")}
    ask = asker(url)
    form = {"kind": "map", "expression": "open('made', 'w')", "into": "x"}
    for op in ("apply", "preview", "line", "undo"):
        assert "no operation" in ask(op, form=form, listing=LISTING, options={})["error"]
    for op, args in [("go", {"step": "other.h5"}), ("compare", {"second": "other.h5"})]:
        assert "malformed" in ask(op, **args)["error"]
    assert "not a folder of runs" in ask("open", run="other.h5")["error"]
    assert ask("leaf", path="../other.h5")["reply"] == {"sides": [], "views": []}
    assert b"secret" not in send(url, "/open", json.dumps({"source": "other.h5"}))[1]
    assert [send(url, x)[0] for x in ("/other.h5", "/../other.h5", "/run/store.json")] == [404] * 3
    assert "error" in json.loads(send(url, "/ask", "no JSON")[1])
    assert ask("rows", **ROWS)["reply"]["overview"]["title"] == "run@2"
    assert {x: x.stat().st_mtime_ns for x in folder.rglob("*")} == before


def test_each_page_has_its_own_step(url):
    first, second = asker(url), asker(url)
    first("go", step=1)
    assert [ask("rows", **ROWS)["reply"]["overview"]["step"] for ask in (first, second)] == [1, 2]


def test_the_page_that_was_idle_longest_is_told_to_reload(folder):
    pages = Pages([resolve(folder / "other.h5")])
    busy, idle = ({"page": pages.open()["page"], "op": "about", "args": {}} for _ in range(2))
    for _ in range(MOST_PAGES - 1):
        pages.answer(busy)
        pages.open()
    with pytest.raises(RefusalError, match="Reload"):
        pages.answer(idle)


def test_a_taken_port_and_a_bad_source_get_one_line(url, folder):
    for arguments, said in [
        (["run", "--port", str(url.port)], f"port {url.port}: Address already in use."),
        (["run", "--port", "70000"], "port 70000"),
        (["run", "nope.h5"], "nope.h5"),
    ]:
        command = [*COMMAND, *arguments, "--no-open"]
        done = subprocess.run(command, cwd=folder, text=True, capture_output=True, timeout=60)
        (line,) = done.stderr.splitlines()
        assert (done.returncode, done.stdout, said in line) == (2, "", True)


class Forwarder(asyncssh.SSHServer):
    """OpenSSH's own server would need an account on the machine."""

    def begin_auth(self, username):
        return False

    def connection_requested(self, host, *_):
        return host == "127.0.0.1"


@pytest.mark.slow
def test_the_manuals_ssh_line_reaches_it_from_another_port(url):
    manual = (Path(__file__).parents[3] / "docs/outside.md").read_text("utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = re.search(r"^ssh (.*) SERVER", manual, re.MULTILINE)[1]
    line = line.replace("8800", str(port), 1).replace("8800", str(url.port))
    options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "IdentityAgent=none"]
    options += ["PermitLocalCommand=yes", "LocalCommand=echo up", "BatchMode=yes"]
    command = [program("ssh"), "-F", "/dev/null", *line.split(), *(f"-o{x}" for x in options)]

    async def through_the_tunnel():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        async with asyncssh.listen(
            "127.0.0.1", server_factory=Forwarder, server_host_keys=keys
        ) as ssh:
            address = ["-p", str(ssh.get_port()), "127.0.0.1"]
            with subprocess.Popen([*command, *address], stdout=subprocess.PIPE) as tunnel:
                try:
                    assert await asyncio.to_thread(tunnel.stdout.readline) == b"up\n"
                    sent = {"port": port, "Origin": f"http://127.0.0.1:{port}"}
                    return await asyncio.to_thread(send, url, "/open", "", **sent)
                finally:
                    tunnel.kill()

    with ThreadPoolExecutor() as own_thread:  # Playwright may have a loop on this one
        status, reply = own_thread.submit(asyncio.run, through_the_tunnel()).result()
    assert (status, json.loads(reply)["reply"]["first"]["overview"]["title"]) == (200, "run@2")
