"""The command's entry point: its output, its errors and its exit code."""

from __future__ import annotations

import argparse
import io
import json
import math
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import datetime

from .._display.messages import left_on_disk
from .._display.progress_bars import progress_bars
from .._verbs.arguments import arguments
from ..core._runtime.text import printable
from ..core._url_secrets import redacted
from ..storage._errors import CheckpointError
from ..storage._save.receipt import Receipt
from .outcomes import Job, in_flags, run_verb
from .parser import OUTPUT, ShellWords, commands, flags_of, parser, words_of

_FOUND, _FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def _as_json(value: object) -> object:
    """`value` as strict JSON, which has no NaN, infinity or time."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value.isoformat() if isinstance(value, datetime) else value


def _print_to_stderr(level: str, message: BaseException | str) -> None:
    lines = "\n".join(map(printable, in_flags(message).split("\n")))
    print(f"pytree-nb: {level}: {lines}", file=sys.stderr)


def _run(parsed: argparse.Namespace, receipt: Receipt) -> int:
    verb = commands()[parsed.verb]
    words = words_of(verb, parsed)
    typed = {flag: given for flag in flags_of(verb) if (given := getattr(parsed, flag))}
    first = next((x for each in words.values() for x in each), "")
    found = arguments(verb, words, typed, ShellWords())
    job = Job(verb, found, typed, first, getattr(parsed, OUTPUT, None), parsed.json, receipt)
    printout = run_verb(parsed.verb, job)
    text = json.dumps(_as_json(printout.records()), indent=2) if parsed.json else printout.text()
    print(text, flush=True)
    return _FOUND if printout.found else 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit code."""
    parsed, receipt = parser().parse_args(argv), Receipt()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        bars = progress_bars(sys.stderr) if sys.stderr.isatty() else nullcontext()
        with warnings.catch_warnings(), bars:
            warnings.showwarning = lambda message, *_, **__: _print_to_stderr("warning", message)
            return _run(parsed, receipt)
    except KeyboardInterrupt:
        if receipt.destination and parsed.verb != "report":
            _print_to_stderr("interrupted", left_on_disk(receipt))
        return _INTERRUPTED
    except BrokenPipeError:
        # As after `| head`. Python would otherwise fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (CheckpointError, OSError, ValueError, ImportError) as error:
        _print_to_stderr("error", error)
    except Exception:  # left to Python it would exit with 1, which says that trees differ
        print(redacted(traceback.format_exc()), end="", file=sys.stderr)
    return _FAILED
