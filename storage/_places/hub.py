"""Files and folders on the Hugging Face Hub, named as hf://org/model@revision/path."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Self
from urllib.parse import quote, unquote

from ...core._url_secrets import has_secrets, without_secrets
from .._errors import UsageError
from .hub_repository import Name, Repository
from .protocol import Blob, PlaceKind, Readable, Version

_KIND = r"(?:(?P<kind>model|dataset|space)s/)?"
_WORD = r"\w[\w.-]*"
_REVISION = r"(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)"
_NAME = re.compile(
    rf"(?i:hf)://{_KIND}(?P<id>{_WORD}(?:/{_WORD})?)(?:@{_REVISION})?(?:/(?P<key>.*))?", re.ASCII
)
_PAGE = re.compile(
    rf"https://(?:www\.)?(?:huggingface\.co|hf\.co)/{_KIND}(?P<id>{_WORD}/{_WORD})"
    rf"(?:/(?:tree|blob|resolve)/{_REVISION}(?:/(?P<key>[^?#]*))?)?/?(?:[?#].*)?",
    re.ASCII,
)


def is_on_hub(url: str) -> bool:
    """Whether it is an hf:// name, or the address of a page or file there, as a browser has it."""
    return url[:5].lower() == "hf://" or _PAGE.fullmatch(url.strip()) is not None


def hub_place(url: str) -> HubPlace:
    page = _PAGE.fullmatch(url := url.strip())
    if not page and has_secrets(url):
        raise UsageError(
            "A name on the Hub has no user and no query. For a token, sign in with: hf auth login"
        )
    if (found := page or _NAME.fullmatch(url)) is None or found["id"].startswith("buckets/"):
        raise UsageError(
            "A name on the Hub is hf://org/model, and may go on with @revision and /path. "
            "The Hub's buckets are not read."
        )
    key = unquote(found["key"] or "") if page else found["key"] or ""
    revision = found["revision"] and unquote(found["revision"])
    parts = [part for part in key.split("/") if part not in ("", ".")]
    if ".." in (*parts, *(revision or "").split("/")) or (revision or "").startswith("/"):
        raise UsageError(f"{without_secrets(url)!r} leads out of its repository.")
    return HubPlace(
        Repository(Name(found["kind"] or "model", found["id"]), revision), "/".join(parts)
    )


class HubPlace(Readable):
    """A file or folder in one commit, so that nothing in it can change."""

    def __init__(self, repository: Repository, key: str) -> None:
        self.repository, self.key = repository, key

    @property
    def path(self) -> str:
        name, revision = self.repository.name, self.repository.revision
        at = f"@{quote(revision, safe='')}" if revision else ""
        return f"{name}{at}/{self.key}".rstrip("/")

    def at(self, key: str) -> str:
        return f"{self.key}/{key}".strip("/")

    def child(self, key: str) -> Self:
        return type(self)(self.repository, self.at(key))

    def parent(self) -> Self:
        return type(self)(self.repository, self.key.rpartition("/")[0])

    def kind(self) -> PlaceKind | None:
        return "file" if self.version() else "folder" if self.names() else None

    def names(self) -> list[str]:
        return list(self.repository.listing(self.key))

    def version(self, key: str = "") -> Version | None:
        return self.repository.version(self.at(key))

    def walk(self) -> Iterator[tuple[str, Version | None]]:
        self.repository.list_below(self.key, recursive=True)
        return super().walk()

    def open(self, key: str = "", version: Version | None = None) -> Blob:
        return self.repository.open(self.at(key), str(self.child(key)))

    def commit(self) -> str:
        return self.repository.commit

    def needs_download(self) -> bool:
        return self._is_uncached

    @cached_property
    def _is_uncached(self) -> bool:
        if self.version():
            return self.repository.cached(self.key) is None
        return not all(self.repository.cached(self.at(key)) for key, _ in self.walk())


def could_be_repository(text: str) -> bool:
    """Whether a path to nothing has the form org/model, in a folder that does not exist either."""
    found = re.fullmatch(rf"({_WORD})/{_WORD}(@[\w.-]+)?", text, re.ASCII)
    return found is not None and not os.path.lexists(found[1])
