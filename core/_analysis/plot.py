"""A column of a log or a history over the steps, drawn with Matplotlib."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .._runtime.text import did_you_mean, listing, printable, shorten

_MOST_LABELS = 12
_LINE_KEYS = ("run", "path")
ALARMS = ("nan", "inf", "nonfinite")
"""The columns in which any count above 0 is a sign of trouble."""

Row = Mapping[str, Any]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _as_text(text: str) -> str:
    """`text` as a label. Matplotlib would read the part between two dollar signs as a formula."""
    return shorten(printable(text), 80).replace("$", r"\$")


def plot(rows: Sequence[Row], column: str, ax: Any, log: bool, style: Mapping[str, object]) -> Any:
    _require_column(rows, column)
    try:
        from matplotlib import pyplot, ticker
    except ModuleNotFoundError as error:
        if error.name != "matplotlib":
            raise
        raise ModuleNotFoundError("plot needs matplotlib: pip install 'pytree-nb[plot]'") from None
    ax = pyplot.subplots()[1] if ax is None else ax
    # A log's own keys are its metrics, and one of those may be called "path".
    keys = [key for key in _LINE_KEYS if isinstance(rows[0].get(key), str)]
    varying = [key for key in keys if len({row[key] for row in rows}) > 1]
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(" · ".join(row[key] for key in varying), []).append(row)
    lines = [
        _line(ax, held, column, {"label": _as_text(name), **style}) for name, held in groups.items()
    ]
    fixed = [rows[0][key] for key in keys if key not in varying]
    ax.set(
        xlabel="step", ylabel=_as_text(column), title=_as_text(" · ".join(fixed)) or ax.get_title()
    )
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if log:
        ax.set_yscale("log")
    if 1 < len(lines) <= _MOST_LABELS:
        legend = ax.legend(lines, ["."] * len(lines), fontsize="small")
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set_text(line.get_label())  # it would drop a label that starts with "_"
    return ax


def _line(ax: Any, rows: list[Row], column: str, style: Mapping[str, object]) -> Any:
    """One line, and a cross at the top for each step with NaN or Inf, which a line cannot show."""
    drawn = [row for row in rows if _is_number(row.get(column))]
    if column == "l2":  # it is 0 where no value is finite
        drawn = [row for row in drawn if row.get("mean", 0) is not None]
    marker = "." if len(drawn) <= 100 else ""
    steps, values = [row["step"] for row in drawn], [row[column] for row in drawn]
    (line,) = ax.plot(steps, values, **{"marker": marker, **style})
    broken = [
        row["step"]
        for row in rows
        if any(map(row.get, ALARMS))
        or (_is_number(row.get(column)) and not math.isfinite(row[column]))
    ]
    if broken:
        ax.scatter(
            broken,
            [0.97 - 0.03 * (len(ax.collections) % 6)] * len(broken),
            marker="x",
            color=line.get_color(),
            transform=ax.get_xaxis_transform(),
        )
        ax.update_datalim([(step, 0) for step in broken], updatey=False)
        ax.autoscale_view()
    return line


def _require_column(rows: Sequence[Row], column: str) -> None:
    if not rows or not all(_is_number(row.get("step")) for row in rows):
        raise ValueError("Only a log or a history that has steps can be plotted.")
    known = list(dict.fromkeys(key for row in rows for key, x in row.items() if _is_number(x)))
    if column not in known:
        meant = did_you_mean(str(column), known)
        raise ValueError(
            f"No step has a number for {column!r}. There are {listing(known, 20)}.{meant}"
        )
