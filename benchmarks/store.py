"""What a store's steps cost in time and on disk.

python benchmarks/store.py [--folder FOLDER]
"""

from __future__ import annotations

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
from contenders import Tree, safetensors
from measuring import interleaved, published, remove, report

import pytree_nb as pt

SUFFIXES = {"zarr": ".zarr", "hdf5": ".h5"}
HEAD = "ln_f.weight"


def first_step(tree: Tree, folder: Path, format: str) -> None:
    print(f"GPT-2, {format}: a first step, with its statistics")
    paths = {"pt.save": folder / f"x{SUFFIXES[format]}", "store.save": folder / "store"}
    calls = {
        "pt.save": lambda: pt.save(tree, paths["pt.save"]),
        "store.save": lambda: pt.Store(paths["store.save"], format=format).save(tree),
    }
    times = interleaved(calls, 21, lambda name: remove(paths[name]))
    report("store.save / pt.save", times["store.save"] / times["pt.save"], 1.2)
    for path in paths.values():
        remove(path)


def fine_tune(tree: Tree, folder: Path) -> None:
    print("GPT-2, zarr: steps in which one small leaf changes")
    store, peer, path = pt.Store(folder / "tuned"), safetensors(), folder / "x.safetensors"
    store.save(tree)

    def change(name: str) -> None:
        tree[HEAD] = tree[HEAD] + 1
        remove(path)

    calls = {"store.save": lambda: store.save(tree), "safetensors": lambda: peer.save(tree, path)}
    times = interleaved(calls, 9, change)
    report("store.save / safetensors", times["store.save"] / times["safetensors"], 0.45)
    files = {(info := x.stat()).st_ino: info.st_blocks * 512 for x in (folder / "tuned").rglob("*")}
    model = sum(array.nbytes for array in tree.values())
    report(f"{len(store.steps())} steps on disk / one model", sum(files.values()) / model, 1.05)


def background(tree: Tree, folder: Path) -> None:
    print("GPT-2, zarr: how long a background save blocks")
    store = pt.Store(folder / "background", keep_last=1)
    calls = {
        "store.save": lambda: store.save(tree, background=True),
        "a copy": lambda: {name: array.copy() for name, array in tree.items()},
    }
    times = interleaved(calls, 9, lambda name: store.wait())
    store.wait()
    report("store.save / a copy", times["store.save"] / times["a copy"], 1.5)


def long_log(tree: Tree, folder: Path, format: str) -> None:
    print(f"1,000 steps of {len(tree)} leaves, {format}")
    store, small = pt.Store(folder / format, format=format), pt.map(lambda x: x.flat[:64], tree)
    for step in range(1000):
        store.save(small | {HEAD: np.full(64, step, "f4")}, metrics={"loss": 1 / (step + 1)})
    calls = {"log": store.log, "first_nonfinite": store.first_nonfinite}
    times = interleaved(calls | {"history of one leaf": functools.partial(store.history, HEAD)}, 3)
    report("log", times["log"], 1, "s")
    report("history of one leaf", times["history of one leaf"], 1, "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put the stores")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as scratch:
        tree, folder = published(), Path(scratch)
        for format in SUFFIXES:
            first_step(tree, folder, format)
        fine_tune(tree, folder)
        background(tree, folder)
        for format in SUFFIXES:
            long_log(tree, folder, format)


if __name__ == "__main__":
    main()
