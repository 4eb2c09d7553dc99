"""The columns of `show`'s table: which are in use, and how each looks."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from ..core._analysis.render import FAINT, Cell, TitledTable, styled
from .cells import Row

_HEADS = ("", "dtype", "shape", "size", "bytes", "mean", "std", "min", "max", "histogram")
_LEFT = (0, 1, 2, 9)
_FIGURES = 5
"""The first of the columns that a remark spans."""

_CODE = "background:none;padding:0;color:inherit;font-size:inherit;white-space:pre"


def _code(text: str) -> str:
    """Fixed-width text whose spaces survive without styles."""
    return text and f'<code style="{_CODE}">{escape(text).replace(" ", "&nbsp;")}</code>'


def _cells(row: Row) -> list[Cell]:
    name = f"<b>{_code(row.name)}</b>" if row.is_parent else _code(row.name)
    tag = styled(FAINT, row.tag and f"&nbsp;{escape(row.tag)}")
    label = f"{row.guide}{row.name} {row.tag}".rstrip()
    return [
        Cell(label, True, styled("opacity:.4", _code(row.guide)) + name + tag),
        Cell(row.dtype, True, styled(FAINT, escape(row.dtype))),
        Cell(row.shape, True),
        *map(Cell, [row.size, row.nbytes, *(row.figures or [""] * 4)]),
        Cell(row.bars, True, styled("color:#4c8dd6", _code(row.bars))),
    ]


def page_of(title: str, rows: Sequence[Row]) -> TitledTable:
    """Columns with nothing in them are left out."""
    table = [[Cell(head, n in _LEFT) for n, head in enumerate(_HEADS)], *map(_cells, rows)]
    used = [n for n in range(len(_HEADS)) if any(cells[n].text for cells in table[1:])]
    spanned = sum(n >= _FIGURES for n in used)
    remarks = ["", *(row.remark for row in rows)]

    def line(cells: list[Cell], remark: str) -> list[Cell]:
        if remark or (any(remarks) and not spanned):
            return [
                *(cells[n] for n in used if n < _FIGURES),
                Cell(remark, True, span=spanned or 1),
            ]
        return [cells[n] for n in used]

    alarms = {n: row.alarm for n, row in enumerate(rows, 1) if row.alarm}
    tinted = frozenset(n for n in alarms if not rows[n - 1].is_parent)
    lines = list(map(line, table, remarks)) if rows else []
    return TitledTable(title, lines, row_alarms=alarms, tinted=tinted, dense=True)
