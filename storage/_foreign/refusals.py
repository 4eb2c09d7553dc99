"""Saying why another tool's file is not read."""

from __future__ import annotations

import errno
import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ...core._libraries.blame import library_fault
from ...core._runtime.text import printable, shorten
from .._errors import (
    CheckpointError,
    CorruptCheckpointError,
    Damage,
    Refusal,
    damaged,
    explained,
    unsupported,
)

UNPACK = "Unpack it first."
_AGAIN = "Download it again."
_UNSUPPORTED = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run git lfs pull.",
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)": (
        f"an HTML or XML page, such as a failed download leaves. {_AGAIN}"
    ),
    rb"\x80[\x02-\x05]": (
        "a pickle, which could run code. If you trust it, pass what pickle.load gives."
    ),
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": f"a compressed file. {UNPACK}",
    rb"(?s).{257}ustar": f"a tar archive. {UNPACK}",
    rb"\x89PNG|\xff\xd8\xff": "an image.",
    rb"(?s)....TFL3": (
        "a TensorFlow Lite model. Read its arrays with get_tensor_details and get_tensor of "
        "LiteRT's Interpreter, formerly tf.lite.Interpreter, and pass them as a dict."
    ),
    rb"\x00+\Z": f"a file that starts with zeros, as an unfinished download does. {_AGAIN}",
}


def describe_unsupported(head: bytes) -> str | None:
    """Describe a file whose signature is of a known format that we do not read. Else None."""
    return next((text for mark, text in _UNSUPPORTED.items() if re.match(mark, head)), None)


def describe_unknown(head: bytes) -> str:
    """Describe a file with no known signature."""
    start = head[:80].decode(errors="replace")
    if "\ufffd" not in start[:-1] and "".join(start.split()).isprintable():
        return f"text, starting with {start!r}."
    return f"in an unknown format, starting with the bytes {head[:8].hex(' ')}."


@contextmanager
def blaming(shown: str, leaf: str | None = None) -> Iterator[None]:
    """Turn whatever a parser raises into our errors. Other libraries raise every type there is."""
    with explained("read", shown):
        try:
            yield
        except (CheckpointError, Warning):
            raise
        except Refusal as refusal:
            raise CheckpointError(f"{shown} {printable(str(refusal))}") from refusal.__cause__
        except Exception as error:
            if fault := library_fault(error):
                raise unsupported(shown, fault) from error
            from_disk = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
            if from_disk or (isinstance(error, MemoryError) and leaf is not None):
                raise
            reason = shorten(str(error).partition("\n")[0], 300).rstrip(".")
            if not isinstance(error, Damage):
                reason = f"{type(error).__name__}: {reason}"
            if leaf is not None:
                raise damaged(shown, {leaf: reason}) from error
            raise CorruptCheckpointError(f"{shown} is damaged: {printable(reason)}.") from error


def need(module: str, extra: str, what: str) -> ModuleType:
    """An optional library. If it is missing, the refusal names the `extra` that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # it is installed, and lacks something itself
        raise Refusal(
            f"is {what}. Reading it needs {module}: pip install 'pytree-nb[{extra}]'"
        ) from None
