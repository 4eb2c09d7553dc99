"""Real runs of the Trainer and of Lightning, each killed and resumed."""

import signal
import subprocess
import sys

import h5py
import pytest
import torch
import trainer_jobs as jobs

import pytree_nb as pt

pytestmark = [pytest.mark.trial, pytest.mark.filterwarnings("ignore::UserWarning")]


def killed(job, folder):
    done = subprocess.run([sys.executable, jobs.__file__, job, folder], check=False)
    assert done.returncode == -signal.SIGKILL


def records(folder, *keys):
    store = pt.Store(folder / "records")
    return store.history(), [[row[key] for key in ("step", *keys)] for row in store.log()]


def test_the_trainers_records_are_those_of_an_unbroken_run(tmp_path):
    whole = jobs.hugging_face(tmp_path / "whole")
    killed("hugging_face", folder := tmp_path / "broken")
    assert max(row["step"] for row in pt.history(folder / "records")) == 6
    with pytest.warns(pt.PytreeWarning, match="after step 4 are hidden"):
        jobs.hugging_face(folder, resume=True)
    history, log = records(folder, "loss")
    assert (history, log) == records(tmp_path / "whole", "loss")
    logged = [x for x in whole.state.log_history if "loss" in x]
    assert log == [[x["step"], x["loss"]] for x in logged]
    grads = [x["l2"] for x in history if x["step"] == 8 and x["path"].startswith("grads/")]
    assert torch.tensor(grads).norm().item() == pytest.approx(logged[-1]["grad_norm"], rel=1e-5)


def test_lightning_resumes_from_our_format_and_its_records_are_those_of_an_unbroken_run(tmp_path):
    whole = jobs.lightning(tmp_path / "whole").lightning_module
    killed("lightning", folder := tmp_path / "broken")
    (last,) = folder.glob("*.ckpt")
    with h5py.File(last) as file:
        assert file["state_dict/layer.weight"].shape == (5, 3)
    with pytest.warns(pt.PytreeWarning, match="after step 4 are hidden"):
        resumed = jobs.lightning(folder, resume=last).lightning_module
    assert not pt.diff(resumed, whole)
    history, log = records(folder, "loss")
    assert (history, log) == records(tmp_path / "whole", "loss")
    assert log == [[step, pytest.approx(x)] for step, x in whole.losses.items()]
    assert {x["step"] for x in history if x["path"] == "activations/layer"} == {2, 4, 6, 8}
    (last,) = folder.glob("*step=8.ckpt")
    loaded = jobs.lightning_module().load_from_checkpoint(last)
    assert loaded.hparams.width == 5
    assert not pt.diff(loaded, whole)
    assert pt.open_run(folder).steps() == [4, 8]


def test_a_checkpoint_that_lightning_wrote_itself_still_loads(tmp_path):
    first = jobs.lightning(tmp_path, plugins=[], max_epochs=1).lightning_module
    (file,) = tmp_path.glob("*.ckpt")
    assert not pt.diff(jobs.lightning_module().load_from_checkpoint(file), first)
    assert jobs.lightning(tmp_path, resume=file).global_step == 8
