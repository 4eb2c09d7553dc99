"""Finding the place that a path or a URL names."""

from __future__ import annotations

import os
import re

from .._errors import UsageError
from .local import LocalPlace
from .protocol import CommitMarker, Options, Writable

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def place_of(path: str | os.PathLike[str], marker: CommitMarker, options: Options) -> Writable:
    """The local or bucket place at `path`, whose folders are committed by `marker`."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise UsageError(f"Expected a path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path.")
    if text.startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(text.removeprefix("file://").removeprefix("localhost"))
    if is_url(text):
        from .bucket import bucket_place

        return bucket_place(text, marker, options)
    if re.match(r"(s3|gs|az):/", text):
        raise UsageError(f"{text!r} is a URL that lost a slash, as in pathlib. Pass it as a str.")
    return LocalPlace(os.path.realpath(os.path.expanduser(text)), text, marker)
