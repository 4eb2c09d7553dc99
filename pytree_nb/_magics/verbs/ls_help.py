"""The verbs `ls` and `help`."""

from __future__ import annotations

import contextlib
from collections.abc import Sized

from ..._namespace.mistake import Mistake
from ..._verbs.options import OPTIONS
from ...core._analysis.table import Column, Record, Table
from ...core._arrays.dispatch import is_array, spec_of
from ...core._arrays.lazy import is_deferred
from ...core._runtime.text import did_you_mean, format_bytes, format_count
from ...core._state.flat import Flat
from ...core._tree.registry import state_view
from ...storage._run import Run
from ...storage._source.source import resolve
from ..call import Call, say
from ..grammar import magics
from ..shell import variables

_MOST_ITEMS = 1_000_000
"""A longer list or dict is data, and opening it would hold up the listing."""

_GRAMMAR = """\
A source is a variable, an (expression), a file, or a step of a store: runs/exp@1200, @latest,
@best or @TAG. Quotes force a path. {name} and $name are filled in, except in selectors.
x = %pytree ... and -o x keep a result. %pytree help VERB lists a verb's options."""

_CELL_FORMS = {
    "map": """\

As a cell, the body is the function. It sees each array as x (further trees as y and z) and
its path as path, and ends with the new value:
  %%pytree map params --where *kernel -o scaled
  x / 2 if "head" in path else x""",
    "remap": """\

As a cell, the body is the rules:
  %%pytree remap model -o ported
  h.{i}.fc.weight => blocks/fc/kernel | out in -> i in out""",
}


def _row_for(value: object) -> Record | None:
    if isinstance(value, Run):
        return {"about": value._run.path}
    if state_view(type(value)) and isinstance(value, Sized) and len(value) > _MOST_ITEMS:
        return None
    flat = Flat.of(value)
    arrays = [x for i, x in enumerate(flat.leaves) if flat.ties[i] == i and is_array(x)]
    if any(map(is_deferred, arrays)):
        return {"leaves": len(flat.leaves), "about": "computed when read"}
    specs = list(map(spec_of, arrays))
    if not any(spec.shape for spec in specs):
        return None
    dtypes = ", ".join(dict.fromkeys(spec.shown_dtype for spec in specs))
    return {
        "leaves": len(flat.leaves),
        "size": sum(spec.size for spec in specs),
        "nbytes": sum(spec.nbytes for spec in specs),
        "about": ": ".join(filter(None, [resolve(value).name, dtypes])),
    }


def ls(call: Call) -> object:
    rows = []
    for name, value in variables(call.shell).items():
        # A cyclic list, or an object whose state_dict() fails, is just no tree.
        with contextlib.suppress(Exception):
            if entry := _row_for(value):
                rows.append({"name": name, "type": type(value).__name__, **entry})
    rows.sort(key=lambda row: -row.get("nbytes", 0))
    columns = [
        Column("name", str, left=True),
        Column("type", str, left=True),
        Column("leaves", format_count),
        Column("size", format_count),
        Column("nbytes", format_bytes, header="bytes"),
        Column("about", str, left=True, header="holds"),
    ]
    return call.report(Table(columns, rows, "" if rows else "No variable holds arrays."))


def _columns(rows: list[tuple[str, str]]) -> list[str]:
    width = max(len(left) for left, _ in rows)
    return [f"  {left:{width}}  {right}" for left, right in rows]


def help_(call: Call) -> None:
    if not call.command.words:
        verbs = _columns([(f"{name} {verb.usage}", verb.help) for name, verb in magics().items()])
        say("\n".join(["%pytree [VERB] ...; without a verb, show", "", *verbs, "", _GRAMMAR]))
        return
    (name,) = call.command.words
    if name not in magics():
        raise Mistake(f"{name} is no verb.{did_you_mean(name, magics()) or ' See %pytree help.'}")
    verb = magics()[name]
    lines = [f"%pytree {name} {verb.usage}".rstrip(), f"  {verb.description}"]
    if rows := [(f"{x} {OPTIONS[x].value}", OPTIONS[x].description) for x in verb.options]:
        lines += ["", *_columns(rows)]
    lines += ["", f"For example: %pytree {name} {verb.example}".rstrip()]
    if name in _CELL_FORMS:
        lines.append(_CELL_FORMS[name])
    say("\n".join(lines))
