"""Lightning's metrics.csv, also as a spreadsheet or an editor has saved it again."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...core._analysis.curves import Curve
from ...core._arrays.spec import Array
from ...core._runtime.gc_pause import collector_paused
from ...core._runtime.text import shorten
from .._errors import Damage, Refusal
from .._limits import MAX_BYTES
from .._places.protocol import Readable
from .logged import Logged, Unread

NAME = "metrics.csv"
_DELIMITERS = ",;\t|"
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none"}
_FIRST_LINES = 10
"""The header must be among these. A title or a comment may come before it."""


@collector_paused()
def read_csv(folder: Readable) -> Logged:
    """The curves of a folder's file. Whatever cannot be read is named, with its line."""
    file = folder.child(NAME)
    try:
        text = folder.follow(NAME).read("", MAX_BYTES).decode("utf-8-sig")
        sheet = _Sheet.parse(text) if text.strip() else _Sheet()
        curves = sheet.curves()
    except FileNotFoundError:
        return Logged()
    except UnicodeDecodeError:
        return Logged(unread=[Unread(f"{file} is not UTF-8 text. Save it as CSV in UTF-8.")])
    except (Damage, Refusal, csv.Error) as error:
        return Logged(unread=[Unread(f"{file} cannot be read: {str(error).rstrip('.')}.")])
    unread = [Unread(f"{file}: {problem}.") for problem in sheet.problems]
    return Logged({}, unread, [f"{file}: {note}." for note in sheet.notes]).with_curves(curves)


@dataclass
class _Sheet:
    """The cells of a file.

    Attributes:
        header: The names of the columns. That of the steps is "step".
        rows: The cells of each line that has any, by the line's number.
        decimal_comma: Whether a comma is the decimal mark, as where semicolons part the cells.
    """

    header: list[str] = field(default_factory=list)
    rows: dict[int, list[str]] = field(default_factory=dict)
    decimal_comma: bool = False
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def parse(text: str) -> _Sheet:
        for delimiter in _DELIMITERS:
            lines = csv.reader(
                io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
            )
            for number, cells in enumerate(itertools.islice(lines, _FIRST_LINES), 1):
                names = [x.strip() for x in cells]
                if "step" not in names:
                    names = ["step" if x.lower() == "step" else x for x in names]
                if "step" in names:
                    rows = {i: x for i, x in enumerate(lines, number + 1) if any(x) and x != cells}
                    sheet = _Sheet(names, rows, delimiter == ";" and "," in text)
                    sheet._square(is_ended=text[-1] in "\r\n")
                    return sheet
        raise Damage("it has no column called step")

    def _square(self, *, is_ended: bool) -> None:
        """Give each row as many cells as the header has, or leave it out."""
        width, last = len(self.header), max(self.rows, default=0)
        if twice := [x for x in self.header if x and self.header.count(x) > 1]:
            raise Damage(f"two columns are called {twice[0]!r}")
        for line, cells in [(n, x) for n, x in self.rows.items() if len(x) != width]:
            if not "".join(cells).strip() or cells[0].startswith("#"):
                del self.rows[line]
            elif any(cells[width:]):
                raise Damage(f"line {line:,} has {len(cells)} cells, and the header {width}")
            elif len(cells) < width and line == last and not is_ended:
                self.notes.append(f"its last line, {line:,}, is incomplete and is left out")
                del self.rows[line]
            else:
                self.rows[line] = [*cells, *[""] * width][:width]

    def curves(self) -> dict[str, Curve]:
        if not self.rows:
            return {}
        lines = np.array(list(self.rows))
        columns = dict(zip(self.header, zip(*self.rows.values(), strict=True), strict=True))
        steps = np.full(len(lines), math.nan)
        known, numbers = self._numbers("step", columns.pop("step"), lines)
        steps[known] = numbers
        has_step = (steps == np.floor(steps)) & (abs(steps) < 1e18)
        if not has_step.all():
            self.problems.append(f"line {lines[~has_step][0]:,} has no whole number as its step")
        # pandas adds a column of row numbers
        names = [name for name in columns if name and not name.startswith("Unnamed: ")]
        read = {name: self._numbers(name, columns[name], lines) for name in names}
        if _pads_with_nan(list(read.values()), len(lines)):
            self.problems.append("its empty cells were saved as NaN, so any true NaN is left out")
            read = {name: (rows[x == x], x[x == x]) for name, (rows, x) in read.items()}
        return {
            name: Curve.of(steps[rows[has_step[rows]]], numbers[has_step[rows]])
            for name, (rows, numbers) in read.items()
        }

    def _numbers(self, name: str, cells: Sequence[str], lines: Array) -> tuple[Array, Array]:
        """The rows in which a column has a number, and those numbers."""
        known = np.flatnonzero(np.fromiter(map(bool, cells), bool, len(cells)))
        try:
            if not self.decimal_comma:
                return known, np.fromiter(map(float, filter(None, cells)), float, len(known))
        except ValueError:
            pass
        found, wrong = {}, []
        for row in known.tolist():
            if (text := cells[row].strip()).lower() not in _MISSING:
                try:
                    found[row] = _with_decimal_comma(text) if self.decimal_comma else float(text)
                except ValueError:
                    wrong.append(f"line {lines[row]:,} has {shorten(text, 40)!r} for {name}")
        if wrong and not any(map(str.isdigit, "".join(cells))):
            self.notes.append(f"its column {name!r} has text, and is left out")
        elif wrong:
            more = f", as are {len(wrong) - 1:,} more" if len(wrong) > 1 else ""
            self.problems.append(f"{wrong[0]}, which is no plain number and is left out{more}")
        return np.array(list(found), np.intp), np.array(list(found.values()), float)


def _pads_with_nan(columns: list[tuple[Array, Array]], rows: int) -> bool:
    """Whether no cell is empty, although two metrics never have a number in the same row."""
    if any(len(known) < rows for known, _ in columns):
        return False
    numbers = [x for _, values in columns if (x := values == values).any() and not x.all()]
    return any(not (a & b).any() for a, b in itertools.combinations(numbers, 2))


def _with_decimal_comma(text: str) -> float:
    if re.fullmatch(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}", text):
        raise ValueError("its point may mark thousands")
    return float(text.replace(",", "."))
