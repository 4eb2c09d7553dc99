"""How time and memory grow: ten times the bytes, and ten times the leaves.

python benchmarks/scale.py [--gib 5] [--folder FOLDER]

It needs Linux, twice --gib of free disk, and as much memory.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measuring import MIB, growth, in_new_process, memory, remove, report, small_leaves

import pytree_nb as pt

ROUNDS = 3


def build(kind: str, size: float, seed: int) -> Any:
    if kind == "leaves":
        return small_leaves(size, seed)
    row = np.random.default_rng(seed).standard_normal(2**14, "f4")
    array = np.tile(row, (round(size * 2**14), 1))
    return {"w": array.T if kind == "transposed" else array}


def timed(call: Callable[[], Any], before: Callable[[], object]) -> tuple[float, float]:
    """The median time, and the first call's growth in memory."""
    times, peaks = [], []

    def once() -> None:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        del result

    for _ in range(ROUNDS):
        before()
        peaks.append(growth(once))
    return statistics.median(times), peaks[0]


def saving(kind: str, size: float, path: str) -> tuple[float, float]:
    tree = build(kind, size, 0)
    return timed(lambda: pt.save(tree, path), lambda: remove(Path(path)))


def reading(verb: str, *sources: str) -> tuple[float, float]:
    """For a restore, the memory beyond the tree; else that of the whole process."""
    function = getattr(pt, verb)
    start = memory("VmRSS")
    seconds, peak = timed(lambda: function(*sources), lambda: None)
    return seconds, peak if verb == "restore" else start + peak


def compare(title: str, kind: str, size: float, suffix: str, folder: str | None) -> None:
    print(f"{title}, {suffix}")
    found: dict[str, list[Any]] = {}
    for part in (size / 10, size):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            a, b = (str(Path(scratch, name + suffix).resolve()) for name in "ab")
            found.setdefault("save", []).append(in_new_process(saving, kind, part, a))
            if kind == "transposed":  # it is stored like any other
                continue
            pt.save(build(kind, part, 1), b)
            for verb in ("restore", "verify", "stats", "show", "diff"):
                sources = (a, b) if verb == "diff" else (a,)
                found.setdefault(verb, []).append(in_new_process(reading, verb, *sources))
    tree_size = size * 1024 / (MIB if kind == "leaves" else 1)
    for verb, ((short, _), (long, peak)) in found.items():
        report(f"{verb}: time", long, None, "s")
        report(f"{verb}: time per unit of work / that at a tenth the size", long / short / 10, 1.3)
        if verb in ("save", "restore"):
            extra = peak - tree_size * (verb == "restore")
            report(f"{verb}: peak memory beyond the tree", extra, 128, "MiB")
        else:
            report(f"{verb}: peak memory of the process", peak, 256, "MiB")


def transposing(source: str, destination: str) -> tuple[float, float]:
    rules, start = pt.Rules("w => v | a b -> b a"), time.perf_counter()
    peak = growth(lambda: pt.save(pt.open(source), destination, rename=rules))
    return time.perf_counter() - start, peak


def transpose_saved_leaf(gib: float, folder: str | None) -> None:
    print(f"One saved leaf of {gib:g} GiB, transposed by a rule, .h5 to .zarr")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, destination = (str(Path(scratch, x).resolve()) for x in ("a.h5", "b.zarr"))
        row = np.arange(2**15, dtype="f4")
        pt.save({"w": np.broadcast_to(row, (round(gib * 2**13), len(row)))}, source)
        seconds, peak = in_new_process(transposing, source, destination)
    report("save: time", seconds, None, "s")
    report("save: growth of memory", peak, 256, "MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=5, help="the size of the huge leaf")
    parser.add_argument("--folder", help="where to put the checkpoints")
    args = parser.parse_args()
    for suffix in (".h5", ".zarr"):
        compare(f"One leaf of {args.gib:g} GiB", "huge", args.gib, suffix, args.folder)
        compare("The same, transposed", "transposed", args.gib, suffix, args.folder)
        compare("50,000 leaves of 1 KiB", "leaves", 50_000, suffix, args.folder)
    transpose_saved_leaf(args.gib * 3 / 5, args.folder)


if __name__ == "__main__":
    main()
