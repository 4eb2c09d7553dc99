"""Tables of results, as text, as HTML and as records; and how numbers are written in them."""

from __future__ import annotations

import html
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._runtime.text import format_number, plural, printable, shorten

MOST_ROWS = 200
MOST_COLUMNS = 24
"""What a table shows unasked. Its records are never cut."""

_UNBROKEN = 32
_ALARMS = ("nan", "inf", "nonfinite")

Record = dict[str, Any]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


class Column(NamedTuple):
    """How to show one key of the records. A missing value or None is an empty cell."""

    key: str
    format: Callable[[Any], str] = format_number
    left: bool = False
    header: str | None = None


class Tabular(ABC):
    """A result that shows itself as a table."""

    @abstractmethod
    def _table(self) -> Table: ...

    def records(self) -> list[Record]:
        """Every row as a plain dict, ready for `pandas.DataFrame`."""
        return [dict(row) for row in self._table()]

    def __repr__(self) -> str:
        return self._table()._text()

    def _repr_html_(self) -> str:
        return self._table()._html()


class Table(Tabular, list[Record]):
    """A list of records that shows itself as a table. Columns with nothing in them are left out."""

    def __init__(
        self,
        columns: Sequence[Column],
        rows: Iterable[Record],
        title: str = "",
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(rows)
        self._columns, self._title, self._notes = columns, title, notes

    def _table(self) -> Table:
        return self

    def _cells(self, whole: bool) -> tuple[list[Column], list[list[str]], list[str]]:
        """The columns in use, the header and rows as safe text, and the lines to put below."""
        rows: list[Mapping[str, Any]] = list(self)
        notes = [printable(note) for note in self._notes]
        cut = not whole and len(rows) > MOST_ROWS
        if cut:
            rows[MOST_ROWS // 2 : -MOST_ROWS // 2] = []
            notes.append(f"{plural(len(self) - MOST_ROWS, 'row')} not shown; .records() has all.")
        used = {key for row in rows for key, value in row.items() if value is not None}
        columns = [column for column in self._columns if column.key in used]
        if not whole and len(columns) > MOST_COLUMNS:
            hidden = plural(len(columns) - MOST_COLUMNS, "column")
            notes.append(f"{hidden} not shown; .records() has all.")
            del columns[MOST_COLUMNS:]
        body = [
            ["" if row.get(c.key) is None else c.format(row[c.key]) for c in columns]
            for row in rows
        ]
        kept = [i for i in range(len(columns)) if any(cells[i] for cells in body)]
        body.insert(0, [column.header or column.key for column in columns])
        lines = [[printable(cells[i]) for i in kept] for cells in body]
        if not whole:
            lines = [[shorten(cell) for cell in cells] for cells in lines]
        if cut:
            lines.insert(1 + MOST_ROWS // 2, ["…"] * len(kept))
        return [columns[i] for i in kept], lines if kept else [], notes

    def _text(self, *, whole: bool = False) -> str:
        columns, lines, notes = self._cells(whole)
        widths = [max(map(_width, cells)) for cells in zip(*lines, strict=True)]

        def pad(cell: str, column: Column, width: int) -> str:
            space = " " * (width - _width(cell))
            return cell + space if column.left else space + cell

        body = ["  ".join(map(pad, cells, columns, widths)).rstrip() for cells in lines]
        return "\n".join([printable(self._title)] * bool(self._title) + body + notes)

    def _html(self) -> str:
        columns, lines, notes = self._cells(False)

        def element(tag: str, column: Column, cell: str) -> str:
            # The attribute survives where styles are stripped; the style beats Jupyter's own.
            side = "left" if column.left else "right"
            style = f"text-align:{side}" + ";white-space:nowrap" * (len(cell) <= _UNBROKEN)
            text = html.escape(cell)
            if tag == "td" and column.key in _ALARMS and cell not in ("", "0"):
                text = f'<b style="color:#e5484d">{text}</b>'
            return f'<{tag} align="{side}" style="{style}">{text}</{tag}>'

        def row(tag: str, cells: list[str]) -> str:
            parts = (element(tag, *pair) for pair in zip(columns, cells, strict=True))
            return f"<tr>{''.join(parts)}</tr>"

        # The classes keep MathJax from reading dollar signs in a name as mathematics.
        parts = ['<div class="tex2jax_ignore mathjax_ignore">']
        if self._title:
            parts.append(f"<p><b>{html.escape(printable(self._title))}</b></p>")
        if lines:
            body = "\n".join(row("td", cells) for cells in lines[1:])
            head = f"<thead>{row('th', lines[0])}</thead>"
            parts.append(f'<table cellpadding="4">{head}<tbody>{body}</tbody></table>')
        parts += [f"<p>{html.escape(note)}</p>" for note in notes]
        return "".join(parts) + "</div>"
