"""Web servers on loopback: a plain one that can be told to misbehave, and a mock of the Hub."""

import gc
import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Request:
    path: str
    query: str
    headers: dict
    sent: int = 0

    @property
    def start(self):
        found = re.match(r"bytes=(\d+)", self.headers.get("range", ""))
        return int(found[1]) if found else None


@dataclass
class Reply:
    """`cut` is the number of the body's bytes after which the connection is dropped."""

    status: int
    body: bytes = b""
    headers: dict | None = None
    cut: int | None = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site, url = self.server.site, urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        site.requests.append(request := Request(unquote(url.path), url.query, headers))
        reply = site.answer(request)
        reply = site.fault(request, reply) or reply
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | (reply.headers or {})).items():
            if value is None:
                self.close_connection = True
            else:
                self.send_header(name, str(value))
        self.end_headers()
        body = b"" if self.command == "HEAD" else reply.body[: reply.cut]
        request.sent = len(body)
        self.close_connection |= reply.cut is not None
        self.wfile.write(body)

    do_HEAD = do_GET

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class Site:
    """Serves `files` by path, in ranges. `fault(request, reply)` may give another reply."""

    def __init__(self):
        # A collection in one of this server's threads would wait for h5py's lock to free an HDF5
        # object, while the reader that holds the lock waits for this server.
        self._was_collecting = gc.isenabled()
        gc.disable()
        self.files, self.requests, self.ranges = {}, [], True
        self.fault = lambda request, reply: None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size, self._server.site = 128, self
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        if self._was_collecting:
            gc.enable()

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)

    def answer(self, request):
        return self.file(request, self.files.get(request.path.lstrip("/")))

    def file(self, request, data):
        if data is None:
            return Reply(404)
        headers = {"ETag": f'"{hash(data):x}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
        if not asked or not self.ranges:
            return Reply(200, data, headers)
        start, stop = int(asked[1]), min(int(asked[2]) + 1, len(data))
        if start >= len(data):
            return Reply(416, headers=headers | {"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return Reply(206, data[start:stop], headers)


def files_of(path):
    """The bytes of a file, or of all files in a folder, by their paths from its parent."""
    found = (x for x in (path, *path.rglob("*")) if x.is_file())
    return {x.relative_to(path.parent).as_posix(): x.read_bytes() for x in found}


def _json(value, status=200, **headers):
    return Reply(
        status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers}
    )


def _error(status, code):
    return _json({"error": code}, status, **{"X-Error-Code": code})


class Hub(Site):
    """The repository org/model. As on the real Hub, its files redirect to a signed URL at `cdn`."""

    def __init__(self):
        super().__init__()
        self.cdn, self.commits, self.branches, self.token = Site(), {}, {}, None

    def close(self):
        self.cdn.close()
        super().close()

    def push(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def answer(self, request):
        route = r"/api/models/org/model(?:/(refs|revision|tree)(?:/(.+))?)?|/org/model/resolve/(.+)"
        found = re.fullmatch(route, request.path)
        allowed = (
            self.token is None or request.headers.get("authorization") == f"Bearer {self.token}"
        )
        if not found or not allowed:
            return _error(401, "RepoNotFound")
        if found[1] == "refs":
            refs = [
                {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit}
                for name, commit in self.branches.items()
            ]
            return _json({"branches": refs, "tags": [], "converts": []})
        rest = found[2] or found[3] or "main"
        revision, _, key = (rest, "", "") if found[1] == "revision" else rest.partition("/")
        if (commit := self.branches.get(revision, revision)) not in self.commits:
            return _error(404, "RevisionNotFound")
        files = self.commits[commit]
        if found[1] == "tree":
            deep = parse_qs(request.query).get("recursive", [""])[0].lower() == "true"
            return _json(_entries(files, key, deep))
        if not found[3]:
            return _json({"id": "org/model", "sha": commit})
        if key not in files:
            return _error(404, "EntryNotFound")
        digest = hashlib.sha256(files[key]).hexdigest()
        self.cdn.files[digest] = files[key]
        headers = {
            "X-Repo-Commit": commit,
            "X-Linked-ETag": digest,
            "X-Linked-Size": len(files[key]),
        }
        return Reply(
            302, headers=headers | {"Location": f"{self.cdn.url}/{digest}?Signature=SIGNED"}
        )


def _entries(files, folder, deep):
    start, found = f"{folder}/".lstrip("/"), {}
    for key, data in files.items():
        parts = key.removeprefix(start).split("/") if key.startswith(start) else []
        for count in range(1, (len(parts) if deep else min(len(parts), 1)) + 1):
            path = start + "/".join(parts[:count])
            kind, content = ("file", data) if path == key else ("directory", b"")
            found[path] = {
                "type": kind,
                "path": path,
                "size": len(content),
                "oid": f"{hash(content):x}",
            }
    return list(found.values())
