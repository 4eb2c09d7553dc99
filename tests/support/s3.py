"""A real MinIO server on loopback, behind a proxy that notes or breaks each request."""

import http.client
import os
import socket
import struct
import subprocess
import threading
import time
from contextlib import closing, suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from obstore.store import S3Store
from programs import program

KEY, SECRET = "tester-key-id", "tester-secret-value"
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


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.requests = []
        self.before = None  # called with each request's method and path
        self.fault = None  # called with the same and its body; may give one of FAULTS
        (folder / "data" / "bucket").mkdir(parents=True)
        self.start()
        self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), self._handler(), False)
        self._proxy.request_queue_size = 128
        self._proxy.server_bind()
        self._proxy.server_activate()
        threading.Thread(target=self._proxy.serve_forever, daemon=True).start()

    def options(self, watched=False):
        pause = timedelta(milliseconds=10)
        backoff = {"init_backoff": pause, "max_backoff": 10 * pause, "base": 2}
        return {
            "endpoint": f"http://127.0.0.1:{self._proxy.server_port if watched else self.port}",
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "region": "us-east-1",
            "retry_config": {"max_retries": 4, "backoff": backoff},
        }

    def plain(self, prefix=None):
        return S3Store(
            "bucket", prefix=prefix, client_options={"allow_http": True}, **self.options()
        )

    def keys(self, prefix):
        return sorted(meta["path"] for meta in self.plain(prefix).list().collect())

    def start(self):
        settings = {
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "1",
            "MINIO_DRIVE_SYNC": "off",
        }
        address, data = f"127.0.0.1:{self.port}", str(self.folder / "data")
        command = [program("minio"), "server", "--quiet", "--address", address, data]
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while True:
            try:
                self.plain().list_with_delimiter()
                return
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
                link = http.client.HTTPConnection("127.0.0.1", server.port)
                with closing(link), suppress(OSError, http.client.HTTPException):
                    link.request(self.command, self.path, body, dict(self.headers))
                    answer = link.getresponse()
                    data = answer.read()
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
                    self.send_header(
                        "content-length", answer.getheader("content-length", len(data))
                    )
                    self.end_headers()
                    self.wfile.write(data[: len(data) // 2] if fault else data)
                    self.close_connection = bool(fault and data)

            def reset(self):
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.rfile.close()
                self.connection.close()

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        return Handler
