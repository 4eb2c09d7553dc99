"""What `ArrayAdapter` promises, checked for every adapter against its real library."""

import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from pytree_nb.core._arrays.dispatch import ADAPTERS, adapter_of


class Library(NamedTuple):
    """A library's own ways to do what its adapter is checked against."""

    array: Callable
    abstract: Callable
    values: Callable


LIBRARIES = {
    "jax": Library(
        lambda values, dtype: jnp.array(values, dtype),
        lambda shape: jax.ShapeDtypeStruct(shape, "float32"),
        lambda array: (array.tolist(), array.dtype.name),
    ),
    "torch": Library(
        lambda values, dtype: torch.tensor(values, dtype=getattr(torch, dtype)),
        lambda shape: torch.empty(shape, device="meta"),
        lambda tensor: (tensor.tolist(), str(tensor.dtype).removeprefix("torch.")),
    ),
}
VALUES = [[0, 1, 2], [3, 4, 5]]
DTYPES = {"float32": np.float32, "int8": np.int8, "bfloat16": ml_dtypes.bfloat16}

every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(params=ADAPTERS)
def name(request):
    return request.param


@pytest.fixture
def adapter(name):
    return ADAPTERS[name]


@pytest.fixture
def library(name):
    return LIBRARIES[name]


def test_an_array_has_exactly_one_adapter(adapter, library):
    array = library.array(VALUES, "float32")
    assert [other for other in ADAPTERS.values() if other.owns(array)] == [adapter]
    assert adapter_of(array) is adapter


@pytest.mark.parametrize("leaf", [np.ones(2), np.float32(1), 1.0, "text", None], ids=repr)
def test_other_leaves_are_not_claimed(adapter, leaf):
    assert not adapter.owns(leaf)
    assert not adapter.spans_processes(leaf)
    assert adapter_of(leaf) is None


def test_asking_about_a_leaf_does_not_import_the_library(name):
    program = f"""
import sys
from pytree_nb.core._arrays.dispatch import ADAPTERS
assert not ADAPTERS[{name!r}].owns(object()) and not ADAPTERS[{name!r}].spans_processes(object())
assert {name!r} not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@every_dtype
def test_the_spec_and_every_box_are_those_of_the_values(name, adapter, library, dtype):
    array, expected = library.array(VALUES, dtype), np.array(VALUES, DTYPES[dtype])
    assert adapter.spec(array)[:3] == ((2, 3), expected.dtype, name)
    read = adapter.reader(array)
    for rows, columns in [((0, 2), (0, 3)), ((1, 2), (1, 3)), ((0, 2), (2, 3)), ((1, 1), (0, 3))]:
        box = slice(*rows), slice(*columns)
        np.testing.assert_array_equal(read(box), expected[box], strict=True)


def test_an_array_without_axes_is_read_as_an_array(adapter, library):
    found = adapter.reader(library.array(7, "int8"))(())
    assert (type(found), found.shape, found.item()) == (np.ndarray, (), 7)


def test_an_abstract_array_has_a_spec(adapter, library):
    abstract = library.abstract((2, 3))
    assert adapter.owns(abstract)
    assert adapter.is_abstract(abstract)
    assert adapter.spec(abstract)[:2] == ((2, 3), np.float32)
    assert not adapter.is_abstract(library.array(VALUES, "float32"))


def test_equal_values_do_not_make_a_tie(adapter, library):
    a, b = library.array(VALUES, "float32"), library.array(VALUES, "float32")
    assert len({adapter.tie_key(x) for x in (a, b, a)}) == 2


@every_dtype
def test_arrays_are_made_from_numpy_alone_and_together(adapter, library, dtype):
    like = library.array(VALUES, dtype)
    traits = adapter.spec(like).traits
    assert adapter.cannot_hold(np.dtype(DTYPES[dtype]), traits) is None
    templates = [None, like, library.abstract((2, 3))]
    arrays = [np.add(VALUES, i).astype(DTYPES[dtype]) for i in range(3)]
    parts = [(array, traits, like) for array, like in zip(arrays, templates, strict=True)]
    expected = [((np.array(VALUES) + i).tolist(), dtype) for i in range(3)]
    for made in ([adapter.from_numpy(*part) for part in parts], adapter.from_numpy_together(parts)):
        assert all(map(adapter.owns, made))
        assert [library.values(array) for array in made] == expected


@pytest.mark.parametrize("dtype", ["U3", "datetime64[s]", ">f4"])
def test_a_dtype_that_the_library_lacks_is_named_in_the_reason(adapter, dtype):
    assert str(np.dtype(dtype)) in adapter.cannot_hold(np.dtype(dtype), {})


def test_an_ordinary_array_is_whole_and_in_one_process(adapter, library):
    array = library.array(VALUES, "float32")
    assert not adapter.is_sharded(adapter.spec(array).traits, array)
    assert not adapter.spans_processes(array)
    assert adapter.owners(array) is None


@pytest.fixture
def on_mesh(name, monkeypatch):
    """Zeros that are laid out on a mesh of one device, and a way to read such an array."""
    if name == "jax":
        mesh = jax.sharding.Mesh(jax.devices()[:1], ("d",))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("d"))
        yield jax.device_put(jnp.zeros((2, 3)), sharding), lambda x: (x.tolist(), x.sharding)
        return
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        like = DTensor.from_local(torch.zeros(2, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
        yield like, lambda x: (x.to_local().tolist(), x.placements)
    finally:
        torch.distributed.destroy_process_group()


def test_an_array_on_a_mesh_is_made_by_reading_each_shard_once(adapter, on_mesh):
    (like, described), boxes = on_mesh, []

    def read(box):
        boxes.append(box)
        return np.array(VALUES, np.float32)[box]

    made = adapter.from_reader(read, (2, 3), {}, like)
    assert described(made) == (VALUES, described(like)[1])
    assert boxes == [(slice(0, 2), slice(0, 3))]
