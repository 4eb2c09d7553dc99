"""The monitor, beside figures that the training loop works out itself."""

import copy
import io
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("error::pytree_nb.PytreeWarning")


@pytest.fixture
def store(tmp_path):
    return pt.Store(tmp_path / "run")


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 2))


def loss_of(model):
    return model(torch.randn(5, 4)).square().mean()


def train(model, optimizer, steps, after=lambda loss: None):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        after(loss)


def norms(store, path):
    return {row["step"]: row["l2"] for row in store.history(path)}


def norm(tensor):
    return pytest.approx(tensor.detach().double().norm().item(), rel=1e-6)


def paths(store, step):
    return {row["path"] for row in store.history() if row["step"] == step}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_record_has_the_steps_own_weights_gradients_and_updates(store, dtype):
    model = net().to(dtype)
    # This optimizer changes the gradients in place.
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True)
    weight, expected = model[0].weight, {"weights": {}, "grads": {}, "updates": {}}
    with pt.monitor(model, optimizer, store, every=2) as monitor:
        for step in range(1, 6):
            optimizer.zero_grad()
            for _ in range(3):
                model(torch.randn(5, 4, dtype=dtype)).sum().backward()
            before, gradient = weight.detach().clone(), weight.grad.clone()
            optimizer.step()
            values = weight, gradient, weight.float() - before.float()
            for found, x in zip(expected.values(), values, strict=True):
                found |= {step: norm(x)} if step % 2 == 0 else {}
    assert (monitor.step, store.steps()) == (5, [])
    assert {kind: norms(store, f"{kind}/0.weight") for kind in expected} == expected
    ratio = store.history("updates/0.weight")[0]["update_ratio"]
    assert ratio == pytest.approx(expected["updates"][2].expected / expected["weights"][2].expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_training_keeps_every_bit(store, compiled):
    def trained(watched):
        model = net()
        optimizer = torch.optim.AdamW(model.parameters())
        used = torch.compile(model, backend="aot_eager") if compiled else model
        if watched:
            pt.monitor(used, optimizer, store, every=2, activations=not compiled)
        train(used, optimizer, 5)
        return model, optimizer, torch.get_rng_state()

    assert not pt.diff(trained(True), trained(False))
    assert list(norms(store, "grads/3.bias")) == [2, 4]


def test_a_compiled_graph_is_left_whole_and_the_monitor_says_so(store):
    model, graphs = net(), []
    used = torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.warns(pt.PytreeWarning, match="compiled graph"),
        pt.monitor(used, optimizer, store, every=2, activations=True),
    ):
        train(used, optimizer, 8)
    assert len(graphs) <= 2


@pytest.mark.parametrize("unscaled", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_gradients_are_unscaled_and_its_skipped_steps_do_not_count(
    store, fused, unscaled
):
    model, scaler, expected = net(), torch.amp.GradScaler("cpu"), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with pt.monitor(model, optimizer, store, every=1):
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * factor).backward()
            expected.append(norm(model[3].bias.grad / scaler.get_scale()))
            if unscaled:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert norms(store, "grads/3.bias") == {1: expected[0], 2: expected[2]}


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closures_gradients_are_those_at_the_start_of_the_step(store, by_name):
    model, seen = net().eval(), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.ones(4)).square().sum()).backward()
        seen.append(norm(model[3].bias.grad))
        return loss

    with pt.monitor(model, optimizer, store, every=1):
        optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert len(seen) > 1
    assert norms(store, "grads/3.bias") == {1: seen[0]}


@pytest.mark.parametrize("together", [False, True])
def test_each_of_two_optimizers_records_its_own_parameters(store, together):
    model, expected = net(), []
    optimizers = [torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 3)]
    for given in [optimizers] if together else optimizers:
        pt.monitor(model, given, store, every=1)
    for _ in range(2):
        model.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()
        expected.append([norm(0.1 * model[i].weight.grad) for i in (0, 3)])
    found = [norms(store, f"updates/{i}.weight") for i in (0, 3)]
    assert [[x[step] for x in found] for step in (1, 2)] == [
        [pytest.approx(x.expected, rel=1e-3) for x in row] for row in expected
    ]


def test_a_parameter_is_recorded_from_when_it_is_unfrozen(store):
    model = net()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[3].parameters(), 0.1)
    with pt.monitor(model, optimizer, store, every=1, where="*weight"):
        train(model, optimizer, 1)
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
        train(model, optimizer, 1)
    assert paths(store, 2) - paths(store, 1) == {"grads/0.weight", "updates/0.weight"}
    assert "weights/0.weight" in paths(store, 1)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("grads/0", {"grads/0.weight", "grads/0.bias"}),
        (["3", "!*bias", "!updates"], {"grads/3.weight", "weights/3.weight", "activations/3"}),
        (lambda name, x: isinstance(x, nn.ReLU), {"activations/1"}),
    ],
)
def test_a_selector_names_leaves_with_or_without_their_kind(store, where, expected):
    optimizer = torch.optim.SGD((model := net()).parameters(), 0.1)
    with pt.monitor(model, optimizer, store, every=1, where=where, activations=True):
        train(model, optimizer, 1)
    assert paths(store, 1) == expected


def test_activations_are_those_of_the_steps_training_passes(store):
    from torch.utils.checkpoint import checkpoint

    optimizer = torch.optim.SGD((model := net()).parameters(), 0.1)
    with pt.monitor(model, optimizer, store, every=2, activations=True):
        train(model, optimizer, 1)
        with torch.no_grad():
            model.eval()(torch.full((9, 4), torch.nan))
        torch.save(copy.deepcopy(model.train()), io.BytesIO())
        inputs = torch.randn(2, 5, 4)
        expected = norm(nn.functional.linear(inputs, model[0].weight, model[0].bias))
        for batch in inputs:
            checkpoint(model, batch, use_reentrant=False).sum().backward()
        optimizer.step()
        assert not model[0]._forward_hooks
    assert norms(store, "activations/0") == {2: expected}
    assert store.first_nonfinite() is None


@pytest.mark.parametrize("early", [False, True])
def test_metrics_go_with_the_step_of_their_backward_pass(store, early):
    optimizer, losses = torch.optim.SGD((model := net()).parameters(), 0.1), {}
    with pt.monitor(model, optimizer, store, every=2) as monitor:
        for step in range(1, 6):
            (loss := loss_of(model)).backward()
            losses[step] = loss.item()
            for action in [optimizer.step, lambda x=loss: monitor.log(loss=x)][
                :: -1 if early else 1
            ]:
                action()
    assert {row["step"]: row["loss"] for row in store.log()} == losses


def test_a_new_monitor_counts_on_from_the_last(store):
    optimizer = torch.optim.SGD((model := net()).parameters(), 0.1)
    for _ in range(2):
        with pt.monitor(model, optimizer, store, every=2):
            train(model, optimizer, 3)
    train(model, optimizer, 2)
    assert list(norms(store, "grads/0.bias")) == [2, 4, 6]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_resumed_run_counts_from_its_checkpoint_and_hides_the_lost_attempt(store, kind):
    state = [model := net(), optimizer := kind(model.parameters(), 0.1)]
    with pt.monitor(model, optimizer, store, every=1):
        train(model, optimizer, 2)
        store.save(state, 2)
        model[0].weight.data.fill_(torch.nan)
        train(model, optimizer, 3)
    monitor = pt.monitor(model, optimizer, store, every=1)
    store.restore(like=state)
    with (
        pytest.warns(pt.PytreeWarning, match="from step 2. Those .* are hidden") as said,
        monitor,
    ):
        train(model, optimizer, 1)
    assert (list(norms(store, "grads/0.bias")), store.first_nonfinite()) == ([1, 2, 3], None)
    os.remove(f"{store.directory}/{re.search(r'deleting (.*?) in', str(said[0].message))[1]}")
    assert store.first_nonfinite()[0] == 4


def test_a_failure_warns_once_and_training_and_recording_go_on(store):
    optimizer = torch.optim.SGD((model := net()).parameters(), 0.1)
    with pt.monitor(model, optimizer, store, every=1) as monitor:
        train(model, optimizer, 1)
        shutil.rmtree(folder := f"{store.directory}/records")
        open(folder, "x").close()
        with pytest.warns(pt.PytreeWarning, match="Training goes on") as said:
            train(model, optimizer, 2)
        monitor.log(loss="text")  # with warnings as errors
        os.remove(folder)
        train(model, optimizer, 1)
    assert (len(said), list(norms(store, "grads/0.bias"))) == (1, [4])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"every": 0}, "every"),
        ({"where": "fc"}, "matches no path"),
        ({"optimizer": "runs/exp"}, "then its optimizer"),
        ({"model": net()}, "none of this model's"),
        ({"model": {}}, "store.record"),
    ],
)
def test_a_wrong_argument_is_an_error_at_once(store, change, words):
    given = {"model": (model := net()), "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    with pytest.raises(ValueError, match=words):
        pt.monitor(store=store, **given | change)


RANK = """
import sys, torch, torch.distributed as dist, pytree_nb as pt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
rank, port, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
wraps = {
    "rows": lambda x: fully_shard(x, mesh=init_device_mesh("cpu", (2,))),
    "copies": lambda x: fully_shard(x, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names="ab")),
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "whole": lambda x: x,
}
for name, wrap in wraps.items():
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pt.monitor(model, optimizer, f"{folder}/{name}", every=1):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(3, 5)).square().sum().backward()
            optimizer.step()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes_record_what_one_would(tmp_path):
    from bucket_server import free_port

    port, settings = str(free_port()), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, "-c", RANK, str(rank), port, tmp_path] for rank in range(2))
    ranks = [subprocess.Popen(command, env=settings) for command in commands]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    whole = dict(pt.stats(tmp_path / "whole/records"))
    assert len(whole) == 12
    for name in ("rows", "copies", "ddp"):
        assert len(os.listdir(tmp_path / name / "records")) == 2
        found = pt.stats(tmp_path / name / "records")
        assert {k: (x.shape, x.l2) for k, x in found.items()} == {
            k: (x.shape, pytest.approx(x.l2, rel=1e-5)) for k, x in whole.items()
        }


def test_a_subclass_that_calls_its_parents_step_counts_once(store):
    class Own(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    torch.optim.AdamW(net().parameters())  # the first instance gives a class its hooks
    optimizer = Own((model := net()).parameters())
    with pt.monitor(model, optimizer, store, every=2):
        train(model, optimizer, 4)
    assert norms(store, "weights/0.bias").keys() == {2, 4}
    assert norms(store, "weights/0.bias")[4] == norm(model[0].bias)


def test_a_compiled_step_is_recorded(store):
    optimizer = torch.optim.SGD((model := net()).parameters(), 0.1)
    step = torch.compile(optimizer.step, backend="eager")
    with pt.monitor(model, optimizer, store, every=1):
        loss_of(model).backward()
        step()
    assert norms(store, "weights/0.bias") == {1: norm(model[0].bias)}


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_leaves_no_activations_and_no_loss(store, fused, to_none):
    model, scaler, outputs = net(), torch.amp.GradScaler("cpu"), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with pt.monitor(model, optimizer, store, every=1, activations=True) as monitor:
        for number, factor in enumerate((1, torch.inf, 1)):
            outputs.append(model(torch.randn(5, 4)))
            optimizer.zero_grad(to_none)
            scaler.scale(outputs[-1].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            monitor.log(number=number)
    assert norms(store, "activations/3") == {1: norm(outputs[0]), 2: norm(outputs[2])}
    assert [row["number"] for row in store.log()] == [0, 2]


def test_a_metric_after_the_second_optimizers_step_stays_with_the_last_step(store):
    model = net()
    optimizers = [torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 3)]
    with pt.monitor(model, optimizers, store, every=1) as monitor:
        for optimizer in optimizers:
            train(model, optimizer, 1)
        monitor.log(seen=1)
    assert [(row["step"], row["seen"]) for row in store.log()] == [(1, 1)]


def test_two_models_with_the_same_names_in_one_store_are_both_recorded(store):
    pairs = [(x, torch.optim.SGD(x.parameters(), 0.1)) for x in (net(), net())]
    with pt.monitor(*pairs[0], store, every=1), pt.monitor(*pairs[1], store, every=1):
        for pair, steps in zip(pairs * 2, (1, 1, 1, 0), strict=True):
            train(*pair, steps)
    assert norms(store, "weights/0.bias")[2] == norm(pairs[0][0][0].bias)
    assert norms(store, "weights/0.bias#2") == {1: norm(pairs[1][0][0].bias)}
