"""Arrays of random bits, and a checked trip to disk and back."""

import warnings

import numpy as np

import pytree_nb as pt


def random_array(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    limit = 2 if dtype.kind == "b" else 256
    data = np.random.default_rng(seed).integers(0, limit, size, np.uint8)
    if dtype.kind == "U":
        data = (data.view("u4") % 0xD000).astype(f"{dtype.str[0]}u4")
    return np.ndarray(shape, dtype, data).copy()


def round_trip(tree, path, **options):
    pt.save(tree, path, overwrite=True, **options)
    pt.verify(path)
    with warnings.catch_warnings(action="error"):
        return pt.restore(path)
