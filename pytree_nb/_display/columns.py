"""`show`'s rows as text and as HTML."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from ..core._analysis.table import _width as width
from .cells import Row

_HEADS = ("", "dtype", "shape", "size", "bytes", "mean", "std", "min", "max", "histogram")
_LEFT = (0, 1, 2, 9)
_FIGURES = 5
"""The first of the columns that a remark spans."""

_FAINT = "opacity:.6"
_RED = "color:#e5484d"  # legible on light and on dark
_CODE = "background:none;padding:0;color:inherit;font-size:inherit;white-space:pre"


@dataclass(frozen=True, slots=True)
class Page:
    """Everything shown. `alarm` and `notes` go below the table."""

    title: str
    subtitles: Sequence[str]
    rows: Sequence[Row]
    alarm: str
    notes: Sequence[str]


def _cells(row: Row) -> list[str]:
    name = f"{row.guide}{row.name} {row.tag}".rstrip()
    return [name, row.dtype, row.shape, row.size, row.nbytes, *(row.figures or [""] * 4), row.bars]


def _used(rows: Sequence[Row]) -> list[int]:
    return [n for n, column in enumerate(zip(*map(_cells, rows), strict=True)) if any(column)]


def as_text(page: Page) -> str:
    used = _used(page.rows)
    table = [list(_HEADS), *map(_cells, page.rows)]
    widths = {n: max(width(cells[n]) for cells in table) for n in used}

    def line(cells: list[str], row: Row) -> str:
        parts = []
        for n in used:
            if n < _FIGURES or not row.remark:
                space = " " * (widths[n] - width(cells[n]))
                parts.append(cells[n] + space if n in _LEFT else space + cells[n])
        text = "  ".join(parts + [row.remark] * bool(row.remark))
        if row.alarm:
            start = text if row.figures else text.rstrip().ljust(len("  ".join(parts[:5])))
            text = f"{start}  ! {row.alarm}"
        return text.rstrip()

    body = filter(None, map(line, table, [Row("", ""), *page.rows]))
    alarm = [f"! {page.alarm}"] * bool(page.alarm)
    return "\n".join([page.title, *page.subtitles, *body, *alarm, *page.notes])


def _code(text: str) -> str:
    """Fixed-width text whose spaces survive without styles."""
    return f'<code style="{_CODE}">{escape(text).replace(" ", "&nbsp;")}</code>'


def _styled(style: str, markup: str) -> str:
    return f'<span style="{style}">{markup}</span>' if markup else ""


def _cell(markup: str, left: bool, span: int = 1, tag: str = "td") -> str:
    # The attribute survives where styles are stripped; the style beats Jupyter's own.
    side = "left" if left else "right"
    spanning = f' colspan="{span}"' if span > 1 else ""
    style = f"text-align:{side};padding:1px 6px;white-space:nowrap"
    return f'<{tag} align="{side}"{spanning} style="{style}">{markup}</{tag}>'


def _html_row(row: Row, used: list[int], alarms: bool, remarks: bool) -> str:
    cells = [escape(cell) for cell in _cells(row)]
    name = f"<b>{_code(row.name)}</b>" if row.is_parent else _code(row.name)
    tag = _styled(_FAINT, f"&nbsp;{escape(row.tag)}") if row.tag else ""
    cells[0] = (_styled("opacity:.4", _code(row.guide)) if row.guide else "") + name + tag
    cells[1] = _styled(_FAINT, cells[1])
    cells[9] = _styled("color:#4c8dd6", _code(row.bars)) if row.bars else ""
    parts = [_cell(cells[n], n in _LEFT) for n in used if n < _FIGURES or not row.remark]
    spanned = sum(n >= _FIGURES for n in used)
    if row.remark or (remarks and not spanned):
        parts.append(_cell(escape(row.remark), True, spanned))
    if alarms:
        parts.insert(1, _cell(_styled(_RED, f"<b>{row.alarm}</b>" if row.alarm else ""), True))
    tint = ' style="background:rgba(229,72,77,.13)"' if row.alarm and not row.is_parent else ""
    return f"<tr{tint}>{''.join(parts)}</tr>"


def as_html(page: Page) -> str:
    def paragraph(markup: str, style: str = "") -> str:
        return f'<p style="margin:3px 0;{style}">{markup}</p>'

    # The classes keep MathJax from reading dollar signs in a name as mathematics.
    parts = ['<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">']
    parts.append(paragraph(f"<b>{escape(page.title)}</b>"))
    parts += [paragraph(escape(line)) for line in page.subtitles]
    if page.rows:
        used = _used(page.rows)
        alarms = any(row.alarm for row in page.rows)
        remarks = any(row.remark for row in page.rows)
        heads = [_cell(_HEADS[n], n in _LEFT, tag="th") for n in used]
        if alarms:
            heads.insert(1, "<th></th>")
        if remarks and used[-1] < _FIGURES:
            heads.append("<th></th>")
        body = "\n".join(_html_row(row, used, alarms, remarks) for row in page.rows)
        style = "margin:4px 0;border-collapse:collapse;table-layout:auto"
        parts.append(
            f'<table cellpadding="4" style="{style}"><thead><tr>{"".join(heads)}</tr></thead>\n'
            f"<tbody>{body}</tbody></table>"
        )
    if page.alarm:
        parts.append(paragraph(f"<b>{escape(page.alarm)}</b>", _RED))
    parts += [paragraph(f"<small>{escape(note)}</small>", _FAINT) for note in page.notes]
    return "".join(parts) + "</div>"
