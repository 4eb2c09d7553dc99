"""What the real services document, played by the proxy in front of each server."""

import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from exact import assert_same
from s3 import KEY, SECRET

import pytree_nb as pt
from pytree_nb.storage._places import bucket_client, bucket_lease

pytestmark = pytest.mark.slow
TREE = {"params": {"w": np.arange(3.0)}}
DENIED = 403, {}, b"<Error><Code>AccessDenied</Code></Error>"


def only(name):
    return pytest.mark.parametrize("bucket", [name], indirect=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_refused_at_once_and_a_spawned_one_works(s3):
    pt.save(TREE, url := f"{s3.url}/m.zarr", **s3.direct)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(pt.CheckpointError, match=r"forked .* 'spawn'") as raised,
    ):
        pt.verify(url, executor=pool, **s3.direct)
    lines = re.findall(r"\w+\(.*?'spawn'\)+", str(raised.value))
    with eval(lines[0]) as pool:
        assert pt.stats(url, executor=pool, **s3.direct)["params/w"].max == 2
    from torch.utils.data import DataLoader

    names = {"DataLoader": DataLoader, "data": pt.open(url, **s3.direct)["params/w"]}
    assert [x.item() for x in eval(lines[1], names)] == [0, 1, 2]


@pytest.fixture
def config(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(file := tmp_path / "config"))
    endpoint = s3.options(watched=True)["endpoint"]
    return lambda head, text: file.write_text(f"[{head}]\nendpoint_url={endpoint}\n{text}")


@pytest.mark.parametrize("variable", [None, "AWS_DEFAULT_PROFILE", "AWS_PROFILE"])
def test_a_profile_in_the_config_file_gives_keys_region_and_endpoint(
    s3, config, monkeypatch, variable
):
    # Were the profile ignored, the request would still go nowhere but to loopback.
    monkeypatch.setenv("AWS_PROXY_URL", s3.options(watched=True)["endpoint"])
    monkeypatch.setenv("AWS_PROXY_EXCLUDES", "127.0.0.1")
    keys = f"region=eu-north-1\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}"
    config("profile lab" if variable else "default", keys)
    for unrelated in ("AZURE_OPENAI_ENDPOINT", "AWS_ENDPOINT_URL_STS", "GOOGLE_CLOUD_REGION"):
        monkeypatch.setenv(unrelated, "http://127.0.0.1:1")
    if variable:
        monkeypatch.setenv(variable, "lab")
    pt.save(TREE, f"{s3.url}/m.h5")
    assert_same(pt.restore(f"{s3.url}/m.h5", **s3.direct), TREE)
    assert all("/eu-north-1/" in x.headers["authorization"] for x in s3.requests)


def test_credentials_that_expire_are_replaced_as_soon_as_botocore_does_so(
    s3, config, monkeypatch, tmp_path
):
    def issue(key):
        ends = (datetime.now(UTC) + timedelta(minutes=12)).isoformat()
        keys = {"AccessKeyId": key, "SecretAccessKey": SECRET, "Expiration": ends}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options(watched=True)["endpoint"])
    config("default", f"credential_process=cat {tmp_path / 'keys'}")
    issue("expired-key")
    with pytest.raises(pt.CheckpointError, match="check the credentials"):
        pt.open(f"{s3.url}/m.h5")
    issue(KEY)
    time.sleep(0.2)
    with pytest.raises(FileNotFoundError):
        pt.open(f"{s3.url}/m.h5")


@pytest.mark.parametrize("has_config", [False, True])
def test_without_credentials_the_option_for_a_public_bucket_is_given(s3, config, has_config):
    pt.save(TREE, url := f"{s3.url}/m.zarr", **s3.direct)
    if has_config:
        config("default", "region=us-east-1")
    proxy = s3.options(watched=True)["endpoint"]
    options = {"endpoint": proxy, "metadata_endpoint": proxy}

    def public(method, path, body, headers):
        key = path.removeprefix(f"/bucket/{s3.prefix}/")
        if "authorization" in headers or key not in s3.keys(s3.prefix):
            return 404, {}, b""
        found = s3.plain(s3.prefix).get(key)
        about = {"etag": found.meta["e_tag"], "last-modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        return 200, about, bytes(found.bytes())

    s3.answer = public
    with pytest.raises(pt.CheckpointError, match="No credentials were found") as raised:
        pt.restore(url, storage_options=options)
    advised = eval(re.search(r"storage_options=(\{.*?\})", str(raised.value))[1])
    assert_same(pt.restore(url, storage_options=options | advised), TREE)


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_a_bucket_in_another_region_is_followed_there(s3, status, code):
    def elsewhere(region):
        moved = (
            status,
            {"x-amz-bucket-region": region},
            f"<Error><Code>{code}</Code></Error>".encode(),
        )
        return lambda *asked: "/eu-west-1/" not in asked[3].get("authorization", "") and moved

    options = {"storage_options": s3.options(watched=True) | {"region": f"wrong-{status}"}}
    s3.answer = elsewhere("ap-south-1")
    with pytest.raises(pt.CheckpointError, match="'region': 'ap-south-1'") as raised:
        pt.save(TREE, f"{s3.url}/m.zarr", **options)
    assert "expired" not in str(raised.value)
    with pytest.raises(pt.CheckpointError, match="'region': 'ap-south-1'") as raised:
        pt.Store(s3.url, **options)
    assert ("expired" in str(raised.value)) == (status == 400)
    s3.answer = elsewhere("eu-west-1")
    pt.save(TREE, f"{s3.url}/m.zarr", **options)
    assert_same(pt.restore(f"{s3.url}/m.zarr", **options), TREE)


def test_a_reader_who_may_not_list_opens_whatever_has_an_exact_url(s3):
    names = ["m.h5", "m.zarr", "m.safetensors", "no-suffix"]
    for name in names[:3]:
        pt.save(TREE, f"{s3.url}/{name}", **s3.direct)
    for key in s3.keys(f"{s3.prefix}/m.zarr"):
        s3.plain(s3.prefix).copy(f"m.zarr/{key}", f"no-suffix/{key}")
    pt.Store(f"{s3.url}/run", **s3.direct).save(TREE, 100)
    there = {f"/bucket/{s3.prefix}/{key}" for key in s3.keys(s3.prefix)}
    s3.answer = lambda method, path, *_: path not in there and DENIED
    with pytest.raises(pt.CheckpointError, match="exact URL") as raised:
        pt.restore(f"{s3.url}/run@100", **s3.watched)
    for name in [*names, re.search(r"run/step\S+zarr", str(raised.value))[0]]:
        (found,) = pt.stats(f"{s3.url}/{name}", **s3.watched).values()
        assert found.max == 2
        pt.verify(f"{s3.url}/{name}", **s3.watched) if "safe" not in name else None


@pytest.mark.parametrize(
    "stalled", ["PUT .*/w/c.0", "PUT .*m.zarr/zarr.json", "POST|DELETE", "GET .*/w/c.0"]
)
def test_a_request_that_stalls_is_sent_again(s3, monkeypatch, stalled):
    monkeypatch.setattr(bucket_client, "TIMEOUTS", (0.5, 30, 30))
    left = [1]

    def stall(method, path, body):
        if re.match(stalled, f"{method} {path}") and left and left.pop():
            time.sleep(0.8)
            return "reset before it acts"

    s3.fault = stall
    pt.save(TREE, url := f"{s3.url}/m.zarr", **s3.watched)
    assert_same(pt.restore(url, **s3.watched), TREE)
    assert not left
    assert not [key for key in s3.keys(s3.prefix) if "pytree" in key]


def test_a_slow_line_gets_more_time_and_is_remembered(s3, monkeypatch):
    monkeypatch.setattr(bucket_client, "TIMEOUTS", (0.3, 30, 30))
    tries = []
    s3.before = lambda method, path: (
        path.endswith("/w/c.0") and (tries.append(path), time.sleep(0.5))
    )
    store = pt.Store(s3.url, dedupe=False, **s3.watched)
    store.save(TREE, 0)
    store.save(TREE, 1)
    assert sum("00000001" in path for path in tries) == 1
    assert_same(store.restore(), TREE)


@only("azurite")
@pytest.mark.parametrize("deletable", [True, False])
def test_folders_that_outlive_their_objects_are_not_steps(bucket, deletable):
    folders = bucket.keep_folders(deletable=deletable)
    store = pt.Store(bucket.url, keep_last=2, best=("loss", "min"), **bucket.watched)
    for step in range(5):
        store.save(TREE, step, metrics={"loss": step})
    assert pt.Store(bucket.url, **bucket.watched).steps() == [0, 3, 4]
    store.rewind(3)
    assert store.steps() == [0, 3]
    assert_same(store.restore(), TREE)
    store.save(TREE, 4, metrics={"loss": 4})
    assert store.steps() == [0, 3, 4]
    assert len({x for x in folders if x.endswith(".zarr")}) == (3 if deletable else 5)


@only("azurite")
@pytest.mark.parametrize("gone", [(0, 2), (2, 4)])
def test_empty_folders_that_an_older_version_left_are_not_steps(bucket, gone):
    bucket.keep_folders(deletable=False)
    store = pt.Store(bucket.url, **bucket.watched)
    for step in range(5):
        store.save(TREE, step)
    for step in gone:
        pt.Store(bucket.url, **bucket.direct).delete(step)
    assert store.steps() == sorted({*range(5)} - {*gone})


@only("gcs")
def test_one_write_a_second_to_an_object_fails_nothing_and_leaves_no_lease(bucket):
    store, last = pt.Store(bucket.url, **bucket.watched), {}
    store.save(TREE, 0)

    def throttle(method, path, *_):
        if method in ("PUT", "DELETE"):
            if time.monotonic() - last.get(path, -1) < 1:
                return 429, {}, b"<Error><Code>SlowDown</Code></Error>"
            last[path] = time.monotonic()

    bucket.answer = throttle
    for name in ("a", "b"):
        store.tag(0, name)
        assert ".pytree-lock" not in bucket.keys(bucket.prefix)
    assert store.tags() == {"a": 0, "b": 0}


def test_each_service_copies_over_the_objects_of_an_older_checkpoint(bucket):
    for tree in ({"params": {"w": np.zeros(3)}}, TREE):
        pt.save(tree, url := f"{bucket.url}/m.zarr", overwrite=True, **bucket.direct)
    assert_same(pt.restore(url, **bucket.direct), TREE)


def test_a_store_that_was_copied_from_a_disk_saves_without_waiting(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(bucket_lease, "TERM", 86400)
    pt.Store(tmp_path).save(TREE, 1)
    for file in filter(lambda x: x.is_file(), tmp_path.rglob("*")):
        bucket.plain(bucket.prefix).put(str(file.relative_to(tmp_path)), file.read_bytes())
    assert ".pytree-lock" in bucket.keys(bucket.prefix)
    assert pt.Store(bucket.url, **bucket.direct).save(TREE) == 2


@pytest.mark.parametrize("name", ["", "m.zarr"])
def test_a_copy_that_holds_a_dead_writers_remains_hides_them_and_saves_there(s3, tmp_path, name):
    def copy_down(method, path):
        if method == "PUT" and path.endswith(f"{last}/zarr.json"):
            for key in s3.keys(s3.prefix):
                (file := tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(bytes(s3.plain(s3.prefix).get(key).bytes()))

    last, other = name or "step-00000002.zarr", {"other": np.ones(2)}
    s3.before = copy_down
    if name:
        pt.save(TREE, f"{s3.url}/{name}", **s3.watched)
        with pytest.raises(FileNotFoundError):
            pt.restore(tmp_path / name)
    else:
        for step in (1, 2):
            pt.Store(s3.url, **s3.watched).save(TREE, step)
        assert pt.Store(tmp_path).steps() == [1]
        assert_same(pt.restore(tmp_path), TREE)
    assert (tmp_path / last / "params/w/c.0").exists()
    pt.save(other, tmp_path / name) if name else pt.Store(tmp_path).save(other, 2)
    assert_same(pt.restore(tmp_path / name), other)
    assert sorted(x.name for x in (tmp_path / last).iterdir()) == ["other", "zarr.json"]
    assert not list(tmp_path.glob(".pytree-unfinished*"))


def test_a_step_that_was_copied_between_two_renames_is_not_passed_over(s3):
    pt.Store(s3.url, **s3.direct).save(TREE, 1)
    s3.plain(s3.prefix).put(".pytree-old-step-00000002.zarr/zarr.json", b"{}")
    with pytest.raises(pt.CheckpointError, match=r"Rename \.pytree-old-(step-00000002.zarr) to \1"):
        pt.restore(s3.url, **s3.direct)
    assert_same(pt.restore(f"{s3.url}/step-00000001.zarr", **s3.direct), TREE)
