"""Curves and matrices, drawn with Matplotlib."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.spec import Array
from .._runtime.text import did_you_mean, listing, printable, shorten
from .curves import Curve

_MOST_LABELS = 12
_COLUMNS = 2000
_LINE_KEYS = ("run", "path")
ALARMS = ("nan", "inf", "nonfinite")
"""The columns in which any count above 0 is a sign of trouble."""

Row = Mapping[str, Any]


class Line(NamedTuple):
    """A curve to draw, and the steps at which arrays have NaN or Inf."""

    curve: Curve
    broken: Sequence[int] = ()


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _as_text(text: str) -> str:
    """`text` as a label. Matplotlib would read the part between two dollar signs as a formula."""
    return shorten(printable(text), 80).replace("$", r"\$")


def lines_of(rows: Sequence[Row], column: str) -> tuple[dict[str, Line], str]:
    """A table's column as a line for each run and array, by label, and the plot's title."""
    if not rows or not all(_is_number(row.get("step")) for row in rows):
        raise ValueError("Only a log or a history that has steps can be plotted.")
    if not any(_is_number(row.get(column)) for row in rows):
        raise no_such_curve(column, (k for row in rows for k, x in row.items() if _is_number(x)))
    # A log's own keys are its metrics, and one of those may be called "path".
    keys = [key for key in _LINE_KEYS if isinstance(rows[0].get(key), str)]
    varying = [key for key in keys if len({row[key] for row in rows}) > 1]
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(" · ".join(row[key] for key in varying), []).append(row)
    title = " · ".join(rows[0][key] for key in keys if key not in varying)
    return {label: _line_of(held, column) for label, held in groups.items()}, title


def _line_of(rows: list[Row], column: str) -> Line:
    drawn = [row for row in rows if _is_number(row.get(column))]
    if column == "l2":  # it is 0 where no value is finite
        drawn = [row for row in drawn if row.get("mean", 0) is not None]
    curve = Curve.of([row["step"] for row in drawn], [row[column] for row in drawn])
    return Line(curve, [row["step"] for row in rows if any(map(row.get, ALARMS))])


def no_such_curve(name: str, names: Iterable[str]) -> ValueError:
    known = list(dict.fromkeys(names))
    others = f" There are {listing(known, 20)}.{did_you_mean(str(name), known)}" if known else ""
    return ValueError(f"No step has a number for {name!r}.{others}")


def _axes(ax: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        if error.name != "matplotlib":
            raise
        raise ModuleNotFoundError("plot needs matplotlib: pip install 'pytree-nb[plot]'") from None
    return pyplot.subplots()[1] if ax is None else ax


def draw_matrix(matrix: Array, names: Sequence[str], quantity: str, ax: Any, style: Row) -> Any:
    """Draw a square matrix in colours on `ax`, or on new axes, and give the axes."""
    ax, labels = _axes(ax), [*map(_as_text, names)]
    ax.figure.colorbar(ax.imshow(matrix, **style), ax=ax, label=quantity)
    ax.set_xticks(range(len(names)), labels, rotation=90)
    ax.set_yticks(range(len(names)), labels)
    return ax


def draw(
    lines: Mapping[str, Line], quantity: str, title: str, ax: Any, log: bool, style: Row
) -> Any:
    """Draw labelled lines on `ax`, or on new axes, and give the axes."""
    ax = _axes(ax)
    from matplotlib import ticker

    drawn = [_draw(ax, line, {"label": _as_text(name), **style}) for name, line in lines.items()]
    ax.set(xlabel="step", ylabel=_as_text(quantity), title=_as_text(title) or ax.get_title())
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if log:
        ax.set_yscale("log")
    if 1 < len(drawn) <= _MOST_LABELS:
        legend = ax.legend(drawn, ["."] * len(drawn), fontsize="small")
        for text, line in zip(legend.get_texts(), drawn, strict=True):
            text.set_text(line.get_label())  # it would drop a label that starts with "_"
    return ax


def _draw(ax: Any, line: Line, style: Row) -> Any:
    """One line, and a cross at the top for each step with NaN or Inf, which a line cannot show."""
    curve = line.curve.thinned(_COLUMNS)
    marker = "." if len(curve) <= 100 else ""
    (drawn,) = ax.plot(curve.steps, curve.values, **{"marker": marker, **style})
    if broken := sorted({*line.broken, *curve.steps[~np.isfinite(curve.values)].tolist()}):
        ax.scatter(
            broken,
            [0.97 - 0.03 * (len(ax.collections) % 6)] * len(broken),
            marker="x",
            color=drawn.get_color(),
            transform=ax.get_xaxis_transform(),
        )
        ax.update_datalim([(step, 0) for step in broken], updatey=False)
        ax.autoscale_view()
    return drawn
