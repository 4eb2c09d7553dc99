"""What both processes of a test do. See `two_hosts`."""

import json
import os
import signal
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
from exact import assert_same
from patches import patch

import pytree_nb as pt
from pytree_nb.storage._places import bucket as _bucket
from pytree_nb.storage._places import local
from pytree_nb.storage._save import agree_on_call, process_group

LAYOUTS = {"rows": "rows", "columns": "columns", "grid": "grid", "copy": "replicated"}
MOVED = {"rows": "columns", "columns": "grid", "grid": "replicated", "copy": "rows"}
LARGE = (4096, 2048)  # 32 MiB


def weights(shape=(6, 10)):
    numbers = np.random.default_rng(0)
    return {name: numbers.normal(size=shape).astype("float32") for name in LAYOUTS}


def large():
    return np.arange(np.prod(LARGE), dtype="int32").reshape(LARGE)


def _state(host, shape=(6, 10)):
    tree = {name: host.spread(values, LAYOUTS[name]) for name, values in weights(shape).items()}
    return tree | {"tied": tree["grid"], "plain": np.arange(3), "step": 7}


def _restores(host, path, shape, layouts):
    values = weights(shape)
    like = {name: host.template(values[name], layouts[name]) for name in values}
    found = pt.restore(path, like, where=list(like))
    return all(host.holds(found[name], values[name], layouts[name]) for name in values)


def _counting(field, action):
    before = getattr(psutil.Process().io_counters(), field)
    action()
    return getattr(psutil.Process().io_counters(), field) - before


def round_trip(host):
    path = host.folder / "model.zarr"
    pt.save(_state(host), path)
    return [_restores(host, path, (6, 10), layouts) for layouts in (LAYOUTS, MOVED)]


def uneven(host):
    """PyTorch only: JAX has no uneven shards. With one row, the second process holds nothing."""
    results = []
    for shape in [(7, 5), (1, 3), (0, 3)]:
        path = host.folder / f"uneven-{shape[0]}.zarr"
        pt.save(_state(host, shape), path, compress=True)
        results += [_restores(host, path, shape, layouts) for layouts in (LAYOUTS, MOVED)]
    return results


def sharded_model(host):
    """PyTorch only: a model and its optimizer under `fully_shard`, loaded in place."""
    from torch.distributed.fsdp import fully_shard

    torch = host.torch

    def built(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}

    def train(state):
        loss = state["model"](torch.ones(2, 5) + host.rank).square().mean()
        state["optimizer"].zero_grad()
        loss.backward()
        state["optimizer"].step()
        return loss.item()

    first, second = built(0), built(1)
    train(first)
    pt.save(first, host.folder / "fsdp.zarr")
    pt.restore(host.folder / "fsdp.zarr", second)
    return [[train(state) for _ in range(3)] for state in (first, second)]


def live_shards(host):
    """The errors for a live sharded tree, and what following their advice gives."""
    tree, path = {"w": host.spread(large(), "columns")}, host.folder / "name.zarr"
    export = {"config_from": {"model_type": "x"}}
    calls = [pt.show, pt.check, lambda x: pt.diff(x, {"w": large()})]
    calls += [lambda x: pt.export(x, host.folder / f"export{host.rank}", **export)]
    errors = []
    for call in calls:
        try:
            call(tree)
        except ValueError as error:
            errors.append(str(error))
    pt.save(tree, path)
    for call in calls if host.rank == 0 else ():
        call(path)
    return errors


def sharded_twice(host):
    """PyTorch only, on four processes: `fully_shard` over tensor parallelism."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch = host.torch
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def built(seed):
        model = two_layers(torch, seed)
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["tensor"], plan)
        return fully_shard(model, mesh=mesh["data"])

    first, second = built(0), built(1)
    pt.save(first, host.folder / "twice.zarr")
    pt.restore(host.folder / "twice.zarr", second)
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(torch.equal(a.to_local(), b.to_local()) for a, b in pairs)


def two_layers(torch, seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 10), torch.nn.Linear(10, 3))


def from_elsewhere(host):
    return _restores(host, host.folder / "elsewhere.zarr", (6, 10), MOVED)


def traffic(host):
    """The bytes that this process writes for a sharded and a replicated array, and then reads."""
    counts = []
    for layout in ("columns", "replicated"):
        tree, path = {"w": host.spread(large(), layout)}, host.folder / f"{layout}.zarr"
        counts.append(_counting("write_chars", lambda: pt.save(tree, path)))  # noqa: B023
    like = {"w": host.template(large(), "columns")}
    return [
        *counts,
        _counting("read_chars", lambda: pt.restore(host.folder / "columns.zarr", like)),
    ]


def store(host):
    patch(
        process_group, "_PIECE", 500
    )  # so that the report is sent in pieces, as a large model's is
    steps = pt.Store(host.folder / "run", keep_last=2)
    state = _state(host)
    numbers = [steps.save(state, 0, metrics={"loss": 1.0}), steps.save(state, 1, background=True)]
    broken = weights()["rows"]
    broken[-1, -1] = np.nan  # in the second process's shard
    numbers.append(steps.save(state | {"rows": host.spread(broken, "rows")}, 2, tags="bad"))
    return [numbers, steps.steps(), steps.tags(), steps.first_nonfinite()]


def bucket(host):
    url, options = json.loads((host.folder / "bucket.json").read_text())
    pt.save(_state(host), url, storage_options=options)
    return _restores(host, pt.open(url, storage_options=options), (6, 10), MOVED)


def taken_path(host):
    pt.save(_state(host), host.folder / "model.zarr")


def as_hdf5(host):
    pt.save(_state(host), host.folder / "model.h5")


def unstorable_in_one(host):
    pt.save(_state(host) | {"step": object() if host.rank else 7}, host.folder / "refused.zarr")


def differing_shapes(host):
    pt.save(_state(host) | {"plain": np.arange(3 + host.rank)}, host.folder / "refused.zarr")


def differing_paths(host):
    pt.save(_state(host), host.folder / f"refused-{host.rank}.zarr")


def differing_keys(host):
    pt.save(_state(host) | {f"note-{host.rank}": 1}, host.folder / "refused.zarr")


def differing_ties(host):
    a, b = np.ones(2), np.ones(2)
    pt.save(_state(host) | {"x": [a, b, b if host.rank else a]}, host.folder / "refused.zarr")


def step_in_one(host):
    pt.Store(host.folder / "refused").save(_state(host), None if host.rank else 5)


def step_in_none(host):
    pt.Store(host.folder / "refused").save(_state(host))


def nothing_selected_in_one(host):
    pt.save(_state(host), host.folder / "refused.zarr", where=lambda path, x: host.rank == 0)


def lost_chunk(host):
    """The second process reports chunks that it wrote to nowhere."""
    write = local.LocalPlace.write
    with mock.patch.object(local.LocalPlace, "write", (lambda *_: None) if host.rank else write):
        pt.save(_state(host), host.folder / "refused.zarr")


def _moment(host, number):
    return {"w": host.spread(np.full(4, number, "float32"), "rows")}


def _outcome(call, *args, **options):
    try:
        return call(*args, **options)
    except pt.CheckpointError as error:
        return str(error)


def _signal(host, name):
    (host.folder / name).touch()


def _await(host, name):
    """As a collective of the training would hold this process back."""
    while not (host.folder / name).exists():
        time.sleep(0.01)


def _bad_metric(host, name, *, background):
    results = []
    with pt.Store(host.folder / name) as steps:
        for n in (1, 2, 3):
            metrics = {"loss": None if (host.rank, n) == (1, 2) else 0.5}
            options = {"metrics": metrics, "background": background}
            results.append(_outcome(steps.save, _moment(host, n), n, **options))
    return results


def bad_metric(host):
    return _bad_metric(host, "bad_metric", background=False)


def bad_metric_in_background(host):
    return _bad_metric(host, "bad_metric_in_background", background=True)


def skipped_steps(host):
    """The second process skips step 2, and the first skips step 4."""
    with pt.Store(host.folder / "skipped_steps") as steps:
        own = [n for n in range(1, 6) if n != (2 if host.rank else 4)]
        return [_outcome(steps.save, _moment(host, n), n, background=True) for n in own]


def _skipped_path(host, pattern):
    own = [n for n in range(1, 5) if (host.rank, n) != (1, 1)]
    return [_outcome(pt.save, _moment(host, n), host.folder / pattern.format(n)) for n in own]


def skipped_file(host):
    return _skipped_path(host, "skipped_file/{}.zarr")


def skipped_folder(host):
    return _skipped_path(host, "skipped_folder/{}/model.zarr")


def _skipped_without_steps(host, skipper):
    name = f"skipped_by_{skipper}"
    path, results = host.folder / f"{name}.zarr", []
    if host.rank != skipper:
        results.append(_outcome(pt.save, _moment(host, 1), path, timeout=0.3))
        _signal(host, f"{name}.went-on")
    _await(host, f"{name}.went-on")
    results.append(_outcome(pt.save, _moment(host, 2), path))
    return [*results, pt.save(_moment(host, 3), host.folder / f"after_{name}.zarr")]


def skipped_by_0(host):
    return _skipped_without_steps(host, 0)


def skipped_by_1(host):
    return _skipped_without_steps(host, 1)


def abandoned_calls(host):
    """Each process in turn leaves its call on show, as one that is killed does."""
    steps, put = pt.Store(host.folder / "abandoned_calls"), agree_on_call._Handshake._put

    def never_withdrawing(meeting, name, value):
        if value is not None:
            put(meeting, name, value)

    for step in (0, 1):
        if host.rank == step:
            with mock.patch.object(agree_on_call._Handshake, "_put", never_withdrawing):
                _outcome(steps.save, _moment(host, -1), step, timeout=0.1)
            _signal(host, f"abandoned-{step}")
            time.sleep(0.2)  # so that the other finds it
        _await(host, f"abandoned-{step}")
        steps.save(_moment(host, step), step)


def failure_seen_by_one(host):
    """Only the first process looks at the store, so the second has yet to raise the failure."""
    steps, write = pt.Store(host.folder / "failure_seen_by_one"), local.LocalPlace.write
    full = mock.Mock(side_effect=OSError(28, "No space left on device"))
    with mock.patch.object(local.LocalPlace, "write", write if host.rank else full):
        steps.save(_moment(host, 1), 1, background=True)
        if host.rank == 0:
            _outcome(steps.wait)
    return [_outcome(steps.save, _moment(host, n), n) for n in (2, 3)]


def late_chunk(host):
    """In a bucket, the second process writes after the first has failed and gone."""
    url, options = json.loads((host.folder / "bucket.json").read_text())
    steps, write = pt.Store(f"{url}-run", storage_options=options), _bucket.BucketPlace.write

    def failing(place, key, *rest):
        if host.rank == 0:
            _await(host, "second-writes")
            raise OSError(5, "Input/output error")
        _signal(host, "second-writes")
        _await(host, "first-failed")
        write(place, key, *rest)

    steps.save(_moment(host, 1), 1)
    with (
        mock.patch.object(_bucket.BucketPlace, "write", failing),
        mock.patch.object(process_group, "EXIT_WAIT", 0),
    ):
        failure = _outcome(steps.save, _moment(host, 2), 2)
    _signal(host, "second-failed" if host.rank else "first-failed")
    _await(host, "second-failed")
    left = steps.steps()
    steps.save(_moment(host, 3), 2)
    return [failure, left, steps.restore(2, to="numpy")["w"].tolist()]


def empty_share(host):
    """PyTorch only: all that is selected lies in the first process."""
    path = host.folder / "empty_share.zarr"
    pt.save(_state(host, (1, 3)), path, where="rows")
    return pt.restore(path, to="numpy")["rows"].tolist()


def differing_history(host):
    tree = _state(host) | {"losses": [] if host.rank else [0.5]}
    pt.save(tree, host.folder / "history.zarr")
    return pt.restore(host.folder / "history.zarr", where="losses")["losses"]


def own_state(rank):
    """What a process has for itself. Rank 1 has a NaN."""
    large = np.full(1_100_000, rank, "float32")
    large[-1] = np.nan if rank else 0
    own = {"large": large, "tied": large, "same": np.arange(3), "number": 1.0 if rank else 1}
    return own | {"generator": np.random.default_rng(rank), "seen": {"ids": [7] * rank}}


def _owner(tree):
    """The rank whose state this is."""
    drawn = tree.pop("generator").random()
    rank = int(tree["large"][0])
    expected = own_state(rank)
    assert drawn == expected.pop("generator").random()
    assert_same(tree, expected)
    return rank


def differing_values(host):
    steps = pt.Store(host.folder / "differing")
    state = _moment(host, 0) | {"own": own_state(host.rank)}
    steps.save(state, 1, background=True)
    steps.wait()
    pt.save(state, host.folder / "differing.zarr", compress=True)
    return [
        _owner(steps.restore(where="own")["own"]),
        _owner(pt.restore(pt.open(host.folder / "differing.zarr")["own"])),
        _owner(steps.restore(where="own", process=0)["own"]),
    ]


def other_count(host):
    """The checkpoint is made to say that three processes saved it."""
    saved = pt.open(host.folder / "differing")._contents
    checkpoint = pt.Checkpoint(replace(saved, processes=replace(saved.processes, count=3)))
    shared = pt.restore(checkpoint, where=["w", "own/same"], to="numpy")
    chosen = _owner(pt.restore(checkpoint, where="own", process=0)["own"])
    return [_outcome(pt.restore, checkpoint), list(shared), chosen]


def _in_turn(host, name, action):
    """Rank 1 goes first."""
    if host.rank == 0:
        _await(host, name)
    outcome = _outcome(action)
    _signal(host, name if host.rank else f"{name}.done")
    _await(host, f"{name}.done")
    return outcome


def every_rank_saves(host):
    shared, tree = pt.Store(host.folder / "every_rank"), {"rank": np.array(host.rank)}
    folder = host.folder / f"rank{host.rank}" / "every_rank"
    own = pt.Store(folder, format="zarr")
    os.utime(folder / "store.json", ns=(0, 0))  # as if both were made in one tick of the clock
    return [
        _in_turn(host, "unnumbered", lambda: shared.save(tree)),
        _in_turn(host, "overwriting", lambda: shared.save(tree, 5, overwrite=True)),
        _in_turn(host, "two-steps", lambda: shared.save(tree, 7 - host.rank)),
        own.save(tree),
    ]


def every_rank_records(host):
    shared, rank = pt.Store(host.folder / "every_rank_records"), host.rank
    tree = {"x": np.full(2, np.nan if rank else 1.0)}
    return [
        _in_turn(host, "leaves", lambda: shared.record(tree | {f"y{rank}": np.ones(1)}, 1)),
        _in_turn(host, "metrics", lambda: shared.record({}, 1, metrics={"loss": rank})),
        _in_turn(host, "named", lambda: shared.record({f"rank{rank}": tree}, 1)),
    ]


def monitors(host):
    """PyTorch only: one model into a store of both, and another into a store for each."""
    torch = host.torch
    for store in ("monitored", f"monitored-{host.rank}"):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with pt.monitor(
            model, optimizer, host.folder / store, every=1, activations=True
        ) as monitor:
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            monitor.log(rank=host.rank)


def overwrite(host):
    pt.save(_state(host) | {"step": 8}, host.folder / "differing.zarr", overwrite=True)


def death(host):
    """The second process is killed at its first write."""
    state = _state(host) | {"step": 9}
    if host.rank:
        os.pwrite = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    pt.save(state, host.folder / "model.zarr", overwrite=True, timeout=3)
