"""The text of a path: `params/layers/0/kernel`."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._runtime.text import printable
from .keys import DictKey, bare_key

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|-?inf|nan"
_NEEDS_QUOTES = re.compile(rf"""(?:{_NUMBER}|None|True|False|)\Z|[(<]|.*[/"']""", re.DOTALL)
_PLAIN_NAMES = re.compile(r"(?:(?!(?:None|True|False|inf|nan)/)[A-Za-z_][\w.-]*+/)*+", re.ASCII)
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_SEPARATOR = re.compile(r'"(?:[^"\\]|\\.)*"|[/.]')
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _quote(text: str) -> str:
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _unescape(body: str) -> str:
    return body.encode("latin-1", "backslashreplace").decode("unicode_escape")


@functools.lru_cache(maxsize=4096)
def _string_text(key: str) -> str:
    return key if key.isprintable() and not _NEEDS_QUOTES.match(key) else _quote(key)


def key_text(key: object) -> str:
    """The text of one bare key. It depends on that key alone."""
    if type(key) is str:
        return _string_text(key)
    if isinstance(key, enum.Enum):
        return printable(f"<{type(key).__name__}.{key.name}>")
    if isinstance(key, str):
        return _string_text(str.__str__(key))
    if isinstance(key, int) and key.bit_length() > 4096:  # str() refuses very long integers
        return f"<{key:#x}>"
    if key is None or isinstance(key, int | float | np.integer | np.floating | np.bool_):
        return str(key)
    if isinstance(key, tuple | frozenset):
        parts = [_quote(x) if isinstance(x, str) else key_text(x) for x in key]
        if isinstance(key, frozenset):
            return "<{" + ", ".join(sorted(parts)) + "}>"
        return "(" + ", ".join(parts) + ("," if len(parts) == 1 else "") + ")"
    text = _ADDRESS.sub("", repr(key)).removeprefix("<").removesuffix(">")
    return f"<{printable(text)}>"


def path_key(entry: object) -> Any:
    """The bare key that stands for an entry in paths and files. A custom entry is its `str`."""
    key = bare_key(entry)
    if key is entry and not isinstance(key, str | int):
        return _ADDRESS.sub("", str(key))
    return key


def _are_plain(keys: list[Any]) -> bool:
    """Whether all keys are strings that need no quotes. One regex match tests this usual case."""
    if set(map(type, keys)) != {str}:
        return False
    joined = "/".join(keys) + "/"
    return joined.count("/") == len(keys) and _PLAIN_NAMES.fullmatch(joined) is not None


def key_texts(entries: Sequence[object]) -> list[str]:
    """The texts of one node's key entries, made distinct by their positions where they repeat."""
    texts = [e.key if type(e) is DictKey else path_key(e) for e in entries]
    if not _are_plain(texts):
        texts = [key_text(key) for key in texts]
    while len(set(texts)) < len(texts):
        seen: set[str] = set()
        repeated = {text for text in texts if text in seen or seen.add(text)}  # type: ignore[func-returns-value]
        texts = [f"{text}#{i}" if text in repeated else text for i, text in enumerate(texts)]
    return texts


def join(entries: Iterable[object]) -> str:
    """The text of a key path, with a slash between its keys."""
    return "/".join(key_text(path_key(entry)) for entry in entries)


def child_path(parent: str, text: str) -> str:
    return f"{parent}/{text}" if parent else text


def unquoted(path: str) -> str:
    """A path with its string keys as they are: `"a/b"/"0"` gives `a/b/0`."""
    return _QUOTED.sub(lambda found: _unescape(found[1]), path) if '"' in path else path


def dotted(path: str) -> str:
    """A path as a state dict names it: `layers/0/weight` gives `layers.0.weight`."""
    return unquoted(path).replace("/", ".")


def heads(path: str) -> list[str]:
    """The prefixes of a path that end before a `/` or a `.`, shortest first, and then the path."""
    return [path[: cut.start()] for cut in _SEPARATOR.finditer(path) if len(cut[0]) == 1] + [path]


def parents(path: str) -> list[str]:
    """The prefixes of a path that end before a `/`, shortest first."""
    return [path[:at] for at, character in enumerate(path) if character == "/"]


def parse_path(path: str) -> list[Any]:
    """The keys that a typed path stands for: strings, and integers for bare digits."""
    parts = re.findall(r'(?:"(?:[^"\\]|\\.)*"|[^/])+', path)
    return [int(part) if re.fullmatch(r"0|[1-9][0-9]*", part) else unquoted(part) for part in parts]
