"""Pieces of the Python that the page shows. They are only written here, and never run."""

from __future__ import annotations

import ast
import keyword

from ..core._tree.branch import Branch
from ..core._tree.keys import DictKey, GetAttrKey, SequenceKey, bare_key
from ..core._tree.path_text import child_path
from ..core._url_secrets import has_secrets


def is_name(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def literal(value: object) -> str:
    """`repr`, with the double quotes that formatters prefer."""
    if type(value) is list:
        return f"[{', '.join(map(literal, value))}]"
    if type(value) is dict:
        pairs = (f"{literal(key)}: {literal(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    text = repr(value)
    return f'"{text[1:-1]}"' if type(value) is str and '"' not in value else text


def location_code(location: str) -> str:
    """The Python for a path or URL. One with secrets is left to the reader, as `url`."""
    return "url" if has_secrets(location) else literal(location)


def access(node: object, path: str) -> str | None:
    """The code that reaches a leaf from its tree, as `["a"].w`. None if Python cannot spell it."""
    at = steps = ""
    while type(node) is Branch:
        if node.stateful:
            steps += ".state_dict()"
        for key, (text, child) in zip(node.keys, node.named(), strict=True):
            if f"{path}/".startswith(f"{child_path(at, text)}/") and (step := _step(key)):
                node, at, steps = child, child_path(at, text), steps + step
                break
        else:
            return None
    return steps


def _step(entry: object) -> str | None:
    key = bare_key(entry)
    if type(entry) is GetAttrKey:
        return f".{key}" if is_name(key) else None
    try:
        spelled = type(entry) in (DictKey, SequenceKey) and ast.literal_eval(repr(key)) == key
    except (ValueError, SyntaxError):
        return None
    return f"[{literal(key)}]" if spelled else None
