"""The functions, the magics and the command have the same verbs, and give the same results."""

import inspect
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from environments import REPOSITORY

import pytree_nb as pt
from pytree_nb._cli import main
from pytree_nb._cli.parser import commands, flags_of
from pytree_nb._magics.grammar import magics, parse
from pytree_nb._verbs.options import OPTIONS, flags_for
from pytree_nb._verbs.verb import verbs

NOTEBOOK_ONLY = {"map", "restore", "select", "ls", "undo", "watch", "unwatch", "help"}
NO_VERBS = {
    *("open", "open_run", "partition", "combine"),  # their results are for Python to index
    *("monitor", "capture", "grads", "register_leaf", "resume"),  # for a training program
    *("find_rules", "diff_forward"),  # they run live models on an example
    *("load_ipython_extension", "unload_ipython_extension"),
}
FOR_WHOLE_RUNS = {"log", "history", "verify", "runs", "prune", "slim", "copy", "tag", "untag"}
PYTHON_ONLY = {"executor", "timeout", "copy", "rest", "rules", "name", "other_name"}


def test_every_function_is_a_magic_and_a_command_but_for_the_stated_exceptions():
    functions = {name for name in dir(pt) if inspect.isfunction(getattr(pt, name))}
    assert {name.replace("-", "_") for name in verbs()} == functions - NO_VERBS
    assert verbs().keys() <= magics().keys()
    assert magics().keys() ^ commands().keys() == NOTEBOOK_ONLY | {"about"}


@pytest.mark.parametrize("name", verbs())
def test_every_parameter_is_a_word_or_an_option_in_both_front_ends(name):
    verb = verbs()[name]
    for parameter in set(verb.parameters) - verb.words.keys() - PYTHON_ONLY:
        flags = flags_for(parameter)
        assert flags, parameter
        assert set(flags) <= set(magics()[name].options)
        if name in commands():
            lacking = set(flags) - set(flags_of(commands()[name]))
            assert lacking <= {"--grad", "--background", "--no-actions"}
    assert "--storage-option" in verb.options
    assert ("--rules" in verb.options) == (name not in FOR_WHOLE_RUNS)


def test_every_option_belongs_to_a_verb_and_every_example_parses():
    assert {x for verb in (*magics().values(), *commands().values()) for x in verb.options} == {
        *OPTIONS
    }
    for name, verb in magics().items():
        assert parse(f"{name} {verb.example}").name == name


def test_the_manuals_tables_are_those_of_the_declarations():
    """After a change, run docs/verb_tables.py."""
    tables = runpy.run_path(str(REPOSITORY / "docs" / "verb_tables.py"))
    assert tables["page"]() == tables["PAGE"].read_text(encoding="utf-8")


@pytest.fixture
def files(nb):
    for step in (1, 3):
        pt.save({"w": np.full((2, 3), float(step))}, "run", step=step, metrics={"loss": 1 / step})
    pt.save({"k": np.ones((3, 2))}, "like.h5")
    Path("port.rules").write_text("w => k | a b -> b a")
    pt.export({"fc.weight": np.zeros((2, 3))}, "base", config_from={"model_type": "x"})
    pt.save({"fc.weight": np.eye(2, 3)}, "tuned.h5")
    factors = {"fc.lora_A.weight": np.ones((1, 3)), "fc.lora_B.weight": np.ones((2, 1))}
    pt.save(factors, "lora/adapter_model.safetensors")
    Path("lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 2}')
    codes = {"fc.weight": np.array([[127, 0]], "int8"), "fc.SCB": np.array([0.5])}
    pt.save(codes, "int8.safetensors")
    return nb


def rules():
    return pt.Rules(Path("port.rules"))


VIEWS = {
    "show run --rules port.rules --depth 1": lambda: pt.show("run", depth=1, rename=rules()),
    "stats run@1 --axis 0 --rename w=v": lambda: pt.stats("run@1", axis=0, rename={"w": "v"}),
    "diff like.h5 run --rules port.rules --inverse --atol 1": lambda: pt.diff(
        "like.h5", "run", rename=rules().inverse(), atol=1
    ),
    "check run@1 --rename w=v --where v": lambda: pt.check("run@1", "v", rename={"w": "v"}),
    "diff run@1 run@3 --by role": lambda: pt.diff("run@1", "run@3").by("role"),
    "diff run@1 run@3 --axis 1": lambda: pt.diff("run@1", "run@3", axis=1),
    "spectrum run@3 --base run@1": lambda: pt.spectrum("run@3", base="run@1"),
    "extract-lora base tuned.h5 adapter --rank 1.0 --overwrite": lambda: pt.extract_lora(
        "base", "tuned.h5", "adapter", rank=1.0
    ),
    "runs . --distances 3": lambda: pt.runs(".").distances(3),
    "log run": lambda: pt.log("run"),
    "history run --where w": lambda: pt.history("run", "w"),
}


@pytest.mark.parametrize("line", VIEWS)
def test_a_view_has_the_same_records_everywhere(files, capsys, line):
    expected = VIEWS[line]().records()
    assert files.run(f"x = %pytree {line}\nx.records()").value == expected
    assert main([*line.split(), "--json"]) in (0, 1)
    plain = json.loads(json.dumps(expected, default=lambda time: time.isoformat()))
    assert json.loads(capsys.readouterr().out) == plain


TREES = {
    "remap run --rules port.rules": {"k": np.full((3, 2), 3.0)},
    "average run@1 run@3 --weight 3 --weight 1": {"w": np.full((2, 3), 1.5)},
    "average run@1 like.h5 --rules port.rules": {"k": np.ones((3, 2))},
    "merge-lora base lora": {"fc.weight": np.full((2, 3), 2.0)},
    "dequantize int8.safetensors --rename fc=out": {"out.weight": np.array([[0.5, 0]], "f4")},
}


@pytest.mark.parametrize("line", TREES)
def test_a_new_tree_is_bound_by_the_magic_and_written_by_the_command(files, line):
    files.run(f"%pytree {line} -o made")
    assert not pt.diff(files["made"], TREES[line])
    assert [main([*line.split(), "-o", "made.h5", *x]) for x in ([], [], ["--overwrite"])] == [
        0,
        2,
        0,
    ]
    assert not pt.diff("made.h5", TREES[line])


def test_the_command_writes_a_model_to_a_folder(files):
    assert main(["merge-lora", "base", "lora", "-o", "merged"]) == 0
    assert json.loads(Path("merged/config.json").read_text())["model_type"] == "x"


def test_a_save_writes_a_store_everywhere(files, capsys):
    options = "--keep-last 1 --best loss=min --tag t{0} --metric loss={0} --metadata by={0}"
    assert pt.save("like.h5", "new", step=1, keep_last=1, metrics={"loss": 1}) == 1
    files.run(f"%pytree save like.h5 new --step 2 {options.format(2)}")
    pt.Store("new").untag("t2")
    assert main(f"save like.h5 new --step 3 --json {options.format(3)}".split()) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == {"source": "like.h5", "destination": "new@3", "step": 3, "deleted": [2]}
    store = pt.Store("new")
    assert (store.steps(), store.tags(), store.open().metadata) == ([1, 3], {"t3": 3}, {"by": "3"})


def test_a_plan_says_whether_a_restore_would_fit(files, capsys):
    assert "would fail" in files.run("%pytree plan run --like like.h5").text
    assert main(["plan", "run", "--like", "like.h5", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["missing"] == ["k"]
    assert main(["plan", "run", "--like", "like.h5", "--rules", "port.rules"]) == 0


def test_a_report_and_the_browser_take_rules_but_not_for_a_whole_run(files, capsys):
    files.run("%pytree report run@1 like.h5 page.html --rules port.rules")
    assert main(["report", "run@1", "-o", "page.html", "--rules", "port.rules"]) == 0
    browser = files.run("x = %pytree browse run@1 --rules port.rules\nx").value
    browser.selection = ["k"]
    browser.close()
    for verb in ("browse run", "check run", "report run page.html"):
        assert "as in run@latest" in files.mistake(f"%pytree {verb} --rules port.rules")


@pytest.mark.parametrize("verb", ["history", "stats", "log"])
def test_a_verb_comes_before_a_variable_of_its_name_whatever_the_options(nb, verb):
    nb[verb] = {"w": np.ones(2)}
    assert f"%pytree show {verb}" in nb.mistake(f"%pytree {verb}")
    assert "1 leaf" in nb.run(f"%pytree show {verb}").text


def test_errors_name_options_as_the_command_spells_them(files, capsys):
    for line, words in {
        "export run out --max-shard-size 0": "--max-shard-size is a number",
        "show run --rename w=a --rename w=b": "--rename gives w twice",
        "save run a.h5 --keep-last 2": "--keep-last is for a store",
    }.items():
        assert main(line.split()) == 2
        assert words in capsys.readouterr().err
        assert words in files.mistake(f"%pytree {line}")


def test_a_new_tree_goes_to_a_folder_with_the_options_of_export(files, capsys):
    soup = ["average", "run@1", "run@3", "--config-from", "base", "--dtype", "float32", "-o"]
    assert main([*soup, "soup", "--no-strict"]) == 0
    assert pt.open("soup")["w"].dtype == "float32" and Path("soup/config.json").exists()
    for destination, words in {"a.h5": "--config-from is for a folder", "run@9": "a step"}.items():
        assert main([*soup, destination]) == 2
        assert words in capsys.readouterr().err and not Path(destination).exists()


@pytest.mark.parametrize(
    "line",
    [
        "show run --storage-options key=SECRET",
        "show run --storage_option=key=SECRET",
        "show run --storage-option key SECRET",
        "--storage-option key=SECRET show run",
    ],
)
@pytest.mark.every_case
def test_a_slip_in_a_storage_option_shows_no_key(capsys, line):
    with pytest.raises(SystemExit):
        main(line.split())
    assert "SECRET" not in capsys.readouterr().err
