"""The kernel's end of the widget, with real models and a real bucket."""

import numpy as np
import pytest
from flax import nnx
from widget_page import Page, RefusedError, browse, refusal

import pytree_nb as pt

MODULE = "import torch\nmodel = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))"


@pytest.mark.parametrize("stage", ["preview", "apply"])
@pytest.mark.every_case
def test_preview_refuses_what_apply_does_and_offers_the_floats_alone(nb, stage):
    nb.run(MODULE)
    page = browse(nb, "model")
    with pytest.raises(RefusedError, match="float16"):
        page.act("map", stage, expression="x.half()", into="model")
    form = {"expression": "x - x.mean()", "into": "model"}
    with pytest.raises(RefusedError, match="works on the floats alone") as caught:
        page.act("map", stage, **form)
    (options,) = caught.value.retries.values()
    assert nb["model"][1].weight.tolist() == [1, 1]
    line = page.act("map", options=options, **form)["line"]
    assert "!*num_batches_tracked" in line and nb["model"][1].weight.tolist() == [0, 0]


def test_a_map_that_fails_on_a_random_key_is_retried_without_it(nb):
    nb.run("import jax\ntree = {'w': jax.numpy.ones(2), 'key': jax.random.key(0)}")
    page, form = browse(nb, "tree"), {"expression": "x * 2", "into": "out"}
    (options,) = refusal(page, "map", **form).retries.values()
    page.act("map", options=options, **form)
    assert nb["out"]["w"].tolist() == [2, 2]


def test_undo_says_that_a_forward_pass_changed_only_running_statistics(nb):
    nb.run(MODULE)
    page = browse(nb, "model")
    page.tick("=0.weight")
    page.act("map", expression="x * 2", into="model")
    nb.run("model(torch.eye(2));")
    with pytest.raises(RefusedError, match=r"only its running statistics.*1\.running_mean"):
        page.ask("undo")


def test_a_part_of_a_train_state_is_restored_from_the_whole(nb):
    nb.run(
        "import optax\nfrom flax.training.train_state import TrainState\n"
        "ts = TrainState.create(apply_fn=None, params={'w': np.ones(2)}, tx=optax.adam(1.0))\n"
        "pt.save(ts, 'ts.h5')\nts = ts.replace(params={'w': np.zeros(2)})"
    )
    page, form = browse(nb, "ts.params"), {"source": "ts.h5", "into": "loaded"}
    assert "Name a new variable" in str(refusal(page, "restore", **form | {"into": "ts.params"}))
    options = next(iter(refusal(page, "restore", **form).retries.values()))
    line = page.act("restore", options=options, **form)["line"]
    assert nb["loaded"]["w"].tolist() == [1, 1]
    nb.run(f"del loaded\n{line}")
    assert list(nb["loaded"]) == ["w"]


@pytest.mark.parametrize("call", ["%pytree browse tree", "pt.browse(tree)"])
@pytest.mark.every_case
def test_a_donated_array_has_no_figures(nb, call):
    nb.run(f"import jax\ntree = {{'w': jax.numpy.ones(4)}}\nwidget = {call}")
    page = Page(nb["widget"])
    assert page.rows()["w"]["mean"] == 1
    nb.run("new = jax.jit(lambda x: x / 0, donate_argnums=0)(tree['w'])")
    assert (page.rows()["w"]["mean"], page.measured()["overview"]["total"]["failed"]) == (None, 1)


def test_a_run_in_a_bucket_is_saved_to_and_restored_from_with_its_own_options(nb, s3):
    pt.save({"w": np.ones(2), "b": np.zeros(2)}, s3.url, step=1, **s3.direct)
    page = Page(pt.browse(s3.url, **s3.direct))
    page.tick("=w")
    page.act("save", path=s3.url, step="2")
    assert list(pt.open(f"{s3.url}@2", **s3.direct)) == ["w"]
    page.act("restore", source=f"{s3.url}@2", into="restored")
    assert nb["restored"]["w"].tolist() == [1, 1]


def test_a_flax_module_has_no_row_for_its_bookkeeping():
    page = Page(pt.browse(nnx.Linear(2, 2, rngs=nnx.Rngs(0))))
    assert page.names() == ["bias/value", "kernel/value"]
