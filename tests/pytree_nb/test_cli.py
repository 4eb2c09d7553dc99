import io
import json
import os
import shlex
import subprocess
import sys
import tomllib
from contextlib import redirect_stderr, redirect_stdout
from datetime import datetime
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import zarr
from safetensors.numpy import save_file

import pytree_nb as pt
from pytree_nb._cli import main

ROOT = Path(__file__).parents[2]
ENTRY = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["pytree-nb"]
LAUNCHER = "import sys; from {} import {} as main; sys.exit(main())".format(*ENTRY.split(":"))
COMMAND = [sys.executable, "-c", LAUNCHER]
W = np.arange(6, dtype="f4").reshape(2, 3)


def spawn(*words, **environment):
    options = {"capture_output": True, "text": True, "env": os.environ | environment}
    return subprocess.run([*COMMAND, *words], **options)


def run(*words):
    """As `spawn`, without the second that a new interpreter takes."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main(words)
    return subprocess.CompletedProcess(words, code, out.getvalue(), err.getvalue())


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def run_json(*words, code=0, how=run):
    done = how(*words, "--json")
    assert (done.returncode, done.stderr) == (code, "")
    return json.loads(done.stdout, parse_constant=refuse)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pt.save({"layer": {"w": W, "bias": np.zeros(3)}, "step": 7}, "a.h5", metadata={"run": "one"})


@pytest.fixture
def store():
    store = pt.Store("runs/exp", best=("loss", "min"))
    store.save({"w": W}, 1, metrics={"loss": 0.5}, tags=["warm"])
    store.save({"w": W * np.nan}, 2, metrics={"loss": np.nan})
    return store


def test_show_prints_the_overview_or_a_record_for_each_selected_leaf():
    done = spawn("show", "a.h5")
    assert (done.returncode, done.stdout) == (0, f"{pt.show('a.h5')!r}\n")
    (row,) = run_json("show", "a.h5", "--where", "layer", "--where", "!*bias")
    assert (row["path"], row["shape"], row["mean"]) == ("layer/w", [2, 3], 2.5)
    assert "bias" not in run("show", "a.h5", "--depth", "1").stdout


def test_diff_exits_with_1_only_beyond_the_tolerance():
    pt.save({"layer": {"w": W + 0.25, "bias": np.zeros(3)}, "step": 7}, "b.zarr")
    (row,) = run_json("diff", "a.h5", "b.zarr", code=1)
    assert (row["kind"], row["path"], row["max_abs"]) == ("changed", "layer/w", 0.25)
    for option in (["--atol", "0.25"], ["--rtol", "1"], ["--where", "step"]):
        done = run("diff", "a.h5", "b.zarr", *option)
        assert done.returncode == 0 and done.stdout.startswith("No differences")


@pytest.mark.slow
def test_numbers_that_json_lacks_are_text_that_float_reads(store):
    (row,) = run_json("diff", "runs/exp@warm", "runs/exp", code=1)
    assert row["rel_l2"] == "Infinity"
    first, second = run_json("log", "runs/exp", how=spawn)
    assert (first["step"], first["loss"], first["best"], first["tags"]) == (1, 0.5, True, ["warm"])
    assert second["loss"] == "NaN"
    assert datetime.fromisoformat(first["time"]).tzinfo is not None


def test_check_exits_with_1_on_a_finding(store):
    assert run_json("check", "runs/exp@best") == []
    found = [(x["kind"], x["path"], x["step"]) for x in run_json("check", "runs/exp", code=1)]
    assert found == [("nan", "metrics/loss", 2), ("nan", "w", 2)]


@pytest.mark.slow
def test_verify_exits_with_1_and_lists_every_damaged_leaf():
    names = [f"w{i:02}" for i in range(12)]
    pt.save({name: W.copy() for name in [*names, "fine"]}, "x.zarr")
    assert run_json("verify", "x.zarr")["sound"] is True
    for name in names:
        Path("x.zarr", name, "c.0.0").write_bytes(bytes(24))
    assert run_json("verify", "x.zarr", code=1)["paths"] == names
    done = spawn("verify", "x.zarr")
    assert (done.returncode, done.stdout.split()[-12:]) == (1, names)


def test_verify_claims_no_more_than_it_checked(store):
    assert run("verify", "runs/exp@latest").stdout == "Step 2 of runs/exp@latest is sound.\n"
    save_file({"x": W}, "m.safetensors")
    done = run("verify", "m.safetensors")
    assert done.returncode == 0 and "lacks our checksums" in done.stdout


def test_one_prefix_cannot_get_two_new_names():
    done = run("convert", "a.h5", "b.h5", "--rename", "layer=a", "--rename", "layer=b")
    assert (done.returncode, os.path.exists("b.h5")) == (2, False)


def test_an_export_that_does_not_fit_its_model_needs_the_flag_that_the_error_names():
    pt.export({"a.weight": W, "b.weight": W + 1}, "base", config_from={"model_type": "x"})
    refused = run("export", "base", "out", "--where", "a")
    assert (refused.returncode, refused.stderr.split()[-1]) == (2, "--no-strict.")
    assert run("export", "base", "out", "--where", "a", "--no-strict").returncode == 0
    assert list(pt.open("out")) == ["a.weight"]


def test_a_damaged_manifest_is_a_finding_of_verify_and_a_failure_of_other_verbs():
    Path("a.h5").write_bytes(Path("a.h5").read_bytes().replace(b'"about"', b'"abuot"'))
    found = run_json("verify", "a.h5", code=1)
    assert found["paths"] == [] and "manifest" in found["message"]
    assert run("diff", "a.h5", "a.h5").returncode == 2


def test_convert_keeps_values_structure_and_metadata():
    assert run("convert", "a.h5", "out/b.zarr", "--compress").returncode == 0
    np.testing.assert_array_equal(zarr.open_group("out/b.zarr")["layer/w"], W)
    assert pt.restore("out/b.zarr")["step"] == 7
    assert pt.open("out/b.zarr").metadata == {"run": "one"}


def test_convert_names_the_step_and_metrics_that_it_leaves_behind():
    pt.Store("tuned").save({"w": W}, 12, metrics={"loss": 0.5})
    done = run("convert", "tuned@12", "tuned.h5")
    assert done.returncode == 0 and "step number (12) or metrics (loss=0.5)" in done.stderr
    assert run("convert", "tuned.h5", "tuned.zarr").stderr == ""


def test_verify_says_that_another_tools_file_was_only_read():
    save_file({"x": W}, "other.safetensors")
    assert "Only that was checked" in run("verify", "other.safetensors").stdout
    assert run_json("verify", "other.safetensors")["checksums"] is False
    assert run_json("verify", "a.h5")["checksums"] is True


def test_convert_replaces_only_when_asked():
    save_file({"x": W, "y": W.astype(ml_dtypes.bfloat16)}, "m.safetensors", {"format": "pt"})
    done = run("convert", "m.safetensors", "a.h5")
    assert done.returncode == 2 and "--overwrite" in done.stderr
    assert pt.restore("a.h5")["step"] == 7
    assert run_json("convert", "m.safetensors", "a.h5", "--overwrite", "--where", "y")
    assert pt.open("a.h5").metadata == {"format": "pt"}
    with h5py.File("a.h5") as file:
        assert "x" not in file
        np.testing.assert_array_equal(file["y"], W)


@pytest.mark.slow
def test_convert_keeps_what_it_could_not_rebuild_without_importing_frameworks():
    import jax
    import optax
    import torch

    tied = torch.ones(2, dtype=torch.bfloat16)
    tree = {"adam": optax.adam(1).init({"w": W}), "key": jax.random.key(3), "a": tied, "b": tied}
    pt.save(tree, "state.h5")
    done = spawn("convert", "state.h5", "state.zarr", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "warning:" not in done.stderr
    assert "numpy" in imported and not imported & {"jax", "torch", "IPython"}
    back = pt.restore("state.zarr")
    assert type(back["adam"][0]) is optax.ScaleByAdamState
    assert back["key"] == tree["key"] and back["a"] is back["b"]
    assert back["a"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["diff", "a.h5", "missing.h5"], "missing.h5"),
        (["verify", "missing.h5"], "missing.h5"),
        (["log", "missing"], "no store or other run at missing"),
        (["show", "aa.h5"], "Did you mean 'a.h5'?"),
        (["check", "a.h5", "--where", "lyer"], "Did you mean layer"),
        (["diff", "a.h5", "a.h5", "--atol", "-1"], "atol must be zero or more"),
        (["convert", "a.h5", "b.txt"], ".zarr"),
    ],
)
def test_a_mistake_exits_with_2_names_its_cause_and_writes_nothing(words, cause):
    before = sorted(os.listdir())
    done = run(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert sorted(os.listdir()) == before


def test_a_wrong_option_exits_with_2_and_is_named():
    done = spawn("diff", "a.h5", "a.h5", "--atol", "small")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "pytree-nb: error: --atol takes a number; got small.\n"


def test_names_stay_text_in_any_terminal():
    pt.save({"\x1b[2J重み": np.full(2, np.nan)}, "odd.h5")
    done = spawn("check", "odd.h5", PYTHONIOENCODING="ascii")
    assert done.returncode == 1 and r"\x1b[2J\u91cd\u307f" in done.stdout


@pytest.mark.slow
def test_a_long_table_is_printed_whole_and_may_be_cut_by_head():
    pt.save({f"{'w' * 200}{i}": i for i in range(1000)}, "long.h5")
    words = ["diff", "a.h5", "long.h5"]
    assert run(*words).stdout.count("w" * 200) == 1000
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *words], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_advice_can_be_pasted_into_the_shell():
    pt.save({"w": W, "epoch": 3, "best {'mode': 'min'}": {"k": 1}}, "training.h5")
    error = run("convert", "training.h5", "weights.npz").stderr
    options = shlex.split(error.partition("Leave these out with ")[2].partition(", or save")[0])
    assert run("convert", "training.h5", "weights.npz", *options).returncode == 0
    assert list(np.load("weights.npz")) == ["w"]
    assert "error: --compress needs" in run("convert", "weights.npz", "b.npz", "--compress").stderr


def test_the_log_of_one_step_is_answered_with_the_store(store):
    done = run("log", "runs/exp@1")
    assert done.returncode == 2 and "Leave out @1" in done.stderr


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert spawn("--version").stdout == f"{version}\n"
