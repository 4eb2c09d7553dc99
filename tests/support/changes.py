"""Each kind of change to a checkpoint or a store, and the states that it may leave if cut short."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import pytree_nb as pt

FORMATS = ("hdf5", "zarr")
SUFFIXES = {"hdf5": ".h5", "zarr": ".zarr"}


def weights(version, size=6):
    """A tree that tells its version in every leaf but one, which steps can share."""
    return {"w": np.arange(size) * 3 + version, "frozen": np.arange(size) / 2, "version": version}


def version_of(tree):
    """Fails unless the tree is one version, whole."""
    expected = weights(tree["version"], len(tree["w"]))
    assert tree.keys() == expected.keys()
    assert all(np.array_equal(tree[key], expected[key]) for key in expected), "a torn tree"
    return tree["version"]


def model_in(folder, format):
    return Path(folder, "runs", "model" + SUFFIXES[format])


def store_in(folder, format=None, **options):
    return pt.Store(Path(folder, "runs", "store"), format=format, **options)


def _read(source):
    pt.verify(source)
    return version_of(pt.restore(source))


def model_state(folder, format):
    """Its version, or None if there is none."""
    try:
        return _read(model_in(folder, format))
    except FileNotFoundError:
        return None


def store_state(folder, format):
    """The version at each step, and the step of each tag."""
    store = store_in(folder)
    return {step: _read(store.open(step)) for step in store.steps()} | store.tags()


def _three_steps(folder, format):
    store = store_in(folder, format)
    for step in (1, 2, 3):
        store.save(weights(step), step, tags={1: ["a"], 2: [], 3: ["c"]}[step])


def _one_model(folder, format):
    pt.save(weights(1), model_in(folder, format))


def _in_background(folder, format):
    with store_in(folder) as store:
        store.save(weights(4), background=True)


@dataclass
class Change:
    """`states` starts with the one before, and ends with the one after."""

    prepare: Callable
    act: Callable
    look: Callable
    states: list


def _of_store(act, *states):
    return Change(_three_steps, lambda x, _: act(x), store_state, [_THREE, *states])


_THREE = {1: 1, 2: 2, 3: 3, "a": 1, "c": 3}
_FOUR = _THREE | {4: 4}
CHANGES = {
    "save": Change(lambda *_: None, _one_model, model_state, [None, 1]),
    "overwrite": Change(
        _one_model,
        lambda x, format: pt.save(weights(2), model_in(x, format), overwrite=True),
        model_state,
        [1, 2],
    ),
    "first step": Change(
        lambda *_: None,
        lambda x, format: store_in(x, format).save(weights(1), 1),
        store_state,
        [{}, {1: 1}],
    ),
    "background step": Change(_three_steps, _in_background, store_state, [_THREE, _FOUR]),
    "overwrite step": _of_store(
        lambda x: store_in(x).save(weights(7), 3, overwrite=True), _THREE | {3: 7}
    ),
    "prune": _of_store(
        lambda x: store_in(x, keep_last=1).save(weights(4), 4, tags="d"),
        _FOUR,
        _FOUR | {"d": 4},
        {1: 1, 3: 3, 4: 4, "a": 1, "c": 3, "d": 4},
    ),
    "tag": _of_store(lambda x: store_in(x).tag(2, "a"), _THREE | {"a": 2}),
    "untag": _of_store(lambda x: store_in(x).untag("a"), {1: 1, 2: 2, 3: 3, "c": 3}),
    "delete": _of_store(lambda x: store_in(x).delete(3), {1: 1, 2: 2, "a": 1}),
    "rewind": _of_store(lambda x: store_in(x).rewind(1), {1: 1, "a": 1}),
}


def debris(folder):
    """The hidden files and folders below `folder`, other than a store's lock."""
    found = [os.path.relpath(path, folder) for path in Path(folder).rglob(".*")]
    return sorted(path for path in found if not path.endswith(".pytree-lock"))


def write_again(change, folder, format, state):
    """Fails unless the next write works, and keeps all of `state` that it does not replace."""
    if change.look is model_state:
        pt.save(weights(9), model_in(folder, format), overwrite=True)
        assert version_of(pt.restore(model_in(folder, format))) == 9
    else:
        step = store_in(folder, format).save(weights(9))
        assert step == max((key for key in state if isinstance(key, int)), default=-1) + 1
        store = store_in(folder)
        assert {*store.steps(), *store.tags()} == {*state, step}
        assert version_of(store.restore()) == 9


def fresh_copies(change, format, parent):
    """Yields the same folder again and again, each time as it is before the change."""
    model, folder = Path(parent, "before"), Path(parent, "work")
    model.mkdir()
    change.prepare(model, format)
    while True:
        shutil.rmtree(folder, ignore_errors=True)
        yield shutil.copytree(model, folder)
