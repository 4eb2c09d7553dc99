"""What must hold for JAX arrays on several devices.

The scenarios run in a separate process, since the number of devices is fixed when JAX starts.
"""

import os

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from exact import assert_same
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_releases import AXIS_TYPES, enable_x64, mesh_of, set_mesh
from patches import patch

import pytree_nb as pt
from pytree_nb.core._arrays import jax_devices

ROWS = 4 * 1100  # even a quarter is more than one block


def start(platform):
    """The platform "pretend" is four CPU devices that are read as accelerators are."""
    jax.config.update("jax_platforms", "cuda,cpu" if platform == "gpu" else "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    if platform == "pretend":
        assert jax_devices._is_cpu(jax.devices()[0])
        patch(jax_devices, "_is_cpu", lambda device: False)


def numbered(dtype="f4"):
    return np.arange(ROWS * 1024, dtype=dtype).reshape(ROWS, 1024)


def assert_placed_alike(found, expected):
    assert_same(found, expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.sharding, a.committed) == (b.sharding, b.committed)


def mixed_tree(mesh):
    """Arrays on the mesh, on another mesh, and on one device."""
    last, rows = jax.devices()[-1], NamedSharding(mesh, P("d"))
    backward = NamedSharding(Mesh(jax.devices()[::-1], ("e",)), P(None, "e"))
    return {
        "large": jax.device_put(numbered(), rows),
        "small": jax.device_put(np.arange(8.0, dtype="f4"), rows),
        "columns": jax.device_put(numbered(), backward),
        "single": jax.device_put(numbered(), last),
        "keys": jax.device_put(jax.random.split(jax.random.key(1), 8), rows),
        "key": jax.device_put(jax.random.key(2), last),
        "weak": jax.device_put(jnp.asarray(0.5), last),
        "weak_on_mesh": jax.device_put(jnp.asarray(0.5), NamedSharding(mesh, P())),
    }


def a_mesh_that_is_set_changes_nothing(folder):
    for kind in AXIS_TYPES:
        mesh, store = mesh_of(kind), pt.Store(folder / kind)
        tree = mixed_tree(mesh)
        with set_mesh(mesh):
            pt.save(tree, folder / f"{kind}.h5")
            store.save(tree, background=True)
            found = [pt.restore(folder / f"{kind}.h5"), store.restore(like=tree)]
            assert pt.stats(tree)["large"].max == ROWS * 1024 - 1
            assert not pt.diff(tree, store)
        for one in found:
            assert_placed_alike(one, tree)


def a_template_traced_under_a_mesh_gives_its_layout(folder):
    for kind in AXIS_TYPES:
        mesh = mesh_of(kind)
        tree = {"w": jax.device_put(np.arange(8.0, dtype="f4"), NamedSharding(mesh, P("d")))}
        pt.save(tree, folder / f"{kind}.h5")
        with set_mesh(mesh):
            like = jax.eval_shape(lambda x: x, tree)
            inside = pt.restore(folder / f"{kind}.h5", like)
        assert_placed_alike(inside, tree)
        assert_placed_alike(pt.restore(folder / f"{kind}.h5", like), tree)


def a_traced_template_takes_the_mesh_that_is_set_and_not_the_saved_one(folder):
    pt.save({"w": np.arange(8.0, dtype="f4")}, folder / "plain.h5")
    mesh = mesh_of("Explicit")
    tree = {"w": jax.device_put(np.arange(8.0, dtype="f4"), NamedSharding(mesh, P("d")))}
    with set_mesh(mesh):
        like = jax.eval_shape(lambda x: x, tree)
        assert_placed_alike(pt.restore(folder / "plain.h5", like), tree)
    like = {"w": jax.ShapeDtypeStruct((8,), "f4", sharding=NamedSharding(mesh.abstract_mesh, P()))}
    with pytest.raises(ValueError, match="names no devices"):
        pt.restore(folder / "plain.h5", like)


def every_bit_survives_the_caller_s_settings(folder):
    noise = np.random.default_rng(0).integers(0, 256, 9 << 20, "u1")  # it holds NaNs of every kind
    dtypes = ["f2", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, "f4", "f8", "i8", "c8"]
    expected = [noise.view(dtype).reshape(-1, 512) for dtype in dtypes]
    with enable_x64():
        tree = jax.device_put(expected)
    with jax.debug_nans(True), jax.debug_infs(True), jax.transfer_guard("disallow"):
        pt.save(tree, folder / "bits.h5")
    assert_same(pt.restore(folder / "bits.h5", to="numpy"), expected)


def an_array_is_saved_while_a_function_is_traced(folder):
    tree = {"w": jax.device_put(numbered()), "key": jax.random.key(0)}
    jax.eval_shape(lambda: pt.save(tree, folder / "traced.h5"))
    assert_same(pt.restore(folder / "traced.h5"), tree)


def the_kind_of_memory_comes_back(folder):
    device = jax.devices()[-1]
    usual = jax.device_put(numbered(), device)
    for number, memory in enumerate(device.addressable_memories()):
        if not memory.kind.endswith(("device", "host")):
            continue
        rows = NamedSharding(mesh_of("Auto"), P("d"), memory_kind=memory.kind)
        one = usual.sharding.with_memory_kind(memory.kind)
        tree = {
            "rows": jax.device_put(numbered(), rows),
            "one": jax.device_put(numbered(), one),
            "weak": jax.device_put(jnp.asarray(0.5), one),
            "key": jax.device_put(jax.random.key(0), one),
        }
        pt.save(tree, path := folder / f"{number}.zarr")
        for found in (pt.restore(path), pt.restore(path, tree)):
            assert found["rows"].sharding.memory_kind == memory.kind
            assert_placed_alike(found, tree)
        assert pt.restore(path, tree | {"one": usual})["one"].sharding == usual.sharding


def blocks_of_one_shape_are_compiled_once(folder):
    compiled = []
    array = jax.device_put(np.ones((16 << 10, 1024), "f4"))
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if "backend_compile" in event else None
    )
    pt.save(array, folder / "blocks.h5")
    assert 1 <= len(compiled) <= os.cpu_count()  # threads may each compile the first block
    before = len(compiled)
    pt.save(array, folder / "again.h5")
    assert len(compiled) == before


def terms_of_a_sum_are_refused(folder):
    mesh = mesh_of("Explicit")
    x = jax.device_put(np.ones((2, 8), "f4"), NamedSharding(mesh, P(None, "d")))
    y = jax.device_put(np.ones((8, 2), "f4"), NamedSharding(mesh, P("d", None)))
    with set_mesh(mesh):
        terms = jax.jit(lambda: jnp.dot(x, y, out_sharding=P(unreduced={"d"})))()
    with pytest.raises(pt.CheckpointError, match="'w': its shards are terms of a sum"):
        pt.save({"w": terms}, folder / "terms.h5")
