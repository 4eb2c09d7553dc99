"""Compressed HDF5 chunks, against the HDF5 library's own filters and against zlib."""

import zlib

import h5py
import ml_dtypes
import numpy as np
import pytest

import pytree_nb as pt

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(0, 0.02, 300_001)
SAMPLES = {
    "zeros": np.zeros(300_001, "f4"),
    "counter": np.arange(300_001),
    "small integers": RANDOM.integers(0, 10, 300_001),
    "mask": RANDOM.random(300_001) < 0.5,
    "sparse mask": RANDOM.random(300_001) < 0.01,
    "causal mask": np.tril(np.ones((701, 701), "f4")),
    "repeated rows": np.tile(WEIGHTS[:768].astype("f4"), (301, 1)),
    "constant rows": np.repeat(WEIGHTS[:3001, None].astype("f4"), 100, 1),
    "weights and then zeros": np.pad(WEIGHTS.astype("f4"), (0, 300_000)),
    "bfloat16": WEIGHTS.astype(ml_dtypes.bfloat16),
    "bfloat16 as float32": WEIGHTS.astype(ml_dtypes.bfloat16).astype("f4"),
    **{code: WEIGHTS.astype(code) for code in ("f2", "f4", ">f4", "f8", "c8")},
}


def read_by_h5py(dataset):
    """The dataset's bytes, with no conversion of its type."""
    out = np.empty(dataset.size * dataset.id.get_type().get_size(), np.uint8)
    dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, out, dataset.id.get_type())
    return out.tobytes()


@pytest.mark.every_case
@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 16, 17])
def test_h5py_reads_the_same_bits_whichever_bytes_are_noise(width, tmp_path):
    random, tree = np.random.default_rng(width), {}
    # A stored block holds 65,535 bytes, and the last count leaves a chunk at the array's edge.
    for count in (4099, 65_535, 65_536, (4 << 20) // width + 1001):
        for noisy in {0, 1, width - 1, width}:
            data = random.integers(0, 256, (count, width), np.uint8)
            data[:, noisy:] &= 3
            tree[f"{count} {noisy}"] = data.view(f"S{width}").ravel()
    pt.save(tree, path := tmp_path / "a.h5", compress=True)
    restored = pt.restore(path)
    with h5py.File(path) as file:
        for name, array in tree.items():
            assert (file[name].compression, file[name].shuffle) == ("gzip", True)
            assert read_by_h5py(file[name]) == array.tobytes() == restored[name].tobytes()


@pytest.mark.every_case
@pytest.mark.parametrize("name", SAMPLES)
def test_a_chunk_is_a_zlib_stream_about_as_small_as_zlib_s_run_length_coding(name, tmp_path):
    array = SAMPLES[name]
    pt.save({"w": array}, path := tmp_path / "a.h5", compress=True)
    with h5py.File(path) as file:
        _, chunk = file["w"].id.read_direct_chunk((0,) * array.ndim)
    shuffled = array.view(np.uint8).reshape(-1, array.itemsize).T.tobytes()
    assert zlib.decompress(chunk) == shuffled
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE, memLevel=9)
    assert len(chunk) <= 1.05 * len(packer.compress(shuffled) + packer.flush())
