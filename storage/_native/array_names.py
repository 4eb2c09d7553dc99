"""The names under which arrays are stored, which are valid on any file system."""

from __future__ import annotations

import functools
import re
import unicodedata

import xxhash

from ...core._tree.branch import Branch
from ...core._tree.path_text import child_path, key_text, path_key

MANIFEST = "_pytree_manifest"
_LONG = "_pytree_long"
_MAX_PART, _MAX_NAME = 200, 640  # bytes

_UNSAFE = re.compile(
    r"""[\x00-\x1f\x7f-\x9f/\\:*?"<>|%\ud800-\udfff]  # anywhere
    | ^\. | ^_(?=_|pytree_) | [. ]\Z                   # hidden, reserved by Zarr or us, or dropped
    | ^z(?=arr\.json\Z)
    | ^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|\Z)).   # the devices of Windows
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PART = r"(?![./])[^\x00-\x1f/\\:\ud800-\udfff]{1,255}"
VALID = re.compile(rf"{_PART}(?:/{_PART}){{0,255}}")
"""The names that a reader accepts: none of them can lead out of a folder."""


def _escape(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogatepass"))


@functools.lru_cache(maxsize=4096)
def escaped(text: str) -> str:
    name = _UNSAFE.sub(_escape, text) or "%"
    data = name.encode()
    if len(data) > _MAX_PART:
        start = data[: _MAX_PART - 24].decode(errors="ignore")
        return f"{start}~{xxhash.xxh3_64_hexdigest(data)}"
    return name


def _folded(name: str) -> str:
    return name.lower() if name.isascii() else unicodedata.normalize("NFKD", name).casefold()


def stored_names(root: object) -> list[str]:
    """A name for each leaf, in order. They stay distinct where case or accents are folded."""
    names: list[str] = []

    def visit(branch: Branch, prefix: str) -> None:
        taken: set[str] = set()
        for i, (entry, child) in enumerate(zip(branch.keys, branch.children, strict=True)):
            key = path_key(entry)
            part = escaped(key if type(key) is str else key_text(key))
            while _folded(part) in taken:
                part += f"~{i}"
            taken.add(_folded(part))
            name = child_path(prefix, part)
            if type(child) is Branch:
                visit(child, name)
            else:
                fits = len(name.encode()) <= _MAX_NAME
                names.append(name if fits else f"{_LONG}/{len(names)}")

    if type(root) is not Branch:
        return ["value"]
    visit(root, "")
    return names
