"""Files on a web server, and the ways in which servers misbehave."""

import errno
import gc
import gzip
import json
import pickle
import threading
import traceback
from contextlib import closing

import h5py
import numpy as np
import pytest
from foreign_files import WRITERS, assert_same
from safetensors.numpy import save
from web import Reply, Site, files_of

import pytree_nb as pt
from pytree_nb._cli import main
from pytree_nb.storage._places.http_file import WebFile

RNG = np.random.default_rng(0)
ARRAYS = {"big": RNG.integers(0, 256, (2300, 4000), np.uint8), "small": np.arange(6.0)}
MODEL = save(ARRAYS)
TOKEN = {"storage_options": {"headers": {"Authorization": "Bearer SECRET", "X-Key": "SECRET"}}}


@pytest.fixture
def url(site):
    site.files["m.safetensors"] = MODEL
    return f"{site.url}/m.safetensors"


def assert_restores(source, **options):
    tree = pt.restore(source, **options)
    assert sorted(tree) == sorted(ARRAYS)
    for key, expected in ARRAYS.items():
        assert_same(tree[key], expected)


@pytest.mark.parametrize(
    "name", ["safetensors_file", "npz", "torch_zip", "hdf5", "ours.h5", "ours.zarr"]
)
def test_a_file_restores_and_a_slice_fetches_about_the_slice(site, tmp_path, name):
    WRITERS.get(name, lambda path, tree: pt.save(tree, path))(tmp_path / name, ARRAYS)
    site.files |= files_of(tmp_path / name)
    assert_restores(f"{site.url}/{name}")
    site.requests.clear()
    big = pickle.loads(pickle.dumps(pt.open(f"{site.url}/{name}")["big"]))
    assert_same(big[2000:2003, :50], ARRAYS["big"][2000:2003, :50])
    # Ours are read a whole chunk at a time, for its checksum.
    assert site.sent < (4 << 20 if name.startswith("ours") else 400_000)


def test_the_headers_of_shards_are_fetched_side_by_side(site):
    homes = {f"w{i}": f"part {i}.safetensors" for i in range(4)}
    site.files |= {f"d/{name}": save({key: np.ones(2)}) for key, name in homes.items()}
    site.files["d/m.index.json"] = json.dumps({"weight_map": homes}).encode()
    together = threading.Barrier(4, timeout=30)
    site.fault = lambda request, _: "part" in request.path and together.wait() is None
    assert list(pt.open(f"{site.url}/d/m.index.json")) == list(homes)
    assert len(site.requests) == 5


@pytest.mark.parametrize("name", ["../m.safetensors", "/m.safetensors", "..\\m", "http://x/m"])
def test_an_index_cannot_name_a_file_outside_its_folder(site, url, name):
    site.files["d/m.index.json"] = json.dumps({"weight_map": {"small": name}}).encode()
    with pytest.raises(pt.CheckpointError, match="points outside its folder"):
        pt.open(f"{site.url}/d/m.index.json")
    assert {request.path for request in site.requests} == {"/d/m.index.json"}


def test_an_escape_in_an_index_stays_part_of_the_name(site, url):
    site.files["d/m.index.json"] = b'{"weight_map": {"small": "%2e%2e/m.safetensors"}}'
    with pytest.raises(pt.CheckpointError, match="lacks 1 of its 1 shards"):
        pt.open(f"{site.url}/d/m.index.json")
    assert site.requests[-1].path == "/d/%2e%2e/m.safetensors"


def test_a_token_follows_a_redirect_on_its_host_and_to_no_other(site):
    with closing(Site()) as other:
        other.files["far"] = MODEL
        places = {"/first": "second", "/second": f"{other.url}/far"}
        site.fault = lambda request, _: Reply(302, headers={"Location": places[request.path]})
        assert_restores(f"{site.url}/first", **TOKEN)
    assert [x.headers["authorization"] for x in site.requests] == ["Bearer SECRET"] * 2
    assert len(other.requests) > 2
    assert "SECRET" not in str([request.headers for request in other.requests])


def test_a_signed_url_that_expires_is_asked_for_again(site, url):
    valid = ["one"]

    def signing(request, _):
        if request.path == "/named":
            return Reply(307, headers={"Location": f"/m.safetensors?{valid[0]}"})
        return None if request.query == valid[0] else Reply(403)

    site.fault = signing
    opened = pt.open(f"{site.url}/named")
    valid[0] = "two"
    assert_restores(opened)


@pytest.mark.parametrize(
    ("target", "words"), [("/m.safetensors", "more than 10"), ("file:///x", "HTTPS")]
)
def test_a_redirect_in_a_circle_or_off_the_web_is_refused(site, url, target, words):
    site.fault = lambda *_: Reply(302, headers={"Location": target})
    with pytest.raises(pt.CheckpointError, match=words):
        pt.open(url)


def test_a_server_that_ignores_ranges_sends_the_whole_file_once(site, url):
    site.ranges = False
    opened = pt.open(url)
    assert len(site.requests) == 1
    with pytest.warns(pt.PytreeWarning, match=r"sends no ranges, so all 8\.8 MiB"):
        assert_restores(opened)
    assert len(site.requests) == 2


@pytest.mark.parametrize("packed", [False, True])
def test_a_server_that_tells_no_size_or_compresses_is_read_whole(site, url, packed):
    headers = {"Content-Encoding": "gzip"} if packed else {"Content-Length": None}
    site.fault = lambda *_: Reply(200, gzip.compress(MODEL, 1) if packed else MODEL, headers)
    assert_restores(url)
    assert len(site.requests) == 1


def test_a_server_that_sends_less_than_was_asked_is_asked_for_the_rest(site, url):
    def stingy(request, reply):
        body = reply.body[:300_000]
        span = f"bytes {request.start}-{request.start + len(body) - 1}/{len(MODEL)}"
        return Reply(206, body, reply.headers | {"Content-Range": span})

    site.fault = stingy
    assert_restores(url)


def test_other_bytes_than_were_asked_for_are_never_taken(site, url):
    opened = pt.open(url)
    span = {"Content-Range": f"bytes 0-99999/{len(MODEL)}"}
    site.fault = lambda _, reply: Reply(206, MODEL[:100_000], reply.headers | span)
    with pytest.raises(pt.CheckpointError, match="other bytes than"):
        opened["big"][2000]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.filterwarnings("ignore:.*sends no ranges")
@pytest.mark.parametrize(
    "now", [save(ARRAYS | {"big": ~ARRAYS["big"]}), MODEL[:99], None], ids="xyz"
)
def test_a_file_that_changes_after_opening_says_so(site, url, ranges, now):
    site.ranges = ranges
    big = pt.open(url)["big"]
    site.files["m.safetensors"] = now
    with pytest.raises(pt.CheckpointError, match="replaced or deleted"):
        big[2000]


@pytest.mark.parametrize("name", ["m.safetensors", "m.h5"])
def test_a_file_that_changes_during_a_restore_is_read_anew_and_never_mixed(site, tmp_path, name):
    versions = []
    for tree in (ARRAYS | {"big": ~ARRAYS["big"]}, ARRAYS):
        pt.save(tree, tmp_path / name, overwrite=True)
        versions.append((tmp_path / name).read_bytes())
    site.files[name] = versions[0]

    def change(request, reply):
        if len(reply.body) > 1 << 20:
            site.files[name] = versions[1]
            return Reply(
                reply.status, reply.body, reply.headers, 1000 if len(site.requests) < 6 else None
            )

    site.fault = change
    assert_restores(f"{site.url}/{name}")


@pytest.fixture(params=[True, False], ids=["ranges", "no ranges"])
def untagged(request, site, url):
    site.ranges = request.param
    site.fault = lambda _, reply: reply.headers.__delitem__("ETag")
    return url


@pytest.mark.filterwarnings("ignore:.*sends no ETag or date")
def test_a_file_with_no_tag_is_read_from_one_answer(site, untagged):
    opened = pt.open(untagged)
    with pytest.raises(pt.CheckpointError, match="other processes could read other versions"):
        pickle.dumps(opened["big"])
    with pytest.warns(pt.PytreeWarning, match=r"sends no ETag or date, so all 8\.8 MiB"):
        assert_same(opened["big"][1000], ARRAYS["big"][1000])
    big = ARRAYS["big"].copy()
    big[2000] += 1
    site.files["m.safetensors"] = save(ARRAYS | {"big": big})
    assert_restores(opened)
    with pytest.raises(pt.CheckpointError, match="replaced or deleted"):
        pickle.loads(pickle.dumps(opened["big"]))[2000]


@pytest.mark.filterwarnings("ignore:.*sends no ETag or date")
def test_a_file_with_no_tag_is_not_mixed_with_its_next_version(site, untagged):
    big = pt.open(untagged)["big"]
    assert_same(big[0], ARRAYS["big"][0])
    site.files["m.safetensors"] = save(ARRAYS | {"big": ~ARRAYS["big"]})
    for row in (2000, 2001):
        with pytest.raises(pt.CheckpointError, match="replaced or deleted"):
            big[row]


def test_a_failed_read_leaves_no_hdf5_handle_to_crash_the_exit(site, tmp_path, monkeypatch):
    def handles():
        gc.collect()
        return sum(type(x) is h5py.h5p.PropFAID for x in gc.get_objects())

    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", data=np.ones(4), chunks=(2,))
    site.files |= files_of(tmp_path / "m.h5")
    leaf, before = pt.open(f"{site.url}/m.h5")["w"], handles()

    def reset(*_):
        raise OSError(errno.ECONNRESET, "reset")

    monkeypatch.setattr(WebFile, "read_into", reset)
    with pytest.raises(OSError, match="reset"):
        leaf[0]
    assert handles() == before


def test_a_dropped_connection_goes_on_where_it_ended(site, url):
    site.fault = lambda _, x: (
        Reply(x.status, x.body, x.headers, 1_100_000) if len(x.body) > 1_100_000 else None
    )
    assert_restores(url)
    assert site.sent < 1.2 * len(MODEL)


def test_a_connection_that_always_drops_is_a_failure_and_no_damage(site, url):
    opened = pt.open(url)
    site.fault = lambda _, reply: Reply(reply.status, reply.body, reply.headers, 0)
    with pytest.raises(OSError, match=r"connection failed.*6 times") as raised:
        pt.restore(opened)
    assert not isinstance(raised.value, pt.CorruptCheckpointError)


def test_a_busy_server_is_given_the_pause_that_it_asks_for(site, url, waits):
    replies = [Reply(503), Reply(429, headers={"Retry-After": 7})]
    site.fault = lambda *_: replies and replies.pop()
    assert_restores(url)
    assert waits == [7, 0.25]


FAILURES = {
    "401 Unauthorized. If it needs a token": Reply(401),
    "403 Forbidden": Reply(403),
    "There is no checkpoint at": Reply(404),
    "429 Too Many Requests, 6 times": Reply(429),
    "a pause of 3,600 s": Reply(429, headers={"Retry-After": 3600}),
    "connection failed": Reply(200, MODEL, cut=5),
    "an HTML or XML page": Reply(200, b"<html>Sign in"),
    "is empty": Reply(416, headers={"Content-Range": "bytes */0"}),
}


@pytest.mark.parametrize("words", FAILURES)
def test_a_failure_names_its_cause_and_no_secret(site, words, capsys):
    site.fault = lambda *_: FAILURES[words]
    secret = site.url.replace("//", "//me:SECRET@") + "/m.pt?key=SECRET"
    with pytest.raises(pt.CheckpointError, match=words) as raised:
        pt.open(secret, **TOKEN)
    assert f"{site.url}/m.pt" in str(raised.value)
    assert main(["verify", secret]) == 2
    assert "SECRET" not in "".join(
        [*traceback.format_exception(raised.value), *capsys.readouterr()]
    )


def test_a_server_that_is_down_says_so_and_no_secret(url):
    (gone := Site()).close()
    secret = f"{gone.url}/m.pt?key=SECRET"
    with pytest.raises(OSError, match="Connection refused") as raised:
        pt.open(secret)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_views_leave_out_the_secrets_of_a_url(site, url, capsys):
    secret = f"{url}?key=SECRET"
    assert main(["verify", secret, "--json"]) == 0
    shown = [pt.show(secret), pt.open(secret), pt.open(secret).path, capsys.readouterr().out]
    assert all("m.safetensors" in repr(x) and "SECRET" not in repr(x) for x in shown)
    assert {request.query for request in site.requests} == {"key=SECRET"}


def test_the_web_is_not_written_to(site):
    for write in (lambda x: pt.save(ARRAYS, x), pt.Store):
        with pytest.raises(ValueError, match="can only be read"):
            write(f"{site.url}/m.h5")
    assert not site.requests


def test_the_given_token_is_sent_despite_a_netrc_and_earns_no_cookie(
    site, url, tmp_path, monkeypatch
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    site.fault = lambda _, reply: reply.headers.update({"Set-Cookie": "session=1"})
    assert_restores(url, **TOKEN)
    sent = {(x.headers["authorization"], x.headers.get("cookie")) for x in site.requests}
    assert len(site.requests) > 1 and sent == {("Bearer SECRET", None)}
