"""Copying a run into a store, and again."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from reads import state_of
from torch.utils.tensorboard import SummaryWriter

import pytree_nb as pt
from pytree_nb.storage._housekeeping import copy as copying
from pytree_nb.storage._places.local import LocalPlace

FROZEN = np.arange(20_000.0)
FROZEN_STORES = sorted((Path(__file__).parents[2] / "frozen" / "v1").glob("store-*"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(path, steps, seed=0, **options):
    store = pt.Store(path, best=("loss", "min"), **options)
    for step in steps:
        store.record({"g": np.full(2, step)}, step - 5, metrics={"loss": 100 + seed})
        tree = {"body": FROZEN, "head": np.full(3, step + seed)}
        store.save(tree, step, metrics={"loss": abs(step - 20) + seed}, metadata={"seed": seed})
    return store


def story(run):
    rows = [{k: x for k, x in row.items() if k != "new_bytes"} for row in run.log()]
    return repr([rows, run.history().records(), [run.open(n).metadata for n in run.steps()]])


def curve(run):
    return {x["step"]: x["loss"] for x in pt.open_run(run).log()}


def test_a_copy_has_the_whole_story_and_shares_its_chunks():
    source = train("run", [10, 20, 30, 40, 50], keep_last=2)
    source.tag(40, "mine")
    assert pt.copy("run", "copy") == [20, 40, 50]
    assert story(pt.Store("copy")) == story(source)
    assert not pt.diff("copy@best", "run@20")
    assert Path("copy/step-00000050.zarr/body/c.0").stat().st_nlink == 3
    files = state_of(Path("copy"))
    assert pt.copy("run", "copy") == [] and state_of(Path("copy")) == files


@pytest.mark.parametrize("store", FROZEN_STORES, ids=lambda x: x.name)
def test_a_store_of_an_earlier_release_is_copied_whole(store):
    source = pt.Store(shutil.copytree(store, "run"))
    assert pt.copy(source, "copy") == source.steps()
    assert story(pt.Store("copy")) == story(source)
    assert pt.copy(source, "copy") == []


def test_a_second_copy_to_a_bucket_sends_only_what_is_new(bucket):
    source, copy = train("run", [10, 20]), pt.Store(bucket.url, **bucket.watched)
    pt.copy(source, copy)
    train("run", [30])
    bucket.requests.clear()
    assert pt.copy(source, copy) == [30]
    assert sum(x.sent for x in bucket.requests) < FROZEN.nbytes / 10
    assert story(copy) == story(source)
    assert pt.copy(copy, "back", format="hdf5") == [10, 20, 30]
    assert story(pt.Store("back")) == story(source)


def test_a_later_copy_follows_new_values_tags_and_leaves_and_deletes_nothing():
    source = train("run", [10, 20, 30])
    assert pt.copy("run@best", "copy", where="head") == [20]
    assert (curve("copy"), list(pt.open("copy"))) == (curve("run"), ["head"])
    assert pt.copy("run", "copy") == [10, 20, 30]
    source.save({"body": FROZEN, "head": np.zeros(3)}, 30, overwrite=True, tags="new")
    source.slim(20, "head")
    source.prune(keep_last=1)
    assert pt.copy("run", "copy") == [30]
    assert (pt.Store("copy").steps(), list(pt.open("copy@20"))) == ([10, 20, 30], ["body", "head"])
    assert not pt.diff("copy@new", "run@30")


def test_a_copy_would_not_replace_a_step_by_other_leaves():
    train("run", [10])
    pt.copy("run", "copy", where="head")
    with pytest.raises(FileExistsError, match="lose head"):
        pt.copy("run", "copy", where="body")


def test_training_that_went_on_in_the_copy_is_copied_back():
    train("run", [10, 20])
    pt.copy("run", "copy")
    train("copy", [30, 40], keep_last=1)
    assert pt.copy("copy", "run") == [40]
    assert curve("run") == curve("copy")


def rewound(step):
    pt.Store("run").rewind(10)
    train("run", [step], seed=1)


def went_back_and_pruned():
    pt.Store("run").delete(20)
    pt.Store("run").delete(30)
    train("run", [20, 30, 40, 50], seed=1, keep_last=1).delete(20)


def made_anew():
    shutil.rmtree("run")
    train("run", [30, 40], seed=1)


MIXTURES = {
    "made anew": (made_anew, "holds another run"),
    "the same step again": (lambda: rewound(20), "step 20 is another save"),
    "an earlier step": (lambda: rewound(15), "gone back to before its step 20"),
    "only a later step": (lambda: rewound(35), "gone back to before its step 20"),
    "pruned since": (went_back_and_pruned, "gone back to before its step 30"),
    "both trained on": (
        lambda: (train("copy", [35], seed=1), train("run", [40])),
        "step 35 was saved there",
    ),
}


@pytest.mark.parametrize("case", MIXTURES)
@pytest.mark.every_case
def test_two_runs_are_not_mixed(case):
    train("run", [10, 20, 30])
    pt.copy("run", "copy")
    MIXTURES[case][0]()
    files = state_of(Path("copy"))
    with pytest.raises(FileExistsError, match=MIXTURES[case][1]):
        pt.copy("run", "copy")
    assert state_of(Path("copy")) == files


def test_the_line_that_a_refusal_gives_lets_the_copy_follow_a_rewind():
    train("run", [10, 20, 30])
    pt.copy("run", "copy")
    rewound(35)
    with pytest.raises(FileExistsError) as raised:
        pt.copy("run", "copy")
    exec(str(raised.value).rpartition(": ")[2], {"pt": pt})
    assert pt.copy("run", "copy") == [35]
    assert story(pt.Store("copy")) == story(pt.Store("run"))


def test_a_copy_keeps_what_tensorboard_logged_for_its_checkpoints():
    store, losses = pt.Store("run", best=("loss", "min")), {1: 0.5, 2: 0.125, 3: 0.75}
    with SummaryWriter("run/tb") as writer:
        for step, loss in losses.items():
            store.save({"w": np.full(2, step)}, step)
            writer.add_scalar("loss", loss, step)
    pt.copy("run", "copy")
    assert (curve("copy"), pt.prune("copy", keep_last=1)) == (losses, [1])
    assert pt.copy("run@best", "highest", best=("loss", "max")) == [3]
    pt.copy(store, "copy", best=("loss", "max"))
    assert (pt.open("copy@best").step, store.resolve("best")) == (3, 2)


def numbered(folder, steps, seed=0):
    for step in steps:
        pt.save({"w": np.full(2, step + seed)}, f"{folder}/ckpt-{step}.npz", overwrite=True)


def test_another_tools_run_is_known_again_after_a_move_and_not_after_a_new_training():
    numbered("run", [1, 2])
    Path("run/config.json").write_text('{"lr": 0.1, "wandb": {"api_key": "SECRET"}}')
    files = state_of(Path("run"))
    assert (pt.copy("run", "copy"), pt.open("copy").metadata) == ([1, 2], {"lr": 0.1})
    assert state_of(Path("run")) == files
    shutil.copytree("run", "moved", copy_function=shutil.copyfile)
    numbered("moved", [3])
    assert pt.copy("moved", "copy") == [3]
    numbered("moved", [2], seed=1)
    numbered("other", [7])
    for run in ("moved", "other"):
        with pytest.raises(FileExistsError, match="would mix two runs"):
            pt.copy(run, "copy")


def test_no_setting_that_is_named_as_a_secret_reaches_a_copy():
    numbered("run", [1])
    names = ["wandb_key", "privateKey", "auth", "slack_webhook", "db_pwd", "hf_token"]
    kept = {"author": "me", "key_dim": 8, "max_tokens": 5}
    settings = dict.fromkeys(names, "SECRET") | {"service": {"key": "SECRET"}} | kept
    Path("run/config.json").write_text(json.dumps(settings))
    pt.copy("run", "copy")
    assert pt.open("copy").metadata == kept


def test_no_secret_within_a_value_reaches_a_copy_or_a_sweep():
    digits = hashlib.sha1(b"made up").hexdigest()
    secret = {
        "argv": ["train.py", "--hf_token", "SECRET"],
        "command": "python train.py --api-key=SECRET",
        "env": ["LANG=C", "WANDB_API_KEY=SECRET"],
        "extra": '{"password": "SECRET"}',
        "wandb": digits,
        "hub": "hf_" + "made" * 8,
        "notify": f"https://example.org/hooks/{digits}",
    }
    kept = {
        "launch": "python train.py --max_tokens 5 --tokenizer=gpt2",
        "model": "Qwen2VLForConditionalGeneration",
        "architectures": ["MiniMaxM2ForCausalLM"],
        "git_commit": digits,
        "model_name_or_path": f"snapshots/{digits}",
    }
    for name, settings in {"a": secret | kept, "b": {"lr": 0.1}}.items():
        numbered(f"sweep/{name}", [1])
        Path(f"sweep/{name}/config.json").write_text(json.dumps(settings))
    assert pt.runs("sweep")[0].keys() & (secret | kept) == kept.keys()
    pt.copy("sweep/a", "copy")
    assert pt.open("copy").metadata == kept


def test_a_slip_makes_no_store():
    train("run", [10])
    numbered("theirs", [1])
    files = state_of(Path())
    for source, target, options, said in [
        ("run", "run", {}, "in the run that is to be copied"),
        ("theirs", "theirs/slim", {}, "in the run that is to be copied"),
        ("run", "theirs", {}, "holds another tool's run"),
        ("run", ".", {}, "is a folder of runs, such as"),
        ("run", "copy.h5", {}, "copied into a store"),
        ("run", "copy", {"where": "hed"}, "matches no path"),
        ("run", "copy", {"steps": 11}, "has no step 11"),
        ("run@10", "copy", {"steps": 10}, "not both"),
    ]:
        with pytest.raises((ValueError, OSError), match=said):
            pt.copy(source, target, **options)
    assert state_of(Path()) == files


def test_a_damaged_step_is_named_and_costs_no_other():
    train("run", [10, 20, 30])
    Path("run/step-00000020.zarr/head/c.0").write_bytes(bytes(24))
    with pytest.raises(pt.CheckpointError, match=r"not copied in full.*\n  Step 20"):
        pt.copy("run", "copy")
    assert (pt.Store("copy").steps(), curve("copy")) == ([10, 30], curve("run"))


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_step_that_arrives_damaged_does_not_pass_for_a_copy(monkeypatch, is_killed):
    train("run", [10])
    write = LocalPlace.write

    def spoil(self, key, data, size=None):
        write(self, key, bytes(len(data)) if key == "head/c.0" else data, size)

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(LocalPlace, "write", spoil)
        if is_killed:
            patch.setattr(copying._Copy, "_check", die)
        with pytest.raises(KeyboardInterrupt if is_killed else pt.CorruptCheckpointError):
            pt.copy("run", "copy")
    assert pt.copy("run", "copy") == [10]
    pt.verify("copy")
    assert not [name for name in os.listdir("copy") if "unchecked" in name]
