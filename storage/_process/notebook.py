"""Noticing that the notebook in which this process runs is being run again from the top."""

from __future__ import annotations

import re
import sys

_SETS_UP = re.compile(r"(?m)^\s*(%load_ext\s+|from\s+|import\s+(?:.*,\s*)?)pytree_nb\b")


def cells_run() -> list[str]:
    """The text of each cell that IPython has run or is running. Empty in any other program."""
    find_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    history = getattr(find_shell(), "history_manager", None)
    cells: list[str] = getattr(history, "input_hist_raw", [])
    return cells


def has_restarted(cells: list[str], seen: int) -> bool:
    """Whether a cell after the first `seen` loads this package, or repeats the very first cell."""
    first = next(filter(None, cells), None)
    return any(cell == first or _SETS_UP.search(cell) for cell in cells[seen:])
