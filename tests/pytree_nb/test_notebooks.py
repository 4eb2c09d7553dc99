"""The notebooks, and the library, in a real kernel."""

import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
EXPECTED = {
    "tour.ipynb": ["blocks", "Saved state to model.h5", "Saved state to model.zarr", "1 NaN"],
    "divergence.ipynb": ["first bad step", "['variance']"],
    "anywhere.ipynb": [
        "282 leaves · 247,577,856 values",
        "would download 944.4 MiB",
        "NaN from step",
        "Norms jumped from step",
        "% error in model.layers.",
    ],
    "porting.ipynb": [
        "attention/{p:query,key,value}/kernel",
        "attention/key_proj/weight",
        "The models part in blocks/2/attention/output_proj",
        "classifier.1.weight => head/kernel | a b -> b a",
        "model.layers.{i}.mlp.up_proj.weight ×30",
        "7 rules. The logits differ",
        "' Paris'",
        "1 changed, 271 the same",
        "from_pretrained gives the changed logits",
    ],
    "training.ipynb": ["in weights/blocks.2.", "before the loss turned NaN"],
    "faults.ipynb": ["not_optimized at step 1", "rounded_away at step 1", "eval_mode at step 21"],
    "changes.ipynb": [
        "In all: rel_l2",
        "ppelin",
        "are in the text",
        "It holds",
        "most of the fall",
    ],
    "resuming.ipynb": ["No differences", "300 losses", "Equal: True", "add its scheduler"],
    "activations.ipynb": ["first disagree at layer_0/activation", "Now they agree"],
}


def run(path):
    command = [sys.executable, FOLDER / "run.py", path]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook_runs_to_its_end_and_prints_what_it_showed(path):
    done = run(path)
    assert done.returncode == 0, done.stdout + done.stderr
    code = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert f"In [{len(code)}]" in done.stdout
    output = [x for x in done.stdout.splitlines() if not x.lstrip().startswith(("In [", "...:"))]
    for text in EXPECTED.get(path.name, ()):
        assert any(text in line for line in output)
    warned = [line for line in output if "Warning" in line]
    assert len(warned) == (3 if path.name == "faults.ipynb" else 0), warned


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook_is_valid_and_stores_no_output(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def notebook_of(*sources):
    return nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))


@pytest.mark.slow
def test_a_magic_that_fails_fails_the_run(tmp_path):
    nbformat.write(notebook_of("%load_ext pytree_nb", "%pytree nope"), tmp_path / "bad.ipynb")
    done = run(tmp_path / "bad.ipynb")
    assert done.returncode == 1
    assert "no variable, file or store named nope" in done.stdout


@pytest.mark.slow
def test_calls_work_inside_the_kernels_running_loop_and_leave_it_unpatched():
    notebook = notebook_of(
        """
import asyncio
def parts():
    loop = asyncio.get_running_loop()
    return loop, type(loop).run_until_complete, type(loop)._run_once, asyncio.run, asyncio.Task
before = parts()
""",
        """
import numpy as np, zarr
import pytree_nb as pt
%load_ext pytree_nb
tree = {"w": np.arange(4.0)}
zarr.open_group("plain.zarr").create_array("w", data=tree["w"])

async def round_trip(name):
    await asyncio.sleep(0)
    %pytree save tree {name}
    back = %pytree restore {name}
    pt.verify(name)
    return back["w"].tolist()

found = await asyncio.gather(*map(round_trip, ["m.h5", "m.zarr", "run"]))
pt.Store("run").save(tree, background=True)
found += [pt.restore(name)["w"].tolist() for name in ("run@1", "plain.zarr")]
%pytree diff plain.zarr run
""",
        "print(found, parts() == before, len(Out))",
    )
    runner = runpy.run_path(str(FOLDER / "run.py"))
    runner["execute"](notebook)
    assert runner["text_of"](notebook.cells[-1]) == f"{[[0.0, 1.0, 2.0, 3.0]] * 5} True 0\n"
