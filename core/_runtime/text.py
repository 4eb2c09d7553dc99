"""How names, numbers and values are written in messages and tables."""

from __future__ import annotations

import difflib
import itertools
import math
import re
import reprlib
from collections.abc import Iterable, Sequence

MOST_CHARACTERS = 160
_MOST_CANDIDATES = 5_000  # a hint is not worth a long wait
_NUMBERS = re.compile(r"([0-9]+)")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it is safe in a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted_path(path: str) -> str:
    """A path as it stands in a sentence: in quotes, or "the root"."""
    return f"'{path}'" if path else "the root"


def listing(items: Sequence[str], limit: int = 10) -> str:
    """Paths joined by commas. Those beyond the first `limit` are only counted."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(item or "(root)" for item in items[:limit]) + more


def nearest(word: str, known: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    """The name in `known` that `word` is most likely a misspelling of, if any is close."""
    names = {name[:200].lower(): name for name in itertools.islice(known, _MOST_CANDIDATES)}
    found = difflib.get_close_matches(word[:200].lower(), names, n=1, cutoff=cutoff)
    return names[found[0]] if found else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A question to append to an error, such as " Did you mean kernel?", or no text."""
    name = nearest(word, known)
    return "" if name is None else f" Did you mean {printable(name)}?"


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxother, self.maxstring = 3, 120, 80

    def repr_instance(self, x: object, level: int) -> str:
        if hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type):
            return f"<array {x.dtype} of shape {x.shape}>"
        return super().repr_instance(x, level)


def brief(value: object) -> str:
    """A short `repr` of a value, however large it is. An array shows its dtype and shape."""
    return printable(_Brief().repr(value))


def format_number(value: float | None) -> str:
    """A float to four significant digits, an integer in full, or no text for None."""
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value) if value.bit_length() <= 128 else f"{value.bit_length()}-bit integer"
    return "NaN" if math.isnan(value) else f"{value:.4g}".replace("inf", "Inf")


def format_count(count: int | None) -> str:
    """An exact count, such as `124,439,808`."""
    return "" if count is None else f"{count:,}"


def format_bytes(nbytes: int | None) -> str:
    """A size such as `12 B` or `522.7 MiB`."""
    if nbytes is None:
        return ""
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = sum(nbytes >= 1023.95 * 1024**n for n in range(len(units) - 1))
    return f"{nbytes / 1024**power:.1f} {units[power]}" if power else f"{nbytes} B"


def format_shape(shape: Sequence[int] | None) -> str:
    return "" if shape is None else str(list(shape))


def format_path(path: str) -> str:
    return path or "(root)"


def plural(count: int, one: str, many: str | None = None) -> str:
    """A count with its noun, such as `1 leaf` or `1,200 leaves`."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def shorten(text: str, most: int = MOST_CHARACTERS) -> str:
    """`text` without its middle if it is long, since paths differ at both ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def natural_key(name: str) -> tuple[tuple[str, ...], str]:
    """A key that sorts `h.2` before `h.10`."""
    parts = _NUMBERS.split(name)
    parts[1::2] = [number.zfill(20) for number in parts[1::2]]
    return tuple(parts), name


def naturally_sorted(names: Sequence[str]) -> list[str]:
    """The names in the order of `natural_key`. One split of them all is several times as fast."""
    parts = _NUMBERS.split("\0".join(names))
    bare = {text: text.lstrip("0") for text in {*parts[1::2]}}
    # A number sorts before any text, and a shorter one before a longer one.
    keyed = {text: f"\1{min(len(x), 99):02}{x}\1" for text, x in bare.items()}
    parts[1::2] = map(keyed.__getitem__, parts[1::2])
    if len(keys := "".join(parts).split("\0")) != len(names):  # a name has the separator
        return sorted(names, key=natural_key)
    return [name for _, name in sorted(zip(keys, names, strict=True))]
