"""The widget's kernel side, on PyTorch's and JAX's own trees."""

import weakref

import numpy as np
import pytest
import torch
from widget_page import Page, RefusedError, browse

import pytree_nb as pt

MODEL = """
import torch
model = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4)).bfloat16()
model[1].weight = model[0].weight
torch.nn.init.constant_(model[0].weight, 2)
widget = pt.browse(model)
"""


def test_a_torch_model_is_browsed_restored_in_place_and_freed(nb):
    nb.run(MODEL + "pt.save(pt.map(lambda x: x + 1, model), 'plus.h5')")
    page = Page(nb["widget"])
    row = page.rows()["1.weight"]
    assert (row["dtype"], row["mean"], row["twins"]) == ("bfloat16", 2, "0.weight")
    assert page.ask("expression", path="1.bias")["expression"] == 'model.state_dict()["1.bias"]'
    page.act("restore", source="plus.h5", into="model")
    assert nb["model"][1].weight.tolist() == page.tile("1.weight", (4, 3))["values"].tolist()
    assert page.rows()["0.weight"]["mean"] == 3
    page.ask("undo")
    assert page.rows()["0.weight"]["mean"] == 2
    weight = weakref.ref(nb["model"][0].weight)
    nb.run("del model")
    assert weight() is None


def test_a_preview_of_a_checkpoint_gets_the_tensors_that_the_map_will(nb):
    nb.run(MODEL + "pt.save(model, 'model.h5'); widget = pt.browse('model.h5')")
    page, form = Page(nb["widget"]), {"expression": "x.half()", "into": "half"}
    assert page.act("map", "preview", **form)["leaves"][0]["after"]["dtype"] == "float16"
    page.act("map", **form)
    assert nb["half"]["1.bias"].dtype == nb["torch"].float16


def test_jax_keys_abstract_and_donated_arrays_each_have_a_row_and_a_pane(nb):
    nb.run(
        """
        import jax, jax.numpy as jnp
        tree = {"key": jax.random.key(0), "shape": jax.ShapeDtypeStruct((2, 2), "float32")}
        tree |= {"donated": jnp.ones((2, 2)), "w": jnp.eye(2)}
        tree["donated"].delete()
        widget = pt.browse(tree)
        """
    )
    page = Page(nb["widget"])
    rows = page.rows()
    assert {path: row["failed"] for path, row in rows.items() if row["failed"]} == {"donated": 1}
    assert (rows["key"]["shape"], rows["shape"]["shape"]) == ([], [2, 2])
    sides = {path: page.ask("leaf", path=path)["sides"][0] for path in rows}
    assert "key<fry>" in sides["key"]["value"] and "no values" in sides["shape"]["value"]
    assert "deleted" in sides["donated"]["error"]
    np.testing.assert_array_equal(page.tile("w", (2, 2))["values"], np.eye(2))


def test_an_optimizers_state_is_labelled_with_its_parameters():
    net = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    rows = pt.browse({"net": net, "opt": optimizer})._first["rows"]
    labels = {row["name"]: row.get("about") for row in rows if row["depth"] == 2}
    assert (labels["0"], labels["1"]) == ("net/weight", "net/bias")


def test_a_replaced_or_pruned_layer_shows_its_own_figures(nb):
    nb.run(
        """
        import torch
        from torch.nn.utils import prune
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        def fill(layer, value):
            torch.nn.init.constant_(layer.weight, value), torch.nn.init.constant_(layer.bias, -1)
        fill(model[0], 2)
        """
    )
    page = browse(nb, "model")
    page.measured()
    nb.run("model[0] = torch.nn.Linear(2, 2); fill(model[0], 5)")
    assert page.ask("leaf", path="0.weight")["sides"][0]["stats"]["mean"] == 5
    # This puts the bias first. No cell's end tells the browser of it.
    nb.run("prune.remove(prune.identity(model[0], 'weight'), 'weight')", silent=True)
    assert page.tile("0.weight", (2, 2))["values"].tolist() == [[5, 5], [5, 5]]


def test_one_layer_is_restored_from_a_store_of_a_model_and_its_optimizer(nb):
    nb.run(
        """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        opt = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward(), opt.step()
        pt.map(torch.ones_like, model, in_place=True)
        %pytree save model opt run
        pt.map(torch.zeros_like, model, in_place=True)
        """
    )
    for source, layer in (("run", "model/1"), ("model", "1")):
        page, options = browse(nb, source), {}
        page.widget.selection = [f"{layer}.weight", f"{layer}.bias"]
        form = {"source": "run@0", "into": "model"}
        with pytest.raises(RefusedError) as caught:
            page.act("restore", **form)
        options = next(iter(caught.value.retries.values()))
        line = page.act("restore", options=options, **form)["line"]
        for undo in (lambda: (page.ask("undo"), nb.run(line)), lambda: None):  # noqa: B023
            assert [x.sum().item() for x in nb["model"].parameters()] == [0, 0, 4, 2]
            undo()
        pt.map(torch.zeros_like, nb["model"], in_place=True)


def test_a_bfloat16_scalar_shows_its_value():
    page = Page(pt.browse({"scale": torch.tensor(1.5, dtype=torch.bfloat16)}))
    [side] = page.ask("leaf", path="scale")["sides"]
    assert page.rows()["scale"]["mean"] == 1.5
    assert "1.5" in side["value"] and "error" not in side
