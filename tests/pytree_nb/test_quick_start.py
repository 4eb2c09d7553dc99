"""The quick start runs from top to bottom. So do the magics and commands that lead other pages."""

import doctest
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from environments import REPOSITORY
from magic_shell import open_notebook

import pytree_nb as pt
from pytree_nb._cli import main

LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
FIRST_BLOCKS = {"magics": 2, "command-line": 1, "widget": 1, "outside": 1, "verbs": 2, "sweeps": 2}
"""The pages that go on from the quick start, and how many of their blocks do."""


def blocks(page):
    text = (REPOSITORY / "docs" / f"{page}.md").read_text("utf-8")
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


def run(notebook, blocks):
    """Run cells and shell lines. A block of text is the output of the cell before it."""
    shown = ""
    for language, code in blocks:
        if language == "text":
            assert doctest.OutputChecker().check_output(code, shown, LOOSELY), shown
        elif language == "sh":
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert (program, main(arguments)) == ("pytree-nb", 0), line
        else:
            cell = notebook.run(code)
            assert cell.stderr == "", code
            shown = cell.text


@pytest.fixture
def notebook(tmp_path, tmp_path_factory, monkeypatch):
    """A shell with no variables, into which the extension has yet to be loaded."""
    monkeypatch.chdir(tmp_path)
    with open_notebook(tmp_path_factory.mktemp("ipython")) as notebook:
        notebook.run("%unload_ext pytree_nb\ndel np, pt, params, state")
        yield notebook


def test_the_quick_start_and_the_pages_that_go_on_from_it(notebook):
    run(notebook, blocks("quick-start"))
    assert not pt.diff(notebook["fresh"]["net"], notebook["tuned"]["params"])
    assert Path("published/config.json").exists() and Path("report.html").exists()
    for page, count in FIRST_BLOCKS.items():
        run(notebook, blocks(page)[:count])


def test_the_first_example_of_the_hub(notebook, hub):
    pt.save({"encoder.block.3.weight": np.ones((2, 3))}, "model.safetensors")
    hub.push({"model.safetensors": Path("model.safetensors").read_bytes()})
    language, code = blocks("remote")[0]
    notebook.run("%load_ext pytree_nb")
    run(notebook, [(language, code.replace("google/flan-t5-base", "org/model"))])
    assert hub.cdn.requests


def test_the_loop_in_the_readme(notebook):
    lines = [code for _, code in blocks("../README") + blocks("quick-start") if "loader" in code]
    notebook.run("import torch, pytree_nb as pt")
    run(notebook, [("python", lines[1]), ("python", lines[0])])
    assert pt.Store("runs/exp").steps() == [6]
