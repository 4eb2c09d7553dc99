"""Neither a magic, the widget nor the command saves a selection that takes no leaf."""

import numpy as np
import pytest
from widget_page import Page, RefusedError

import pytree_nb as pt
from pytree_nb._cli import main

REFUSAL = "takes none of the tree's leaves"


@pytest.mark.parametrize("target", ["m.h5", "m.safetensors", "run --step 0"])
def test_the_magic_overwrites_nothing(nb, target):
    nb.run(f"%pytree save params {target}")
    line = f"%pytree save params {target} --overwrite --where (lambda path, x: False)"
    assert REFUSAL in nb.mistake(line)
    np.testing.assert_equal(pt.restore(target.split()[0], like=nb["params"]), nb["params"])


def test_the_widget_adds_no_step(nb):
    nb.run("tree = {'w': np.ones(2)}\npt.Store('run').save(tree)")
    nb.run("widget = %pytree browse tree")
    page = Page(nb["widget"])
    page.page(query="!*")
    with pytest.raises(RefusedError, match="No leaf of tree is chosen"):
        page.act("save", path="run")
    assert pt.Store("run").steps() == [0]


def test_the_command_overwrites_nothing(tmp_path, capsys):
    source, target = str(tmp_path / "a.h5"), str(tmp_path / "b.zarr")
    pt.save({"w": np.zeros(2)}, source)
    pt.save({"w": np.ones(2)}, target)
    assert main(["convert", source, target, "--overwrite", "--where", "!*"]) == 2
    assert REFUSAL in capsys.readouterr().err
    assert pt.restore(target)["w"].tolist() == [1, 1]
