import numpy as np
import pytest
from lab import open_page

import pytree_nb as pt


@pytest.fixture(scope="module")
def chromium(slow):
    with open_page(height=900) as page:
        yield page.context


@pytest.fixture
def page(chromium):
    """Any error of a script fails the test, and so does anything that the page's policy blocks."""
    errors, page = [], chromium.new_page()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    yield page
    page.close()
    assert [x for x in errors if "net::ERR_" not in str(x)] == []  # its server ends first


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The store `run`, whose `h.2.w` jumps at step 30 and is NaN at 40, and the store `calm`."""
    monkeypatch.chdir(tmp_path)
    for name, course in {"run": [1, 1, 20, np.nan], "calm": [1, 2, 2, 2]}.items():
        for step, scale in zip((10, 20, 30, 40), course, strict=True):
            tree = {f"h.{i}.{x}": np.diag([3.0, 3, 0]) for i in range(4) for x in "wv"}
            tree["h.2.w"] *= scale
            pt.Store(name).save(tree, step, metrics={"loss": scale / step})
    return pt.Store("run")
