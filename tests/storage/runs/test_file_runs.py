"""Runs made of files, by a pattern or a list, and the cache of their statistics."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from reads import reading_weights_fails
from safetensors.numpy import save_file

import pytree_nb as pt
from pytree_nb._cli import main
from pytree_nb._explorer.explorer import Explorer
from pytree_nb._explorer.subjects import open_saved
from pytree_nb.storage._foreign.strided_array import Strided


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTREE_NB_CACHE", str(tmp_path / ".cache"))


def write(name, value=1.0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    save_file({"w": np.array([value, 2 * value], "f4"), "b": np.zeros(2, "f4")}, name)


@pytest.fixture
def pattern():
    for step, value in {9: 1, 10: 2, 100: np.nan}.items():
        write(f"out/m-{step}.safetensors", value)
    return "out/m-*.safetensors"


def means(source):
    return [row["mean"] for row in pt.open_run(source).history("w")]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("gpt2_*.st", {5: "gpt2_5.st", 10: "gpt2_0010.st"}),
        ("gpt2_*.st", {5: "gpt2_5.st"}),
        ("*.st", {40: "epoch=0-step=40.st", 80: "epoch=1-step=80.st"}),
        ("*.st", {1: "01-0.52.st", 2: "02-0.31.st"}),
        ("v2/*/m.st", {7: "v2/it7/m.st", 12: "v2/it12/m.st"}),
        ("m1*", {10: "m10", 100: "m100"}),
        ("m[0-9]", {1: "m1", 2: "m2"}),
        ("run[1]/m*", {1: "run[1]/m1", 2: "run[1]/m2"}),
    ],
)
def test_a_pattern_numbers_its_steps_by_their_names(pattern, names):
    for step, name in names.items():
        write(name, step / 1.5)
    write(".gpt2_3.st")
    assert pt.open_run(pattern).steps() == pytest.approx(means(pattern)) == list(names)


@pytest.mark.parametrize(
    "names",
    [
        ["m-1-40", "m-2-80"],
        ["m-1", "m-final"],
        ["m-00001-of-00002.st", "m-00002-of-00002.st"],
        ["m-step1k", "m-step500"],
        ["m-01", "m-1", "m-2"],
        ["m-step_1_000", "m-step_2_000"],
        ["m-epoch1-iter500", "m-epoch2-iter100"],
    ],
)
def test_names_that_do_not_tell_their_steps_are_not_guessed(names):
    for name in names:
        write(name)
    with pytest.raises(ValueError, match="a dict from steps to paths"):
        pt.open_run("m-*").steps()
    assert pt.open_run(names[::-1]).steps() == list(range(len(names)))


def test_a_list_goes_by_its_names_and_a_dict_by_its_keys(pattern):
    files = sorted(Path("out").iterdir())
    assert pt.open_run(files).steps() == [9, 10, 100]
    assert means({0: files[0], 5: files[2]}) == [3, 1.5]
    assert open_saved(pt.open_run(files)).at(9).code == '"out/m-9.safetensors"'
    with pytest.raises(FileNotFoundError, match="no checkpoint at nope"):
        pt.open_run([*files, "nope"])


@pytest.mark.parametrize("names", [["m-fp32", "m-fp16"], ["m-13b", "m-7b"]])
def test_a_number_within_a_word_does_not_reorder_a_list(names):
    for value, name in enumerate(names):
        write(name, value)
    assert means(names) == [0, 1.5]


def test_a_run_on_the_web_follows_a_file_that_is_replaced(site):
    run = None
    for value in (1, 2):
        write("m", value)
        site.files["m-1.safetensors"] = Path("m").read_bytes()
        run = run or pt.open_run([f"{site.url}/m-1.safetensors"])
        assert [row["mean"] for row in run.history("w")] == [1.5 * value]


def test_a_run_works_wherever_a_stores_path_does(pattern, capsys):
    assert (pt.open(pattern).step, pt.restore(f"{pattern}@10")["w"][0]) == (100, 2)
    assert pt.open(f"{pattern}@9/").step == 9
    assert pt.diff(f"{pattern}@9", f"{pattern}@10").changed["w"].max_abs == 2
    assert [(x.path, x.step) for x in pt.check(pattern) if x.kind == "nan"] == [("w", 100)]
    assert main(["log", pattern, "--json"]) == 0
    assert [x["checkpoint"] for x in json.loads(capsys.readouterr().out)][-1] == "m-100.safetensors"


def test_a_folder_of_numbered_files_is_offered_its_pattern(pattern):
    with pytest.raises(pt.CheckpointError, match="If they are the steps of a run") as raised:
        pt.open("out")
    assert pt.open_run(str(raised.value).split("'")[-2]).steps() == [9, 10, 100]


def test_what_is_no_run_says_what_one_is(pattern):
    with pytest.raises(ValueError, match=r"is not a store or another run\. Other runs are"):
        pt.open_run("out/m-9.safetensors")
    with pytest.raises(FileNotFoundError, match=r"no store or other run at out/x-\*"):
        pt.open_run("out/x-*")
    with pytest.raises(ValueError, match="Leave out @9"):
        pt.open_run(f"{pattern}@9")


def test_a_store_is_a_run_and_our_own_files_can_be_steps():
    for step in (1, 2):
        pt.Store("store").save({"w": np.full(2, step)}, step, metrics={"loss": step})
        pt.save({"w": np.full(2, step)}, f"m{step}.zarr")
    assert means("store") == means("m*.zarr") == [1, 2]
    assert pt.open_run("store", best=("loss", "max")).resolve("best") == 2
    assert not hasattr(pt.open_run("store"), "save")


def test_a_first_look_reads_only_what_is_asked_and_a_second_nothing(pattern, monkeypatch):
    first = means(pattern)
    reading_weights_fails(monkeypatch)
    assert means(pattern) == first == [1.5, 3, None]
    with pytest.raises(pytest.fail.Exception, match="b was read"):
        pt.open_run(pattern).history()


def test_a_changed_file_is_noticed_even_with_its_old_size_and_time(pattern):
    means(pattern)
    before = os.stat(name := "out/m-9.safetensors")
    write("other", 4)
    Path(name).write_bytes(Path("other").read_bytes())
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert means(pattern) == [6, 3, None]
    assert len([x for x in Path(".cache").rglob("*") if x.is_file()]) == 3


@pytest.mark.parametrize("source", ["s*/model.safetensors.index.json", "s*"])
@pytest.mark.parametrize("part", ["part", "below/part"])
def test_a_changed_shard_is_noticed_behind_its_index(source, part):
    write(f"s1/{part}")
    Path("s1/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": part}}))
    assert means(source) == [1.5]
    write(f"s1/{part}", 2)
    assert means(source) == [3]


def test_a_spoilt_cache_changes_no_result(pattern):
    first = means(pattern)
    for file in (x for x in Path(".cache").rglob("*") if x.is_file()):
        file.write_bytes(file.read_bytes().replace(b'"mean":', b'"mean":1') + b"\n\xff{")
    assert means(pattern) == first


def test_a_cache_that_cannot_be_written_only_warns(pattern):
    Path(".cache").touch()
    with pytest.warns(pt.PytreeWarning, match="Nothing can be cached.*PYTREE_NB_CACHE"):
        assert means(pattern) == [1.5, 3, None]


def test_a_step_that_goes_while_it_is_read_is_passed_over(pattern, monkeypatch):
    read = Strided._read_together

    def rotating(array, family):
        Path("out/m-9.safetensors").unlink(missing_ok=True)
        return read(array, family)

    monkeypatch.setattr(Strided, "_read_together", rotating)
    assert [row["step"] for row in pt.open_run(pattern).log()] == [10, 100]


def test_a_half_written_step_is_named_and_the_rest_are_read(pattern):
    Path("out/m-200.safetensors").write_bytes(Path("out/m-9.safetensors").read_bytes()[:-4])
    assert ["cut short" in (x["error"] or "") for x in pt.open_run(pattern).log()] == [0, 0, 0, 1]
    with pytest.warns(pt.PytreeWarning, match="Step 200 cannot be read"):
        assert means(pattern) == [1.5, 3, None]


def test_a_leaf_that_stops_changing_is_told_by_its_statistics():
    for step, value in enumerate([1, 2, 2, 2]):
        write(f"m{step}", value)
    (found,) = [x for x in pt.check("m*") if x.kind == "stopped_changing"]
    assert (found.path, found.step) == ("w", 1)
    assert found.message.startswith("its statistics have been the same")


def test_the_timeline_lists_at_once_and_then_looks_for_nan(pattern):
    explorer = Explorer(open_saved(pattern))
    rows = explorer.steps({})["steps"]
    assert [(x["step"], x["nonfinite"]) for x in rows] == [(9, None), (10, None), (100, None)]
    for _ in range(10):
        rows = explorer.count({})["steps"]
    assert [x["nonfinite"] for x in rows] == [0, 0, 1]
    explorer.go({"step": 10})
    assert pt.open(eval(explorer.main.code))["w"][0] == 2
    points = explorer.series({"path": "w", "after": 9})["points"]
    assert (points[0]["step"], points[0]["mean"]) == (10, 3)


def test_the_history_of_several_runs_names_each(pattern):
    pt.Store("store").save({"w": np.ones(2)}, 5)
    rows = pt.history({"a": pattern, "b": pt.Store("store")}, "w")
    assert [(x["run"], x["step"]) for x in rows] == [("a", 9), ("a", 10), ("a", 100), ("b", 5)]
    assert {x["run"] for x in pt.history([pattern, Path("store")])} == {pattern, "store"}
    with pytest.raises(ValueError, match="each with its own name"):
        pt.history([pattern, pattern])
