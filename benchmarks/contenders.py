"""Each way to save and restore a flat dict of arrays. A save ends when it is on the disk."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measuring import each_file

import pytree_nb as pt
from pytree_nb.core._runtime.threads import core_count

os.environ["JAX_PLATFORMS"] = "cpu"  # else JAX looks for a TPU over the network
Tree = dict[str, Any]


class Contender(NamedTuple):
    file: str
    save: Callable[[Tree, Path], object]
    restore: Callable[[Path], Tree]


def synced(save: Callable[[Tree, Path], object]) -> Callable[[Tree, Path], None]:
    def save_and_sync(tree: Tree, path: Path) -> None:
        save(tree, path)
        each_file(path, os.fsync)

    return save_and_sync


def safetensors() -> Contender:
    from safetensors.numpy import load_file, save_file

    return Contender("x.safetensors", synced(save_file), load_file)


def orbax() -> Contender:
    import orbax.checkpoint as ocp

    checkpointer = ocp.PyTreeCheckpointer()
    save = synced(lambda tree, path: checkpointer.save(path, tree))
    return Contender("orbax", save, checkpointer.restore)


def torch_save() -> Contender:
    import torch

    def save(tree: Tree, path: Path) -> None:
        torch.save({name: torch.from_numpy(x) for name, x in tree.items()}, path)

    return Contender("x.pt", synced(save), torch.load)


def h5py_loop() -> Contender:
    import h5py

    def save(tree: Tree, path: Path) -> None:
        with h5py.File(path, "w") as file:
            for name, array in tree.items():
                file[name] = array

    def restore(path: Path) -> Tree:
        with h5py.File(path) as file:
            return {name: dataset[...] for name, dataset in file.items()}

    return Contender("loop.h5", synced(save), restore)


def zarr_loop() -> Contender:
    import zarr

    def save(tree: Tree, path: Path) -> None:
        group = zarr.create_group(path)
        for name, array in tree.items():
            group.create_array(name, data=array, compressors=None)

    def restore(path: Path) -> Tree:
        return {name: array[...] for name, array in zarr.open_group(path, mode="r").arrays()}

    return Contender("loop.zarr", synced(save), restore)


def bare() -> Contender:
    """One thread writes the bytes to one file, and reads them back."""

    def save(tree: Tree, path: Path) -> None:
        with path.open("wb") as file:
            index = [(name, x.shape, x.dtype.str) for name, x in tree.items()]
            file.write(f"{json.dumps(index)}\n".encode())
            file.writelines(array.data for array in tree.values())

    def restore(path: Path) -> Tree:
        with path.open("rb") as file:
            tree = {
                name: np.empty(shape, code) for name, shape, code in json.loads(file.readline())
            }
            for array in tree.values():
                file.readinto(array.data)
        return tree

    return Contender("bytes", synced(save), restore)


def zipnn() -> Contender:
    """Each array of bfloat16 is compressed on as many threads as ours, and all go in one file."""
    from ml_dtypes import bfloat16
    from zipnn import ZipNN

    codec = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=core_count())

    def save(tree: Tree, path: Path) -> None:
        with path.open("wb") as file:
            for name, array in tree.items():
                packed = codec.compress(array.tobytes())  # a copy, since ZipNN alters its input
                file.write(f"{json.dumps([name, array.shape, len(packed)])}\n".encode())
                file.write(packed)

    def restore(path: Path) -> Tree:
        tree = {}
        with path.open("rb") as file:
            for name, shape, size in map(json.loads, file):
                data = codec.decompress(file.read(size))
                tree[name] = np.frombuffer(data, bfloat16).reshape(shape)
        return tree

    return Contender("x.znn", synced(save), restore)


def compressing(file: str) -> Contender:
    return Contender(file, functools.partial(pt.save, compress=True), pt.restore)


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "pytree-nb HDF5": lambda: Contender("x.h5", pt.save, pt.restore),
    "pytree-nb Zarr": lambda: Contender("x.zarr", pt.save, pt.restore),
    "safetensors": safetensors,
    "Orbax": orbax,
    "torch.save": torch_save,
    "h5py loop": h5py_loop,
    "zarr-python loop": zarr_loop,
    "bare write and read": bare,
}
