"""Models on the Hub, against a mock on loopback that huggingface_hub itself can download from."""

import json
import pickle
import sys
import threading
import traceback

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save
from web import Reply, files_of

import pytree_nb as pt
from pytree_nb._cli import main
from pytree_nb._display import show
from pytree_nb._explorer.explorer import Explorer
from pytree_nb._explorer.subjects import open_saved
from pytree_nb.storage._places import http_client
from pytree_nb.storage._runs import timeline

NAME = "hf://org/model"
BIG = np.random.default_rng(0).random((1000, 1000), np.float32)


def model(value=1.0, **more):
    arrays = {"big": BIG, "w": np.full(100_000, value, "f4")}
    return {"config.json": b"{}", "model.safetensors": save(arrays), **more}


def test_opening_reads_the_header_and_a_slice_about_the_slice(hub):
    hub.push(model())
    opened = pt.open(NAME)
    assert (opened.path, list(opened), len(hub.requests)) == (NAME, ["big", "w"], 3)
    assert (opened["big"][500:502] == BIG[500:502]).all()
    assert hub.cdn.sent < 80_000
    assert (pt.restore(NAME)["big"] == BIG).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hf://org/model/", 1),
        ("hf://models/org/model/model.safetensors", 1),
        ("hf://org/model/sub folder", 2),
        ("hf://org/model@v2", 3),
        ("hf://org/model@v2/model.safetensors", 3),
        ("hf://org/model@refs/pr/7/model.safetensors", 4),
        ("hf://org/model@refs%2Fpr%2F7", 4),
        ("https://huggingface.co/org/model", 1),
        ("https://huggingface.co/org/model/tree/main/sub%20folder", 2),
        ("https://huggingface.co/org/model/blob/v2/model.safetensors", 3),
        ("https://hf.co/org/model/resolve/v2/model.safetensors?download=true", 3),
    ],
)
def test_a_name_is_spelt_as_the_hub_or_a_browser_spells_it(hub, name, value):
    hub.push(model(1, **{"sub folder/model.safetensors": model(2)["model.safetensors"]}))
    hub.push(model(3), "v2")
    hub.push(model(4), "refs/pr/7")
    assert pt.open(name)["w"][0] == pt.open(pt.open(name).path)["w"][0] == value


def test_the_commit_is_pinned_on_opening_and_shown(hub):
    commit = hub.push(model(1))
    opened = pt.open(NAME)
    hub.push(model(2))
    assert pickle.loads(pickle.dumps(opened["w"]))[-1] == 1
    assert f"model.safetensors · commit {commit[:7]}" in repr(pt.show(opened))
    assert pt.open(NAME)["w"][-1] == 2


def test_shards_and_zarr_folders_open(hub, tmp_path):
    homes = {key: f"model-0000{i}-of-00002.safetensors" for i, key in enumerate("ab", 1)}
    files = {name: save({key: np.ones(2)}) for key, name in homes.items()}
    pt.save({"x": {"y": np.arange(3)}}, tmp_path / "ours.zarr")
    files |= files_of(tmp_path / "ours.zarr")
    hub.push(
        files
        | {
            "config.json": b"{}",
            "model.safetensors.index.json": json.dumps({"weight_map": homes}).encode(),
        }
    )
    assert not pt.diff(NAME, dict.fromkeys("ab", np.ones(2)))
    assert pt.restore(f"{NAME}/ours.zarr")["x"]["y"].tolist() == [0, 1, 2]
    assert pt.restore(f"{NAME}/ours.zarr/x")["y"].tolist() == [0, 1, 2]


def test_show_leaves_out_statistics_that_need_a_large_download(hub, monkeypatch, capsys):
    monkeypatch.setattr(show, "MOST_DOWNLOAD", 1 << 20)
    hub.push(model(2))
    shown = pt.show(NAME)
    assert "left out: they would download 4.2 MiB" in repr(shown)
    assert [(x["shape"], x["mean"]) for x in shown.records()] == [
        ((1000, 1000), None),
        ((100_000,), None),
    ]
    assert hub.cdn.sent < 80_000
    assert (
        pt.show(NAME, "w").records()[0]["mean"]
        == pt.show(NAME, stats=True).records()[1]["mean"]
        == 2
    )
    assert main(["show", NAME, "--stats", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[1]["mean"] == 2


def test_a_heatmap_fetches_only_its_leaf(hub):
    hub.push(model(2))
    explorer = Explorer(open_saved(NAME))
    overview = explorer.rows(explorer.first_request())["overview"]
    assert (overview["remote"], overview["pending"]) == (True, 2)
    assert explorer.leaf({"path": "w"})["sides"][0]["stats"]["mean"] == 2
    assert hub.cdn.sent < 500_000


def test_a_file_in_the_hubs_cache_is_read_there(hub, monkeypatch):
    monkeypatch.setattr(show, "MOST_DOWNLOAD", 0)
    hub.push(model(2))
    huggingface_hub.hf_hub_download("org/model", "model.safetensors")
    hub.cdn.requests.clear()
    assert pt.show(NAME).records()[1]["mean"] == 2
    assert not hub.cdn.requests
    hub.push(model(3))
    assert pt.open(NAME)["w"][0] == 3


def test_offline_mode_uses_the_cache_and_asks_nothing(hub, monkeypatch):
    hub.push(model(2))
    huggingface_hub.hf_hub_download("org/model", "model.safetensors")
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pt.restore(NAME)["w"][0] == 2
    with pytest.raises(
        FileNotFoundError, match=r"cache has no hf://org/other@main.*HF_HUB_OFFLINE"
    ):
        pt.open("hf://org/other")
    assert not hub.requests


def test_without_the_hub_the_cache_is_offered_and_not_taken_for_the_newest(hub):
    hub.push(model(2))
    huggingface_hub.hf_hub_download("org/model", "model.safetensors")
    hub.push(model(3))
    hub.fault = lambda *_: Reply(503)
    with pytest.raises(OSError, match=r"503.*cache may be old.*HF_HUB_OFFLINE=1") as raised:
        pt.restore(NAME)
    assert pt.restore(str(raised.value).split("'")[-2])["w"][0] == 2
    with pytest.raises(OSError, match="the Hub answered 503, 6 times"):
        pt.open("hf://org/other")


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch):
    hub.push(model(2))
    hub.token = "hf_SECRET"
    with pytest.raises(
        FileNotFoundError, match=r"no hf://org/model that you may see.*hf auth login"
    ):
        pt.open(NAME)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    opened = pt.open(NAME)
    assert opened["w"][-1] == 2
    assert "SECRET" not in str([request.headers for request in hub.cdn.requests])
    assert b"SECRET" not in pickle.dumps(opened["w"])
    hub.cdn.fault = lambda *_: Reply(403)
    with pytest.raises(pt.CheckpointError, match=r"403 Forbidden.*gated") as raised:
        opened["big"][900]
    said = "".join(traceback.format_exception(raised.value))
    assert "SECRET" not in said
    assert "SIGNED" not in said


def test_weights_are_fetched_through_the_session_that_has_the_users_settings(hub, monkeypatch):
    from huggingface_hub import utils

    def own_session(real=utils.get_session):  # older releases have one for each thread
        monkeypatch.setitem(real().headers, "X-Own", "1")
        return real()

    hub.push(model())
    monkeypatch.setattr(utils, "get_session", own_session)
    assert (pt.restore(NAME)["big"] == BIG).all()
    assert {request.headers.get("x-own") for request in hub.cdn.requests} == {"1"}


def test_the_hubs_rate_limit_is_waited_out(hub, waits):
    hub.push(model(2))
    replies = [Reply(429, headers={"RateLimit": '"api";r=0;t=55'})]
    hub.fault = lambda *_: replies and replies.pop()
    assert pt.open(NAME)["w"][0] == 2
    assert waits == [55]


@pytest.mark.parametrize("route", ["tree", "revision", "refs"])
def test_a_hub_that_falls_silent_is_an_error(hub, monkeypatch, route):
    hub.push(model())
    monkeypatch.setattr(http_client, "TIMEOUT", 0.1)
    ended = threading.Event()

    def stall(request, _):
        if f"/{route}" in request.path:
            ended.wait(5)

    hub.fault = stall
    try:
        with pytest.raises(pt.CheckpointError, match=r"no sound answer.*6 times"):
            pt.open_run(NAME) if route == "refs" else pt.open(NAME)
    finally:
        ended.set()


def test_every_page_of_a_listing_is_asked_of_the_hub_itself(hub):
    hub.push(model(2))

    def paged(request, reply):
        if "/tree/" in request.path:
            first, *rest = json.loads(reply.body)
            link = {"Link": f'<{hub.cdn.url}{request.path}?cursor=2>; rel="next"'}
            is_last = request.query == "cursor=2"
            body = json.dumps(rest if is_last else [first]).encode()
            return Reply(200, body, {} if is_last else link)

    hub.fault = paged
    assert pt.open(NAME)["w"][0] == 2
    assert not [request for request in hub.cdn.requests if "/tree/" in request.path]


def test_a_dropped_connection_goes_on(hub):
    hub.push(model())
    hub.cdn.fault = lambda _, x: (
        Reply(206, x.body, x.headers, 1_500_000) if len(x.body) > 1_500_000 else None
    )
    assert (pt.restore(NAME)["big"] == BIG).all()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{NAME}@nope", "no branch, tag or commit 'nope'"),
        (f"{NAME}@400", "no branch, tag or commit '400'"),
        (f"{NAME}/nope.bin", "no checkpoint at hf://org/model/nope.bin"),
        (f"{NAME}/../other", "leads out of its repository"),
        ("hf://", "is hf://org/model"),
    ],
)
def test_a_wrong_name_is_told_what_is_wrong(hub, name, words):
    hub.push(model())
    with pytest.raises(pt.CheckpointError, match=words):
        pt.open(name)


def test_a_bare_name_asks_nothing_and_is_offered_the_line_that_works(hub, monkeypatch, tmp_path):
    hub.push(model(2))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="on the Hub, write") as raised:
        pt.open("org/model")
    assert not hub.requests
    assert pt.open(str(raised.value).split()[-1])["w"][0] == 2


def test_the_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(pt.CheckpointError, match=r"pip install 'pytree-nb\[hub\]'"):
        pt.open(NAME)


@pytest.fixture
def revisions(hub):
    for name, value in {"step0": 0, "step1000-tokens4B": 1, "step20000": np.nan, "main": 9}.items():
        hub.push(model(value), name)
    return hub


def test_revisions_named_by_step_are_a_run(revisions):
    run = pt.open_run(NAME)
    assert run.steps() == [0, 1000, 20000]
    assert [row["mean"] for row in run.history("w")] == [0, 1, None]
    assert revisions.cdn.sent < 1_500_000
    assert pt.restore(run.average([0, 1000]), where="w")["w"][0] == 0.5
    assert run.first_nonfinite() == (20000, ["w"])
    revisions.cdn.requests.clear()
    assert [row["nonfinite"] for row in pt.open_run(NAME).log()] == [0, 0, 1]
    assert revisions.cdn.sent < 200_000


def test_a_bare_repository_is_its_main_branch_and_a_number_is_a_step(revisions):
    assert [pt.open(NAME + ref)["w"][0] for ref in ("", "@1000", "@step0")] == [9, 1, 0]
    assert "nan" not in [finding.kind for finding in pt.check(NAME)]
    assert open_saved(f"{NAME}@1000").at(0).title == f"{NAME}@0"


def test_a_log_downloads_no_large_run_and_says_so(revisions, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_DOWNLOAD", 10 << 20)
    table = pt.open_run(NAME).log()
    assert [row["checkpoint"] for row in table] == ["step0", "step1000-tokens4B", "step20000"]
    assert "not counted in 3 steps" in repr(table)
    assert revisions.cdn.sent < 80_000


def test_two_revisions_for_one_step_are_not_chosen_between(revisions):
    revisions.push(model(5), "stage2-step1000")
    with pytest.raises(ValueError, match="several revisions for step 1000") as raised:
        pt.open_run(NAME)
    offered = eval(str(raised.value).partition("such as ")[2].rstrip("."))
    assert pt.open_run(offered).open(1000)["w"][0] == 1
