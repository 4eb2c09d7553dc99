"""Refs, logs, histories, checks and averages work on a run that is no store of ours."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import pytree_nb as pt
from pytree_nb.storage._native.layouts import checkpoint_place
from pytree_nb.storage._open.contents import read_contents
from pytree_nb.storage._run import Run
from pytree_nb.storage._runs import history
from pytree_nb.storage._runs.log import log
from pytree_nb.storage._runs.protocol import BaseRun, HasRun, StepSummary
from pytree_nb.storage._runs.refs import open_step, resolve_ref

LOSSES = {10: 0.9, 20: 0.2, 30: 0.5, 40: 7.0}
WEIGHTS = {10: [1, 3], 20: [2, 6], 30: [6, 9], 40: [np.nan, 9]}


class FileRun(BaseRun):
    """Another tool's files in one folder, each named by its step."""

    def __init__(self, folder):
        self.folder = folder

    @property
    def path(self):
        return str(self.folder)

    def steps(self):
        return sorted(int(file.stem) for file in self.folder.glob("*.safetensors"))

    def summaries(self):
        best = min(self.steps(), key=LOSSES.get)
        return [
            StepSummary(x, metrics={"loss": LOSSES[x]}, tags=["first"] * (x == 10), best=x == best)
            for x in self.steps()
        ]

    def contents(self, step):
        return read_contents(checkpoint_place(self.folder / f"{step}.safetensors"))


@pytest.fixture
def run(tmp_path):
    for step, values in WEIGHTS.items():
        save_file({"w": np.array(values, "f4")}, tmp_path / f"{step}.safetensors")
    return FileRun(tmp_path)


@pytest.mark.parametrize(("ref", "step"), [("latest", 40), ("best", 20), ("first", 10), ("30", 30)])
def test_a_ref_opens_its_step(run, ref, step):
    opened = open_step(run, ref)
    assert resolve_ref(run, ref) == opened.step == step
    np.testing.assert_array_equal(opened["w"], WEIGHTS[step])


def test_a_wrong_ref_is_told_what_there_is(run, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no tag 'last'\. It has latest, best, first"):
        resolve_ref(run, "last")
    with pytest.raises(FileNotFoundError, match=r"no step 25\. The nearest are 10, 20, 30, 40"):
        resolve_ref(run, 25)
    with pytest.raises(FileNotFoundError, match="empty has no steps"):
        resolve_ref(FileRun(tmp_path / "empty"), "latest")


def test_the_log_has_the_runs_own_records_and_counts_nan_itself(run):
    rows = [[x[key] for key in ("step", "loss", "best", "tags", "nonfinite")] for x in log(run)]
    assert rows == [
        [10, 0.9, False, ["first"], 0],
        [20, 0.2, True, [], 0],
        [30, 0.5, False, [], 0],
        [40, 7.0, False, [], 1],
    ]
    assert history.first_nonfinite(run) == (40, ["w"])


def test_the_history_is_worked_out_from_the_files_that_can_be_read(run):
    (run.folder / "30.safetensors").write_bytes(b"")
    with pytest.warns(pt.PytreeWarning, match="Step 30 cannot be read"):
        rows = [(x["step"], x["mean"], x["nan"]) for x in history.history(run)]
    assert rows == [(10, 2, 0), (20, 4, 0), (40, 9, 1)]


def test_the_average_is_that_of_the_steps_that_the_refs_mean(run):
    assert pt.restore(Run(run).average(["first", "best", 30]))["w"].tolist() == [3, 6]


def test_an_object_that_has_a_run_is_a_source(run):
    source = HasRun()
    source._run = run
    np.testing.assert_array_equal(pt.restore(source)["w"], WEIGHTS[40])
    assert ("w", "nan", 40) in [(x.path, x.kind, x.step) for x in pt.check(source)]
