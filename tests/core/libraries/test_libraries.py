"""The private calls of other libraries: each still does its job, and its loss does little harm."""

import collections
import re
import sys
import threading
import warnings

import h5py
import jax
import numpy as np
import optree
import pytest
import torch
import torch.distributed as dist
from environments import REPOSITORY, run
from exact import assert_same
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import pytree_nb as pt
from pytree_nb.core._libraries import h5py_private, torch_private
from pytree_nb.storage._native import hdf5_write

Plain = collections.namedtuple("Plain", "value unit")
REGISTER = {
    "jax": lambda cls: jax.tree_util.register_pytree_node(
        cls, lambda x: ([x.value], x.unit), lambda unit, xs: cls(*xs, unit)
    ),
    "torch": lambda cls: torch.utils._pytree.register_pytree_node(
        cls, lambda x: ([x.value], x.unit), lambda xs, unit: cls(*xs, unit)
    ),
    "optree": lambda cls: optree.register_pytree_node(
        cls, lambda x: ([x.value], x.unit), lambda unit, xs: cls(*xs, unit), namespace="any"
    ),
}
REGISTRIES = {
    "jax": "jax.tree_util.default_registry",
    "torch": "torch.utils._pytree.SUPPORTED_NODES",
    "optree": "optree.registry._NODETYPE_REGISTRY",
}


@pytest.mark.filterwarnings("ignore:PyTree type .* is a subclass of")
@pytest.mark.parametrize("library", REGISTER)
def test_a_namedtuple_that_a_library_registered_opens_and_builds_as_it_says(library):
    class Measure(Plain):
        pass

    REGISTER[library](Measure)
    tree = [Measure(np.ones(2), "m"), Plain(np.ones(2), np.ones(2))]
    with warnings.catch_warnings(action="error"):
        found = pt.map(lambda x: x + 1, tree)
        assert list(pt.stats(tree)) == ["0/0", "1/value", "1/unit"]
    assert_same(found, [Measure(np.full(2, 2.0), "m"), Plain(np.full(2, 2.0), np.full(2, 2.0))])


@pytest.mark.parametrize("library", REGISTRIES)
def test_a_registry_that_is_gone_leaves_other_work_alone(library, monkeypatch, tmp_path):
    monkeypatch.delattr(REGISTRIES[library])
    tree = {"w": np.ones(2), "layers": [np.float32(1), None, "text", 1.5]}
    with warnings.catch_warnings(action="error"):
        pt.save(tree, tmp_path / "plain.h5")
        assert_same(pt.restore(tmp_path / "plain.h5"), tree)
    with pytest.warns(UserWarning, match=f"cannot read the node types of {library}"):
        pt.save(Plain(np.ones(2), "m"), tmp_path / "named.h5")
        assert_same(pt.restore(tmp_path / "named.h5"), Plain(np.ones(2), "m"))


def test_h5py_s_lock_is_seen_by_the_thread_that_holds_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = 1
        seen = []
        for _ in file.items():
            other = threading.Thread(target=lambda: seen.append(h5py_private.holds_h5py_lock()))
            other.start()
            other.join()
            seen.append(h5py_private.holds_h5py_lock())
    assert [*seen, h5py_private.holds_h5py_lock()] == [False, True, False]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_pytorch_s_storages_are_told_apart(device):
    a, b = (torch.ones(2, device=device) for _ in "ab")
    ids = [torch_private.storage_id(x.untyped_storage()) for x in (a, a[1:], b)]
    assert ids[0] == ids[1] != ids[2]


def test_pytorch_s_store_and_shards_are_reached(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch_private.default_store().set("key", "value")
        assert torch_private.default_store().get("key") == b"value"
        local = torch.ones(2)
        tensor = DTensor.from_local(local, init_device_mesh("cpu", (1,)), [Shard(0)])
        assert torch_private.local_tensor(tensor).data_ptr() == local.data_ptr()
    finally:
        dist.destroy_process_group()
    assert torch_private.split_factor(_StridedShard(0, split_factor=3)) == 3
    assert torch_private.split_factor(Shard(0)) is None


COORDINATION = """
import os, socket, jax
from pytree_nb.core._libraries.jax_private import coordination_client
with socket.create_server(("127.0.0.1", 0)) as free:
    address = f"127.0.0.1:{free.getsockname()[1]}"
jax.distributed.initialize(
    address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
)
client = coordination_client()
for value in ("first", "second"):
    client.key_value_set("key", value, allow_overwrite=True)
print(client.key_value_try_get("key"))
client.key_value_delete("key")
try:
    client.key_value_try_get("key")
except RuntimeError as error:
    print("NOT_FOUND" in str(error), flush=True)
os._exit(0)  # some releases take a minute to shut the service down
"""


@pytest.mark.slow
def test_jax_s_coordination_service_is_reached():
    assert run(sys.executable, "-c", COORDINATION).split()[-2:] == ["second", "True"]


def test_no_other_file_names_a_private_module_of_these_libraries():
    private = re.compile(r"\b(jax|torch|optree|h5py)(\.\w+)*\._(src|pytree|objects)\b|\._cdata\b")
    files = [file for folder in ("core", "storage") for file in (REPOSITORY / folder).rglob("*.py")]
    found = {file.name for file in files if private.search(file.read_text())}
    assert found == {"h5py_private.py", "jax_private.py", "torch_private.py"}


def test_hdf5_writes_a_compressed_file_only_under_h5py_s_lock(tmp_path, monkeypatch):
    held, write = [], hdf5_write._FailureProofFile.write

    def watched(self, data):
        held.append(h5py_private.holds_h5py_lock())
        return write(self, data)

    monkeypatch.setattr(hdf5_write._FailureProofFile, "write", watched)
    pt.save({"w": np.arange(3_000_000)}, tmp_path / "a.h5", compress=True)
    assert set(held) == {True}
