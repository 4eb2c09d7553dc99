"""Statistics and diff in units of one `np.max` pass, by processor time, and with many leaves.

python benchmarks/passes.py
PYTREE_NB_PURE=1 python benchmarks/passes.py
"""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from measuring import interleaved, published, report, small_leaves

import pytree_nb as pt


def large() -> None:
    print("GPT-2 in memory, by processor time on one core")
    single, rng = published(), np.random.default_rng(0)
    tuned = {k: x + rng.standard_normal(x.shape, "f4") / 1000 for k, x in single.items()}
    half, other = ({k: x.astype(ml_dtypes.bfloat16) for k, x in y.items()} for y in (single, tuned))
    calls = {
        "statistics, float32": (lambda: pt.stats(single), 5),
        "statistics, bfloat16": (lambda: pt.stats(half), 3),
        "diff, float32": (lambda: pt.diff(single, tuned), 7),
        "diff, bfloat16": (lambda: pt.diff(half, other), 6),
    }
    timed = {name: call for name, (call, _) in calls.items()}
    timed["np.max"] = lambda: [np.max(x) for x in single.values()]
    # Two threads of one physical core would each count the time that they wait for the other.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    found = interleaved(timed, rounds=15, clock=time.process_time)
    os.sched_setaffinity(0, cores)
    for name, (_, target) in calls.items():
        report(f"{name} / np.max", found[name] / found["np.max"], target)


def many() -> None:
    print("5,000 leaves of 1 KiB in memory")
    tree = small_leaves(5000)
    calls = {"pt.stats": lambda: pt.stats(tree), "np.max": lambda: list(map(np.max, tree.values()))}
    ours, bare = interleaved(calls, rounds=11).values()
    report("pt.stats / np.max", ours / bare, 12)
    print("50,000 leaves of 1 KiB")
    a, b = small_leaves(50_000), small_leaves(50_000, 1)
    calls = {"stats in memory": lambda: pt.stats(a), "diff in memory": lambda: pt.diff(a, b)}
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("h5", "zarr"):
            files = [Path(folder, f"{name}.{suffix}") for name in "ab"]
            for own, file in zip((a, b), files, strict=True):
                pt.save(own, file)
            calls[f"stats of .{suffix}"] = lambda files=files: pt.stats(files[0])
            calls[f"diff of .{suffix}"] = lambda files=files: pt.diff(*files)
        interleaved(calls, rounds=3)


if __name__ == "__main__":
    large()
    many()
