"""Exact statistics of GPT-2 beside plain NumPy calls for the same figures, and its report's size.

python benchmarks/analysis.py
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from measuring import interleaved, published, report

import pytree_nb as pt

FIGURES = ("nan", "inf", "zeros", "min", "max", "mean", "std", "l2")


def numpy_figures(x: Any, *, histogram: bool) -> list[Any]:
    """What `pt.stats` gives for an array that is finite, with sums in float64 as there."""
    wide = x.astype(np.float64)
    counts = map(np.count_nonzero, (np.isnan(x), np.isinf(x), x == 0))
    low, high = x.min(), x.max()
    figures = [*counts, low, high, wide.mean(), wide.std(), np.linalg.norm(wide)]
    return [*figures, np.histogram(x, 32, (low, high))] if histogram else figures


def main() -> None:
    print("Statistics of GPT-2, in memory")
    tree = published()
    for path, found in pt.stats(tree).items():
        exact = [getattr(found, name) for name in FIGURES]
        np.testing.assert_allclose(exact, numpy_figures(tree[path], histogram=False), rtol=1e-9)
    ours, same, fewer = interleaved(
        {
            "pt.stats": lambda: pt.stats(tree),
            "NumPy": lambda: [numpy_figures(x, histogram=True) for x in tree.values()],
            "NumPy without a histogram": lambda: [
                numpy_figures(x, histogram=False) for x in tree.values()
            ],
        }
    ).values()
    report("pt.stats / NumPy", ours / same, 0.4)
    report("pt.stats / NumPy without a histogram", ours / fewer, None)
    with tempfile.TemporaryDirectory() as folder:
        pt.report(tree, file := Path(folder, "report.html"))
        report("the size of its report", file.stat().st_size / 1e6, None, "MB")


if __name__ == "__main__":
    main()
