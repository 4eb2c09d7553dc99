"""The faults that `check` finds with no monitor: in JAX's records, and in checkpoints."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from faulty_training import Job

import pytree_nb as pt


class Net(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, name="stem")(x)
        x = jax.lax.stop_gradient(x) if self.fault == "no_gradient" else x
        x = nn.BatchNorm(use_running_average=self.fault == "frozen", name="norm")(x)
        shift = 100.0 * (jnp.arange(32) > 1) if self.fault == "dead_units" else 0
        x = nn.relu(nn.Dense(32, name="hidden")(x) - shift)
        return nn.Dense(1, name="head")(x), {"hidden": x}


def recorded(folder, fault, with_outputs=True):
    net, store, keys = Net(fault), pt.Store(folder), jax.random.split(jax.random.key(0), 7)
    state = net.init(keys[0], jnp.ones((2, 4)))
    dtype = jnp.bfloat16 if fault == "rounded_away" else jnp.float32
    params, statistics = (
        jax.tree.map(lambda x: x.astype(dtype), state["params"]),
        state["batch_stats"],
    )
    rates = {"not_updated": 0, "warm-up": optax.linear_schedule(0, 1e-5, 10_000)}
    optimizer = optax.adam(rates.get(fault, 1e-3))
    if fault in ("frozen", "frozen_drifts"):
        labels = {name: name == "norm" for name in params}
        optimizer = optax.multi_transform({False: optimizer, True: optax.set_to_zero()}, labels)
    moments = optimizer.init(params)

    @jax.jit
    def train(params, statistics, moments, key):
        def loss(params):
            variables = {"params": params, "batch_stats": statistics}
            x = jax.random.normal(key, (16, 4))
            (y, outputs), new = net.apply(variables, x, mutable="batch_stats")
            return jnp.mean((y - x[:, :1]) ** 2), (outputs, new["batch_stats"])

        grads, (outputs, statistics) = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(grads, moments)
        seen = {"grads": grads, "updates": updates} | (
            {"activations": outputs} if with_outputs else {}
        )
        return optax.apply_updates(params, updates), statistics, moments, seen

    for step, key in enumerate(keys[1:], 1):
        params, statistics, moments, seen = train(params, statistics, moments, key)
        kept = {} if fault in ("not_updated", "warm-up") else {"batch_stats": statistics}
        store.record(seen | {"weights": params} | kept, step)
    return [(x.kind, x.path) for x in pt.check(store)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "path"),
    [
        ("no_gradient", "stem"),
        ("not_updated", "*"),
        ("rounded_away", "norm/scale"),
        ("dead_units", "hidden"),
        ("frozen_drifts", "norm/mean, norm/var"),
    ],
)
def test_a_fault_shows_in_jaxs_records(tmp_path, fault, path):
    ((kind, found),) = recorded(tmp_path, fault)
    assert kind == fault and path in found


@pytest.mark.slow
def test_dead_units_show_in_the_gradient_of_their_bias(tmp_path):
    assert recorded(tmp_path, "dead_units", with_outputs=False) == [("dead_units", "hidden/bias")]


@pytest.mark.parametrize(("size", "kinds"), [(1e-5, ["rounded_away"]), (1e-2, [])])
def test_updates_that_move_only_the_values_near_zero_are_rounded_away(tmp_path, size, kinds):
    weight = jax.random.normal(jax.random.key(0), (4000,), jnp.bfloat16) / 10
    for step in range(1, 5):
        weight += (update := jnp.full_like(weight, size))
        pt.Store(tmp_path).record({"updates": {"w": update}, "weights": {"w": weight}}, step)
    assert [x.kind for x in pt.check(tmp_path)] == kinds


def test_a_kernel_with_no_gradient_beside_a_bias_with_one_has_a_dead_input(tmp_path):
    none = {"kernel": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}
    for step in range(1, 5):
        pt.Store(tmp_path).record({"grads": {"a": none, "b": none | {"bias": jnp.ones(2)}}}, step)
    assert [(x.kind, x.path) for x in pt.check(tmp_path)] == [("dead_units", "b/kernel")]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["plain", "frozen", "warm-up"])
def test_sound_records_have_no_finding(tmp_path, variant):
    assert not recorded(tmp_path, variant)


def saved(folder, job, with_optimizer=True):
    store = pt.Store(folder)
    for step in range(1, 10):
        job.before(step)
        job.step(step)
        if not step % 3:
            store.save(
                {"model": job.model} | ({"optimizer": job.optimizer} if with_optimizer else {}),
                step,
            )
    return [(x.kind, x.path, x.step) for x in pt.check(store)]


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_norm_weights_that_bfloat16_never_moved_show_in_checkpoints(tmp_path, with_optimizer):
    job = Job()
    job.model.bfloat16()
    found = saved(tmp_path, job, with_optimizer)
    assert found == [("rounded_away", "model/blocks.*.1.weight", 3)]


@pytest.mark.parametrize(("part", "with_optimizer"), [("blocks.0", False), ("blocks.0.1", True)])
def test_a_frozen_part_in_bfloat16_is_no_fault(tmp_path, part, with_optimizer):
    job = Job()
    job.model.bfloat16().get_submodule(part).requires_grad_(False)
    job.optimizer.param_groups[0]["lr"] = 0.02
    assert not saved(tmp_path, job, with_optimizer)


def test_a_copy_in_bfloat16_of_weights_that_train_in_float32_is_no_fault(tmp_path):
    job, store = Job(), pt.Store(tmp_path)
    for step in range(1, 4):
        job.optimizer.param_groups[0]["lr"] = 3e-4
        job.step(step)
        narrow = {name: x.bfloat16() for name, x in job.model.state_dict().items()}
        store.save({"model": narrow, "optimizer": job.optimizer}, step)
    assert "model/blocks.0.1.weight" not in pt.diff(store.open(1), store.open(3)).changed
    assert not pt.check(store)


def test_a_state_that_is_saved_again_and_again_is_no_fault(tmp_path):
    job = Job()
    job.train()
    job.step = lambda _: None
    assert not saved(tmp_path, job)


def test_an_optimizer_that_moves_no_weight_shows_in_checkpoints(tmp_path):
    job = Job()
    job.optimizer.param_groups[0]["lr"] = 0
    assert saved(tmp_path, job) == [("not_updated", "*", 3)]


def test_drifting_statistics_show_in_checkpoints(tmp_path):
    job = Job("conv")
    job.model.blocks[1].requires_grad_(False)
    path = "model/blocks.1.1.running_mean, model/blocks.1.1.running_var"
    assert saved(tmp_path, job) == [("frozen_drifts", path, 3)]


def test_an_optimizer_that_starts_again_shows_in_checkpoints(tmp_path):
    job = Job()
    job.before = lambda step: step == 8 and job.optimizer.state.clear()
    assert saved(tmp_path, job) == [("optimizer_reset", "", 9)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "frozen", "kinds"),
    [
        (torch.bfloat16, False, ["rounded_away"]),
        (torch.bfloat16, True, []),
        (torch.float32, False, []),
    ],
)
def test_a_trainers_folder_says_that_its_norm_weights_never_moved(tmp_path, dtype, frozen, kinds):
    from trainer_jobs import llama, trained

    model = llama().to(dtype)
    for name, x in model.named_parameters():
        x.requires_grad_(not (frozen and "norm" in name))
    trained(model, tmp_path, save_steps=4, learning_rate=1e-3)
    found = pt.check(tmp_path)
    assert [x.kind for x in found] == kinds
    assert all("model.layers.*.input_layernorm.weight" in x.path for x in found)
    for folder in tmp_path.glob("checkpoint-*"):  # as DeepSpeed leaves it
        (folder / "optimizer.pt").rename(folder / "zero_to_fp32.py")
    assert not pt.check(tmp_path)
