"""Save and restore beside safetensors, Orbax, torch.save, h5py, zarr-python and bare file calls.

python benchmarks/checkpoints.py [--only NAME...] [--rounds 7] [--folder FOLDER] [--chart FILE]

It needs Linux and 6 GiB of free disk. ZipNN is measured if it is installed, as `make bench` does.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from contenders import CONTENDERS, Tree, compressing, zipnn
from huggingface_hub import hf_hub_download
from measuring import (
    MIB,
    evict,
    growth,
    in_new_process,
    interleaved,
    published,
    remove,
    report,
    small_leaves,
)

import pytree_nb as pt

HDF5, ZARR = "pytree-nb HDF5", "pytree-nb Zarr"
LARGE, SMALL = "GPT-2, 523 MiB", "5,000 leaves of 1 KiB"
Times = dict[str, dict[str, float]]
TARGETS = {
    LARGE: [
        ("save", HDF5, "safetensors", 1.05),
        ("save", ZARR, "safetensors", 1.35),
        ("save", ZARR, "Orbax", 0.5),
        ("restore", HDF5, "safetensors", 0.8),
        ("restore", ZARR, "safetensors", 0.8),
    ],
    SMALL: [
        ("save", HDF5, "h5py loop", 0.6),
        ("restore", HDF5, "safetensors", 2),
        ("save", ZARR, "Orbax", 0.7),
        ("restore", ZARR, "Orbax", 0.15),
    ],
}


def race(title: str, tree: Tree, names: list[str], folder: Path, rounds: int) -> Times:
    ways = {name: CONTENDERS[name]() for name in names}
    paths = {name: folder / way.file for name, way in ways.items()}
    saves = {name: functools.partial(way.save, tree, paths[name]) for name, way in ways.items()}
    restores = {name: functools.partial(way.restore, paths[name]) for name, way in ways.items()}
    print(f"{title}: save")
    times = {"save": interleaved(saves, rounds, lambda name: remove(paths[name]))}
    for restore in restores.values():
        found = restore()
        assert all(np.array_equal(found[key], tree[key]) for key in tree)
    print(f"{title}: restore")
    times["restore"] = interleaved(restores, rounds)
    print(f"{title}: restore, not in the page cache")
    times["cold"] = interleaved(restores, rounds, lambda name: evict(paths[name]))
    print(f"{title}: targets")
    for work, ours, peer, most in TARGETS[title]:
        if ours in names and peer in names:
            report(f"{work}: {ours} / {peer}", times[work][ours] / times[work][peer], most)
    for path in paths.values():
        remove(path)
    return times


def to_frameworks(tree: Tree, folder: Path, rounds: int) -> None:
    import jax

    def restore(path: Path, to: str) -> Any:
        found = pt.restore(path, to=to)
        return jax.block_until_ready(found) if to == "jax" else found

    for path in (folder / "x.h5", folder / "x.zarr"):
        print(f"{LARGE}: restore from {path.suffix} to each library")
        pt.save(tree, path)
        calls = {to: functools.partial(restore, path, to) for to in ("numpy", "torch", "jax")}
        times = interleaved(calls, 3 * rounds)
        for to in ("torch", "jax"):
            report(f"to {to} / to numpy", times[to] / times["numpy"], 1.1)
        remove(path)


def first_touch(tree: Tree, folder: Path, rounds: int) -> None:
    """A virtual machine may hand freed memory back to its host, and is then slow to get it."""

    def touch() -> Any:
        return [np.ones(array.nbytes, np.uint8) for array in tree.values()]

    pt.save(tree, path := folder / "x.h5")
    calls = {"restore": functools.partial(pt.restore, path), "only filling new arrays": touch}
    for pause in (0, 4):
        print(f"{LARGE}: {pause} s after the last result was freed")
        interleaved(calls, rounds, lambda name, pause=pause: time.sleep(pause))
    remove(path)


def extra_memory(name: str, folder: str, work: str) -> float:
    """The MiB that one call takes beyond the tree, once the contender's imports are done."""
    way = CONTENDERS[name]()
    first, path = Path(folder, f"first-{way.file}"), Path(folder, way.file)
    way.save(small_leaves(1), first)
    way.restore(first)
    remove(first)
    if work == "save":
        return growth(functools.partial(way.save, published(), path))
    found: Tree = {}
    peak = growth(lambda: found.update(way.restore(path)))
    remove(path)
    return peak - sum(int(array.nbytes) for array in found.values()) / MIB


def peak_memory(names: list[str], folder: Path) -> None:
    print(f"{LARGE}: peak memory beyond the tree")
    for name in names:
        for work in ("save", "restore"):
            found = in_new_process(extra_memory, name, folder, work)
            report(f"{work}: {name}", found, 128 if name in (HDF5, ZARR) else None, "MiB")


def compression(folder: Path, rounds: int) -> None:
    print("SmolLM2-135M-Instruct, bfloat16, with compress=True")
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    tree = pt.restore(file, to="numpy")
    ways = {HDF5: compressing("x.h5"), ZARR: compressing("x.zarr")}
    if importlib.util.find_spec("zipnn"):
        ways["ZipNN"] = zipnn()
    else:
        print("  ZipNN is not installed")
    paths = {name: folder / way.file for name, way in ways.items()}
    saves = {name: functools.partial(way.save, tree, paths[name]) for name, way in ways.items()}
    restores = {name: functools.partial(way.restore, paths[name]) for name, way in ways.items()}
    print("Compressed: save")
    interleaved(saves, rounds, lambda name: remove(paths[name]))
    print("Compressed: restore")
    interleaved(restores, rounds)
    print("Compressed: size / that of the arrays")
    nbytes = sum(x.nbytes for x in tree.values())
    for name, path in paths.items():
        found = restores[name]()
        assert all(found[key].tobytes() == tree[key].tobytes() for key in tree)
        size = sum(x.stat().st_size for x in [path, *path.rglob("*")] if x.is_file())
        report(name, 100 * size / nbytes, 75 if name in (HDF5, ZARR) else None, "%")
        remove(path)


def imports(rounds: int) -> None:
    print("A new interpreter")
    lines = ["import numpy", "import pytree_nb", "import pytree_nb; pytree_nb.restore"]
    run = functools.partial(subprocess.run, check=True)
    calls = {line: functools.partial(run, [sys.executable, "-c", line]) for line in lines}
    times = interleaved(calls, rounds)
    report("import pytree_nb / import numpy", times[lines[1]] / times[lines[0]], 2)


def draw(results: dict[str, Times], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.2), layout="constrained")
    for row, (title, times) in zip(
        figure.subplots(2, 2, sharey=True), results.items(), strict=True
    ):
        for axes, work in zip(row, ("save", "restore"), strict=True):
            names, seconds = list(times[work])[::-1], list(times[work].values())[::-1]
            colours = ["#2166ac" if name in (HDF5, ZARR) else "#b8b8b8" for name in names]
            axes.bar_label(axes.barh(names, seconds, color=colours), fmt="%.2f s", padding=3)
            axes.set(title=f"{title}: {work}", xticks=[], xlim=(0, 1.2 * max(seconds)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to put the checkpoints")
    parser.add_argument("--chart", type=Path, help="a .png to draw the times in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        folder, trees = Path(scratch).resolve(), {LARGE: published(), SMALL: small_leaves(5000)}
        results = {x: race(x, tree, args.only, folder, args.rounds) for x, tree in trees.items()}
        to_frameworks(trees[LARGE], folder, args.rounds)
        first_touch(trees[LARGE], folder, args.rounds)
        peak_memory(args.only, folder)
        compression(folder, args.rounds)
    imports(args.rounds)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
