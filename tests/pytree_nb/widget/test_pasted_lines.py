"""What the browser shows for pasting runs in a notebook that has only loaded the extension."""

import numpy as np
import pytest
from widget_page import Page, browse

import pytree_nb as pt

SOURCES = ["params", "state['params']", "a.h5", "run", "(dict(params))"]


@pytest.fixture(params=["del pt", "pt = 'mine'", "pt = pytree_nb = 'mine'"])
def bare(nb, request):
    """A shell without the user's own import of this package."""
    pt.save(nb["params"], "a.h5")
    pt.Store("run").save(nb["params"], 5)
    nb.run(f"{request.param}\n%reload_ext pytree_nb")
    yield nb
    assert request.param == "del pt" or nb["pt"] == "mine"


def test_every_line_does_what_its_button_does(bare):
    for n, source in enumerate(SOURCES):
        page = browse(bare, source)
        page.tick("=dense/kernel")
        expression = page.ask("expression", path="dense/kernel")["expression"]
        bare.run(f"leaf = np.asarray({expression})")
        assert bare["leaf"].tolist() == [[0, 1, 2], [3, 4, 5]]
        bare.run(page.act("map", "line", expression="-x", into="out")["line"])
        assert [x.sum() for x in pt.select(bare["out"], "dense").values()] == [-15, 3]
        bare.run(page.act("restore", "line", source="a.h5", into="out")["line"])
        assert bare["out"]["dense"]["kernel"].sum() == 15
        for path in (f"copy{n}.h5", f"copies{n}"):
            bare.run(page.act("save", "line", path=path)["line"])
            assert list(pt.open(path)) == ["dense/kernel"]
        bare.run("found = " + page.act("compare", "line", other="out")["line"])
        assert not bare["found"]


def test_a_tree_without_a_name_has_lines_that_run(nb):
    nb.run("widget = pt.browse({'w': np.arange(3.0)})")
    page = Page(nb["widget"])
    nb.run("leaf = " + page.ask("expression", path="w")["expression"])
    nb.run(page.act("map", "line", expression="x + 1", into="out")["line"])
    assert (nb["leaf"].tolist(), nb["out"]["w"].tolist()) == ([0, 1, 2], [1, 2, 3])
    assert "has been closed" in str(nb.attempt("widget.close(); _browsed_1()").error)


def test_an_expression_that_writes_to_x_spares_the_source_by_button_and_by_line(nb):
    page = browse(nb, "params")
    line = page.act("map", expression="np.negative(x, out=x)", into="pressed")["line"]
    nb.run(line.replace("pressed", "pasted"))
    biases = [nb[name]["dense"]["bias"] for name in ("params", "pressed", "pasted")]
    np.testing.assert_array_equal(biases, [[1] * 3, [-1] * 3, [-1] * 3])
