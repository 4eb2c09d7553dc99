import numpy as np
import pytest

import pytree_nb as pt


def weights(seed):
    random = np.random.default_rng(seed)
    return {
        "big": 100 + random.normal(0, 1e-3, (1200, 1000)).astype("f4"),
        "b": random.normal(size=3),
    }


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seed in {"a": 0, "b": 1, "c": 2, "twin": 2}.items():
        for step in (1, 2):
            state = {"model": weights(seed * step), "opt_state": {"mu": np.full(2, seed * 1e3)}}
            pt.save(state | {"key": np.array([seed * 999])}, f"runs/{name}", step=step)


def distance(a, b):
    return np.sqrt(sum(((a[k].astype(float) - b[k]) ** 2).sum() for k in a))


@pytest.mark.parametrize(("ref", "step"), [("latest", 2), (1, 1)])
def test_distances_are_those_of_the_weights_alone(sweep, ref, step):
    found, trees = pt.runs("runs").distances(ref), [weights(n * step) for n in (0, 1, 2, 2)]
    assert found.runs == ["runs/a", "runs/b", "runs/c", "runs/twin"]
    expected = np.array([[distance(a, b) for b in trees] for a in trees])
    assert found.matrix == pytest.approx(expected, rel=1e-9)
    assert (found[0]["step"], found[0]["runs/b"]) == (step, found.matrix[0, 1])
    assert pt.runs("runs").distances(where="opt_state").matrix[0, 1] == pytest.approx(2**0.5 * 1e3)


def test_runs_that_cannot_be_compared_spoil_no_other(sweep):
    pt.save({"model": weights(0) | {"b": np.full(3, np.nan)}}, "runs/0-diverged", step=2)
    pt.save({"model": {"b": np.ones(9)}}, "runs/wide", step=2)
    pt.save({"model": weights(0)}, "runs/young", step=1)
    found = pt.runs("runs").distances(2)
    assert np.isfinite(found.matrix).sum(1).tolist() == [0, 4, 4, 4, 4, 1]
    for words in ("runs/young is left out", "other names or shapes", "NaN or Inf: runs/0-diverged"):
        assert words in repr(found)
    with pytest.raises(FileNotFoundError, match="No run has the step 7"):
        pt.runs("runs").distances(7)


def test_scalars_and_the_key_above_a_model_do_not_count(sweep):
    pt.save(weights(0) | {"loss": np.array(99.0)}, "runs/bare", step=2)
    assert pt.runs("runs").distances()[0]["runs/bare"] == 0


def test_distances_are_drawn(sweep):
    pytest.importorskip("matplotlib").use("agg")
    found = pt.runs("runs").distances()
    assert (found.plot().images[0].get_array() == found.matrix).all()
