"""Writers of other tools' files, each through the tool's own library.

Every one takes a path and a flat dict of NumPy arrays.
"""

import json
import shutil

import numpy as np


def safetensors_file(path, arrays):
    from safetensors.numpy import save_file

    save_file(arrays, path)


def safetensors_shards(path, arrays):
    path.mkdir(exist_ok=True)
    homes = {
        key: f"model-{i:05}-of-{len(arrays):05}.safetensors" for i, key in enumerate(arrays, 1)
    }
    for key, name in homes.items():
        safetensors_file(path / name, {key: arrays[key]})
    index = {"metadata": {"total_size": 1}, "weight_map": homes}
    (path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def npz(path, arrays):
    with open(path, "wb") as file:
        np.savez(file, **arrays)


def npz_compressed(path, arrays):
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)


def torch_zip(path, arrays, **options):
    import torch

    torch.save({key: torch.from_numpy(x) for key, x in arrays.items()}, path, **options)


def torch_legacy(path, arrays):
    torch_zip(path, arrays, _use_new_zipfile_serialization=False)


def _chunks(array):
    return (min(len(array), 100), *array.shape[1:]) if array.ndim and array.size else None


def hdf5(path, arrays):
    import h5py

    with h5py.File(path, "w") as file:
        file.update(arrays)


def hdf5_chunked(path, arrays):
    import h5py

    with h5py.File(path, "w") as file:
        for key, x in arrays.items():
            file.create_dataset(key, data=x, chunks=_chunks(x), compression=_chunks(x) and "lzf")


def zarr3(path, arrays, zarr_format=3):
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for key, x in arrays.items():
        group.create_array(key, data=x, chunks=_chunks(x) or "auto")


def zarr2(path, arrays):
    zarr3(path, arrays, zarr_format=2)


def flax_msgpack(path, arrays):
    from flax import serialization

    path.write_bytes(serialization.to_bytes(arrays))


def orbax(path, tree, chunk_bytes=1 << 18, **options):
    import jax
    import orbax.checkpoint as ocp

    shutil.rmtree(path, ignore_errors=True)
    cut = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), tree)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tree, save_args=cut))


def orbax_older(path, arrays):
    """As releases before 0.4 wrote it. The last leaf is in the msgpack file, the rest beside it."""
    from flax import serialization

    *beside, last = arrays
    orbax(path, {key: arrays[key] for key in beside or [last]}, use_ocdbt=False)
    for name in ("_METADATA", "_CHECKPOINT_METADATA"):
        (path / name).unlink(missing_ok=True)
    tree = {key: f"PLACEHOLDER://{key}" for key in beside} | {last: arrays[last]}
    (path / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))


def onnx_model(tensors, nodes=(), **graph):
    from onnx import helper

    return helper.make_model(helper.make_graph(nodes, "net", [], [], tensors, **graph))


def onnx_file(path, arrays):
    from onnx import numpy_helper

    tensors = [numpy_helper.from_array(x, key) for key, x in arrays.items()]
    path.write_bytes(onnx_model(tensors).SerializeToString())


def equinox(path, arrays):
    import equinox as eqx

    with open(path, "wb") as file:
        eqx.tree_serialise_leaves(file, arrays)


WRITERS = {
    writer.__name__: writer
    for writer in (
        *(safetensors_file, safetensors_shards, npz, npz_compressed, torch_zip, torch_legacy),
        *(hdf5, hdf5_chunked, zarr2, zarr3, flax_msgpack, orbax, onnx_file),
    )
}
ALL_WRITERS = WRITERS | {"equinox": equinox, "orbax_older": orbax_older}
"""With those that suit only some tests. Equinox's files have no names, so see `key_in`."""


def key_in(writer, key, arrays):
    """The path at which a writer's file has this key of `arrays`."""
    return str(sorted(arrays).index(key)) if writer == "equinox" else key


def bytes_read():
    """All that this process has read so far, by any library, as the kernel counts it."""
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def assert_same(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()
