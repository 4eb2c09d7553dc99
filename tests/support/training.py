"""A small training run in each framework.

As a program, `training.py NAME FOLDER` resumes from each checkpoint there, and prints the losses.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

import pytree_nb as pt

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(16, 4)).astype("f4"), _random.normal(size=(16, 4)).astype("f4")


def _optimizer():
    import optax

    schedule = optax.cosine_decay_schedule(0.05, 20)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


def linen(seed):
    import jax
    from flax import linen as nn
    from flax.training import train_state

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(4)(nn.Dropout(0.3, deterministic=False)(nn.relu(nn.Dense(8)(x))))

    class State(train_state.TrainState):
        key: jax.Array

    key = jax.random.key(seed)
    params = jax.jit(Net().init)(key, X)["params"]

    @jax.jit
    def step(state):
        key, own = jax.random.split(state.key)

        def loss(params):
            return ((state.apply_fn({"params": params}, X, rngs={"dropout": own}) - Y) ** 2).mean()

        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads, key=key), value

    return State.create(apply_fn=Net().apply, params=params, tx=_optimizer(), key=key), step


def nnx(seed):
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
            self.b.bias = self.a.bias
            self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

        def __call__(self, x):
            return self.b(self.drop(nnx.relu(self.norm(self.a(x)))))

    @nnx.jit
    def update(model, optimizer):
        value, grads = nnx.value_and_grad(lambda net: ((net(X) - Y) ** 2).mean())(model)
        optimizer.update(model, grads)
        return value

    model = Net(nnx.Rngs(seed))
    state = {"model": model, "optimizer": nnx.Optimizer(model, _optimizer(), wrt=nnx.Param)}
    return state, lambda state: (state, update(**state))


def equinox(seed):
    import equinox as eqx
    import jax

    key, optimizer = jax.random.key(seed, impl="rbg"), _optimizer()
    model = eqx.nn.MLP(4, 4, 8, 1, activation=jax.nn.gelu, key=key)

    @eqx.filter_jit
    def step(state):
        model, moments, key = state
        key, own = jax.random.split(key)
        noisy = X + 0.1 * jax.random.normal(own, X.shape)
        loss = eqx.filter_value_and_grad(lambda net: ((jax.vmap(net)(noisy) - Y) ** 2).mean())
        value, grads = loss(model)
        updates, moments = optimizer.update(grads, moments, eqx.filter(model, eqx.is_array))
        return (eqx.apply_updates(model, updates), moments, key), value

    return (model, optimizer.init(eqx.filter(model, eqx.is_array)), key), step


def haiku(seed):
    import haiku as hk
    import jax
    import optax

    net = hk.transform(lambda x: hk.nets.MLP([8, 4])(x, 0.3, hk.next_rng_key()))
    key, optimizer = jax.random.PRNGKey(seed), _optimizer()
    params = jax.jit(net.init)(key, X)

    @jax.jit
    def step(state):
        params, moments, key = state
        key, own = jax.random.split(key)
        value, grads = jax.value_and_grad(lambda p: ((net.apply(p, own, X) - Y) ** 2).mean())(
            params
        )
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments, key), value

    return (params, optimizer.init(params), key), step


def torch(seed):
    import torch
    from torch import nn

    torch.set_num_threads(1)  # the last bits of a sum depend on how it is shared out
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)

    def step(state):
        torch.set_rng_state(state["rng"])
        loss = ((model(torch.tensor(X)) - torch.tensor(Y)) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return state | {"rng": torch.get_rng_state()}, loss.detach()

    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    return parts | {"rng": torch.get_rng_state()}, step


def train(state, step, count):
    losses = []
    for _ in range(count):
        state, loss = step(state)
        losses.append(float(loss).hex())
    return state, losses


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    like, step = globals()[name](seed=99)
    found = {}
    for path in sorted(Path(folder).iterdir()):
        with warnings.catch_warnings(action="error"):
            # Haiku's state is plain enough to need no template.
            state = pt.restore(path, None if name == "haiku" else like)
        found[path.suffix] = train(state, step, 4)[1]
    print(json.dumps(found))
