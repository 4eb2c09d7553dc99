"""A run that is saved, and resumed in a new process, goes on bit for bit."""

import json
import sys

import pytest
import training
from environments import copy_of_source, python_with, run

import pytree_nb as pt

pytestmark = pytest.mark.slow
WITHOUT_FRAMEWORKS = """
import importlib.util, json, sys, warnings
import numpy as np
import pytree_nb as pt

assert not any(map(importlib.util.find_spec, ["jax", "torch", "flax"]))
path, again = sys.argv[1:]
with warnings.catch_warnings(record=True, action="always") as caught:
    state = pt.restore(path)
arrays = pt.select(state, lambda _, leaf: hasattr(leaf, "shape"))
assert {type(leaf) for leaf in arrays.values()} == {np.ndarray}
pt.save(state, again)
print(json.dumps([repr(pt.show(path)), [str(w.message) for w in caught], list(arrays)]))
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    source = copy_of_source(tmp_path_factory.mktemp("source"))
    return python_with(source, tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module", params=["linen", "nnx", "equinox", "haiku", "torch"])
def broken_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    state, step = getattr(training, request.param)(seed=0)
    state, _ = training.train(state, step, 3)
    for name in ("state.h5", "state.zarr"):
        pt.save(state, folder / name)
    return request.param, folder, training.train(state, step, 4)[1]


def test_the_losses_are_those_of_an_unbroken_run(broken_run):
    name, folder, losses = broken_run
    assert len(set(losses)) == 4
    resumed = json.loads(run(sys.executable, training.__file__, name, folder))
    assert resumed == {".h5": losses, ".zarr": losses}


@pytest.mark.parametrize("file", ["state.h5", "state.zarr"])
def test_it_is_shown_and_restored_with_no_framework_installed(
    broken_run, bare_python, tmp_path, file
):
    name, folder, _ = broken_run
    printed = run(
        bare_python, "-c", WITHOUT_FRAMEWORKS, folder / file, tmp_path / file, cwd=tmp_path
    )
    shown, warned, paths = json.loads(printed)
    assert {"haiku": "linear_0", "linen": "kernel", "nnx": "kernel"}.get(name, "weight") in shown
    assert len(warned) == 1
    assert "restored as NumPy arrays" in warned[0]
    assert paths == list(pt.select(pt.open(folder / file), lambda _, x: hasattr(x, "shape")))
    assert not pt.diff(folder / file, tmp_path / file).changed
