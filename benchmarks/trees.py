"""Speed of the tree functions beside JAX's, optree's and PyTorch's, and memory of sharded_apply.

python benchmarks/trees.py
"""

from __future__ import annotations

import gc
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optree
import torch.utils._pytree as torch_tree

from pytree_nb import core

LIBRARIES = {"ours": core, "optree": optree, "torch": torch_tree, "jax": jax.tree_util}
MIB = 2**20


def transformer(leaves: int) -> dict[str, Any]:
    """Parameters as Flax nests them: 16 leaves in a block, and 8 outside the blocks."""

    def pair(first: str = "kernel") -> dict[str, Any]:
        return {first: np.zeros(1), "bias": np.zeros(1)}

    def block() -> dict[str, Any]:
        return {
            "ln_1": pair("scale"),
            "attn": {name: pair() for name in ("query", "key", "value", "out")},
            "ln_2": pair("scale"),
            "mlp": {"up": pair(), "down": pair()},
        }

    return {
        "embed": {"tokens": np.zeros(1), "positions": np.zeros(1)},
        "layers": [block() for _ in range((leaves - 8) // 16)],
        "ln_f": pair("scale"),
        "pooler": pair(),
        "head": pair(),
    }


def fastest(calls: dict[Any, Callable[[], Any]], rounds: int, repeats: int) -> dict[Any, float]:
    """CPU seconds for each call. They take turns, so that other load falls on all alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.process_time()
            for _ in range(repeats):
                call()
            best[name] = min(best[name], (time.process_time() - start) / repeats)
    return best


def operations(library: Any, tree: Any) -> dict[str, Callable[[], Any]]:
    return {
        "flatten": lambda: library.tree_flatten(tree),
        "map": lambda: library.tree_map(lambda x: x, tree),
        "map of two": lambda: library.tree_map(lambda x, y: x, tree, tree),
    }


def against(figure: float, target: float) -> str:
    return f"{figure:.2f} (at most {target}: {'met' if figure <= target else 'MISSED'})"


def speed() -> None:
    tree = transformer(1000)
    print(f"A transformer of {len(core.tree_leaves(tree)):,} leaves, microseconds a call")
    print(f"{'':12}" + "".join(f"{name:>8}" for name in LIBRARIES))
    for operation in operations(core, tree):
        calls = {name: operations(each, tree)[operation] for name, each in LIBRARIES.items()}
        took = fastest(calls, rounds=30, repeats=5)
        print(
            f"{operation:12}" + "".join(f"{seconds * 1e6:8.0f}" for seconds in took.values()),
            f"  to JAX {against(took['ours'] / took['jax'], 1.25)},",
            f"to optree {against(took['ours'] / took['optree'], 1.25)},",
            f"to torch {against(took['ours'] / took['torch'], 0.35)}",
        )


def per_leaf(leaves: int) -> dict[str, float]:
    tree = transformer(leaves)
    ours, theirs = operations(core, tree), operations(jax.tree_util, tree)

    def paused() -> None:
        """Shows what Python's collector adds, by going over the dicts of a large result."""
        gc.disable()
        ours["map"]()
        gc.enable()

    calls = {"flatten": ours["flatten"], "map": ours["map"], "map, gc off": paused}
    calls |= {"JAX flatten": theirs["flatten"], "JAX map": theirs["map"]}
    took = fastest(calls, rounds=1, repeats=max(1, 50_000 // leaves))
    return {name: seconds / leaves * 1e9 for name, seconds in took.items()}


def scaling() -> None:
    rows: dict[int, dict[str, float]] = {}
    for leaves in (1000, 10_000, 100_000, 1_000_000) * 4:  # the sizes take turns too
        row = per_leaf(leaves)
        rows[leaves] = {name: min(took, rows.get(leaves, row)[name]) for name, took in row.items()}
    print("\nNanoseconds a leaf")
    print(f"{'leaves':>10}" + "".join(f"{name:>13}" for name in rows[1000]))
    for leaves, row in rows.items():
        print(f"{leaves:10,}" + "".join(f"{took:13.0f}" for took in row.values()))
    for name, took in rows[1_000_000].items():
        growth = took / rows[1000][name]
        shown = f"{growth:.2f}" if name.startswith("JAX") else against(growth, 2)
        print(f"{name}, a million leaves to a thousand: {shown}")


ROWS, WIDTH, SHARD = 16_100, 4096, 1000

# PyTorch's allocations are hidden from tracemalloc, so a process of its own asks Linux for its
# peak size. getrusage() would give this process's peak, which a child inherits.
TORCH_PEAK = f"""
import pathlib, torch
from pytree_nb.core import sharded_apply
def size(field):
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(field)[1].split()[0])
x = torch.ones({ROWS}, {WIDTH})
sharded_apply(torch.sin, 100)(x[:200])
before = size("VmRSS:")
sharded_apply(torch.sin, {SHARD})(x)
print(size("VmHWM:") - before)
"""


def memory() -> None:
    x = np.ones((ROWS, WIDTH), np.float32)
    shard = x[:SHARD].nbytes
    print(f"\nsharded_apply: {x.nbytes / MIB:.0f} MiB of output in shards of {shard / MIB:.0f} MiB")
    tracemalloc.start()
    core.sharded_apply(np.sin, SHARD)(x)
    peaks = {"NumPy": tracemalloc.get_traced_memory()[1]}
    tracemalloc.stop()
    # Left to itself, glibc keeps a few freed shards for reuse, and they would count as ours.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(MIB)}
    peaks["PyTorch"] = int(subprocess.check_output([sys.executable, "-c", TORCH_PEAK], env=env))
    program = jax.jit(core.sharded_apply(jax.numpy.sin, SHARD)).lower(x).compile()
    sizes = program.memory_analysis()
    peaks["JAX"] = sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    for name, peak in peaks.items():
        beyond = (peak - x.nbytes) / shard
        print(
            f"{name:8} peak {peak / MIB:4.0f} MiB; shards beyond the output {against(beyond, 1.1)}"
        )


if __name__ == "__main__":
    speed()
    scaling()
    memory()
