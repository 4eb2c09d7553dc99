"""Mounted disks: a real FUSE mount of a bucket, and the ways of others, forced at their calls."""

import errno
import fcntl
import os
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from changes import FORMATS, debris, model_in, model_state, store_in, store_state, weights
from disk_calls import become, before_call, fail, intercept
from forks import forked, isolated
from patches import patch
from programs import program

import pytree_nb as pt
from pytree_nb.storage._native.layouts import checkpoint_place
from pytree_nb.storage._places import local, local_files, local_lock
from pytree_nb.storage._save import shard_assignment

needs_fuse = pytest.mark.skipif(
    not os.access("/dev/fuse", os.W_OK), reason="the kernel has no FUSE"
)


@contextmanager
def mounted(s3, folder):
    """Each mount has locks and caches of its own, as on another host."""
    given = s3.options()
    names = ("endpoint", "region", "access_key_id", "secret_access_key")
    variables = {f"RCLONE_S3_{name.upper()}": given[name] for name in names}
    variables |= {"RCLONE_S3_PROVIDER": "Minio", "PATH": os.environ["PATH"], "HOME": f"{folder}.d"}
    command = [program("rclone"), "mount", f":s3:bucket/{s3.prefix}", folder, "--quiet"]
    command += ["--vfs-cache-mode=writes", "--vfs-write-back=1s"]
    folder.mkdir()
    with subprocess.Popen(command, env=variables) as process:
        # A call into a mount that hangs cannot be interrupted.
        (watchdog := threading.Timer(60, process.kill)).start()
        try:
            wait_for(lambda: os.path.ismount(folder))
            yield folder
        finally:
            watchdog.cancel()
            process.kill()
            subprocess.run([program("fusermount3"), "-uz", folder], check=True)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def uploaded(s3, folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.name not in ("lock", "witness"))
    return {str(x.relative_to(folder)) for x in files} <= {*s3.keys(s3.prefix)}


@needs_fuse
@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_store_on_a_mounted_bucket_saves_prunes_and_is_read_by_the_buckets_url(
    s3, tmp_path, format
):
    with mounted(s3, tmp_path / "a") as folder:
        store = store_in(folder, format, keep_last=2)
        for step in range(4):
            store.save(weights(step), step, tags=["first"] * (step == 0))
            if step == 1:  # so that both cached and uploaded steps are deleted
                wait_for(lambda: uploaded(s3, folder))
        store.save(weights(7), 3, overwrite=True)
        assert store_state(folder, format) == {0: 0, 2: 2, 3: 7, "first": 0}
        store.rewind(2)
        assert debris(folder) == []
        wait_for(lambda: uploaded(s3, folder))
    direct = pt.Store(f"{s3.url}/runs/store", **s3.direct)
    assert (direct.steps(), direct.restore()["version"]) == ([0, 2], 2)
    assert direct.save(weights(3)) == 3


def _before_commit(action):
    def commit(self, *args):
        patch(local._LocalStaging, "commit", real)
        action()
        real(self, *args)

    real = local._LocalStaging.commit
    patch(local._LocalStaging, "commit", commit)


def _save_beside_another_host(mine, theirs, format, upload_time=0):
    _before_commit(
        lambda: (
            time.sleep(upload_time),
            pt.save(weights(2), model_in(theirs, format).with_stem("b")),
        )
    )
    pt.save(weights(1), model_in(mine, format))
    return model_state(mine, format)


@needs_fuse
@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_save_through_one_mount_spares_a_live_save_through_another(s3, tmp_path, format):
    with mounted(s3, tmp_path / "a") as mine, mounted(s3, tmp_path / "b") as theirs:
        assert isolated(_save_beside_another_host, mine, theirs, format, 2) == 1
        wait_for(lambda: uploaded(s3, mine))
    assert pt.restore(f"{s3.url}/runs/{model_in('', format).name}", **s3.direct)["version"] == 1


def _save_where_every_lock_is_granted(folder):
    fcntl.flock = lambda *_: None
    return _save_beside_another_host(folder, folder, "hdf5")


def test_a_lock_that_keeps_nobody_out_proves_no_writer_dead(tmp_path):
    assert isolated(_save_where_every_lock_is_granted, tmp_path) == 1


@pytest.mark.parametrize(
    ("mount", "cleared"),
    [
        ("nfs4 rw,local_lock=none", True),
        ("nfs rw,nolock,local_lock=all", False),
        ("nfs4 rw,local_lock=flock", False),
        ("lustre rw,flock", True),
        ("lustre rw,localflock", False),
        ("fuse.gcsfuse rw", False),
    ],
)
def test_another_hosts_debris_is_cleared_at_once_only_if_locks_are_shared(
    tmp_path, monkeypatch, mount, cleared
):
    (folder := tmp_path / "my disk").mkdir()
    point = str(folder).replace(" ", r"\040")
    (tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nserver:/ {point} {mount} 0 0\n")
    (tmp_path / "boot").write_text("the other host")
    monkeypatch.setattr(local_lock, "_MOUNTS", tmp_path / "mounts")
    began = int(time.time())
    with monkeypatch.context() as other:
        other.setattr(local_lock, "_BOOT", tmp_path / "boot")
        left = folder / f".pytree-tmp-{local_lock.realm_of(str(folder))}-{began}-{'0' * 16}"
    (left / "new").mkdir(parents=True)
    os.utime(left, (0, 0))
    pt.save(weights(1), folder / "a.h5")
    assert left.exists() != cleared
    if not cleared:
        monkeypatch.setattr(time, "time", lambda: began + 8 * 86400)
        pt.save(weights(1), folder / "b.h5")
        assert not left.exists()


def _overwrite_without_folder_renames(folder):
    become("gcsfuse")
    pt.save(weights(1), model_in(folder, "zarr"))
    writes = before_call(-1, {"pwrite"}, None)
    with pytest.raises(pt.CheckpointError, match="cannot rename a folder"):
        pt.save(weights(2), model_in(folder, "zarr"), overwrite=True)
    return writes, model_state(folder, "zarr"), debris(folder)


def test_where_no_folder_can_be_renamed_an_overwrite_is_refused_before_any_write(tmp_path):
    assert isolated(_overwrite_without_folder_renames, tmp_path) == ([], 1, [])


def _race_without_folder_renames(folder, number):
    def rival(_):
        if os.getpid() == first:
            won.append(forked(attempt, 2))

    def attempt(version):
        try:
            pt.save(weights(version), model_in(folder, "zarr"))
        except pt.CheckpointError:
            return None
        return version

    become("gcsfuse")
    first, won = os.getpid(), []
    before_call(number, {"rename"}, rival)
    won.append(attempt(1))
    return [x for x in won if x], model_state(folder, "zarr")


@pytest.mark.slow
@pytest.mark.parametrize("number", range(8))
def test_of_two_writers_that_move_files_in_one_wins_whole(tmp_path, number):
    (winner,), found = isolated(_race_without_folder_renames, tmp_path, number)
    assert found == winner


def _look_through_a_stale_cache(folder):
    def hook(name, function, args, options):
        if name == "listdir":
            listed.append(Path(args[0]))
        elif Path(args[0]).is_relative_to(folder / "run") and listed.count(folder) < 3:
            raise FileNotFoundError(2, "No such file or directory")
        return function(*args, **options)

    (folder / "run" / "staging").mkdir(parents=True)
    listed, target = [], checkpoint_place(folder / "run" / "m.zarr")
    intercept(hook, {"stat", "lstat", "listdir"})
    return shard_assignment.shared_staging(target, "../staging", 300).path


def test_a_process_looks_again_for_a_folder_that_its_mount_remembers_as_missing(tmp_path):
    assert isolated(_look_through_a_stale_cache, tmp_path) == str(tmp_path / "run" / "staging")


def _fail_to_list_a_staged_folder(folder):
    def hook(name, function, args, options):
        return fail(errno.EIO) if str(args[0]).endswith("new/w") else function(*args, **options)

    become("gcsfuse")
    (store := store_in(folder, keep_last=1)).save(weights(1), 1)
    intercept(hook, {"scandir"})
    with pytest.raises(pt.CheckpointError, match="Input/output error"):
        store.save(weights(2), 2)
    return store_state(folder, "zarr")


def test_a_folder_that_cannot_be_listed_fails_the_save_and_is_not_left_out(tmp_path):
    assert isolated(_fail_to_list_a_staged_folder, tmp_path) == {1: 1}


def _save_over_a_mark(folder, hidden_by):
    def hook(name, function, args, options):
        is_marker = str(args[0]).endswith("model.zarr/zarr.json")
        return fail(errno.EIO) if is_marker else function(*args, **options)

    pt.save(weights(1), path := model_in(folder, "zarr"))
    path.with_name(".pytree-unfinished-model.zarr").touch()
    if hidden_by == "a cache":
        become("gcsfuse")
        (path / "zarr.json").unlink()
    else:
        intercept(hook, {"lstat"})
    with pytest.raises(pt.CheckpointError):
        pt.save(weights(2), path)
    return (path / "w/c.0").read_bytes() == weights(1)["w"].tobytes()


@pytest.mark.parametrize("hidden_by", ["a cache", "a fault"])
def test_a_marked_checkpoint_whose_manifest_may_only_be_hidden_is_not_cleared(tmp_path, hidden_by):
    assert isolated(_save_over_a_mark, tmp_path, hidden_by)


def _move_in_files_of_another_kind(folder):
    become("gcsfuse")
    with checkpoint_place(folder / "hf").stage(folder=True, check=lambda: False) as staging:
        staging.place.write("config.json", b"{}")
        staging.commit()


def test_a_folder_without_a_manifest_is_moved_in_too(tmp_path):
    isolated(_move_in_files_of_another_kind, tmp_path)
    assert sorted(x.name for x in tmp_path.rglob("*")) == ["config.json", "hf"]


def test_a_pattern_passes_over_an_unfinished_checkpoint(tmp_path):
    for step in (1, 2):
        pt.save(weights(step), tmp_path / f"m-{step}.zarr")
    (tmp_path / "m-2.zarr/zarr.json").rename(tmp_path / ".pytree-unfinished-m-2.zarr")
    assert pt.restore(f"{tmp_path}/m-*.zarr")["version"] == 1


def test_too_many_open_files_after_an_overwrite_is_not_blamed_on_the_mount(tmp_path, monkeypatch):
    pt.save(weights(1), path := model_in(tmp_path, "zarr"))
    monkeypatch.setattr(
        local_files, "sync_folder", lambda x: x == str(path.parent) and fail(errno.EMFILE)
    )
    with pytest.raises(pt.CheckpointError, match="Too many open files"):
        pt.save(weights(2), path, overwrite=True)


def test_a_tag_moved_by_another_host_holds_though_stat_answers_from_a_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_COARSEST_CLOCK", 0)
    store = pt.Store(tmp_path, keep_last=2)
    store.save(weights(1), 1, tags="keep")
    store.save(weights(2), 2)
    (file,) = (tmp_path / "tags").iterdir()
    cached, stat = {str(file): file.stat()}, os.stat
    pt.Store(tmp_path).tag(2, "keep")
    monkeypatch.setattr(os, "stat", lambda x, **rest: cached.get(x) or stat(x, **rest))
    for step in (3, 4):
        store.save(weights(step), step)
    assert store.steps() == [2, 3, 4]
