"""`verify` of a whole run reads all of it, and reports all the damage."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import pytree_nb as pt
from pytree_nb._cli import main

W = np.arange(6.0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store():
    store = pt.Store("run")
    for step in (1, 2, 3):
        store.save({"a": W + step, "b": W * -step}, step, tags=[f"t{step}"])
        store.record({"g": W * step}, step)
    store.record({}, 4, metrics={"loss": 0.5})
    return store


def flip(file, at=-1):
    data = bytearray(Path(file).read_bytes())
    data[at] ^= 1
    Path(file).write_bytes(data)


def cut(file):
    Path(file).write_bytes(Path(file).read_bytes()[:-9])


def one(pattern):
    (found,) = Path().glob(pattern)
    return found


def damage(source):
    with pytest.raises(pt.CorruptCheckpointError) as caught:
        pt.verify(source)
    return caught.value


def test_one_error_has_the_damage_of_every_step_record_and_tag(store):
    pt.verify(store)
    files = [one("run/records/00000002*"), one("run/records/00000004*"), one("run/tags/t3*")]
    for file in files:
        flip(file, -5 if file.suffix != ".metrics" else 20)
    one("run/step-*1.zarr/a/c*").unlink()
    flip(one("run/step-*1.zarr/b/c*"))
    cut(one("run/step-*2.zarr/zarr.json"))
    for source in ("run", store, pt.open_run("run")):
        error = damage(source)
        assert (error.steps, error.paths) == ({1: ["a", "b"], 2: []}, ["a", "b"])
        assert all(file.name in str(error) for file in files)
    assert damage("run@1").paths == ["a", "b"]
    pt.verify("run@3")


def test_every_byte_of_a_record_is_checked(store):
    file = one("run/records/00000001*")
    for step in (1, 2, 3):
        store.delete(step)
    for at in range(0, file.stat().st_size, 7):
        flip(file, at)
        with pytest.raises(pt.CheckpointError, match=file.name):
            pt.verify("run")
        flip(file, at)
    pt.verify("run")


def test_the_command_says_what_it_read_and_lists_the_damage(store, capsys):
    assert main(["verify", "run"]) == main(["verify", "run@t2"]) == 0
    said = "run is sound: 3 steps, 4 records, 3 tags.\nStep 2 of run@t2 is sound.\n"
    assert capsys.readouterr().out == said
    flip(one("run/step-*1.zarr/b/c*"))
    assert main(["verify", "run", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["sound"], found["step"], found["steps"]) == (False, None, {"1": ["b"]})


def test_a_tag_whose_step_is_gone_is_named(store):
    shutil.rmtree(one("run/step-*1.zarr"))
    with pytest.warns(pt.PytreeWarning, match="'t1' .* names step 1, which is gone"):
        pt.verify(store)


def test_a_store_with_nothing_in_it_is_not_called_sound():
    with pytest.raises(FileNotFoundError, match="no steps"):
        pt.verify(pt.Store("run", format="zarr"))


def test_a_step_that_cannot_be_read_in_full_does_not_pass_or_hide_damage():
    np.savez("m-1.npz", pickled=np.array([None], object), w=W)
    np.savez("m-2.npz", w=W)
    with pytest.raises(pt.CheckpointError, match=r"(?s)not be verified in full.*Step 1") as caught:
        pt.verify("m-*.npz")
    assert not isinstance(caught.value, pt.CorruptCheckpointError)
    with pytest.raises(pt.CheckpointError, match="cannot be seen, in pickled") as caught:
        pt.open_run("m-*.npz").first_nonfinite()
    assert pt.open_run("m-*.npz").first_nonfinite(caught.value.remedies[0].value) is None
    flip("m-1.npz", Path("m-1.npz").read_bytes().index(W.tobytes()))
    assert damage("m-*.npz").steps == {1: ["w"]}


@pytest.fixture
def trainer():
    for step in (10, 20):
        (folder := Path(f"out/checkpoint-{step}")).mkdir(parents=True)
        save_file({"w": W + step}, folder / "model.safetensors")
        torch.save({"m": torch.ones(2)}, folder / "optimizer.pt")
        state = {"log_history": [], "best_model_checkpoint": f"out/checkpoint-{step}"}
        (folder / "trainer_state.json").write_text(json.dumps(state))
    return Path("out")


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-10/model.safetensors",
        "checkpoint-10/optimizer.pt",
        "checkpoint-10/trainer_state.json",
        "model.safetensors",
    ],
)
def test_all_that_a_trainer_saved_is_read(trainer, name):
    save_file({"w": W}, trainer / "model.safetensors")
    pt.verify(trainer)
    cut(trainer / name)
    assert f"out/{name}" in str(damage(trainer))
    pt.verify("out@20")


def test_an_earlier_records_best_step_does_not_stand_in_for_a_damaged_ones(trainer):
    cut(trainer / "checkpoint-20/trainer_state.json")
    with pytest.raises(
        pt.CheckpointError, match=r"checkpoint-20/trainer_state.json, which is damaged"
    ):
        pt.open("out@best")


def lightning_file(name, step, value):
    torch.save({"global_step": step, "state_dict": {"w": torch.arange(3.0) + value}}, name)


@pytest.fixture
def lightning():
    Path("out").mkdir()
    lightning_file("out/epoch=0-step=10.ckpt", 10, 1)
    return Path("out")


def assert_no_all_clear(run):
    assert [x.kind for x in pt.check(run) if x.kind == "unreadable"] == ["unreadable"]
    for ask in (pt.verify, pt.open, lambda x: pt.open_run(x).first_nonfinite()):
        with pytest.raises(pt.CheckpointError, match=r"cannot be told|may be a step"):
            ask(run)


def test_a_file_of_unknown_step_that_cannot_be_read_leaves_the_answers_open(lightning):
    lightning_file("out/last.ckpt", 20, np.nan)
    cut("out/last.ckpt")
    with pytest.warns(pt.PytreeWarning, match="last.ckpt is left out"):
        assert_no_all_clear(lightning)
        assert pt.open("out@10").step == 10


def test_a_step_behind_a_link_that_is_not_followed_leaves_the_answers_open(trainer):
    (trainer / "checkpoint-20").rename("elsewhere")
    (trainer / "checkpoint-20").symlink_to("../elsewhere")
    with pytest.warns(pt.PytreeWarning, match="points outside"):
        assert_no_all_clear(trainer)


def test_a_sound_file_of_another_tool_is_no_step(lightning):
    torch.save({"w": torch.ones(2)}, "out/pretrained.ckpt")
    with pytest.warns(pt.PytreeWarning, match="pretrained.ckpt is left out"):
        pt.verify(lightning)
        assert pt.open(lightning).step == 10


def test_every_file_of_one_step_is_read(lightning):
    lightning_file("out/last.ckpt", 10, 1)
    pt.verify(lightning)
    flip("out/last.ckpt", Path("out/last.ckpt").read_bytes().index(np.float32([1, 2, 3]).tobytes()))
    assert damage(lightning).steps == {10: ["state_dict/w"]}


def test_two_files_are_one_step_only_if_their_weights_are_the_same(lightning):
    lightning_file("out/epoch=0-step=10-v1.ckpt", 10, 1)
    assert pt.restore(lightning)["state_dict"]["w"].tolist() == [1, 2, 3]
    lightning_file("out/epoch=0-step=10-v1.ckpt", 10, 2)
    with pytest.raises(pt.CheckpointError, match="their weights differ"):
        pt.restore(lightning)
