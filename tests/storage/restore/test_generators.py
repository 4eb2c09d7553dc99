"""A template's random generators are loaded in place, all or nothing."""

import random

import numpy as np
import pytest
import torch
from magic_shell import open_notebook

import pytree_nb as pt

ENGINES = [
    np.random.MT19937,
    np.random.PCG64,
    np.random.PCG64DXSM,
    np.random.Philox,
    np.random.SFC64,
]
KINDS = {
    "Random": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "RandomState": np.random.RandomState,
    "RandomState of PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    **{x.__name__: x for x in ENGINES},
    **{f"Generator of {x.__name__}": lambda n, x=x: np.random.Generator(x(n)) for x in ENGINES},
}


def draw(generator):
    """A normal number where there are such, since some generators keep a second one in store."""
    if isinstance(generator, torch.Generator):
        return torch.randn(1, generator=generator).item()
    if isinstance(generator, np.random.BitGenerator):
        return generator.random_raw()
    return generator.gauss() if isinstance(generator, random.Random) else generator.normal()


def generators(seed):
    return {name: make(seed) for name, make in KINDS.items()}


def draws(tree):
    return {name: draw(x) for name, x in tree.items()}


def test_every_kind_goes_on_where_the_saved_one_was(saved):
    draws(old := generators(0))
    path = saved(old)
    for source in (path, old):
        found = pt.restore(source, new := generators(1))
        assert all(found[name] is new[name] for name in KINDS)
        assert draws(new) == draws(pt.restore(path))
    assert draws(old) == draws(pt.restore(path))


def test_a_restored_generator_spawns_the_same_children(saved):
    old, new, other = (np.random.default_rng(n) for n in range(3))
    old.spawn(2)
    pt.restore(saved(old), new), pt.restore(old, other)
    assert len({draw(x.spawn(1)[0]) for x in (old, new, other)}) == 1


def test_one_that_is_not_selected_or_only_planned_is_left_alone(saved):
    path, new = saved(generators(0) | {"step": 1}), generators(1)
    assert len(pt.plan(path, new | {"step": 0}).loaded) == len(KINDS) + 1
    pt.restore(path, new | {"step": 0}, where="step")
    assert draws(new) == draws(generators(1))


def test_a_load_that_fails_takes_every_generator_back():
    class Failing:
        def state_dict(self):
            return {"sound": True}

        def load_state_dict(self, state):
            assert state["sound"]

    new = generators(1)
    with pytest.raises(AssertionError):
        pt.restore(generators(0) | {"last": {"sound": False}}, new | {"last": Failing()})
    assert draws(new) == draws(generators(1))


@pytest.mark.parametrize("other", [*generators(0).values(), 7, None][2:], ids=lambda x: "")
def test_another_kind_is_refused(other):
    with pytest.raises(pt.MismatchError, match="rng"):
        pt.restore({"rng": other}, {"rng": random.Random(0)})


def test_another_engine_is_refused_and_a_none_gets_it_as_a_new_object(saved):
    path = saved({"rng": (old := KINDS["Generator of Philox"](0))})
    with pytest.raises(pt.MismatchError, match=r"of Philox, template numpy .* PCG64; .* put None"):
        pt.restore(path, {"rng": np.random.default_rng()})
    assert draw(pt.restore(path, {"rng": None})["rng"]) == draw(old)


def test_one_generator_cannot_take_two_states():
    a, b, own = (np.random.default_rng(n) for n in range(3))
    with pytest.raises(pt.MismatchError, match="one generator here and at '0'"):
        pt.restore([a, b], [own, np.random.Generator(own.bit_generator)])
    pt.restore([a, a], [own, own])
    assert draw(own) == draw(a)


def test_undo_takes_generators_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pt.save(generators(0), "rngs.h5")
    with open_notebook(tmp_path) as nb:
        nb["rngs"] = new = generators(1)
        assert (
            "Loaded in place: Random, Generator,"
            in nb.run("%pytree restore rngs.h5 --like rngs").text
        )
        nb.run("%pytree undo")
    assert draws(new) == draws(generators(1))
