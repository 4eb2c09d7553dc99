"""Finding the place that a path or a URL names."""

from __future__ import annotations

import os
import re

from ...core._url_secrets import has_secrets, url_start, without_secrets
from .._errors import UsageError
from .local import LocalPlace
from .protocol import CommitMarker, Options, Readable, Writable

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_OWN_SCHEME = r"(?i:s3|gs|az|hf|https?):[/\\]"


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def is_http(text: str) -> bool:
    return re.match(r"(?i)https?://", text) is not None


def is_on_web(path: object) -> bool:
    """Whether it names something on a web server or on the Hub, where we only read."""
    return isinstance(path, str) and re.match(r"(?i)(https?|hf)://", path) is not None


def readable_place(
    path: str | os.PathLike[str], marker: CommitMarker, options: Options
) -> Readable:
    """As `place_of`, and also on a web server or on the Hub. It sends no request."""
    if not is_on_web(path):
        return place_of(path, marker, options)
    from .hub import hub_place, is_on_hub
    from .web import web_place

    return hub_place(url) if is_on_hub(url := os.fspath(path)) else web_place(url, options)


def place_of(path: str | os.PathLike[str], marker: CommitMarker, options: Options) -> Writable:
    """The local or bucket place at `path`, whose folders are committed by `marker`."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise UsageError(f"Expected a path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{without_secrets(text)!r} is not a path.")
    if text.startswith("file://"):
        if has_secrets(text):
            raise UsageError("A file:// URL has a path and no more: no user, and no query.")
        from urllib.request import url2pathname

        text = url2pathname(text.removeprefix("file://").removeprefix("localhost"))
    if is_on_web(text):
        raise UsageError(
            f"{without_secrets(text)!r} can only be read, with pt.open or pt.open_run. "
            "Save to a disk or a bucket."
        )
    if is_url(text):
        from .bucket import bucket_place

        return bucket_place(text, marker, options)
    refuse_mistyped_url(text)
    return LocalPlace(os.path.realpath(os.path.expanduser(text)), text, marker)


def _is_mistyped_url(text: str) -> bool:
    """Whether text that is no URL was meant as one. It is a path if such a folder exists."""
    if is_url(text) or (start := url_start(text)) is None:
        return False
    if re.match(rf"""[\s'"]*{_OWN_SCHEME}""", text):  # other tools make such folders by mistake
        return True
    folder = text[:start]
    if not folder.endswith(":/"):  # with no scheme, the host is the first name
        folder += text[start:].partition("/")[0]
    return not os.path.lexists(os.path.expanduser(folder))


def refuse_mistyped_url(text: str) -> None:
    """Refuse a mistyped URL. As a path, it would put its secrets in messages or folder names."""
    if not _is_mistyped_url(text):
        return
    shown = repr(without_secrets(text))
    if re.match(rf"{_OWN_SCHEME}(?!/)", text):
        raise UsageError(f"{shown} is a URL that lost a slash, as in pathlib. Pass it as a str.")
    raise UsageError(
        f"{shown} looks like a mistyped URL. A URL is a str that starts with https://, hf://, "
        "s3://, gs:// or az://, with no space or quote before that. If it is a local path, "
        "make its folder first, and start it with ./"
    )
