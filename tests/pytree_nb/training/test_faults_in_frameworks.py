"""Faults and their sound twins under the Trainer, Lightning and several processes."""

import os
import subprocess
import sys

import pytest
import torch
import trainer_jobs as jobs
from faulty_training import Net

import pytree_nb as pt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def kinds(store):
    return [x.kind for x in pt.check(store)]


def with_callback(model, folder, **settings):
    from pytree_nb.integrations.transformers import MonitorCallback

    jobs.trained(model, folder, [MonitorCallback(folder / "records", every=4)], **settings)
    return folder / "records"


BUSY = {
    "warmup_steps": 4,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": True,
    "eval_strategy": "steps",
    "eval_steps": 3,
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("GPT2", {}),
        ("OPT", {"ffn_dim": 32, "word_embed_proj_dim": 16}),
        ("Mixtral", {"num_local_experts": 64, "num_experts_per_tok": 1}),
    ],
)
def test_the_trainer_is_sound(tmp_path, family, settings):
    assert not kinds(with_callback(jobs.llama(family, **settings), tmp_path, **BUSY))


def test_lora_on_a_bfloat16_model_is_sound(tmp_path):
    import peft

    model = peft.get_peft_model(jobs.llama().bfloat16(), peft.LoraConfig(lora_dropout=0.1))
    assert not kinds(with_callback(model, tmp_path, **BUSY))


def test_the_trainer_in_pure_bfloat16_is_named_after_its_warm_up(tmp_path):
    (found,) = pt.check(
        with_callback(jobs.llama().bfloat16(), tmp_path, warmup_steps=2, learning_rate=1e-3)
    )
    assert found.kind == "rounded_away" and "model.layers.*.input_layernorm.weight" in found.path


def test_an_optimizer_of_flat_copies_as_in_deepspeed_leaves_the_weights_to_record(tmp_path):
    model, flat = jobs.llama(), torch.zeros(5, requires_grad=True)
    with pytest.warns(pt.PytreeWarning, match="as under DeepSpeed"):
        store = with_callback(model, tmp_path, optimizer=torch.optim.Adam([flat]), logging_steps=3)
    rows = pt.history(store, "*lm_head.weight")
    assert [(x["path"], x["step"]) for x in rows] == [
        ("weights/lm_head.weight", n) for n in (4, 8, 12)
    ]
    assert [x["step"] for x in pt.log(store) if x.get("loss")] == [3, 6, 9, 12]


@pytest.mark.parametrize("fault", [None, "same_input", "no_gradient"])
def test_lightning(tmp_path, fault):
    import lightning as pl

    from pytree_nb.integrations.lightning import MonitorCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net("conv")
            self.extra = torch.nn.Linear(1, 1) if fault == "no_gradient" else None

        def training_step(self, batch, _):
            return self.net(batch).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = torch.ones(64, 3, 6).cumsum(2) if fault == "same_input" else torch.randn(64, 3, 6)
    loader = torch.utils.data.DataLoader(data, 8)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    pl.Trainer(
        callbacks=[MonitorCallback(tmp_path, every=4)],
        max_epochs=3,
        accumulate_grad_batches=2,
        accelerator="cpu",
        **quiet,
    ).fit(Module(), loader, loader)
    assert kinds(tmp_path) == ([fault] if fault else [])


RANK = """
import contextlib, sys, torch, torch.distributed as dist, pytree_nb as pt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from faulty_training import Net
rank, port, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
for name in sys.argv[4:]:
    torch.manual_seed(rank if name == "ensemble" else 0)
    model = net = Net("mlp")
    if name.startswith("ddp"):
        model = DistributedDataParallel(net, gradient_as_bucket_view="views" in name)
    elif name.startswith("sharded"):
        shape = (2, 1) if "copies" in name else (1, 2)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b"))
        for part in (*net.blocks, net):
            fully_shard(part, mesh=mesh)
    torch.manual_seed(rank)
    rate = 1e-3 * (1 + rank * ("own rate" in name))
    optimizer = torch.optim.Adam(net.parameters(), rate)
    is_watched = not (rank and "first only" in name)
    store = f"{folder}/other" if rank and "own store" in name else f"{folder}/{name}"
    monitor = is_watched and pt.monitor(net, optimizer, store, every=4)
    with monitor or contextlib.nullcontext():
        for _ in range(8):
            if "unzeroed" not in name:
                optimizer.zero_grad("in place" not in name)
            for _ in range(2):
                (net if "bypassed" in name else model)(net.batch()).square().mean().backward()
            optimizer.step()
        dist.barrier()
dist.destroy_process_group()
"""

EXPECTED = {
    "ddp": [],
    "ddp, views, in place": [],
    "ddp, bypassed, own store": ["replicas_differ"],
    "ddp, first only": [],
    "ddp, bypassed": ["replicas_differ"],
    "ddp, own rate": ["replicas_differ"],
    "ddp, unzeroed": ["not_zeroed"],
    "no wrapper": ["replicas_differ"],
    "ensemble": [],
    "sharded": [],
    "sharded, in place": [],
    "sharded, unzeroed": ["not_zeroed"],
    "sharded copies": [],
    "sharded copies, own rate": ["replicas_differ"],
}


def test_two_processes(tmp_path):
    from bucket_server import free_port

    port = str(free_port())
    settings = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.path.dirname(jobs.__file__),
    }
    commands = ([sys.executable, "-c", RANK, str(n), port, tmp_path, *EXPECTED] for n in range(2))
    ranks = [subprocess.Popen(x, env=settings, stderr=subprocess.PIPE, text=True) for x in commands]
    try:
        said = [rank.communicate(timeout=200)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], said
    assert {name: kinds(tmp_path / name) for name in EXPECTED} == EXPECTED
    assert [x.count("PytreeWarning") for x in said] == [sum(map(len, EXPECTED.values())), 0], said
