"""TypeScript declarations of the browser's messages, made from their types in Python.

Run this file to write them again after a message has changed.
"""

import json
import textwrap
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin, is_typeddict

from pytree_nb._explorer import explorer
from pytree_nb._explorer import messages as explorer_messages
from pytree_nb._explorer.operations import choices, fields_of
from pytree_nb._report import messages as report_messages
from pytree_nb._widget import messages as widget_messages
from pytree_nb._widget import notebook_explorer

HEAD = "// Written from ../messages.py by tests/support/declarations.py. Do not edit."
PLAIN = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    bytes: "DataView",
    object: "unknown",
    Any: "unknown",
    NoneType: "null",
}


def aliases(module):
    """The unions and sets of literals that have a name there."""
    named = vars(module).items()
    return {name: x for name, x in named if name[0].isupper() and get_origin(x) and get_args(x)}


def spelled(declared, known):
    """A type in TypeScript, with the names of the `known` aliases where they fit."""
    members, names = list(choices(declared)), []
    for name, alias in known.items():
        if all(x in members for x in choices(alias)):
            members = [x for x in members if x not in choices(alias)]
            names.append(name)
    return " | ".join([*names, *(one(x, known) for x in members)])


def one(declared, known):
    origin, parts = get_origin(declared), get_args(declared)
    if origin is None:
        return declared.__name__ if is_typeddict(declared) else PLAIN[declared]
    if origin is Literal:
        return " | ".join(map(json.dumps, parts))
    form = {list: "Array<{}>", tuple: "[{}]", dict: "Record<{}>"}[origin]
    return form.format(", ".join(spelled(x, known) for x in parts))


def record(declared, known):
    types, required = fields_of(declared)
    lines = [
        f"  {key}{'?' * (key not in required)}: {spelled(x, known)};" for key, x in types.items()
    ]
    body = "\n".join(["{", *lines, "}"]) if lines else "Record<string, never>"
    summary = declared.__doc__.partition("\n")[0]
    return f"/** {summary} */\nexport type {declared.__name__} = {body};"


def records(module):
    return [x for x in vars(module).values() if is_typeddict(x) and x.__module__ == module.__name__]


def text_of(module, operations, head=HEAD):
    known = aliases(explorer_messages) | aliases(module)
    own = known if module is explorer_messages else known.keys() - aliases(explorer_messages)
    table = [
        f"  {op}: {{ request: {x.request.__name__}; reply: {x.reply.__name__} }};"
        for op, x in operations.items()
    ]
    parts = [
        head,
        *(f"export type {name} = {spelled(x, {})};" for name, x in known.items() if name in own),
        *(record(x, known) for x in records(module)),
        *["\n".join(["export type Operations = {", *table, "};"])] * bool(table),
    ]
    return "\n\n".join(parts) + "\n"


def declarations():
    """The text that each file should have."""
    shared = [*aliases(explorer_messages), *(x.__name__ for x in records(explorer_messages))]
    names = textwrap.fill(
        ", ".join(sorted(shared)), 110, initial_indent="  ", subsequent_indent="  "
    )
    head = f'{HEAD}\n\nimport type {{\n{names}\n}} from "../../_explorer/static/messages.js";'
    everything = {**explorer.OPERATIONS, **notebook_explorer.OPERATIONS}
    texts = {
        explorer_messages: text_of(explorer_messages, explorer.OPERATIONS),
        widget_messages: text_of(widget_messages, everything, head),
        report_messages: text_of(report_messages, {}, head),
    }
    return {Path(x.__file__).parent / "static" / "messages.d.ts": y for x, y in texts.items()}


if __name__ == "__main__":
    for file, text in declarations().items():
        file.write_text(text, "utf-8")
