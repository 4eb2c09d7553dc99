"""Real runs of the Trainer and of Lightning, each killed and resumed."""

import signal
import subprocess
import sys

import h5py
import pytest
import torch
import trainer_jobs as jobs

import pytree_nb as pt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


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
    with pytest.warns(pt.PytreeWarning, match="from step 4.* are hidden"):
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
    with pytest.warns(pt.PytreeWarning, match="from step 4.* are hidden"):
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


def test_lightnings_uneven_optimizers_and_its_metrics_are_filed_under_their_own_steps(tmp_path):
    import lightning as pl

    from pytree_nb.integrations.lightning import CheckpointIO, MonitorCallback

    truth = {}

    class Gan(pl.LightningModule):
        def __init__(self, activation):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.g, self.d = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
            self.automatic_optimization = False

        def training_step(self, batch, _):
            for name in "dddg":
                (optimizer := self.optimizers()[name == "d"]).zero_grad()
                self.manual_backward(self.d(self.g(batch)).square().mean())
                optimizer.step()
                weight = getattr(self, name).weight
                truth[self.global_step, f"weights/{name}.weight"] = weight.norm().item()

        def validation_step(self, batch, _):
            self.log("checked_at", float(self.global_step))

        def configure_optimizers(self):
            return [torch.optim.SGD(x.parameters(), 0.1) for x in (self.g, self.d)]

    data = torch.utils.data.DataLoader(torch.randn(5, 2))
    trainer = pl.Trainer(
        callbacks=[MonitorCallback(tmp_path / "records", every=8)],
        plugins=[CheckpointIO()],
        default_root_dir=tmp_path,
        max_epochs=1,
        val_check_interval=2,
        accelerator="cpu",
        logger=False,
    )
    with pytest.warns(pt.PytreeWarning, match="cannot give back the hyperparameter activation"):
        trainer.fit(Gan(torch.nn.ReLU), data, data)
    store = pt.Store(tmp_path / "records")
    found = {(x["step"], x["path"]): x["l2"] for x in store.history("weights/*.weight")}
    assert sorted(step for step, _ in found) == [8, 9, 16, 17]
    assert found == pytest.approx({key: truth[key] for key in found})
    assert {x["step"]: x["checked_at"] for x in store.log() if x["checked_at"]} == {8: 8, 16: 16}
