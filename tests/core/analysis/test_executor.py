import multiprocessing
import os
import pickle
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import cloudpickle
import numpy as np
import psutil
import pytest
from cluster import dask_cluster
from exact import assert_same
from safetensors.numpy import save_file

import pytree_nb as pt

pytestmark = pytest.mark.slow
LOOPBACK = "127.0.0.1"
SHAPE = (6000, 3000)  # 72 MB, so that one array is several tasks


class Metered(Executor):
    """Counts the bytes that go to an executor and come back."""

    def __init__(self, executor):
        self.executor, self.sent, self.futures = executor, 0, []

    def submit(self, *call):
        self.sent += len(cloudpickle.dumps(call))
        self.futures.append(self.executor.submit(*call))
        return self.futures[-1]

    def traffic(self):
        return self.sent + sum(len(pickle.dumps(future.result())) for future in self.futures)


@pytest.fixture(scope="module")
def client():
    with dask_cluster() as client:
        # Importing reads files too, which must not count as reading arrays.
        client.run(exec, "import h5py, pytree_nb._api.analysis")
        yield client


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("executor"), np.random.default_rng(0)
    a = {"big": rng.random(SHAPE, "f4"), "old": rng.random(9), "empty": np.zeros((0, 2))}
    a |= {f"small{i}": rng.random(4) for i in range(300)}
    b = {"new" if path == "old" else path: values for path, values in a.items()}
    b["big"] = a["big"].copy()
    b["big"][-1, -1] = a["big"][0, 0] = 9
    pt.save(a, folder / "a.h5")
    pt.save(b, folder / "b.zarr")
    save_file(b, folder / "b.safetensors")
    return folder, a, b


def bytes_read():
    return psutil.Process().io_counters().read_chars


def on_cluster(client, ask):
    """The answer, and the bytes that the client handled and that each worker read."""
    executor = Metered(client.get_executor())

    def workers():
        return client.run(lambda: psutil.Process().io_counters().read_chars)

    before, here = workers(), bytes_read()
    answer = ask(executor)
    handled = bytes_read() - here + executor.traffic()
    return answer, handled, [count - before[name] for name, count in workers().items()]


def test_the_cluster_is_two_processes_on_loopback_without_dashboards(client):
    workers = client.run(lambda dask_worker: (os.getpid(), dask_worker._dashboard)).values()
    assert [dashboard for _, dashboard in workers] == [False, False]
    assert len({os.getpid(), *(pid for pid, _ in workers)}) == 3
    for pid, _ in workers:
        assert {socket.laddr.ip for socket in psutil.Process(pid).net_connections()} == {LOOPBACK}
    assert client.cluster.scheduler.http_server.address == LOOPBACK


@pytest.mark.parametrize("name", ["b.zarr", "b.safetensors"])
def test_workers_read_for_themselves(client, saved, name):
    folder, a, b = saved
    first, second, nbytes = pt.open(folder / "a.h5"), pt.open(folder / name), a["big"].nbytes

    found, handled, read = on_cluster(client, lambda pool: pt.stats(second, executor=pool))
    assert handled < nbytes / 50 and sum(read) >= nbytes
    assert dict(found) == dict(pt.stats(second))
    assert found["big"].mean == pytest.approx(b["big"].mean(dtype="f8"), rel=1e-12)

    found, handled, read = on_cluster(client, lambda pool: pt.diff(first, second, executor=pool))
    assert handled < nbytes / 50 and sum(read) >= 2 * nbytes
    assert (list(found.changed), found.renamed) == (["big"], {"old": "new"})
    assert found.changed["big"].differing == 2
    assert found.changed["big"].max_abs == 9 - float(min(a["big"][-1, -1], b["big"][0, 0]))


def test_a_lazy_map_is_computed_on_the_workers(client, saved):
    folder, a, _ = saved
    doubled = pt.map(lambda x: x * 2, pt.open(folder / "a.h5"), where="big")
    found, handled, _ = on_cluster(client, lambda pool: pt.stats(doubled, "big", executor=pool))
    assert found["big"].max == 18
    assert handled < a["big"].nbytes / 50


@pytest.mark.parametrize("compress", [False, True])
def test_a_lazy_map_is_saved_by_the_workers(client, saved, compress, tmp_path):
    folder, a, _ = saved
    source, path = pt.open(folder / "a.h5"), tmp_path / "doubled.zarr"
    tree = {"mapped": pt.map(lambda x: x * 2, source, where=["big", "small1"]), "live": np.ones(2)}
    _, handled, read = on_cluster(
        client, lambda pool: pt.save(tree, path, executor=pool, compress=compress)
    )
    assert handled < a["big"].nbytes / 50 and sum(read) >= a["big"].nbytes
    expected = a | {"big": a["big"] * 2, "small1": a["small1"] * 2}
    assert_same(pt.restore(path), {"mapped": expected, "live": np.ones(2)})


def test_a_function_that_fails_on_a_worker_saves_nothing(client, saved, tmp_path):
    failing = pt.map(lambda x: x[10**9], pt.open(saved[0] / "a.h5"), where="old")
    with pytest.raises(IndexError):
        pt.save(failing, tmp_path / "x.zarr", executor=client.get_executor())
    with pytest.raises(pt.CheckpointError, match=r"needs a \.zarr path"):
        pt.save(failing, tmp_path / "x.h5", executor=client.get_executor())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.h5", "b.zarr"])
def test_workers_verify_for_themselves(client, saved, name):
    nbytes = saved[1]["big"].nbytes
    _, handled, read = on_cluster(client, lambda pool: pt.verify(saved[0] / name, executor=pool))
    assert handled < nbytes / 50 and sum(read) >= nbytes


@pytest.mark.parametrize("ask", [pt.stats, pt.verify])
def test_damage_found_by_a_worker_names_the_leaf(client, ask, tmp_path):
    pt.save({"sound": np.ones(9), "hurt": np.ones(9)}, tmp_path / "x.zarr")
    (tmp_path / "x.zarr/hurt/c.0").write_bytes(bytes(72))
    with pytest.raises(pt.CorruptCheckpointError) as caught:
        ask(tmp_path / "x.zarr", executor=client.get_executor())
    assert caught.value.paths == ["hurt"]


def test_a_relative_path_means_the_same_on_the_workers(client, saved, monkeypatch):
    monkeypatch.chdir(saved[0])
    found = pt.stats("a.h5", "old", executor=client.get_executor())
    assert found["old"].max == saved[1]["old"].max()


@pytest.mark.parametrize(
    "make",
    [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, multiprocessing.get_context("spawn"))],
    ids=["threads", "processes"],
)
def test_the_standard_pools_compare_a_live_tree_with_a_file(saved, make):
    folder, a, _ = saved
    with make(1) as pool:
        found = pt.diff(a, folder / "b.zarr", executor=pool)
    assert (found.changed["big"].differing, found.renamed) == (2, {"old": "new"})


def test_what_is_no_executor_is_refused():
    with pytest.raises(TypeError, match="Executor; got int"):
        pt.stats({"w": np.ones(2)}, executor=4)


def test_a_dask_client_serves_as_its_own_executor(client, saved):
    assert pt.stats(saved[0] / "a.h5", "big", executor=client)["big"].max == 9
