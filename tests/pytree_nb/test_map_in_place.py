"""Changing a model by a map: in Python, by the magic and in the browser."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from widget_page import RefusedError, browse

import pytree_nb as pt

MODEL = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 1))
torch.nn.init.constant_(model[0].weight, 3), torch.nn.init.constant_(model[0].bias, 1)
def out():
    return model(torch.ones(2)).item()
"""


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(2, 2), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    torch.nn.init.constant_(model[0].weight, 3)
    return model


def test_the_optimizer_goes_on_training_a_mapped_model():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.BatchNorm1d(1))
    torch.nn.init.constant_(model[0].weight, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    assert pt.map(lambda x: x * 2, model, in_place=True) is model
    assert (model[0].weight.item(), model[1].running_var.item()) == (6, 2)
    model[0](torch.ones(1)).backward()
    optimizer.step()
    assert model[0].weight.item() == 5


@pytest.mark.parametrize("double", [lambda x: x * 2, lambda x: x.mul_(2)])
def test_a_tied_weight_is_mapped_once_and_stays_tied(double):
    model = pt.map(double, tied_model(), in_place=True)
    assert model[1].weight is model[0].weight and model[0].weight.max() == 6


def test_a_leaf_that_is_tied_to_a_mapped_one_changes_with_a_warning():
    with pytest.warns(pt.PytreeWarning, match="change with them: 1.weight"):
        model = pt.map(lambda x: x * 2, tied_model(), where="0", in_place=True)
    assert model[1].weight.max() == 6


def test_a_tied_leaf_that_the_selector_excludes_is_not_changed():
    model = tied_model()
    with pytest.raises(ValueError, match=r"leaves out 1\.weight, but a tied array"):
        pt.map(lambda x: x * 2, model, where="!1", in_place=True)
    assert model[1].weight.max() == 3


def test_two_values_for_one_tied_array_are_refused():
    model = tied_model()
    with pytest.raises(ValueError, match="are one array"):
        pt.map(lambda path, x: x + int(path[0]) + 1, model, with_path=True, in_place=True)
    assert model[0].weight.max() == 3


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda x: x.astype("float16"), r"float64 \[3\] to float16 \[3\]"),
        (lambda x: x[:1], r"to float64 \[1\]"),
        (lambda x: None, "to None"),
        (lambda x: x @ np.ones(5), "mismatch"),
    ],
)
def test_one_result_that_does_not_fit_leaves_everything_as_it_was(spoil, said):
    tree = {"a": np.ones(2), "b": np.ones(3)}
    with pytest.raises(ValueError, match=said):
        pt.map(lambda x: spoil(x) if len(x) == 3 else np.negative(x, out=x), tree, in_place=True)
    assert [x.sum() for x in tree.values()] == [2, 3]


def test_results_that_are_views_of_other_leaves_are_taken_before_any_is_loaded():
    tree = {"a": np.zeros(2), "b": np.ones(2)}
    pt.map(lambda x, y: y, tree, {"a": tree["b"], "b": tree["a"]}, in_place=True)
    assert [x.sum() for x in tree.values()] == [2, 0]


def test_what_cannot_change_in_place_is_refused_by_name(tmp_path):
    pt.save({"w": np.ones(2)}, tmp_path / "a.h5")
    tree = {"n": np.ones(2), "w": jnp.ones(2)}
    for source in (tree, tmp_path / "a.h5"):
        with pytest.raises(ValueError, match="w cannot be changed in place"):
            pt.map(lambda x: -x, source, in_place=True)
    assert tree["n"].sum() == 2


@pytest.mark.parametrize(
    "cell",
    [
        "%pytree map (lambda x: x * 2) model --where *weight --in-place",
        "%%pytree map model --where *weight --in-place\nx *= 2",
    ],
)
def test_the_magic_maps_a_model_in_place_and_undo_takes_it_back(nb, cell):
    nb.run(MODEL)
    assert "Changed in place: Sequential" in nb.run(cell).text
    assert nb["out"]() == 13
    nb.run("%pytree undo")
    assert nb["out"]() == 7


def test_the_magic_says_when_the_model_stays_or_is_replaced(nb):
    nb.run(MODEL + "pt.save(model, 'a.h5')")
    assert "model itself stays as it is" in nb.run("%pytree map torch.neg model -o other").text
    for line in ("map torch.neg model -o model", "restore a.h5 -o model"):
        assert "no longer the Sequential" in nb.run(f"%pytree {line}").text
        nb.run("%pytree undo")
        assert nb["out"]() == 7
    assert (
        "modle is a new variable, and model is as it was"
        in nb.run("%pytree restore a.h5 -o modle").text
    )


@pytest.mark.parametrize(
    ("source", "weight"), [("model", "0.weight"), ("both['m']", "0.weight"), ("both", "m/0.weight")]
)
def test_the_browser_maps_a_model_in_place_by_button_and_by_line(nb, source, weight):
    nb.run(MODEL + "both = {'m': model, 'step': 3}")
    page = browse(nb, source)
    page.tick(f"={weight}")
    into = page.page()["notebook"]["into"]
    line = page.act("map", expression="x.mul_(2)", into=into)["line"]
    assert (nb["out"](), page.rows()[weight]["mean"]) == (13, 6)
    page.ask("undo")
    assert (nb["out"](), page.rows()[weight]["mean"]) == (7, 3)
    nb.run(line)
    assert nb["out"]() == 13


def test_no_form_puts_plain_arrays_in_the_place_of_a_model(nb):
    nb.run(MODEL + "pt.save(model, 'a.h5')")
    page = browse(nb, "a.h5")
    with pytest.raises(RefusedError, match="would replace the Sequential in model"):
        page.act("map", expression="-x", into="model")
    with pytest.raises(RefusedError, match="would replace the Sequential in model"):
        page.act("restore", source="a.h5", into="model", like=False)
    with pytest.raises(RefusedError, match=r"no variable modle\. Did you mean model"):
        page.act("restore", source="a.h5", into="modle")
    assert nb["out"]() == 7 and "modle" not in nb
    assert "new variable" in page.act("restore", source="a.h5", into="restored")["message"]
