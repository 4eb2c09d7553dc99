"""PyTorch files that hold the objects of Lightning, OmegaConf and torchao."""

import re
import subprocess
import sys

import pytest
import torch
from environments import REPOSITORY
from exact import assert_same
from omegaconf import OmegaConf
from torch import nn

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("ignore:Restored with stand-ins")
CONFIG = {"model": {"width": 4, "sizes": [1, {"a": None}]}, "name": "${model.width}", "to": "???"}


@pytest.mark.parametrize("protocol", [2, 5])
def test_an_omegaconf_config_reads_as_its_keys_and_values(protocol, tmp_path):
    config = OmegaConf.create(CONFIG)
    torch.save({"cfg": config, "part": config.model}, tmp_path / "m.pt", pickle_protocol=protocol)
    leaves = {"model/width": 4, "model/sizes/0": 1, "name": "${model.width}", "to": "???"}
    assert dict(pt.open(tmp_path / "m.pt")["cfg"]) == leaves
    assert pt.restore(tmp_path / "m.pt")["part"].sizes[1].a is None
    shown = repr(pt.show(tmp_path / "m.pt"))
    assert re.search(r"width +int += 4", shown) and "_parent" not in shown
    pt.save(pt.open(tmp_path / "m.pt"), tmp_path / "m.h5")
    assert pt.restore(tmp_path / "m.h5")["cfg"].model.width == 4


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (REPOSITORY / "docs" / "pytorch-files.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert_same(names["fresh"].state_dict(), names["model"].state_dict())
    assert (names["loss"].reduction, names["rows"].shape) == ("sum", (2, 4))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_on_the_hub_opens_in_few_requests(hub, tmp_path):
    import torch.distributed.checkpoint as dcp

    weights = {f"w{i}": torch.rand(100, 500) for i in range(30)}
    dcp.save(weights | {f"n{i}": i for i in range(100)}, checkpoint_id=tmp_path / "d", no_dist=True)
    hub.push({f"step/{file.name}": file.read_bytes() for file in (tmp_path / "d").iterdir()})
    opened = pt.open("hf://org/model/step")
    assert opened["n99"] == 99
    assert_same(opened["w20"][50], weights["w20"][50].numpy())
    assert len(hub.cdn.requests) < 15
    assert hub.cdn.sent < 600_000


LIGHTNING = """
import functools, sys, lightning as L, torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from omegaconf import OmegaConf

class Task(L.LightningModule):
    def __init__(self, cfg, net, loss, optimizer):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.loss = net, loss
    def training_step(self, batch):
        self.log("loss", loss := self.loss(self.net(batch), batch))
        return loss
    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

net, optimizer = torch.nn.Linear(4, 4), functools.partial(torch.optim.Adam, lr=0.25)
task = Task(OmegaConf.create({"data": {"size": 8}}), net, torch.nn.HuberLoss(delta=2.0), optimizer)
callbacks = [ModelCheckpoint(sys.argv[1], monitor="loss", save_last=True), EarlyStopping("loss")]
trainer = L.Trainer(max_epochs=2, callbacks=callbacks, logger=False, accelerator="cpu", devices=1)
trainer.fit(task, torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
trainer.save_checkpoint(sys.argv[1] + "/end.ckpt", weights_only=False)
torch.save([task.state_dict(), callbacks[0].best_model_score], sys.argv[1] + "/expected.pt")
torch.save(task, sys.argv[1] + "/whole.pt")
"""


@pytest.mark.slow
def test_a_lightning_checkpoint_opens_with_its_hyperparameters_and_callbacks(tmp_path):
    subprocess.run([sys.executable, "-c", LIGHTNING, tmp_path], check=True, cwd=tmp_path)
    weights, best = torch.load(tmp_path / "expected.pt")
    found = pt.restore(path := tmp_path / "end.ckpt")
    assert_same(found["state_dict"], weights)
    assert_same(dict(pt.restore(tmp_path / "whole.pt")), dict(weights))
    given = found["hyper_parameters"]
    assert (given["cfg"].data.size, given["loss"].delta, found["global_step"]) == (8, 2.0, 4)
    assert given["optimizer"].keywords == {"lr": 0.25}
    assert list(given["net"]) == ["weight", "bias"]
    scores = [x["best_model_score"] for x in found["callbacks"].values() if "dirpath" in x]
    assert_same(scores, [best])
    fresh = nn.ModuleDict({"net": nn.Linear(4, 4)})
    pt.restore(pt.open(path)["state_dict"], like=fresh)
    assert_same(fresh.state_dict(), weights)
    pt.save(pt.open(path), tmp_path / "end.h5")
    assert not pt.diff(path, tmp_path / "end.h5")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchao_s_weights_are_stand_ins_or_real_as_its_classes_are_allowed(tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, fresh = nn.Linear(64, 64), nn.Linear(64, 64)
    for each in (model, fresh):
        quantize_(each, Int8WeightOnlyConfig())
    torch.save(model.state_dict(), tmp_path / "q.pt")
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp", no_dist=True)
    pt.restore(tmp_path / "q.pt", like=fresh)
    assert torch.equal(fresh(torch.eye(64)), model(torch.eye(64)))

    monkeypatch.setattr(torch.serialization, "get_safe_globals", list)  # as without torchao
    for path in (tmp_path / "q.pt", tmp_path / "dcp"):
        assert isinstance(pt.open(path)["weight/qdata"], pt.LazyArray)
        weight = pt.restore(path)["weight"]
        assert repr(weight).startswith("StandIn[Int8Tensor]")
        assert_same([weight.qdata, weight.scale], [model.weight.qdata, model.weight.scale])
        assert (weight.block_size, weight.dtype, weight.shape) == ([1, 64], torch.float32, (64, 64))
    with pytest.raises(pt.MismatchError, match="weight/qdata"):
        pt.restore(tmp_path / "q.pt", like=nn.Linear(64, 64))
