"""What each released version of the format wrote still opens, whole."""

import shutil
import warnings

import frozen
import pytest
from environments import REPOSITORY
from exact import assert_same
from host_scenarios import weights

import pytree_nb as pt
from pytree_nb.storage._manifest import VERSION


@pytest.fixture(params=range(1, VERSION + 1), ids="v{}".format)
def folder(request):
    with warnings.catch_warnings(action="error"):
        yield REPOSITORY / "tests" / "frozen" / f"v{request.param}"


@pytest.mark.parametrize("suffix", frozen.SUFFIXES.values())
def test_a_checkpoint_restores_exactly(folder, suffix):
    plain, packed = folder / f"plain{suffix}", folder / f"packed{suffix}"
    found = pt.restore(plain)
    assert_same(found, frozen.tree())
    assert found["params"]["tied"] is found["params"]["kernel"]
    assert pt.open(plain).metadata == frozen.METADATA
    assert_same(pt.restore(packed), frozen.tree()["params"])
    pt.verify(plain)
    pt.verify(packed)


@pytest.mark.parametrize("suffix", frozen.SUFFIXES.values())
def test_the_arrays_and_nodes_of_frameworks_restore_exactly(folder, suffix):
    with warnings.catch_warnings(action="ignore"):  # the frameworks' own, on import
        expected = frozen.framework_tree()
    assert_same(pt.restore(folder / f"frameworks{suffix}"), expected)


def test_a_checkpoint_written_in_shards_by_two_processes_restores(folder):
    assert_same(pt.restore(folder / "sharded.zarr", to="numpy"), {"grid": weights()["grid"]})


@pytest.mark.parametrize("format", frozen.SUFFIXES)
def test_a_store_keeps_its_history_and_takes_new_steps(folder, format, tmp_path):
    store = pt.Store(shutil.copytree(folder / f"store-{format}", tmp_path / "store"))
    assert (store.format, store.steps(), store.tags()) == (format, [10, 20, 30], {"first": 10})
    for ref, number in {"first": 10, "best": 20, "latest": 30}.items():
        assert_same(store.restore(ref), frozen.step(number))
    assert store.open(20).metrics == {"loss": 0.25}
    assert [row["max"] for row in store.history("head")] == [10, 20, 30]
    assert store.first_nonfinite() == (30, ["head"])
    assert store.save(frozen.step(31)) == 31
    assert_same(store.restore(), frozen.step(31))
