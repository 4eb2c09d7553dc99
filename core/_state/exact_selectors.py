"""Short selectors that take exactly the given leaves, and the advice that offers them."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Sequence
from types import EllipsisType

from .._remedies import Message, Remedy
from .._tree.path_text import heads, unquoted
from .selector import Selector, SelectorError, Where

MOST_PARTS = 20


def _literal(path: str) -> str:
    """A selector for exactly one path. It avoids backslashes, which a shell would consume."""
    classes = re.sub(r"[.*+?$|(){}]", r"[\g<0>]", re.sub(r"[][\\^]", r"\\\g<0>", path))
    return f"re:^{classes}$"


def _is_plain(text: str) -> bool:
    return "*" not in text and not text.startswith(("!", "re:")) and text[-1:] not in "./"


def _cover(paths: Sequence[str], chosen: Container[str]) -> list[str]:
    """The shortest prefixes that together match the `chosen` paths and no others."""
    others = {head for path in paths if path not in chosen for head in heads(path)}
    found = (
        next((x for x in heads(path) if x not in others and _is_plain(x)), None) or _literal(path)
        for path in paths
        if path in chosen
    )
    return list(dict.fromkeys(found))


def takes_exactly(where: Sequence[str], paths: Sequence[str], wanted: Container[str]) -> bool:
    try:
        selector = Selector(where)
        selector.require_matches(paths)
    except SelectorError:
        return False
    return all(selector.takes_empty(path) == (path in wanted) for path in paths)


def including(paths: Sequence[str], wanted: Container[str]) -> list[str]:
    """A short list of selectors that take exactly the `wanted` paths. Empty if there is none."""
    covers = [_cover(paths, wanted)]
    if any('"' in path for path in paths):  # a selector can name the start of a key like "a/b"
        plain = {unquoted(path) for path in paths if path in wanted}
        covers.append(_cover([*map(unquoted, paths)], plain))
    short = (where for where in sorted(covers, key=len) if len(where) <= MOST_PARTS)
    return next((where for where in short if takes_exactly(where, paths, wanted)), [])


def excluding(paths: Sequence[str], unwanted: Container[str]) -> list[str]:
    """A short list of excludes for exactly the `unwanted` paths.

    It is empty if there is no such list, or if no path would be left.
    """
    kept = {path for path in paths if path not in unwanted}
    where = [f"!{text}" for text in _cover(paths, unwanted)] if kept else []
    return where if len(where) <= MOST_PARTS and takes_exactly(where, paths, kept) else []


def texts_of(where: object) -> list[str] | None:
    """A selector's parts, or None if one of them is not text and so cannot be shown."""
    parts = [] if where is None else [where] if isinstance(where, str) else where
    if isinstance(parts, list | tuple | set) and all(isinstance(part, str) for part in parts):
        return list(parts)
    return None


def narrowed(where: object, selected: Sequence[str], unwanted: Collection[str]) -> list[str]:
    """`where` plus excludes for the `unwanted` of its `selected` paths. Empty if that fails."""
    texts, excludes = texts_of(where), excluding(selected, set(unwanted))
    return [*texts, *excludes] if excludes and texts is not None else []


def with_advice(
    cause: str,
    unusable: Collection[str],
    paths: Sequence[str],
    where: Where | EllipsisType,
    *,
    verb: str = "leave these out",
    otherwise: str = "",
) -> Message:
    """An error message: the cause, and a `where=` that leaves out the `unusable` paths.

    Args:
        where: The selector that the user gave, or `...` if the caller does not know it.
        otherwise: Another remedy, as a clause.
    """
    selected = list(filter(Selector(texts_of(where)).takes_empty, paths))
    if set(selected).issubset(unusable):
        advice = Message(otherwise[:1].upper() + otherwise[1:])
    else:
        if whole := narrowed(where, selected, unusable):
            remedy = Message("with ", Remedy("where", whole))
        elif excludes := excluding(selected, set(unusable)):
            remedy = Message(f"by adding {', '.join(map(repr, excludes))} to ", Remedy("where"))
        else:
            remedy = Message("with a ", Remedy("where"), " of your own")
        advice = Message.joined(", or ", [Message(verb.capitalize(), " ", remedy), otherwise])
    return Message(cause, "\n" if "\n" in cause else " ", advice, ".") if advice else Message(cause)
