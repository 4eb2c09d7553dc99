"""A diff of trees that are laid out or named differently."""

import ast
import re
import shlex

import numpy as np
import pytest
import torch

import pytree_nb as pt
from pytree_nb._cli import main

W = np.arange(6.0).reshape(2, 3)


def test_rules_apply_to_the_first_tree_and_selectors_see_the_new_paths():
    a, b = {"l.0.w": W, "l.1.w": W, "x": 1}, {"layers": [{"k": W.T}, {"k": W.T + 1}], "x": 2}
    found = pt.diff(a, b, "layers", rename=pt.Rules("l.{i}.w => layers/{i}/k | a b -> b a"))
    assert [(x["path"], x["max_abs"]) for x in found.records()] == [("layers/1/k", 1)]


def test_first_goes_by_the_first_trees_own_order_and_not_by_size():
    a = {"z": W, "gone": W + 9, "m": W, "b": W, "a": W}
    b = {"a": W + 100, "b": W + 1, "m": W.astype("f4"), "z": W}
    assert (pt.diff(a, b).first, pt.diff(b, a).first) == ("b", "a")
    assert pt.diff(a, b, atol=2).first == "a"
    assert pt.diff(a, a | {"m": W.T}).first == "m"
    assert pt.diff(a, {"z": W}).first is None


def layer():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))


WRAPPERS = {
    "module.": lambda: (torch.nn.DataParallel(layer()), layer()),
    "_orig_mod.": lambda: (
        {"net": layer(), "step": 1},
        {"net": torch.compile(layer(), backend="eager"), "step": 1},
    ),
    "params/": lambda: ({"w": W, "b": W + 1}, {"params": {"w": W, "b": W + 1}}),
}


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrappers_prefix_is_pointed_out_with_options_that_work(
    wrapper, swapped, tmp_path, capsys
):
    a, b = WRAPPERS[wrapper]()[:: -1 if swapped else 1]
    note = repr(pt.diff(a, b)).split("\n")[-1]
    assert f"{wrapper}'" in note.partition(" To pair them")[0]
    rename, flag = re.search(r"rename=(.*) or (--rename .*)", note).groups()
    found = pt.diff(a, b, rename=ast.literal_eval(rename))
    assert not (found.added or found.removed or found.renamed)
    files = [str(tmp_path / name) for name in ("a.h5", "b.h5")]
    for tree, file in zip((a, b), files, strict=True):
        pt.save(tree, file)
    main(["diff", *files, *shlex.split(flag)])
    assert capsys.readouterr().out.strip() == repr(found)


def test_no_option_is_offered_between_two_wrappers_or_for_unrelated_names():
    inner = {"w": W, "b": W}
    assert "rename=" not in repr(pt.diff({"model": inner, "ema": inner}, inner))
    assert " has " not in repr(pt.diff({"a.x": W}, {"b.y": W + 1}))
