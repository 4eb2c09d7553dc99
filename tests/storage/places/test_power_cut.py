"""The order of writes, syncs and renames, checked against a model of a power cut."""

import sys

import pytest
from changes import CHANGES, FORMATS
from forks import isolated, memory_folder
from patches import patch
from power_cut import Trial, faults_of, faults_without_each_sync

from pytree_nb.storage._places import local

pytestmark = pytest.mark.slow
CASES = [
    *((name, format, "native") for name in CHANGES for format in FORMATS),
    *((name, "zarr", "no exchange") for name in ("overwrite", "overwrite step")),
    *(("save", "hdf5", system) for system in ("no exchange", "bare")),
    ("prune", "zarr", "bare"),
]


@pytest.mark.parametrize(("name", "format", "system"), CASES)
def test_a_cut_leaves_a_whole_state_and_after_the_call_the_new_one(name, format, system):
    assert isolated(faults_of, name, format, system) == []


@pytest.mark.parametrize(
    ("name", "format"), [("save", "zarr"), ("overwrite", "hdf5"), ("tag", "hdf5")]
)
def test_the_model_fails_when_any_one_sync_is_left_out(name, format):
    faults = isolated(faults_without_each_sync, name, format)
    assert len(faults) >= 2  # at least a file's and a folder's
    assert None not in faults


def _with_one_sync_for_all():
    patch(local, "_MANY_FILES", 0)
    with memory_folder() as parent:
        trial = Trial(CHANGES["overwrite"], "zarr", parent)
        without = [event for event in trial.events if event != ("sync", None)]
        return list(trial.faults(trial.events)), next(trial.faults(without), None)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has syncfs")
def test_one_sync_of_the_file_system_stands_for_those_of_many_files():
    faults, without_it = isolated(_with_one_sync_for_all)
    assert faults == []
    assert without_it is not None
