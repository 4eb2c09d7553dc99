"""A server of buckets on loopback, behind a proxy that notes, breaks or answers each request."""

import http.client
import socket
import struct
import subprocess
import threading
import time
from contextlib import closing, suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from obstore.store import from_url

FAULTS = ["reset before it acts", "reset after it acts", "closed after it acts", "half an answer"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    sent: int
    received: int


def serve(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler, False)
    server.request_queue_size = 128
    server.server_bind()
    server.server_activate()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


class BucketServer:
    """A subclass has a `root`, the `settings` for an endpoint, and a way to `start`."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.requests = []
        self.behave()
        self.start()
        self._proxy = serve(self._handler())

    def behave(self):
        self.before = None  # called with each request's method and path
        self.fault = None  # called with the same and its body; may give one of FAULTS
        self.answer = None  # called with those and its headers; may give a status, headers and body
        self.rewrite = None  # called with the path and the body of an answer, and gives that body

    def options(self, watched=False):
        pause = timedelta(milliseconds=10)
        backoff = {"init_backoff": pause, "max_backoff": 10 * pause, "base": 2}
        endpoint = f"http://127.0.0.1:{self._proxy.server_port if watched else self.port}"
        return self.settings(endpoint) | {"retry_config": {"max_retries": 4, "backoff": backoff}}

    def plain(self, prefix=None):
        options = {"client_options": {"allow_http": True}} | self.options()
        return from_url(f"{self.root}/{prefix or ''}", **options)

    def keys(self, prefix):
        return sorted(meta["path"] for meta in self.plain(prefix).list().collect())

    def launch(self, command, variables, probe):
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while True:
            try:
                return probe()
            except Exception:
                assert self._process.poll() is None, (self.folder / "log").read_text()
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.stop()
        self._proxy.shutdown()
        self._proxy.server_close()

    def _handler(server):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def forward(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                if server.before:
                    server.before(self.command, self.path)
                self.close_connection = True
                fault = server.fault and server.fault(self.command, self.path, body)
                if fault == "reset before it acts":
                    return self.reset()
                asked = self.command, self.path, body, self.headers
                if canned := server.answer and server.answer(*asked):
                    return self.reply(*canned)
                link = http.client.HTTPConnection("127.0.0.1", server.port)
                with closing(link), suppress(OSError, http.client.HTTPException):
                    link.request(self.command, self.path, body, dict(self.headers))
                    answer = link.getresponse()
                    data = answer.read()
                    if server.rewrite and data:
                        data = server.rewrite(self.path, data)
                    headers = {name.lower(): value for name, value in self.headers.items()}
                    noted = Request(self.command, self.path, headers, len(body), len(data))
                    server.requests.append(noted)
                    if fault == "reset after it acts":
                        return self.reset()
                    if fault == "closed after it acts":
                        return None
                    self.send_response_only(answer.status)
                    for name, value in answer.getheaders():
                        if name.lower() not in ("transfer-encoding", "content-length"):
                            self.send_header(name, value)
                    length = len(data) or answer.getheader("content-length", 0)
                    self.send_header("content-length", length)
                    self.end_headers()
                    self.wfile.write(data[: len(data) // 2] if fault else data)
                    self.close_connection = bool(fault and data)

            def reply(self, status, headers, body):
                self.send_response_only(status)
                for name, value in {"content-length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)
                self.close_connection = False

            def reset(self):
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.rfile.close()
                self.connection.close()

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        return Handler
