"""Speed of statistics beside plain NumPy, and how time and memory grow for stats and diff.

python benchmarks/analysis.py [--gib 5] [--folder FOLDER]

It needs Linux, and twice --gib of free disk.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import pytree_nb as pt

ROUNDS = 5
FIGURES = ("nan", "inf", "zeros", "min", "max", "mean", "std", "l2")

# A new process, so that its peak memory is that of this call and the imports alone.
MEASURE = """
import json, re, sys, time
import pytree_nb as pt
verb, *sources = sys.argv[1:]
times = []
for _ in range(3):
    start = time.perf_counter()
    getattr(pt, verb)(*sources)
    times.append(time.perf_counter() - start)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([sorted(times)[1], int(peak) / 1024]))
"""


def report(name: str, value: float, target: float | None, unit: str = "x") -> None:
    verdict = "" if target is None else f"at most {target:g}: {['MISSED', 'met'][value <= target]}"
    print(f"  {name:<58}{value:8.2f} {unit:<4}{verdict}".rstrip())


def interleaved(calls: dict[str, Callable[[], Any]]) -> list[float]:
    """Each call's median time."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    for name, found in times.items():
        spread = f"{min(found):.2f} to {max(found):.2f}"
        print(f"  {name:<58}{statistics.median(found):8.2f} s   ({spread})")
    return [statistics.median(found) for found in times.values()]


def numpy_figures(x: Any, *, histogram: bool) -> list[Any]:
    """What `pt.stats` gives for an array that is finite, with sums in float64 as there."""
    wide = x.astype(np.float64)
    counts = map(np.count_nonzero, (np.isnan(x), np.isinf(x), x == 0))
    low, high = x.min(), x.max()
    figures = [*counts, low, high, wide.mean(), wide.std(), np.linalg.norm(wide)]
    return [*figures, np.histogram(x, 32, (low, high))] if histogram else figures


def speed() -> None:
    print("Statistics of GPT-2, in memory")
    tree = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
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
    )
    report("pt.stats / NumPy", ours / same, 0.4)
    report("pt.stats / NumPy without a histogram", ours / fewer, None)


def one_huge_leaf(gib: float, seed: int) -> Any:
    row = np.random.default_rng(seed).standard_normal(2**20, "f4")
    return {"w": np.broadcast_to(row, (round(gib * 256), 2**20))}


def small_leaves(count: float, seed: int) -> Any:
    rows = np.random.default_rng(seed).standard_normal((round(count), 256), "f4")
    return {f"w{i}": row for i, row in enumerate(rows)}


def growth(title: str, make: Callable[[float, int], Any], size: float, folder: str | None) -> None:
    """Measure at a tenth of `size` and at `size`, on two checkpoints that differ everywhere."""
    print(title)
    found: dict[str, list[list[float]]] = {"stats": [], "diff": []}
    for part in (size / 10, size):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            paths = [Path(scratch, name) for name in ("a.h5", "b.h5")]
            for seed, path in enumerate(paths):
                pt.save(make(part, seed), path)
            for verb, sources in (("stats", paths[:1]), ("diff", paths)):
                command = [sys.executable, "-c", MEASURE, verb, *sources]
                found[verb].append(json.loads(subprocess.check_output(command)))
    for verb, ((short, _), (long, peak)) in found.items():
        report(f"{verb}: time", long, None, "s")
        report(f"{verb}: time per unit of work / that at a tenth the size", long / short / 10, 1.3)
        report(f"{verb}: peak memory of the process", peak, 256, "MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=5, help="the size of the huge leaf")
    parser.add_argument("--folder", help="where to put the checkpoints")
    args = parser.parse_args()
    speed()
    growth(f"One leaf of {args.gib:g} GiB, on disk", one_huge_leaf, args.gib, args.folder)
    growth("50,000 leaves of 1 KiB, on disk", small_leaves, 50_000, args.folder)


if __name__ == "__main__":
    main()
