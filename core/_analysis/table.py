"""Results that show themselves as tables, and give their rows as records."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._runtime.text import format_number, plural, printable, shorten
from .plot import ALARMS, draw, lines_of
from .render import Cell, TitledTable, alarming, as_html, as_text

MOST_ROWS = 200
MOST_COLUMNS = 24
"""The most that a table shows by default. Its records are never cut."""

_UNBROKEN = 32

Record = dict[str, Any]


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
        return as_html(self._table()._page())


class Table(Tabular, list[Record]):
    """A list of records that shows itself as a table. Columns with nothing in them are left out."""

    _lead: TitledTable | None = None  # an older release's pickle has none

    def __init__(
        self,
        columns: Sequence[Column],
        rows: Iterable[Record],
        title: str = "",
        notes: Sequence[str] = (),
        lead: TitledTable | None = None,
    ) -> None:
        super().__init__(rows)
        self._columns, self._title, self._notes, self._lead = columns, title, notes, lead

    def _table(self) -> Table:
        return self

    def records(self) -> list[Record]:
        """Every row as a plain dict, ready for `pandas.DataFrame`."""
        return [dict(row) for row in self]

    def plot(self, column: str, *, ax: Any = None, log: bool = False, **style: Any) -> Any:
        """Draw one column of a log or a history over the steps, and give the Matplotlib axes.

        Each array and each run gets a line. A cross at the top marks a step with NaN or Inf.

        Args:
            column: A metric, or a statistic such as "l2" or "std".
            ax: The axes to draw on; by default new ones.
            log: Give the values a logarithmic scale.
            style: Passed on to Matplotlib's `plot`, such as `label` or `linewidth`.
        """
        lines, title = lines_of(self, column)
        return draw(lines, column, title, ax, log, style)

    def _cells(self, whole: bool) -> tuple[list[Column], list[list[str]], list[str]]:
        """The columns in use, the header and rows as safe text, and the lines to put below."""
        rows: list[Mapping[str, object]] = list(self)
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

    def _page(self, *, whole: bool = False) -> TitledTable:
        columns, lines, notes = self._cells(whole)

        def cell(column: Column, text: str, is_body: bool) -> Cell:
            alarms = is_body and column.key in ALARMS and text not in ("", "0")
            markup = alarming(text) if alarms else None
            return Cell(text, column.left, markup, wraps=len(text) > _UNBROKEN)

        rows = [
            [cell(column, text, n > 0) for column, text in zip(columns, line, strict=True)]
            for n, line in enumerate(lines)
        ]
        return TitledTable(printable(self._title), rows, notes, lead=self._lead)

    def _text(self, *, whole: bool = False) -> str:
        return as_text(self._page(whole=whole))
