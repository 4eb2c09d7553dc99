"""Files at http:// and https:// URLs. A web server lists no folders."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Self
from urllib.parse import SplitResult, quote, urlsplit

from ...core._runtime.text import printable
from ...core._url_secrets import without_secrets
from .._errors import Refusal, UsageError
from .http_client import Server, own_session
from .http_file import WebFile, WebFiles
from .protocol import Options, PlaceKind, Readable, Version, checked_options, file_replaced

_ADVICE = 'If it needs a token, pass storage_options={"headers": {"Authorization": ...}}'


def web_place(url: str, options: Options) -> WebPlace:
    try:
        parts = urlsplit(url.strip())._replace(fragment="")
        sound = bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if not sound:  # the URL is not repeated, since what is wrong with it may be a secret
        raise UsageError("A URL needs a host and a path, as in https://example.org/model.pt.")
    headers = checked_options(options).get("headers", {})
    if not isinstance(headers, Mapping) or not all(
        isinstance(x, str) and re.fullmatch(r"[!-~][ -~]*", x)
        for x in (*headers, *headers.values())
    ):
        raise UsageError('storage_options["headers"] takes a dict of ASCII text, on one line each.')
    server = Server(own_session, functools.partial(dict, dict(headers)), _ADVICE)
    return WebPlace(parts._replace(path=parts.path.rstrip("/")), WebFiles(server))


class WebPlace(Readable):
    """A URL. Its children and parent keep its query, which may be a signature for the folder."""

    def __init__(self, url: SplitResult, files: WebFiles) -> None:
        self._url, self._files = url, files

    @property
    def path(self) -> str:
        return without_secrets(self._url.geturl())

    def identity(self) -> str:
        return self._url.geturl()

    def afresh(self) -> Self:
        return type(self)(self._url, self._files.afresh())

    def _at(self, path: str) -> Self:
        return type(self)(self._url._replace(path=path), self._files)

    def child(self, key: str) -> Self:
        return self._at(f"{self._url.path}/{quote(key)}") if key else self

    def parent(self) -> Self:
        return self._at(self._url.path.rpartition("/")[0])

    def kind(self) -> PlaceKind | None:
        # Asked for a folder, servers give a page, an error or nothing. So only its name can tell.
        if self._url.path.lower().endswith(".zarr"):
            return "folder" if self.has("zarr.json") or self.has(".zgroup") else None
        return "file" if self.version() else None

    def names(self) -> list[str]:
        raise Refusal(
            "is a folder on a web server, which cannot list its files. Download it first."
        )

    def _file(self, key: str) -> WebFile:
        place = self.child(key)
        return self._files.get(place._url.geturl(), printable(place.path))

    def version(self, key: str = "") -> Version | None:
        if not key and self._url.path.lower().endswith(".zarr"):
            return None
        try:
            return self._file(key).version
        except FileNotFoundError:
            return None

    def open(self, key: str = "", version: Version | None = None) -> WebFile:
        file = self._file(key)
        if version not in (None, file.version):
            raise file_replaced()
        return file
