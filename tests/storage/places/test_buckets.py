"""Checkpoints and stores on MinIO and, unless it is particular to S3, on Azurite and a mock GCS."""

import io
import re
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import h5py
import numpy as np
import pytest
import zarr
from exact import assert_same
from s3 import KEY, SECRET
from widget_page import Page

import pytree_nb as pt
from pytree_nb._display.messages import left_on_disk
from pytree_nb.storage._places import bucket as bucket_module
from pytree_nb.storage._places import bucket_lease
from pytree_nb.storage._save import write_checkpoint
from pytree_nb.storage._save.receipt import Receipt

MIB = 1 << 20
both = pytest.mark.parametrize("suffix", [".h5", ".zarr"])


def weights(seed, rows=3000):
    random = np.random.default_rng(seed)
    return {
        "body": {"w": random.random((rows, 1024), np.float32)},
        "head": random.random(8),
        "odd keys": {"a/b": np.arange(seed + 1), "100% +é#?": np.ones(2)},
        "step": seed,
    }


@pytest.mark.slow
@both
@pytest.mark.parametrize("compress", [False, True])
def test_a_tree_comes_back_exactly(bucket, suffix, compress):
    tree, url = weights(1), f"{bucket.url}/model{suffix}"
    pt.save(tree, url, compress=compress, metadata={"run": 1}, **bucket.direct)
    assert_same(pt.restore(url, **bucket.direct), tree)
    pt.verify(url, **bucket.direct)
    assert pt.open(url, **bucket.direct).metadata == {"run": 1}
    assert all(key.startswith(f"model{suffix}") for key in bucket.keys(bucket.prefix))


def test_plain_readers_see_the_arrays_also_after_an_overwrite(bucket):
    for suffix in (".h5", ".zarr"):
        pt.save(weights(1) | {"gone": np.ones(3)}, f"{bucket.url}/m{suffix}", **bucket.direct)
        pt.save(weights(2), f"{bucket.url}/m{suffix}", overwrite=True, **bucket.direct)
    expected = weights(2)["body"]["w"]
    group = zarr.open_group(
        zarr.storage.ObjectStore(bucket.plain(f"{bucket.prefix}/m.zarr")), mode="r"
    )
    np.testing.assert_array_equal(group["body/w"][...], expected)
    assert sorted(group) == ["body", "head", "odd keys"]
    with h5py.File(io.BytesIO(bucket.plain(bucket.prefix).get("m.h5").bytes())) as file:
        np.testing.assert_array_equal(file["body/w"][...], expected)
    assert [key for key in bucket.keys(bucket.prefix) if not key.startswith("m.zarr/")] == ["m.h5"]


@pytest.mark.slow
@pytest.mark.parametrize("bucket", ["minio", "azurite"], indirect=True)
def test_a_large_hdf5_file_goes_up_in_parts_as_one_object(bucket, monkeypatch):
    monkeypatch.setattr(bucket_module, "_ONE_PUT_BYTES", MIB)
    pt.save(weights(1, 5000), f"{bucket.url}/m.h5", **bucket.watched)
    assert (
        sum(bool(re.search("partNumber|blockid", request.path)) for request in bucket.requests) == 3
    )
    assert bucket.keys(bucket.prefix) == ["m.h5"]
    assert_same(pt.restore(f"{bucket.url}/m.h5", **bucket.direct), weights(1, 5000))


@both
def test_a_slice_and_a_partial_restore_fetch_only_their_chunks(bucket, suffix):
    tree, url = weights(1), f"{bucket.url}/model{suffix}"
    pt.save(tree, url, **bucket.direct)
    assert_same(pt.restore(url, where="head", **bucket.watched), {"head": tree["head"]})
    assert sum(request.received for request in bucket.requests) < MIB // 2
    assert_same(pt.open(url, **bucket.watched)["body/w"][5:7], tree["body"]["w"][5:7])
    assert sum(request.received for request in bucket.requests) < 5 * MIB


def test_chunks_are_sent_concurrently_and_the_manifest_last_on_a_condition(s3):
    three = threading.Barrier(3, timeout=30)
    s3.before = lambda method, path: method == "PUT" and "/body/w/c." in path and three.wait()
    pt.save(weights(1), f"{s3.url}/m.zarr", **s3.watched)
    last = [r for r in s3.requests if r.method == "PUT" and "/m.zarr/" in r.path][-1]
    assert last.path.endswith("/m.zarr/zarr.json")
    assert last.headers["if-none-match"] == "*"


@both
def test_of_racing_writers_exactly_one_wins(bucket, suffix):
    url = f"{bucket.url}/model{suffix}"

    def attempt(seed):
        try:
            pt.save(weights(seed, 100), url, **bucket.direct)
        except FileExistsError:
            return None
        return seed

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(attempt, [1, 2, 3, 4]))
    assert_same(pt.restore(url, **bucket.direct), weights(winner, 100))


@both
def test_a_reader_finds_the_old_or_the_new_tree_before_every_request_of_an_overwrite(
    bucket, suffix
):
    url, seen = f"{bucket.url}/model{suffix}", []
    pt.save(weights(1, 4), url, **bucket.direct)

    def look(method, path):
        if method not in ("GET", "HEAD"):
            try:
                tree = pt.restore(url, **bucket.direct)
                assert_same(tree, weights(tree["step"], 4))
                seen.append(tree["step"])
            except Exception as error:
                seen.append(error)

    bucket.before = look
    pt.save(weights(2, 4), url, overwrite=True, **bucket.watched)
    assert set(seen) == {1, 2}


def test_a_reader_never_sees_half_a_step(bucket):
    writer, reader = pt.Store(bucket.url, **bucket.watched), pt.Store(bucket.url, **bucket.direct)
    writer.save(weights(0, 4))
    seen = []

    def look(method, path):
        if method == "PUT":
            committed = "step-00000001.zarr/zarr.json" in bucket.keys(bucket.prefix)
            seen.append((committed, reader.steps()))

    bucket.before = look
    writer.save(weights(1, 4))
    assert len(seen) > 8
    assert all(steps == [0, 1][: 1 + committed] for committed, steps in seen)


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
def test_a_store_keeps_tags_prunes_and_rewinds(bucket, format):
    store = pt.Store(bucket.url, format=format, keep_last=2, best=("loss", "min"), **bucket.direct)
    for step, loss in enumerate([5, 1, 4, 3, 2, 6]):
        tags = ["kept"] if step == 2 else []
        store.save(weights(step, 4), metrics={"loss": loss}, tags=tags, background=step == 4)
    assert store.steps() == [1, 2, 4, 5]
    assert_same(pt.restore(f"{bucket.url}@best", **bucket.direct), weights(1, 4))
    assert_same(pt.restore(f"{bucket.url}@kept", **bucket.direct), weights(2, 4))
    assert pt.diff(f"{bucket.url}@4", bucket.url, **bucket.direct).changed.keys() >= {
        "head",
        "step",
    }
    store.rewind("best")
    assert [(x["step"], x["kind"]) for x in store.log()] == [(0, "metrics"), (1, "checkpoint")]
    names = {key.partition("/")[0].partition(".")[0] for key in bucket.keys(bucket.prefix)}
    assert names == {"store", "records", "step-00000001"}


def test_an_unchanged_chunk_is_copied_on_the_server_unless_it_is_damaged(bucket):
    tree = weights(1)
    pt.Store(bucket.url, **bucket.direct).save(tree)
    store = pt.Store(bucket.url, **bucket.watched)
    store.save(tree | {"head": np.zeros(8)})
    assert sum(request.sent for request in bucket.requests) < MIB // 8
    # Azure's tags are no checksums, so there the chunk is fetched and compared.
    received = sum(request.received for request in bucket.requests)
    assert (received > MIB // 8) == bucket.root.startswith("az")
    assert sum("-copy-source" in str(request.headers) for request in bucket.requests) == 5
    bucket.plain(bucket.prefix).put("step-00000001.zarr/body/w/c.0.0", bytes(1000 * 4096))
    store.save(tree)
    assert_same(store.restore(2), tree)
    with pytest.raises(pt.CorruptCheckpointError) as raised:
        store.restore(1)
    assert raised.value.paths == ["body/w"]


@pytest.mark.slow
def test_more_than_a_thousand_keys_are_all_saved_listed_and_deleted(bucket):
    tree = {f"w{i}": np.full(2, i) for i in range(520)}
    store = pt.Store(bucket.url, **bucket.direct)
    store.save(tree)
    assert len(bucket.keys(bucket.prefix)) > 1040
    assert_same(store.restore(), tree)
    store.delete(0)
    assert bucket.keys(bucket.prefix) == ["store.json"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["new", "overwrite", "step"])
def test_a_server_stopped_in_a_save_costs_nothing_and_the_next_save_clears_up(
    s3, monkeypatch, target
):
    monkeypatch.setattr(bucket_lease, "TERM", 1.0)
    url = s3.url if target == "step" else f"{s3.url}/m.zarr"

    def save(seed, options):
        if target == "step":
            return pt.Store(url, **options).save(weights(seed, 4), seed)
        return pt.save(weights(seed, 4), url, overwrite=target == "overwrite", **options)

    if target != "new":
        save(1, s3.direct)
    s3.before = lambda method, path: method == "PUT" and "head/zarr.json" in path and s3.stop()
    with pytest.raises(pt.CheckpointError, match="Could not save s3://bucket"):
        save(2, s3.watched)
    s3.start()
    if target == "new":
        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            pt.restore(url, **s3.direct)
    else:
        assert_same(pt.restore(url, **s3.direct), weights(1, 4))
    save(3, s3.direct)
    assert_same(pt.restore(url, **s3.direct), weights(3, 4))
    # MinIO, killed in the middle of a put, may keep an empty folder that no request can delete.
    stays = "step-00000002.zarr" in s3.plain(s3.prefix).list_with_delimiter()["common_prefixes"]
    left = [key for key in s3.keys(s3.prefix) if "pytree" in key or "00002" in key]
    if target == "new":  # the save has filled that folder again, so only the marker tells
        stays = bucket_module.FOLDERS_STAY in left
    assert left == [bucket_module.FOLDERS_STAY] * stays
    if target == "step":
        assert pt.Store(url, **s3.direct).steps() == [1, 3]


def test_a_writer_that_lost_its_lease_commits_nothing(bucket, monkeypatch):
    monkeypatch.setattr(bucket_lease, "TERM", 0.0001)

    def take_over(method, path):
        if method == "PUT" and "/head/c" in unquote(path):
            bucket.plain(bucket.prefix).put(".pytree-lock-m.zarr", b"someone else")

    bucket.before = take_over
    with pytest.raises(pt.CheckpointError, match="another writer took over"):
        pt.save({"head": np.ones(2)}, f"{bucket.url}/m.zarr", **bucket.watched)
    assert "m.zarr/zarr.json" not in bucket.keys(bucket.prefix)


def test_objects_that_are_not_ours_are_never_replaced(bucket):
    bucket.plain(bucket.prefix).put("m.zarr/notes.txt", b"mine")
    with pytest.raises(FileExistsError, match="not a checkpoint of pytree-nb"):
        pt.save(weights(1, 4), f"{bucket.url}/m.zarr", overwrite=True, **bucket.direct)
    assert bucket.keys(bucket.prefix) == ["m.zarr/notes.txt"]


@pytest.mark.parametrize("wrong", ["access_key_id", "secret_access_key"])
def test_a_wrong_key_is_named_as_the_cause_and_never_shown(s3, wrong):
    options = s3.options() | {wrong: "wrong-" + "credential"}
    calls = [
        lambda: pt.save({"a": np.ones(2)}, f"{s3.url}/m.zarr", storage_options=options),
        lambda: pt.restore(f"{s3.url}/m.h5", storage_options=options),
        lambda: pt.Store(s3.url, storage_options=options),
    ]
    for call in calls:
        with pytest.raises(pt.CheckpointError, match="check the credentials") as raised:
            call()
        shown = "".join(traceback.format_exception(raised.value))
        assert not any(secret in shown for secret in (KEY, SECRET, options[wrong]))


def test_no_credential_reaches_a_stored_object(s3):
    store = pt.Store(s3.url, **s3.direct)
    store.save(weights(1, 4), tags=["a"])
    held = b"".join(bytes(s3.plain(s3.prefix).get(key).bytes()) for key in s3.keys(s3.prefix))
    held += f"{store!r} {store.open()!r} {store.log()}".encode()
    assert KEY.encode() not in held
    assert SECRET.encode() not in held


@pytest.mark.parametrize("source", ["variables", "profile"])
def test_credentials_come_from_the_usual_settings(s3, monkeypatch, tmp_path, source):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options()["endpoint"])
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if source == "variables":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    else:
        file = tmp_path / "credentials"
        file.write_text(f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
        monkeypatch.setenv("AWS_PROFILE", "lab")
    pt.Store(f"{s3.url}/").save(weights(1, 4))
    assert_same(pt.restore(f"{s3.url}@0"), weights(1, 4))
    assert "head" in repr(pt.show(s3.url))
    pt.browse(s3.url).close()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://user:hunter2@bucket/m.h5", "Credentials go in"),
        ("s3://bucket/m.h5?sig=hunter2", "Credentials go in"),
        ("ftp://127.0.0.1/m.h5", "not one of s3://, gs://, az://, hf:// and https://"),
        ("s3://no-such-bucket/m.h5", "no such bucket"),
        ("s3:/bucket/m.h5", "lost a slash"),
    ],
)
def test_a_bad_url_is_explained(s3, url, message):
    with pytest.raises(pt.CheckpointError, match=message) as raised:
        pt.restore(url, **s3.direct)
    assert "hunter2" not in str(raised.value)


def test_the_missing_extra_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(pt.CheckpointError, match="extra 'cloud'"):
        pt.open("s3://another-bucket/m.h5", **s3.direct)


def test_a_checkpoint_and_a_store_are_browsed_with_storage_options(bucket):
    pt.save({"w": np.eye(2)}, f"{bucket.url}/m.h5", **bucket.direct)
    pt.Store(f"{bucket.url}/run", **bucket.direct).save({"w": np.eye(2)})
    for name in ("m.h5", "run", "run@0"):
        widget = pt.browse(f"{bucket.url}/{name}", **bucket.direct)
        assert Page(widget).tile("w", (2, 2))["values"].tolist() == [[1, 0], [0, 1]]
        assert SECRET not in str(widget._first)
        widget.close()


@both
def test_an_interrupt_claims_of_a_bucket_only_what_is_certain(s3, suffix, monkeypatch):
    def told(module, name):
        def interrupted(*args):
            real(*args)
            raise KeyboardInterrupt

        real, receipt = getattr(module, name), Receipt()
        with monkeypatch.context() as patch, receipt.of_save_to(url):
            patch.setattr(module, name, interrupted)
            with pytest.raises(KeyboardInterrupt):
                pt.save({"w": name}, url, overwrite=True, **s3.direct)
        return left_on_disk(receipt), pt.restore(url, **s3.direct)["w"]

    pt.save({"w": "old"}, url := f"{s3.url}/m{suffix}", **s3.direct)
    text, value = told(write_checkpoint, "_hints")
    assert text.startswith("Nothing was saved") and value == "old"
    text, value = told(bucket_module, "_commit")
    assert "may or may not" in text and value == "_commit"
    assert told(write_checkpoint, "_fill_and_commit") == (
        f"{url} is saved, whole.",
        "_fill_and_commit",
    )
