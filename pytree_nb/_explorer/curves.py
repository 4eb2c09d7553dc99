"""A run's curves as the page gets them."""

from __future__ import annotations

from collections.abc import Mapping

from ..core._analysis.curves import Curve
from . import messages as m
from .wire import number, text

_MOST_COLUMNS, _FEWEST_COLUMNS = 600, 20
_ALL_COLUMNS = 12_000
"""The curves of one reply share so many columns of pixels, each of a few points."""


def curve_rows(curves: Mapping[str, Curve]) -> list[m.CurveRow]:
    columns = min(max(_ALL_COLUMNS // max(len(curves), 1), _FEWEST_COLUMNS), _MOST_COLUMNS)
    thinned = {name: curves[name].thinned(columns) for name in curves}
    return [
        {"name": text(name), "steps": x.steps.tolist(), "values": [*map(number, x.values.tolist())]}
        for name, x in thinned.items()
    ]
