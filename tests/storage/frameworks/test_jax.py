"""JAX's arrays and nodes, and those of the libraries built on it."""

import sys
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optree
import pytest
from crafted import manifest_of, put_manifest
from environments import run
from exact import assert_same
from flax import core as flax_core
from flax import struct
from jax_releases import enable_x64

import pytree_nb as pt


@struct.dataclass
class Batch:
    x: jax.Array
    name: str = struct.field(pytree_node=False)


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, value, scale):
        self.value, self.scale = value, scale

    def tree_flatten(self):
        return [self.value], self.scale

    @classmethod
    def tree_unflatten(cls, scale, children):
        return cls(*children, scale)


@optree.register_pytree_node_class(namespace="test")
class OnlyOptree:
    def __init__(self, value):
        self.value = value

    def __tree_flatten__(self):
        return [self.value], None

    @classmethod
    def __tree_unflatten__(cls, _, children):
        return cls(*children)


def test_dtypes_keys_and_weak_types_come_back(saved):
    dtypes = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e4m3, jnp.int4, jnp.complex64, bool]
    keys = [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 3)]
    tree = [*(jnp.arange(5).astype(x) for x in dtypes), *keys, jnp.asarray(2.0), jnp.zeros((0, 2))]
    found = pt.restore(saved(tree))
    assert_same(found, tree)
    assert (found[-2] * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


def test_an_abstract_template_is_filled_and_keys_give_the_same_stream(saved):
    tree = {"key": jax.random.key(3), "lr": 0.1, "step": 5, "w": jnp.ones((2, 3))}
    like = jax.eval_shape(lambda: tree)
    found = pt.restore(saved(tree), like)
    assert_same(found, tree)
    assert jax.random.normal(found["key"]) == jax.random.normal(tree["key"])
    with pytest.raises(pt.MismatchError, match=r" w .*: the template has no value to keep"):
        pt.restore(saved(tree), like, where="key", strict=False)
    with pytest.raises(pt.CheckpointError, match="'w': it is abstract"):
        saved(like)


def test_registered_nodes_come_back_without_a_template(saved):
    params = flax_core.freeze({"dense": {"kernel": jnp.ones((2, 2))}})
    tree = {
        "params": params,
        "moments": optax.chain(optax.adam(0.1), optax.ema(0.9)).init(params),
        "batch": Batch(jnp.arange(3), "train"),
        "scaled": Scaled(jnp.ones(1), (2, "x")),
        "eqx": eqx.nn.Linear(2, 3, key=jax.random.key(0)),
    }
    with warnings.catch_warnings(action="error"):
        found = pt.restore(saved(tree))
    assert jax.tree.structure(found) == jax.tree.structure(tree)
    assert_same(jax.tree.leaves(found), jax.tree.leaves(tree))
    assert_same(pt.restore(saved(OnlyOptree(np.ones(2)))).value, np.ones(2))


def test_the_library_comes_from_to_then_the_template_then_the_file(saved):
    path = saved({"w": jnp.ones(2), "key": jax.random.key(0)})
    as_numpy = pt.restore(path, to="numpy")
    assert_same(as_numpy, {"w": np.ones(2, "f4"), "key": np.zeros(2, "u4")})
    assert_same(pt.restore(path, as_numpy), as_numpy)
    assert_same(pt.restore(path, as_numpy, to="jax")["w"], jnp.ones(2))


def test_an_array_that_jax_would_truncate_is_refused(saved):
    path = saved({"n": np.array([2**40])})
    with pytest.raises(pt.MismatchError, match="n: JAX would truncate int64 to int32"):
        pt.restore(path, to="jax", strict=False)
    with pytest.raises(pt.MismatchError, match="does not fit in int32"):
        pt.restore(path, {"n": jnp.zeros(1, int)}, cast=True)
    with enable_x64():
        assert pt.restore(path, to="jax")["n"][0] == 2**40


def test_a_donated_buffer_cannot_reach_a_background_save(tmp_path):
    store, w = pt.Store(tmp_path), jnp.ones(3_000_000)
    store.save({"w": w}, background=True)
    jax.jit(lambda x: x + 1, donate_argnums=0)(w).block_until_ready()
    assert_same(store.restore(), {"w": jnp.ones(3_000_000)})
    with pytest.raises(pt.CheckpointError, match=r"'w': its buffer was deleted or donated$"):
        store.save({"w": w})


def test_an_array_from_memory_that_this_device_lacks_goes_to_its_usual_memory(saved):
    w = jax.device_put(np.ones(3, "f4"), jax.devices()[0])
    manifest = manifest_of(path := saved(w))
    assert manifest["arrays"][0]["traits"] == {"device": "cpu:0"}
    manifest["arrays"][0]["traits"]["memory_kind"] = "elsewhere"
    put_manifest(path, manifest)
    assert_same(found := pt.restore(path), w)
    assert found.sharding == w.sharding


ON_A_MESH = """
import sys, jax, numpy as np, pytree_nb as pt
from jax.sharding import NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.make_mesh((2, 2), ("a", "b"))
w = np.arange(48.0, dtype="f4").reshape(6, 8)
places = {"w": NamedSharding(mesh, P("a", "b")), "d": jax.devices()[3]}
tree = jax.device_put({"w": w, "d": w}, places)
pt.save(tree, sys.argv[1])
found = pt.restore(sys.argv[1])
assert all(x.sharding == tree[k].sharding and (np.asarray(x) == w).all() for k, x in found.items())
other = jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=NamedSharding(mesh, P(None, ("b", "a"))))
found = pt.restore(sys.argv[1], {"w": other, "d": other})
assert all(x.sharding == other.sharding and (np.asarray(x) == w).all() for x in found.values())
"""


@pytest.mark.slow
def test_what_was_saved_on_a_mesh_returns_to_it_or_loads_on_what_is_there(tmp_path):
    run(sys.executable, "-c", ON_A_MESH, tmp_path / "mesh.h5")
    w = jnp.arange(48.0).reshape(6, 8)
    assert_same(pt.restore(tmp_path / "mesh.h5"), {"d": w, "w": w})
