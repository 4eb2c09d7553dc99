"""Tables as text and as HTML. Every table that pytree-nb shows is drawn here.

The HTML needs no scripts, and reads well where its styles are stripped.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

FAINT = "opacity:.6"
_RED = "color:#e5484d"  # legible on light and on dark


class Cell(NamedTuple):
    """Printable text, which is not escaped yet.

    Attributes:
        markup: HTML to show in place of the plain text.
        span: The columns that it takes. If more than one, it is the last of its row.
        wraps: Whether a browser may break it over lines.
    """

    text: str
    left: bool = False
    markup: str | None = None
    span: int = 1
    wraps: bool = False


class TitledTable(NamedTuple):
    """A table with the lines above and below it. The first of `rows` is the header.

    Attributes:
        row_alarms: A few words on the trouble in a row, by its index.
        tinted: The indices of the rows that get a red background.
        dense: Whether its rows stand closer than a notebook puts them.
        lead: A summary that comes between its title and its rows.
    """

    title: str
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    subtitles: Sequence[str] = ()
    alarm: str = ""
    row_alarms: Mapping[int, str] = {}
    tinted: frozenset[int] = frozenset()
    dense: bool = False
    lead: TitledTable | None = None


def _width(text: str) -> int:
    """The width of `text` in a terminal."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def as_text(page: TitledTable) -> str:
    widths: dict[int, int] = {}
    for row in page.rows:
        for n, cell in enumerate(row):
            widths[n] = max(widths.get(n, 0), _width(cell.text) if cell.span == 1 else 0)

    def padded(n: int, cell: Cell) -> str:
        space = " " * (widths[n] - _width(cell.text))
        return cell.text + space if cell.left else space + cell.text

    body = ["  ".join(map(padded, range(len(row)), row)).rstrip() for row in page.rows]
    for n, text in page.row_alarms.items():
        body[n] += f"  ! {text}"
    alarm = page.alarm and f"! {page.alarm}"
    lead = as_text(page.lead) + ("\n" if page.lead.rows else "") if page.lead else ""
    return "\n".join(filter(None, [page.title, *page.subtitles, lead, *body, alarm, *page.notes]))


def styled(style: str, markup: str) -> str:
    return f'<span style="{style}">{markup}</span>' if markup else ""


def alarming(text: str) -> str:
    return f'<b style="{_RED}">{escape(text)}</b>' if text else ""


def _element(tag: str, cell: Cell, dense: bool) -> str:
    # The attribute survives where styles are stripped; the style beats Jupyter's own.
    side = "left" if cell.left else "right"
    span = f' colspan="{cell.span}"' if cell.span > 1 else ""
    padding = ";padding:1px 6px" if dense else ""
    wrapping = "" if cell.wraps else ";white-space:nowrap"
    style = f"text-align:{side}{padding}{wrapping}"
    markup = escape(cell.text) if cell.markup is None else cell.markup
    return f'<{tag} align="{side}"{span} style="{style}">{markup}</{tag}>'


def _table(page: TitledTable) -> str:
    def line(n: int, row: Sequence[Cell]) -> str:
        if page.row_alarms:  # beside the name, where no scrolling hides it
            row = [row[0], Cell("", True, alarming(page.row_alarms.get(n, ""))), *row[1:]]
        tint = ' style="background:rgba(229,72,77,.13)"' if n in page.tinted else ""
        cells = (_element("td" if n else "th", cell, page.dense) for cell in row)
        return f"<tr{tint}>{''.join(cells)}</tr>"

    head, *body = map(line, range(len(page.rows)), page.rows)
    style = "margin:4px 0;border-collapse:collapse;table-layout:auto"
    rows = f"<thead>{head}</thead><tbody>" + "\n".join(body) + "</tbody>"
    return f'<table cellpadding="4" style="{style}">{rows}</table>'


def as_html(page: TitledTable) -> str:
    def paragraph(markup: str, style: str = "") -> str:
        return f'<p style="margin:3px 0;{style}">{markup}</p>' if markup else ""

    parts = [
        paragraph(page.title and f"<b>{escape(page.title)}</b>"),
        *(paragraph(escape(line)) for line in page.subtitles),
        as_html(page.lead) if page.lead else "",
        _table(page) if page.rows else "",
        paragraph(alarming(page.alarm)),
        *(paragraph(f"<small>{escape(note)}</small>", FAINT) for note in page.notes),
    ]
    # The classes keep MathJax from reading dollar signs in a name as mathematics.
    start = '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
    return f"{start}{''.join(parts)}</div>"
