"""A mock of the XML API of Google Cloud Storage, in memory. It has no uploads in parts."""

import hashlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from bucket_server import BucketServer, serve


class Stored(NamedTuple):
    data: bytes
    generation: int

    @property
    def tag(self):
        return f'"{hashlib.md5(self.data).hexdigest()}"'

    def headers(self):
        when = "Thu, 01 Jan 2026 00:00:00 GMT"
        return {"etag": self.tag, "x-goog-generation": self.generation, "last-modified": when}


def _key(path):
    return unquote(path).lstrip("/").partition("/")[2]


class Gcs(BucketServer):
    root = "gs://bucket"

    def settings(self, endpoint):
        account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
        account |= {"gcs_base_url": endpoint, "disable_oauth": True}
        return {"service_account_key": json.dumps(account), "client_options": {"allow_http": True}}

    def start(self):
        self._objects, self._generations, turn = {}, itertools.count(1), threading.Lock()
        act = self._act

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                with turn:
                    status, headers, data = act(self.command, self.path, self.headers, body)
                self.send_response_only(status)
                for name, value in {"content-length": len(data), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else data)

            do_GET = do_HEAD = do_PUT = do_DELETE = handle_any

        self._server = serve(Handler)
        self.port = self._server.server_port

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _act(self, method, path, headers, body):
        url = urlsplit(path)
        if not (key := _key(url.path)):
            return 200, {}, self._listing(**dict(parse_qsl(url.query)))
        found = self._objects.get(key)
        wanted = headers.get("x-goog-if-generation-match")
        if wanted and int(wanted) != (found.generation if found else 0):
            return 412, {}, b""
        if method == "PUT":
            if source := headers.get("x-goog-copy-source"):
                if _key(source) not in self._objects:
                    return 404, {}, b""
                body = self._objects[_key(source)].data
            self._objects[key] = Stored(body, next(self._generations))
            return 200, self._objects[key].headers(), b""
        if found is None:
            return 404, {}, b""
        if method == "DELETE":
            del self._objects[key]
            return 204, {}, b""
        if headers.get("if-match", found.tag) != found.tag:
            return 412, {}, b""
        if span := headers.get("range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            part = found.data[first : last + 1]
            told = {"content-range": f"bytes {first}-{first + len(part) - 1}/{len(found.data)}"}
            return 206, found.headers() | told, part
        return 200, found.headers(), found.data

    def _listing(self, prefix="", delimiter=None, **_):
        files, folders = [], {}
        for key, found in sorted(self._objects.items()):
            name, slash, _ = key[len(prefix) :].partition("/")
            if key.startswith(prefix) and delimiter and slash:
                text = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
                folders[name] = text
            elif key.startswith(prefix):
                files.append(
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(found.data)}</Size>"
                    f"<ETag>{found.tag}</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>"
                    "</Contents>"
                )
        return "".join(
            ["<ListBucketResult>", *files, *folders.values(), "</ListBucketResult>"]
        ).encode()
