"""The verbs and their options, as one table that parsing, help and completion all read."""

from __future__ import annotations

import difflib
import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from .._namespace.mistake import Mistake
from ..storage._native.layouts import LAYOUTS
from .lambda_hint import missing_lambda
from .typo_hints import OPTION_SYNONYMS, VERB_SYNONYMS, slip, spilled, surplus
from .words import split


@dataclass(frozen=True, slots=True)
class Option:
    """`value` names what follows the option, and is empty for a flag."""

    value: str
    help: str
    repeats: bool = False
    choices: tuple[str, ...] = ()


OPTIONS = {
    "-o": Option("NAME", "bind the result to a variable"),
    "--where": Option("SELECTOR", "only these leaves: h.0, *bias, re:REGEX, !excluded", True),
    "--depth": Option("N", "open only this many levels"),
    "--stats": Option("", "work out statistics even if that needs a large download"),
    "--grad": Option("", "take a PyTorch model's gradients in place of its weights"),
    "--with-path": Option("", "call the function as fn(path, x)"),
    "--in-place": Option("", "load the results into the source's own modules and arrays"),
    "--overwrite": Option("", "replace the checkpoint or step if it exists"),
    "--compress": Option("", "compress the arrays"),
    "--metadata": Option("KEY=VALUE", "a note to keep with the checkpoint", True),
    "--step": Option("N", "the step's number; by default the highest plus one"),
    "--metric": Option("NAME=NUMBER", "a metric to keep with the step", True),
    "--tag": Option("NAME", "a name for the step, to use as STORE@NAME", True),
    "--background": Option("", "take a snapshot and write it while you work"),
    "--format": Option("|".join(LAYOUTS), "the format of a new store", choices=tuple(LAYOUTS)),
    "--best": Option("METRIC=min|max", "what STORE@best means"),
    "--keep-last": Option("N", "delete all steps but the last N, the tagged and the best"),
    "--keep-every": Option("N", "also keep the steps that are multiples of N"),
    "--keep-best": Option("N", "also keep the best N steps"),
    "--no-dedupe": Option("", "share no chunks with the previous step"),
    "--like": Option("TEMPLATE", "restore into this structure; models are loaded in place"),
    "--rename": Option("OLD=NEW", "rewrite a prefix of the source's paths", True),
    "--rules": Option("FILE|RULES", "move the source's leaves by a file of rules, or by pt.Rules"),
    "--inverse": Option("", "run the rules backwards"),
    "--resize": Option("", "give a leaf of another shape the block that overlaps"),
    "--compute": Option("DTYPE", "work in this dtype, and return to each leaf's own"),
    "--config-from": Option("SOURCE", "the model whose config and tokenizer files to carry over"),
    "--dtype": Option("DTYPE", "the dtype of the floats that are written"),
    "--max-shard-size": Option("SIZE", "the largest file, such as 2GB; by default 5GB"),
    "--no-strict": Option("", "go on though leaves do not match the template or the model"),
    "--cast": Option("", "convert to the template's dtypes"),
    "--to": Option("numpy|jax|torch", "the arrays' library", choices=("numpy", "jax", "torch")),
    "--process": Option("N", "the values of this process, in a save by several"),
    "--no-actions": Option("", "only look: no Map, Save, Restore or Compare"),
    "--no-verify": Option("", "skip the checksums"),
    "--dry-run": Option("", "say what would be loaded, and load nothing"),
    "--atol": Option("X", "ignore differences up to X"),
    "--rtol": Option("X", "ignore differences up to X times the value"),
    "--force": Option("", "undo even if that loses later changes"),
    "--forget": Option("", "undo nothing, and free the memory that the steps of undo hold"),
}
RETENTION = ("--format", "--best", "--keep-last", "--keep-every", "--keep-best", "--no-dedupe")
STORE_ONLY = ("--step", "--metric", "--tag", "--background", *RETENTION)
RENAMING = ("--rename", "--rules", "--inverse")
MATCHING = ("--where", *RENAMING, "--no-strict", "--cast", "--resize", "--to", "--no-verify")


@dataclass(frozen=True, slots=True)
class Verb:
    """In `words`, brackets mark a word as optional and dots as repeatable."""

    words: str
    help: str
    example: str
    options: tuple[str, ...] = ()

    def takes(self, count: int) -> bool:
        slots = self.words.split()
        fewest = sum(not slot.startswith("[") for slot in slots)
        return count >= fewest and (count <= len(slots) or "..." in self.words)


VERBS = {
    "show": Verb(
        "SOURCE",
        "shapes, dtypes, sizes and exact statistics",
        "state --where *kernel",
        ("--where", "--depth", "--stats", "--grad", "--rules", "--inverse", "-o"),
    ),
    "browse": Verb(
        "SOURCE [OTHER]", "the interactive browser", "runs/exp", ("--grad", "--no-actions", "-o")
    ),
    "map": Verb(
        "FUNCTION SOURCE...",
        "apply a function to each array",
        '(lambda x: x.astype("float16")) params --where *kernel -o half',
        ("--where", "--with-path", "--in-place", "--compute", "-o"),
    ),
    "remap": Verb(
        "SOURCE",
        "the source in another layout, lazily",
        "model --rules port.rules -o ported",
        (*RENAMING, "-o"),
    ),
    "select": Verb(
        "SOURCE [SELECTOR...]",
        "the chosen leaves, as a dict by path",
        "params *bias -o biases",
        ("--where", "--grad", "-o"),
    ),
    "save": Verb(
        "SOURCE... DESTINATION",
        "write a file (.h5, .zarr) or a step of a store",
        "state runs/exp --step 1200 --metric loss=0.31",
        ("--where", *RENAMING, "--overwrite", "--compress", "--metadata", *STORE_ONLY, "-o"),
    ),
    "export": Verb(
        "SOURCE FOLDER",
        "write a folder that from_pretrained loads",
        "model published --config-from hf://openai-community/gpt2",
        (
            *("--where", *RENAMING, "--config-from", "--dtype", "--max-shard-size"),
            *("--overwrite", "--no-strict"),
        ),
    ),
    "restore": Verb(
        "SOURCE",
        "read a checkpoint",
        "runs/exp@best --like state -o state",
        ("--like", *MATCHING, "--process", "--dry-run", "-o"),
    ),
    "diff": Verb(
        "SOURCE OTHER",
        "what differs, largest change first",
        "runs/exp@1100 state",
        ("--where", "--grad", *RENAMING, "--atol", "--rtol", "-o"),
    ),
    "log": Verb(
        "RUN...", "the steps, metrics and tags of stores or trainers' folders", "runs/exp", ("-o",)
    ),
    "history": Verb(
        "RUN...",
        "each array's statistics at each step",
        "runs/exp --where grads/*bias",
        ("--where", "-o"),
    ),
    "check": Verb(
        "SOURCE", "NaN, Inf, dead weights and other trouble", "state", ("--where", "--grad", "-o")
    ),
    "verify": Verb("SOURCE", "test every checksum of a checkpoint or a run", "model.h5"),
    "ls": Verb("", "the trees in the namespace", "", ("-o",)),
    "undo": Verb("", "take back the last -o or load in place", "", ("--force", "--forget")),
    "watch": Verb(
        "[NAME...] [STORE]",
        "save variables after each cell that changes them; earlier steps stay",
        "state runs/auto --keep-last 20",
        ("--metric", "--background", *RETENTION),
    ),
    "unwatch": Verb("[NAME...]", "stop watching these, or all", "state"),
    "help": Verb("[VERB]", "this list, or one verb's options", "restore"),
}
CELL_VERBS = {
    "map": Verb("SOURCE...", "", "params -o scaled", ("--where", "--in-place", "--compute", "-o")),
    "remap": Verb("SOURCE", "", "model -o ported", ("--inverse", "-o")),
}
_LATER_VERBS = ("remap", "export", "history")
"""A line that shows a variable or a file of such a name is older than the verb, and still works."""


@dataclass(frozen=True, slots=True)
class Command:
    """A parsed line. Words and values are as typed; nothing has been evaluated.

    Attributes:
        implied: Whether the line named no verb.
        body: The rest of the cell, for `%%pytree`.
    """

    verb: str
    words: list[str]
    options: dict[str, list[str]] = field(default_factory=dict)
    implied: bool = False
    body: str | None = None

    def __contains__(self, option: str) -> bool:
        return option in self.options

    def one(self, option: str) -> str | None:
        return self.options[option][0] if option in self.options else None

    def all(self, option: str) -> list[str]:
        return self.options.get(option, [])


def nearest(word: str, known: Iterable[str]) -> str:
    """A question, after a space, that offers what `word` may have meant."""
    near = difflib.get_close_matches(word[:100], list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def is_option(word: str) -> bool:
    return word.startswith("--") or (len(word) > 1 and word[0] == "-" and word[1].isalpha())


def parse(line: str, body: str | None = None, variables: Mapping[str, object] = {}) -> Command:
    """`variables` only serves to explain a line that cannot work."""
    words = split(line)
    if body is not None and not (words and words[0] in CELL_VERBS):
        raise Mistake(
            "Only map and remap have a cell form, as %%pytree map SOURCE. Use one % here."
        )
    implied = bool(words) and (words[0] not in VERBS or _is_shown(words, variables))
    name = "show" if implied else words.pop(0) if words else "help"
    if "--help" in words or "-h" in words:
        return Command("help", [] if implied else [name])
    verb = VERBS[name] if body is None else CELL_VERBS[name]
    command = Command(name, [], {}, implied, body)
    rest = iter(words)
    flag = value = ""
    for word in rest:
        if not is_option(word):
            spills = flag in ("--metric", "--metadata") and len(command.words) > 1
            if spills and (problem := spilled(flag, value, word)):
                raise Mistake(problem)
            command.words.append(word)
            flag = ""
            continue
        flag, equals, value = word.partition("=")
        if flag not in verb.options:
            raise Mistake(_misspelt_verb(command, variables) or _unknown_option(flag, name, verb))
        option = OPTIONS[flag]
        if equals and not option.value:
            raise Mistake(f"{flag} takes no value.")
        if option.value and not equals:
            value = next(rest, "")
        if option.value and (not value or (not equals and is_option(value))):
            raise Mistake(f"{flag} needs a value: {flag} {option.value}")
        if flag in command and not option.repeats:
            raise Mistake(f"{flag} is given twice.")
        command.options.setdefault(flag, []).append(value)
    if name == "map" and any(word.rstrip(":") == "lambda" for word in command.words):
        raise Mistake("Put the function in parentheses: %pytree map (lambda x: x * 2) params")
    if name == "map" and body is None:
        typed = [f"{k} {x}".rstrip() for k, values in command.options.items() for x in values]
        if problem := missing_lambda(command.words, typed, variables):
            raise Mistake(problem)
    for word in command.words[: 1 if name == "select" else None]:
        if problem := slip(word, verb.options):
            raise Mistake(_misspelt_verb(command, variables) or problem)
    if not verb.takes(len(command.words)):
        raise Mistake(_misspelt_verb(command, variables) or _wrong_count(command, verb))
    return command


def _is_shown(words: list[str], variables: Container[str]) -> bool:
    alone = len(words) == 1 or (words[1].partition("=")[0] in ("--where", "--depth", "-o"))
    return (
        words[0] in _LATER_VERBS and alone and (words[0] in variables or os.path.exists(words[0]))
    )


def _misspelt_verb(command: Command, variables: Container[str]) -> str:
    if not command.implied or len(command.words) < 2:
        return ""
    first = command.words[0]
    if not first.isidentifier() or first in variables:
        return ""
    hint = nearest(VERB_SYNONYMS.get(first.lower(), first.lower()), VERBS)
    if first in ("rewind", "tag", "delete", "average"):
        hint = f' It is a method of a store: pt.Store("runs/exp").{first}(...)'
    return f"{first} is no verb.{hint or ' For the verbs, see %pytree help.'}"


def _unknown_option(flag: str, name: str, verb: Verb) -> str:
    if flag in ("--step", "--tag") and name not in ("save", "watch"):
        return f"{name} has no option {flag}. Name a step after its store, as in runs/exp@1200"
    known = f" Its options are {', '.join(verb.options)}." if verb.options else ""
    meant = OPTION_SYNONYMS[flag] if OPTION_SYNONYMS.get(flag) in verb.options else flag
    return f"{name} has no option {flag}.{nearest(meant, verb.options) or known}"


def _wrong_count(command: Command, verb: Verb) -> str:
    start = f"{'%' if command.body is None else '%%'}pytree {command.verb}"
    count = len(command.words)
    got = f"{count} {'word' if count == 1 else 'words'}"
    message = f"Expected {f'{start} {verb.words}'.strip()}, but got {got}."
    if count > len(verb.words.split()) > 0:
        if reason := surplus(command.verb, command.words, command.options):
            return f"{message} {reason}"
        message += " Put an expression with spaces in (parentheses), and such a path in quotes."
    if command.implied:
        return f"{message} For the verbs, see %pytree help."
    return f"{message} For example: {start} {verb.example}".rstrip()
