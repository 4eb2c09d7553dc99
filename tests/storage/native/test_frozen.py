"""What each released version of the format wrote still opens, whole."""

import pickle
import re
import shutil
import sys
import warnings

import frozen
import numpy as np
import own_types
import pytest
from environments import REPOSITORY, run
from exact import assert_same
from host_scenarios import weights

import pytree_nb as pt
from pytree_nb.core._tree.branch import BranchSource
from pytree_nb.core._tree.class_names import class_id
from pytree_nb.core._tree.registry import state_view
from pytree_nb.storage._native.manifest import VERSION

OWN_TYPES = REPOSITORY / "tests" / "frozen" / "v1" / "own_types"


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


@pytest.mark.parametrize("rank", [0, 1])
def test_a_checkpoint_has_the_values_of_each_process(folder, rank):
    expected = {"w": np.arange(4, dtype="f4"), "buffer": np.full(2, rank), "seen": [7] * rank}
    assert_same(pt.restore(folder / "processes.zarr", to="numpy", process=rank), expected)


def test_a_checkpoint_keeps_its_models_files(folder, tmp_path):
    pt.export(folder / "model.h5", out := tmp_path / "out")
    assert {name: (out / name).read_bytes() for name in frozen.MODEL_FILES} == frozen.MODEL_FILES
    assert not pt.diff(out, frozen.step(10))
    with pytest.raises(pt.CheckpointError, match="They lack head"):
        pt.export(folder / "model.h5", tmp_path / "part", where="!head")


def test_a_store_keeps_its_attempts_its_monitors_steps_and_its_former_best(folder, tmp_path):
    store = pt.Store(shutil.copytree(folder / "store-attempts", tmp_path / "run"), keep_last=1)
    rows = [(x["attempt"], x["monitor_step"], x["val"]) for x in store.log() if x["attempt"]]
    assert (rows, store.resolve("best")) == ([(1, 5, 0.1), (1, 10, 0.5), (2, 15, None)], 2)
    store.save(store.restore(1), metrics={"error": 0.9})
    assert store.steps() == [0, 2, 3]


def test_a_copy_of_a_store_keeps_the_metrics_of_its_pruned_steps(folder):
    store = pt.Store(folder / "store-pruned-copy")
    assert {x["step"]: x["loss"] for x in store.log()} == {1: 0.5, 2: 0.25, 3: 0.75, 4: 0.4}
    assert (store.steps(), store.restore("best")["w"].tolist()) == ([2, 4], [2, 2])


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


FRESH = """
import importlib, os, sys, warnings
import pytree_nb as pt

def restored(path):
    name = os.path.basename(path).partition(".")[0]
    # A checkpoint imports no class of a user's, nor of another library.
    for module in {"plain": ["frozen"], "frameworks": ["flax.core"]}.get(name, []):
        importlib.import_module(module)
    with warnings.catch_warnings(action="error", category=pt.PytreeWarning):
        if name.startswith("store"):
            return [pt.restore(f"{path}@{step}") for step in pt.Store(path).steps()]
        options = {"own_types": {"where": "instances"}, "sharded": {"to": "numpy"}}
        return pt.restore(path, **options.get(name, {}))
"""
SAMPLES = sorted(x for x in REPOSITORY.glob("tests/frozen/*/*") if x.suffix != ".pickle")


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda x: f"{x.parent.name}/{x.name}")
def test_a_process_that_has_loaded_nothing_else_reads_the_same(sample):
    code = FRESH + "print(ascii(restored(sys.argv[1])))"
    found = run(sys.executable, "-c", code, sample, cwd=REPOSITORY / "tests" / "support")
    exec(FRESH, names := {})
    own = ascii(names["restored"](str(sample)))
    assert re.sub(r" at 0x\w+", "", found.strip()) == re.sub(r" at 0x\w+", "", own)


def test_each_of_our_public_nodes_is_found_in_a_fresh_process_and_nothing_else_is_imported():
    classes = [getattr(module, name) for module in (pt, pt.core) for name in dir(module)]
    nodes = [x for x in classes if isinstance(x, type) and state_view(x)]
    names = [class_id(x) for x in nodes if not issubclass(x, BranchSource)]
    assert len(names) > 10
    code = """
import os, sys
from pytree_nb.core._tree.class_names import find_class
before = set(sys.modules)
for name in ("json.tool:Change", "pytree_nb._cli:Change2", "pytree_nb:Browser", "pytree_nb:Store"):
    assert find_class(name) is None and set(sys.modules) == before, name
for name in sys.argv[1:]:
    if not os.fork():  # so that none is found only because another has loaded its module
        print(find_class(name).__name__, flush=True)
        os._exit(0)
    os.wait()
"""
    found = run(sys.executable, "-c", code, *names)
    assert found.split() == [name.partition(":")[2] for name in names]


def test_our_own_classes_restore_as_themselves():
    restored = pt.restore(OWN_TYPES.with_suffix(".h5"), where="instances")["instances"]
    assert restored == own_types.instances()
    assert type(restored["all_stats"]) is type(pt.stats({}))


def test_our_own_classes_and_functions_are_saved_under_their_released_names(tmp_path):
    def names(path):
        return set(re.findall(rb"pytree_nb[\w.]*:\w+", path.read_bytes()))

    with pytest.warns(UserWarning, match="stand-ins for <function pytree_nb"):
        functions = pt.restore(OWN_TYPES.with_suffix(".h5"))["functions"]
    assert {type(x) for x in functions.values()} == {pt.core.Partial}
    present = own_types.functions(functions)
    assert [x.func for x in functions.values()] == [x.func for x in present.values()]
    pt.save([own_types.instances(), present], tmp_path / "new.h5")
    assert names(tmp_path / "new.h5") == names(OWN_TYPES.with_suffix(".h5"))


def test_pickled_treedefs_keys_and_results_load_in_a_fresh_process():
    file = OWN_TYPES.with_suffix(".pickle")
    code = f"import pickle; print(pickle.load(open({str(file)!r}, 'rb'))['keys'][0])"
    assert run(sys.executable, "-c", code).strip() == "['w']"
    found, expected = pickle.loads(file.read_bytes()), own_types.pickled()
    assert repr(found.pop("tables")) == repr(expected.pop("tables"))
    assert found == expected


def test_the_modules_that_pickles_name_offer_no_private_function():
    from pytree_nb.core._analysis.stats import leaf_stats

    former = sys.modules["pytree_nb.core._stats"]
    assert former.LeafStats is pt.LeafStats
    assert not hasattr(former, leaf_stats.__name__)
