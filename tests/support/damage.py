"""Damaging checkpoints, and judging what each way of reading them then gives."""

import collections
import os
import random
from pathlib import Path

import ml_dtypes
import numpy as np
from changes import SUFFIXES
from patches import patch

import pytree_nb as pt
from pytree_nb.core._arrays import grid

SLICES = {"big": np.s_[9:30, 3], "layer/half": np.s_[-3:], "layer/bias": np.s_[1]}


def sample():
    numbers = np.random.default_rng(0)
    big = numbers.integers(0, 9, (40, 30)).astype("float32")
    layer = {"half": numbers.normal(size=2100).astype(ml_dtypes.bfloat16), "bias": np.arange(4)}
    return {"big": big, "layer": layer, "tied": big, "step": 12, "name": "run"}


def small_chunks():
    """From now on this process cuts arrays at 2 KiB, so that a small file has every structure."""
    patch(grid, "BLOCK_BYTES", 2048)


def saved(folder, format, compress=False, in_store=False):
    """The sample's source, and the path of all that is on disk."""
    if in_store:
        path = Path(folder, "store")
        store = pt.Store(path, format=format, best=("loss", "min"))
        store.save(sample(), 7, tags="good", metrics={"loss": 0.5}, compress=compress)
        return f"{path}@good", path
    path = Path(folder, "model" + SUFFIXES[format])
    pt.save(sample(), path, compress=compress)
    return path, path


def files_of(path):
    return sorted(x for x in path.rglob("*") if x.is_file()) if path.is_dir() else [path]


def frozen(tree):
    """A value that is equal only for trees that are the same, bit for bit."""
    if isinstance(tree, dict):
        return [(key, frozen(value)) for key, value in tree.items()]
    if isinstance(tree, np.ndarray | np.generic):
        return str(tree.dtype), tree.shape, tree.tobytes()
    return type(tree), tree


_LEAVES = {"big": sample()["big"]} | {f"layer/{k}": x for k, x in sample()["layer"].items()}
_WHOLE = frozen(sample())


def outcome(source):
    """ "harmless", "reported", or else what went wrong. Other exceptions pass through."""
    reads = {"restore": lambda: frozen(pt.restore(source)) == _WHOLE}
    for path, index in SLICES.items():
        reads[path] = lambda x=path, i=index: frozen(pt.open(source)[x][i]) == frozen(_LEAVES[x][i])
    reads["verify"] = lambda: pt.verify(source) is None
    refused = []
    for name, read in reads.items():
        try:
            if not read():
                return f"wrong data from {name}"
        except pt.CheckpointError:
            refused.append(name)
    if refused and "verify" not in refused:
        return f"verify passed, but {refused[0]} failed"
    return "reported" if refused else "harmless"


def flip(file, offset, bit):
    with open(file, "r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1 << bit]))


def flip_at_random(source, path, count, seed):
    """Counts the outcomes of single flips. Half fall evenly over bytes, and half over files."""
    chance, outcomes = random.Random(seed), collections.Counter()
    files = [file for file in files_of(path) if file.stat().st_size]
    sizes = [file.stat().st_size for file in files]
    for number in range(count):
        (file,) = chance.choices(files, sizes if number % 2 else None)
        place = file, chance.randrange(os.path.getsize(file)), chance.randrange(8)
        flip(*place)
        try:
            result = outcome(source)
        except Exception as error:
            result = repr(error)
        outcomes[result if result in ("harmless", "reported") else f"{result} at {place}"] += 1
        flip(*place)
    assert outcome(source) == "harmless"
    return dict(outcomes)
