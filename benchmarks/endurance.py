"""The long safety run: kills at random times, flipped bits, and one leaf of more than 4 GiB.

python benchmarks/endurance.py [--kills 1000] [--flips 10000] [--gib 4.1] [--folder FOLDER]

It needs fork, and --gib each of free memory and free disk. It exits with 1 if a checkpoint was
lost, a flip went unreported, or the large leaf came back changed.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr

import pytree_nb as pt

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from changes import FORMATS, SUFFIXES
from damage import flip_at_random, saved, small_chunks
from forks import cap, isolated
from kills import kill_at_random

KILLED_ELEMENTS = 600_000  # in each of two arrays, so that both have several chunks
KILLS_PER_PROCESS, FLIPS_PER_PROCESS = 125, 250
BLOCK = 1 << 23


def shares(total: int, cases: list[Any], most: int) -> Iterator[tuple[Any, int]]:
    """Deals `total` out evenly over `cases`, at most `most` at a time."""
    for i, case in enumerate(cases):
        count = len(range(i, total, len(cases)))
        for start in range(0, count, most):
            yield case, min(most, count - start)


def label(format: str, in_store: bool) -> str:
    return f"{format} {'store' if in_store else 'checkpoint'}"


def kills(total: int, parent: str | None) -> list[str]:
    cases = list(itertools.product(FORMATS, (False, True), ("native", "no exchange")))
    tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    failures = []
    for (format, in_store, system), count in shares(total, cases, KILLS_PER_PROCESS):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            options = format, in_store, system, count, KILLED_ELEMENTS
            lost, cut_short = isolated(kill_at_random, folder, *options)
        tally[label(format, in_store)].update(kills=count, cut_short=cut_short, lost=len(lost))
        failures += [f"{label(format, in_store)}, {system}: {reason}" for reason in lost]
    report(tally, ("kills", "cut_short", "lost"))
    return failures


def flip_some(folder: str, case: tuple[str, bool, bool], count: int, seed: int) -> Any:
    small_chunks()
    cap(megabytes=500, seconds=150)
    source, path = saved(folder, *case)
    return flip_at_random(source, path, count, seed)


def flips(total: int, parent: str | None) -> list[str]:
    cases = list(itertools.product(FORMATS, (False, True), (False, True)))
    tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    failures = []
    for seed, (case, count) in enumerate(shares(total, cases, FLIPS_PER_PROCESS)):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            outcomes = isolated(flip_some, folder, case, count, seed)
        name = label(case[0], case[2])
        sound = {key: outcomes.pop(key, 0) for key in ("reported", "harmless")}
        tally[name].update(flips=count, unreported=sum(outcomes.values()), **sound)
        failures += [f"{name}: {outcome}" for outcome in outcomes]
    report(tally, ("flips", "reported", "harmless", "unreported"))
    return failures


def report(tally: dict[str, collections.Counter[str]], columns: tuple[str, ...]) -> None:
    print(f"{'':16}", *(f"{column.replace('_', ' '):>11}" for column in columns))
    for name, counts in (tally | {"all": sum(tally.values(), collections.Counter())}).items():
        print(f"{name:16}", *(f"{counts[column]:11,}" for column in columns), flush=True)


def counts_up(array: Any, start: int, stop: int) -> bool:
    """Each element is its own index, so a block at a wrapped offset cannot pass."""
    blocks = ((i, min(i + BLOCK, stop)) for i in range(start, stop, BLOCK))
    return all(np.array_equal(array[i:j], np.arange(i, j)) for i, j in blocks)


def large_leaf(gib: float, parent: str | None) -> list[str]:
    size, failures = int(gib * 2**30) // 8, []
    tail = max(size - BLOCK, 0)
    for format in FORMATS if size else ():
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            path = Path(folder, "large" + SUFFIXES[format])
            pt.save({"w": np.arange(size, dtype=np.int64), "after": np.arange(5)}, path)
            pt.verify(path)
            tree = pt.restore(path)
            checks = {
                "restore": tree["w"].shape == (size,) and counts_up(tree["w"], 0, size),
                "the next leaf": counts_up(tree["after"], 0, 5),
                "a slice": counts_up(pt.open(path)["w"], tail, size),
            }
            del tree
            if format == "hdf5":
                with h5py.File(path) as file:
                    checks["h5py"] = counts_up(file["w"], tail, size)
            else:
                checks["zarr"] = counts_up(zarr.open_group(path, mode="r")["w"], tail, size)
        failures += [f"{format}: {name} differs" for name, same in checks.items() if not same]
        verdict = "exact" if all(checks.values()) else "CHANGED"
        print(f"{format:16} one leaf of {size * 8:,} bytes: {verdict}", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--flips", type=int, default=10_000)
    parser.add_argument("--gib", type=float, default=4.1, help="the size of the large leaf")
    parser.add_argument("--folder", help="a folder on the file system to try")
    options = parser.parse_args()
    failures = []
    parts: Any = (kills, options.kills), (flips, options.flips), (large_leaf, options.gib)
    for part, amount in parts:
        if amount:
            start = time.perf_counter()
            failures += part(amount, options.folder)
            print(f"{time.perf_counter() - start:.0f} s\n", flush=True)
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
