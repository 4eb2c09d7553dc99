"""Numbers, text and errors as the page gets them."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..core._remedies import Mention, message_of
from ..core._runtime.text import printable, shorten
from ..core._url_secrets import redacted
from .messages import Real


def number(value: float) -> Real:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def figure(value: float) -> Real | None:
    """A number from a column, where NaN stands for no figure."""
    return None if math.isnan(value) else number(value)


def text(value: object, most: int = 4000) -> str:
    return shorten("\n".join(map(printable, str(value).split("\n"))), most)


class RefusalError(Exception):
    """A request that cannot be met, with a message for the person who made it."""


def in_python(mention: Mention) -> str:
    """The words for an option that the page has no control for."""
    return f"{mention} (in a line of Python)"


def explain(error: BaseException, spell: Callable[[Mention], str] = in_python) -> str:
    """The text for an error, in which `spell` writes the options that it names."""
    said = message_of(error).spelled(spell)
    # Our own errors are whole sentences. Python's need their class to make sense.
    ours = type(error).__module__.startswith(("pytree_nb", "IPython"))
    parts = [said] if ours else [type(error).__name__, said]
    notes = map(redacted, getattr(error, "__notes__", ()))
    return text("\n".join([": ".join(filter(None, parts)), *notes]))
