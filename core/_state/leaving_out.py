"""The advice to leave out the leaves that stop a call, as a `where=` that takes no new ones."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from .._remedies import Message, Remedy, message_of
from .exact_selectors import excluding, texts_of
from .selector import Selector, Where

E = TypeVar("E", bound=Exception)


class _Grounds(NamedTuple):
    cause: str
    unusable: Collection[str]
    paths: Sequence[str]
    otherwise: str
    verb: str


def advised(
    error: E,
    unusable: Collection[str],
    paths: Sequence[str],
    otherwise: str = "",
    verb: str = "leave these out",
    where: Where = None,
) -> E:
    """`error`, which now says how to go on without the `unusable` ones of `paths`.

    `otherwise` is another way out, as a clause. `where` is the selector that the caller gave.
    """
    cause = vars(error).get("_grounds", [message_of(error)])[0]
    vars(error)["_grounds"] = _Grounds(cause, unusable, paths, otherwise, verb)
    texts = texts_of(where)
    selected = list(filter(Selector(texts).takes_empty, paths))
    advice = Message(otherwise[:1].upper() + otherwise[1:])
    if not set(selected).issubset(unusable):
        excludes = excluding(selected, set(unusable))
        remedy = Remedy("where", [*texts, *excludes] if excludes and texts is not None else ...)
        advice = Message.joined(", or ", [Message(f"{verb.capitalize()} with ", remedy), otherwise])
    error.args = (Message(cause, "\n" if "\n" in cause else " ", advice, ".") if advice else cause,)
    return error


def unusable_in(error: Exception) -> Collection[str]:
    grounds: _Grounds | None = vars(error).get("_grounds")
    return grounds.unusable if grounds else ()


@contextmanager
def within(where: Where) -> Iterator[None]:
    """Keep the advice of an error from in here within the caller's selection."""
    try:
        yield
    except Exception as error:
        if grounds := vars(error).get("_grounds"):
            advised(error, grounds.unusable, grounds.paths, grounds.otherwise, grounds.verb, where)
            del vars(error)["_grounds"]  # an outer call knows no better
        raise
