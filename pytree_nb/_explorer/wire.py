"""Values as the page gets them."""

from __future__ import annotations

import math
from typing import Any

from ..core._runtime.text import printable, shorten

Json = dict[str, Any]


def number(value: Any) -> Any:
    """JSON has no NaN or infinity, so they go as the text that JavaScript reads as such."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def figure(value: float) -> Any:
    """From a column, where NaN stands for no figure."""
    return None if math.isnan(value) else number(value)


def text(value: object, most: int = 4000) -> str:
    return shorten("\n".join(map(printable, str(value).split("\n"))), most)


class RefusalError(Exception):
    """A request that cannot be met, with a message for the person who made it."""


def explain(error: BaseException) -> str:
    """Our own errors are whole sentences. Python's need their class to make sense."""
    ours = type(error).__module__.startswith(("pytree_nb", "IPython"))
    parts = [str(error)] if ours else [type(error).__name__, str(error)]
    return text("\n".join([": ".join(filter(None, parts)), *getattr(error, "__notes__", ())]))
