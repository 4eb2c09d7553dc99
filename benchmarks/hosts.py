"""Bytes written and peak memory for each process, as one model is spread over one process or two.

python benchmarks/hosts.py
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from measuring import MIB, growth, report

import pytree_nb as pt

HERE = Path(__file__).resolve().parent
SHAPE, LAYERS = (4096, 4096), 16  # 1 GiB


def load_and_save(host: Any) -> list[float]:
    """Restore this process's shards, and save them. Gives the MiB written, read and held."""
    like = {f"w{i}": host.template(np.zeros(SHAPE, "f4"), "rows") for i in range(LAYERS)}

    def work() -> None:
        pt.save(pt.restore(host.folder / "model.zarr", like), host.folder / "again.zarr")

    before = psutil.Process().io_counters()
    peak, after = growth(work), psutil.Process().io_counters()
    moved = after.write_chars - before.write_chars, after.read_chars - before.read_chars
    return [*(count / MIB for count in moved), peak]


def main() -> None:
    sys.path.insert(0, str(HERE.parent / "tests" / "support"))
    from two_hosts import run_together

    layer = np.random.default_rng(0).standard_normal(SHAPE, "f4")
    for engine in ("jax", "torch"):
        print(f"1 GiB, restored and saved on {engine}.distributed: the most for any process")
        most = []
        for size in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                pt.save({f"w{i}": layer + i for i in range(LAYERS)}, Path(folder, "model.zarr"))
                found = run_together(engine, folder, ["load_and_save"], size, "hosts", [HERE])
            most.append(np.max([outcomes["load_and_save"]["value"] for outcomes in found], axis=0))
        for name, one, two in zip(("written", "read", "peak memory"), *most, strict=True):
            report(f"{name}: one process", one, None, "MiB")
            report(f"{name}: two processes", two, None, "MiB")
            report(f"{name}: two / one", two / one, 0.55)


if __name__ == "__main__":
    main()
