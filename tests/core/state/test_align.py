"""Restore, map, average and diff pair two trees' paths by one rule."""

import flax.linen
import flax.serialization
import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from flax import nnx

import pytree_nb as pt


def nested(scale=1.0):
    return {"layers": [{"w": scale * np.arange(1.0, 3)}, {"w": scale * np.arange(3.0, 5)}]}


def as_safetensors(folder):
    safetensors.numpy.save_file(pt.select(nested(), "*"), folder / "m.safetensors")
    return pt.open(folder / "m.safetensors")


def as_msgpack(folder):
    (folder / "m.msgpack").write_bytes(flax.serialization.to_bytes(nested()))
    return pt.open(folder / "m.msgpack")


def as_state_dict(_):
    return {f"layers.{i}.w": layer["w"] for i, layer in enumerate(nested()["layers"])}


def as_our_own(tree, folder):
    pt.save(tree, folder / "copy.h5")
    return pt.open(folder / "copy.h5")


@pytest.mark.parametrize("make", [as_safetensors, as_msgpack, lambda _: pt.select(nested(), "*")])
@pytest.mark.parametrize(
    "then",
    [lambda x, _: x, lambda x, _: pt.map(lambda y: y, x), lambda x, _: pt.restore(x), as_our_own],
    ids=["as it is", "mapped", "restored", "converted"],
)
def test_another_spelling_pairs_in_every_verb_whatever_it_went_through(make, then, tmp_path):
    source = then(make(tmp_path), tmp_path)
    assert pt.restore(source, nested(0))["layers"][1]["w"].tolist() == [3, 4]
    assert pt.map(np.add, nested(), source)["layers"][1]["w"].tolist() == [6, 8]
    assert not pt.diff(source, nested()) and not pt.diff(nested(), source)
    for found in (pt.diff(source, nested(2)), pt.diff(nested(2), source)):
        assert sorted(found.changed) == ["layers/0/w", "layers/1/w"]
        assert not found.added and not found.removed and not found.renamed


@pytest.mark.parametrize("name", ["m.msgpack", "m.safetensors"])
@pytest.mark.filterwarnings("ignore:In a .safetensors file")
def test_a_lazy_map_of_a_file_is_compared_as_the_file_is(name, tmp_path):
    tree = {"state": {0: np.arange(2.0)}, "empty": ()}
    (tmp_path / "m.msgpack").write_bytes(flax.serialization.to_bytes(tree))
    pt.save(tree, tmp_path / "m.safetensors")
    same = pt.map(lambda x: x, pt.open(tmp_path / name))
    assert not pt.diff(same, tree) and not pt.diff([tree], [pt.open(tmp_path / name)])


def test_what_select_gives_restores_into_its_tree_with_keys_that_need_quotes():
    def tree(*values):
        a, b, c = map(np.array, values)
        return {"x": {0: a, "0": b, "a/b": c}}

    found = pt.restore(pt.select(tree(1, 2, 3), "*"), tree(0, 0, 0))
    assert found == {"x": {0: 1, "0": 2, "a/b": 3}}


def test_an_equal_path_comes_before_another_spelling():
    saved = {"a": {"w": np.ones(1)}, "a/w": np.full(1, 2.0)}
    plan = pt.plan(saved, {"a": {"w": np.zeros(1)}})
    assert (plan.loaded, plan.unexpected) == (["a/w"], ['"a/w"'])


def test_two_spellings_that_fit_equally_well_are_both_left():
    saved = {"a/b": {"c": np.ones(1)}, "a": {"b/c": np.zeros(1)}}
    like = {"a": {"b": {"c": np.zeros(1)}}}
    assert pt.plan(saved, like).missing == ["a/b/c"]
    with pytest.raises(ValueError, match="tree 2 lacks a/b/c"):
        pt.map(np.add, like, saved)


def linen(seed):
    layers = flax.linen.Sequential([flax.linen.Dense(3), flax.linen.LayerNorm()])
    return jax.tree.map(lambda x: x + seed, layers.init(jax.random.key(0), np.ones(2, "f4")))


def nnx_state(seed):
    rngs = nnx.Rngs(0)
    layers = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.LayerNorm(3, rngs=rngs))
    return jax.tree.map(lambda x: x + seed, nnx.state(layers))


@pytest.mark.parametrize("make", [linen, nnx_state])
@pytest.mark.filterwarnings("ignore:.*from_pretrained")  # which wants PyTorch's names
def test_a_flax_tree_pairs_with_its_own_export(make, tmp_path):
    tree, other, out = make(0), make(2), tmp_path / "out"
    pt.export(tree, out, config_from={"model_type": "mine"}, strict=False)
    assert all("/" not in name for name in pt.open(out))
    assert not pt.diff(out, tree) and not pt.diff(tree, out)
    found = pt.diff(out, other)
    assert sorted(found.changed) == sorted(pt.select(tree, "*"))
    assert not found.added and not found.removed and not found.renamed
    assert not pt.diff(pt.restore(out, other), tree)
    assert not pt.diff(pt.map(lambda _, x: x, other, out), tree)
    for sources in ([out, other], [other, out]):
        assert not pt.diff(pt.average(sources), make(1), atol=1e-6)


def test_one_layer_is_exported_under_its_name_and_pairs_with_that(tmp_path):
    tree = {"enc": {"w": np.eye(2), "b": np.arange(2.0)}}
    pt.export(tree, out := tmp_path / "out", config_from={"model_type": "x"})
    assert sorted(pt.open(out)) == ["enc.b", "enc.w"]
    assert not pt.diff(out, tree)
    assert not pt.diff(pt.restore(out, pt.map(np.zeros_like, tree)), tree)


def test_a_selector_names_a_nested_path_by_its_dotted_partner():
    for where in ("layers.1", "layers/1", "!layers.0.w"):
        assert pt.plan(as_state_dict(None), nested(0), where=where).loaded == ["layers/1/w"]
        assert len(pt.diff(as_state_dict(None), nested(0), where).changed) == 1


def test_two_paths_with_one_dotted_spelling_are_both_left():
    two, one = {"a": {"b.c": np.ones(1)}, "a.b": {"c": np.zeros(1)}}, {"a.b.c": np.full(1, 2.0)}
    assert pt.plan(two, one).loaded == pt.plan(one, two).loaded == []
    assert pt.diff(two, one).removed == pt.diff(one, two).added == ["a/b.c", "a.b/c"]
    with pytest.raises(ValueError, match=r"tree 2 lacks a\.b\.c"):
        pt.map(np.add, one, two)
    with pytest.raises(pt.MismatchError, match="cannot be averaged"):
        pt.average([one, two])


def test_a_dotted_spelling_comes_after_the_others():
    saved = {"a.w": np.ones(1), "a/w": np.full(1, 2.0)}
    plan = pt.plan(saved, {"a": {"w": np.zeros(1)}})
    assert (plan.loaded, plan.unexpected) == (["a/w"], ["a.w"])


def test_a_dict_key_that_became_text_differs_unless_a_format_lost_its_type(tmp_path):
    w = np.arange(2.0)
    assert pt.diff({"s": {0: w}}, {"s": {"0": w}}).renamed == {"s/0": 's/"0"'}
    (tmp_path / "m.msgpack").write_bytes(flax.serialization.to_bytes({"s": {0: w}}))
    assert not pt.diff({"s": {0: w}}, tmp_path / "m.msgpack")


@pytest.fixture
def tied(tmp_path):
    model = torch.nn.ModuleDict(
        {"emb": torch.nn.Embedding(8, 4), "head": torch.nn.Linear(4, 8, bias=False)}
    )
    model.head.weight = model.emb.weight
    safetensors.torch.save_model(model, tmp_path / "m.safetensors")
    assert len(pt.open(tmp_path / "m.safetensors")) == 1
    return model, tmp_path / "m.safetensors"


def test_a_tied_model_equals_the_file_that_has_one_of_its_names(tied, tmp_path):
    model, file = tied
    for form in (model, model.state_dict(), as_our_own(model, tmp_path)):
        assert not pt.diff(file, form) and not pt.diff(form, file)
        mean = pt.restore(pt.map(lambda a, b: (a + b) / 2, form, file), to="torch")
        assert torch.equal(mean["head.weight"], model.emb.weight)
        assert mean["head.weight"] is mean["emb.weight"]
    assert "One tree lacks" in repr(pt.diff(file, model))
    assert not pt.diff(pt.restore(file), model)
    assert list(pt.map(lambda a, b: a, file, model)) == list(pt.open(file))


def test_a_change_to_a_tied_weight_shows_under_both_names(tied):
    model, file = tied
    model.emb.weight.data += 1
    assert sorted(pt.diff(file, model).changed) == ["emb.weight", "head.weight"]


def test_a_tree_that_could_have_had_the_tied_name_is_taken_at_its_word(tied, tmp_path):
    model, _ = tied
    headless = torch.nn.ModuleDict({"emb": model.emb})
    assert pt.diff(headless, model).added == ["head.weight"]
    assert pt.diff(headless.state_dict(), model.state_dict()).added == ["head.weight"]
    assert pt.diff(as_our_own(headless, tmp_path), model).added == ["head.weight"]


def test_an_array_that_a_tree_merely_repeats_is_no_tie(tmp_path):
    w = np.arange(2.0)
    safetensors.numpy.save_file({"params": w}, tmp_path / "m.safetensors")
    assert pt.diff(tmp_path / "m.safetensors", {"params": w, "ema": w}).added == ["ema"]
    with pytest.raises(ValueError, match="tree 2 lacks ema"):
        pt.map(np.add, {"params": w, "ema": w}, tmp_path / "m.safetensors")


def test_a_second_copy_of_a_model_is_no_tie_that_a_file_may_drop(tmp_path):
    model, x = torch.nn.Linear(2, 2), torch.arange(2.0)
    both = {"model": model, "ema": model.state_dict(), "x": x, "y": x}
    one = {"model": model.state_dict(), "x": x}
    safetensors.torch.save_file(pt.select(one, "*"), file := tmp_path / "m.safetensors")
    for full, part in [(both, one), (both, file), (as_our_own(both, tmp_path), file)]:
        assert pt.diff(full, part).removed == ["ema/weight", "ema/bias", "y"]
        with pytest.raises(ValueError, match="tree 2 lacks ema/weight"):
            pt.map(np.add, full, part)


@pytest.mark.parametrize("name", ["layers/0/w", '"layers/0/w"'])
def test_a_selector_names_a_pair_by_either_of_its_paths(name):
    flat = pt.select(nested(), "*")
    for where, taken in [(name, "layers/0/w"), (f"!{name}", "layers/1/w")]:
        plan = pt.plan(flat, nested(0), where=where)
        assert (plan.loaded, plan.missing, plan.unexpected) == ([taken], [], [])
        assert list(pt.diff(flat, nested(0), where).changed) == [taken]
