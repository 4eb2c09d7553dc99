"""Connections to a bucket that break, before or after the server has acted."""

from collections import Counter

import numpy as np
import pytest
from bucket_server import FAULTS
from exact import assert_same

import pytree_nb as pt
from pytree_nb.storage._places import bucket as bucket_module

pytestmark = pytest.mark.slow
faults = pytest.mark.parametrize("fault", FAULTS)


def state(seed):
    return {"frozen": np.arange(50.0), "w": np.full(3, seed), "step": seed}


def break_each_first_try(s3, fault):
    tries = Counter()

    def decide(*request):
        tries[request] += 1
        return fault if tries[request] % 2 else None

    s3.fault = decide


@faults
@pytest.mark.parametrize("name", ["m.h5", "m.zarr", "parts.h5"])
def test_a_checkpoint_is_saved_replaced_and_read_though_every_request_breaks_once(
    s3, monkeypatch, name, fault
):
    if name == "parts.h5":
        monkeypatch.setattr(bucket_module, "_ONE_PUT_BYTES", 0)
    url = f"{s3.url}/{name}"
    break_each_first_try(s3, fault)
    pt.save(state(1), url, **s3.watched)
    pt.save(state(2), url, overwrite=True, **s3.watched)
    assert_same(pt.restore(url, **s3.watched), state(2))
    assert not [key for key in s3.keys(s3.prefix) if "pytree" in key]


@faults
def test_a_store_saves_tags_and_prunes_though_every_request_breaks_once(s3, fault):
    break_each_first_try(s3, fault)
    store = pt.Store(s3.url, keep_last=1, **s3.watched)
    store.save(state(0))
    store.save(state(1), tags=["last"])
    assert_same(store.restore("last"), state(1))
    assert store.steps() == [1]
    assert not [key for key in s3.keys(s3.prefix) if "pytree" in key or "00000000" in key]


def test_a_connection_that_always_breaks_ends_in_an_error_and_keeps_the_old_tree(s3):
    url = f"{s3.url}/m.zarr"
    pt.save(state(1), url, **s3.direct)
    s3.fault = lambda method, path, body: path.endswith("m.zarr/zarr.json") and body and FAULTS[0]
    with pytest.raises(pt.CheckpointError, match=r"Could not save s3://.* connection"):
        pt.save(state(2), url, overwrite=True, **s3.watched)
    assert_same(pt.restore(url, **s3.direct), state(1))


@pytest.mark.parametrize("fault", ["reset after it acts", "closed after it acts"])
def test_a_release_whose_answer_is_lost_spares_the_lease_of_the_next_writer(s3, fault):
    lock, released = ".pytree-lock-m.h5", []

    def decide(method, path, body):
        if released == [True]:
            released.append(s3.plain(s3.prefix).put(lock, b"the next writer"))
        elif not released and method in ("POST", "DELETE") and lock in f"{path}{body}":
            released.append(True)
            return fault

    s3.fault = decide
    pt.save(state(1), f"{s3.url}/m.h5", **s3.watched)
    assert len(released) == 2
    assert s3.keys(s3.prefix) == [lock, "m.h5"]
