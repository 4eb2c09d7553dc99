"""The table of options, and how messages spell them as flags.

A verb has the options whose parameters its function takes.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Callable, Container, Mapping
from dataclasses import KW_ONLY, dataclass

from ..core._remedies import Mention, Message
from ..storage._native.layouts import LAYOUTS


class Kind(enum.Enum):
    """What an option's words become. The kinds that end in S may be given more than once."""

    ON = "True"
    OFF = "False"
    WHOLE_NUMBER = "an int"
    NUMBER = "a float"
    INT_OR_FLOAT = "an int or a float, as it was typed"
    TEXT = "a str"
    SOURCE = "a tree, or a path"
    PAIR = "a tuple of two texts, from A=B"
    RULE_FILE = "pt.Rules"
    NUMBERS = "a list of floats"
    TEXTS = "a list of texts"
    SELECTORS = "a list of selectors"
    NAMED_TEXTS = "a dict of texts, from KEY=VALUE"
    NAMED_NUMBERS = "a dict of floats"
    NAMED_VALUES = "a dict of texts, or of the values of expressions"
    JSON_VALUES = "a dict, in which a value is JSON if it can be, and else text"
    SETTINGS = "a dict, in which a value may also be true, false or a JSON object"


@dataclass(frozen=True, slots=True)
class Option:
    """One flag.

    Attributes:
        parameter: The keyword argument that it sets. None if a front end acts on it.
        value: What help calls the word after it. Choices are joined by `|`.
        needs_notebook: Whether it makes sense only with live objects, and so not in the command.
        button: Its label on the browser's retry buttons.
        method: The method of the verb's result that it calls, to show what that gives.
    """

    parameter: str | None
    kind: Kind
    value: str
    help: str
    _: KW_ONLY
    needs_notebook: bool = False
    button: str = ""
    method: str = ""

    @property
    def repeats(self) -> bool:
        return self.kind.name.endswith("S")

    @property
    def description(self) -> str:
        return f"{self.help} (may repeat)" if self.repeats else self.help

    @property
    def choices(self) -> list[str]:
        return self.value.split("|") if self.kind is Kind.TEXT and "|" in self.value else []


OPTIONS = {
    # Choosing and moving leaves
    "--where": Option(
        "where",
        Kind.SELECTORS,
        "SELECTOR",
        "only these leaves: h.0, *bias, re:REGEX, !excluded",
        button="leaves",
    ),
    "--rename": Option(
        "rename", Kind.NAMED_TEXTS, "OLD=NEW", "rewrite a prefix of the paths", button="rename"
    ),
    "--rules": Option("rename", Kind.RULE_FILE, "FILE", "move the leaves by rules"),
    "--inverse": Option(None, Kind.ON, "", "run the rules backwards"),
    "--storage-option": Option(
        "storage_options", Kind.SETTINGS, "KEY=VALUE", "a setting for a bucket or a web server"
    ),
    # Looking
    "--grad": Option(
        "grad",
        Kind.ON,
        "",
        "take a PyTorch model's gradients, not its weights",
        needs_notebook=True,
    ),
    "--depth": Option("depth", Kind.WHOLE_NUMBER, "N", "open only this many levels"),
    "--stats": Option("stats", Kind.ON, "", "work out statistics even if that is a large download"),
    "--axis": Option("axis", Kind.WHOLE_NUMBER, "N", "give a row for each index of this axis"),
    "--atol": Option("atol", Kind.NUMBER, "X", "ignore differences up to X"),
    "--rtol": Option("rtol", Kind.NUMBER, "X", "ignore differences up to X times the second value"),
    "--labels": Option(
        "labels", Kind.SOURCE, "SOURCE", "a tokenizer or a list, to name the indices"
    ),
    "--center": Option("center", Kind.ON, "", "take the indices' mean change from each"),
    "--heads": Option("heads", Kind.ON, "", "give a row for each head of attention"),
    "--by": Option(None, Kind.TEXT, "role|layer", "pool the change", method="by"),
    "--base": Option("base", Kind.SOURCE, "SOURCE", "look at the change from this source"),
    "--no-actions": Option(
        "actions", Kind.OFF, "", "only look: no Map, Save, Restore or Compare", needs_notebook=True
    ),
    "--port": Option(None, Kind.WHOLE_NUMBER, "N", "the port to serve on; by default any"),
    "--no-open": Option(None, Kind.OFF, "", "only print the URL"),
    # Changing
    "--with-path": Option("with_path", Kind.ON, "", "call the function as fn(path, x)"),
    "--in-place": Option("in_place", Kind.ON, "", "load the results into the source itself"),
    "--compute": Option(
        "compute", Kind.TEXT, "DTYPE", "work in this dtype, and return to each leaf's own"
    ),
    "--weight": Option("weights", Kind.NUMBERS, "X", "the weight of each source, in their order"),
    # Saving
    "--overwrite": Option(
        "overwrite", Kind.ON, "", "replace what is at the destination", button="overwrite"
    ),
    "--compress": Option("compress", Kind.ON, "", "compress the arrays"),
    "--metadata": Option(
        "metadata", Kind.NAMED_VALUES, "KEY=VALUE", "a note to keep with the checkpoint"
    ),
    "--step": Option(
        "step", Kind.WHOLE_NUMBER, "N", "the step's number; by default the highest plus one"
    ),
    "--metric": Option("metrics", Kind.NAMED_NUMBERS, "NAME=NUMBER", "a metric of the step"),
    "--tag": Option("tags", Kind.TEXTS, "NAME", "a name for the step, to use as STORE@NAME"),
    "--background": Option(
        "background",
        Kind.ON,
        "",
        "take a snapshot and write it while you work",
        needs_notebook=True,
    ),
    "--format": Option("format", Kind.TEXT, "|".join(LAYOUTS), "the format of a new store"),
    "--best": Option("best", Kind.PAIR, "METRIC=min|max", "what STORE@best means"),
    "--keep-last": Option("keep_last", Kind.WHOLE_NUMBER, "N", "prune all but the last N steps"),
    "--keep-every": Option("keep_every", Kind.WHOLE_NUMBER, "N", "also keep the multiples of N"),
    "--keep-best": Option("keep_best", Kind.WHOLE_NUMBER, "N", "also keep the best N steps"),
    "--no-dedupe": Option("dedupe", Kind.OFF, "", "share no chunks with the previous step"),
    "--config-from": Option(
        "config_from", Kind.SOURCE, "SOURCE", "the model whose config and tokenizer to carry over"
    ),
    "--config": Option(
        "config", Kind.JSON_VALUES, "KEY=VALUE", "change a setting of the model's configuration"
    ),
    "--tokenizer": Option(
        "tokenizer", Kind.SOURCE, "SOURCE", "the tokenizer to write, or a model's folder with one"
    ),
    "--rank": Option(
        "rank", Kind.INT_OR_FLOAT, "N", "the rank, or a share of the change such as 0.9"
    ),
    "--dtype": Option("dtype", Kind.TEXT, "DTYPE", "the dtype of the floats that are written"),
    "--max-shard-size": Option(
        "max_shard_size", Kind.TEXT, "SIZE", "the largest file of weights, such as 2GB"
    ),
    # Restoring
    "--like": Option(
        "like", Kind.SOURCE, "TEMPLATE", "match by path into this tree; models are loaded in place"
    ),
    "--no-strict": Option(
        "strict",
        Kind.OFF,
        "",
        "go on though leaves do not fit the template or the model",
        button="partial restore",
    ),
    "--cast": Option("cast", Kind.ON, "", "convert to the template's dtypes", button="cast"),
    "--resize": Option(
        "resize", Kind.ON, "", "give a leaf of another shape the block that overlaps"
    ),
    "--to": Option("to", Kind.TEXT, "numpy|jax|torch", "the arrays' library"),
    "--no-verify": Option("verify", Kind.OFF, "", "skip the checksums"),
    "--process": Option(
        "process", Kind.WHOLE_NUMBER, "N", "take the values of this process, in a save by several"
    ),
    "--dry-run": Option("dry_run", Kind.ON, "", "show the plan, and change nothing"),
    # Whole runs
    "--steps": Option(
        "steps", Kind.TEXTS, "STEPS", "a step, a tag, a range such as 100..500, or all"
    ),
    "--plot": Option(None, Kind.TEXT, "METRIC", "draw a metric, or singular_values, or distance"),
    "--distances": Option(
        None,
        Kind.TEXT,
        "STEP",
        "compare the runs' weights at this step, such as latest",
        method="distances",
    ),
    "--yes": Option(None, Kind.ON, "", "delete without asking"),
    # The notebook's own
    "-o": Option(None, Kind.TEXT, "NAME", "bind the result to a variable", needs_notebook=True),
    "--force": Option(None, Kind.ON, "", "undo even if that loses later changes"),
    "--forget": Option(None, Kind.ON, "", "undo nothing, and free the memory that undo holds"),
}
RENAMING = ("--rename", "--rules", "--inverse")


def flags_for(parameter: str) -> list[str]:
    """The flags that set a parameter. There are none for one that only Python can give."""
    return [flag for flag, option in OPTIONS.items() if option.parameter == parameter]


def with_flags(message: Message, flags: Container[str], quote: Callable[[str, str], str]) -> str:
    """The text of a message, with the options that it names written as flags.

    An option that is not in `flags` keeps its Python spelling. `quote(text, flag)` writes a value
    as one word.
    """

    def spell(mention: Mention) -> str:
        value, flag = mention.value, next(iter(flags_for(mention.option)), "")
        if flag not in flags:
            return str(mention)
        value_without_flag = OPTIONS[flag].kind is Kind.OFF
        if value is None or value is value_without_flag:
            return f"without {flag}"
        if value is ... or isinstance(value, bool):
            return flag
        if isinstance(value, Mapping):
            words = [f"{quote(key, flag)}={quote(_text(x), flag)}" for key, x in value.items()]
        elif isinstance(value, tuple):
            words = ["=".join(quote(x, flag) for x in value)]
        else:
            words = [quote(str(x), flag) for x in (value if isinstance(value, list) else [value])]
        return " ".join(f"{flag} {word}" for word in words)

    return message.spelled(spell)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
