"""The command's arguments, made from the table of verbs, and what their words mean."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .._verbs.arguments import N
from .._verbs.options import OPTIONS
from .._verbs.verb import Verb, verbs
from ..core._rules.rules import Rules
from ..core._url_secrets import redacted
from ..storage._errors import UsageError

OUTPUT = "output"
"""The argument for `-o`: the destination of a verb whose last word could be another source."""

EXPORTING = ("--config-from", "--dtype", "--max-shard-size", "--no-strict")
"""The options with which a verb that gives a tree writes it to a model's folder."""

_PICTURE = "PICTURE"
_EPILOG = """\
A SOURCE is a checkpoint's path or URL, a model on the Hub as hf://org/model, or
a step of a run: runs/exp@1200, runs/exp@best, runs/exp@some-tag. A run is a store,
a trainer's output folder or a quoted pattern. A bare run means its latest step,
except to the verbs for whole runs, such as log, check, verify, browse and copy.

exit codes:
  0  done, and nothing found
  1  diff found a difference, check a finding, plan a mismatch, or verify damage
  2  the command could not be carried out"""


def commands() -> dict[str, Verb]:
    found = {name: verb for name, verb in verbs().items() if not verb.no_command}
    found["browse"] = replace(found["browse"], more=("--port", "--no-open"))
    found["about"] = Verb({}, "the version, and which parts are compiled", "")
    for name, verb in found.items():
        if verb.gives == "tree":
            found[name] = replace(verb, more=(*verb.more, "--overwrite", *EXPORTING))
        elif "dry_run" in verb.parameters:
            found[name] = replace(verb, more=(*verb.more, "--yes"))
    return found


def flags_of(verb: Verb) -> list[str]:
    return [flag for flag in verb.options if not OPTIONS[flag].needs_notebook]


def output_of(verb: Verb) -> str | None:
    """What help calls the verb's `-o`, if it has one."""
    if verb.gives == "tree":
        return "DESTINATION"
    if "--plot" in verb.options:
        return _PICTURE
    return "FILE" if "FILE" in verb.words.values() else None


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(epilog=_EPILOG, formatter_class=formatter, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        """Fail without repeating a stray value, which may be a key or a URL with secrets."""
        start, stray, words = message.partition("unrecognized arguments: ")
        if stray:
            flags = re.findall(r"(?<!\S)--?[a-zA-Z][\w-]*", words)
            message = f"{start}{stray}{' '.join(flags) or 'there are too many words'}"
        super().error(re.sub(r"(?<=\w)=[^\s']+", "=...", redacted(message)))


def parser() -> argparse.ArgumentParser:
    """The command's parser. It leaves every word as text, under its parameter or its flag."""
    top = _Parser(prog="pytree-nb", description="See, compare, check and convert checkpoints.")
    top.add_argument("--version", action="version", version=__version__)
    subparsers = top.add_subparsers(title="verbs", metavar="VERB", required=True)
    for name, verb in commands().items():
        aliases = ["convert"] if name == "save" else []
        sub = subparsers.add_parser(
            name, aliases=aliases, help=verb.help, description=verb.description
        )
        sub.set_defaults(verb=name)
        for parameter, slot in verb.words.items():
            if slot != "FILE":
                count: Any = "+" if "..." in slot else "?" if slot.startswith("[") else 1
                sub.add_argument(parameter, nargs=count, metavar=slot.strip("[.]"))
        if output := output_of(verb):
            what = (
                "the file for --plot, such as loss.png" if output == _PICTURE else "what to write"
            )
            sub.add_argument(
                "-o", "--output", required=output != _PICTURE, metavar=output, help=what
            )
        sub.add_argument("--json", action="store_true", help="print JSON instead of text")
        for flag in flags_of(verb):
            option = OPTIONS[flag]
            how: dict[str, Any] = {"action": "append", "metavar": option.value}
            if not option.value:
                how = {"action": "append_const", "const": ""}
            sub.add_argument(flag, dest=flag, help=option.description, **how)
    return top


def words_of(verb: Verb, parsed: argparse.Namespace) -> dict[str, list[str]]:
    given = {x: getattr(parsed, OUTPUT if slot == "FILE" else x) for x, slot in verb.words.items()}
    return {name: [x] if isinstance(x, str) else x or [] for name, x in given.items()}


class ShellWords:
    """The `WordReader` for a shell's words, which the shell has already filled in and unquoted."""

    def text(self, word: str) -> str:
        return word

    value = source = text

    def number(self, word: str, what: str, kind: type[N]) -> N:
        try:
            return kind(word)
        except ValueError:
            expected = "a whole number" if kind is int else "a number"
            raise UsageError(f"{what} takes {expected}; got {word}.") from None

    def selectors(self, word: str) -> list[Any]:
        return [word]

    def rules(self, word: str) -> Rules:
        return Rules(Path(word))

    def pair(self, word: str) -> tuple[str, str] | None:
        key, equals, value = word.partition("=")
        return (key, value) if equals else None
