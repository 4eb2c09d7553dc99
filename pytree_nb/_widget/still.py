"""The browser's first screen as a plain table, which a saved notebook keeps.

It is an output of its own, before the widget's. A front end shows one form of each output, and
does not fall back to another when the widget's kernel is gone.
"""

from __future__ import annotations

from .._display.rows import Row, compact, figure, nonfinite_text, page_of
from .._explorer import messages as m
from ..core._analysis.render import TitledTable, as_html, as_text
from ..core._runtime.text import format_bytes, format_shape, plural, shorten

_NAME_WIDTH = 80
# In JupyterLab, a widget that has no kernel is an output with only the words "Loading widget...".
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(.pt-still) + "
    ".jp-OutputArea-child:not(:has(.jp-OutputArea-output *)) { display: none }</style>"
)


def still_of(page: m.RowsReply, mark: str) -> dict[str, str]:
    """Text and HTML by MIME type. The live widget hides the HTML by its class `mark`."""
    table = _table(page)
    html = f'<div class="pt-still {mark}">{_HIDE_DEAD_WIDGET}{as_html(table)}</div>'
    return {"text/plain": as_text(table), "text/html": html}


def _table(page: m.RowsReply) -> TitledTable:
    overview, rows = page["overview"], page["rows"]
    total, pair = overview["total"], overview["other"]
    parts = [plural(total["count"], "leaf", "leaves"), format_bytes(total["bytes"])]
    parts += [f"{count:,} {status}" for status, count in overview["statuses"]]
    title = " · ".join([" → ".join(pair) if pair else overview["title"], *parts])
    notes = list(overview["notices"])
    if (more := page["total"] - len(rows)) > 0:
        notes.append(f"There are {plural(more, 'more row')}.")
    if unknown := total["pending"] + total["failed"]:
        notes.append(f"Not measured, and so not checked for NaN: {unknown:,} of the leaves.")
    notes.append("This is a still picture of the browser. Run its cell for the live one.")
    table = page_of(title, [_row(row, pair is not None) for row in rows])
    return table._replace(alarm=nonfinite_text(total["nan"], total["inf"]), notes=notes)


def _row(row: m.PageRow, compared: bool) -> Row:
    found = Row("  " * row["depth"], shorten(row["name"], _NAME_WIDTH))
    found.is_parent, found.dtype = row.get("open", False), row.get("dtype") or ""
    found.alarm = nonfinite_text(row["nan"], row["inf"])
    found.tag = "tied" if "twins" in row else ""
    if row["size"]:
        found.size, found.nbytes = compact(row["size"]), format_bytes(row["bytes"])
    if "shape" in row:
        found.shape = format_shape(tuple(row["shape"]))
    figures = row["mean"], row["std"], row["min"], row["max"]
    if compared:
        found.remark = _change(row)
    elif "value" in row:
        found.remark = f"= {row['value']}"
    elif not row["pending"] and not found.is_parent:
        found.figures = tuple(map(_figure, figures))
    return found


def _change(row: m.PageRow) -> str:
    if row.get("same"):
        return "same"
    amount = "" if row["change"] is None else f"relative change {_figure(row['change'])}"
    return " ".join(filter(None, [row.get("status"), row.get("detail"), amount]))


def _figure(value: m.Real | None) -> str:
    return "" if value is None else value if isinstance(value, str) else figure(value)
