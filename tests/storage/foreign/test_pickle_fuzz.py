"""Pickles as a stranger could write them. PYTREE_NB_FUZZ=20000 sets the number of examples."""

import argparse
import collections
import contextlib
import datetime as dt
import functools
import io
import os
import pickle
import pickletools
import random
import struct
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from crafted import refusals, torch_zip
from forks import cap, isolated

import pytree_nb as pt

EXAMPLES = int(os.environ.get("PYTREE_NB_FUZZ", 120))
pytestmark = pytest.mark.timeout(300 + EXAMPLES)
NUMBERS = (0, 1, -1, 7, 255, 2**31, 2**40, 2**63, 10**30)


def number(n):
    return pickle.dumps(n, 2)[2:-1]


def text(word):
    return b"X" + struct.pack("<I", len(word)) + word


def corpus(torch):
    global Tagged
    Tagged = type("Tagged", (torch.Tensor,), {"__module__": __name__})
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    w, loop = torch.arange(6.0).reshape(2, 3), []
    loop.append(loop)
    return [
        {"model": net, "optimizer": torch.optim.Adam(net.parameters()), "loop": loop},
        [torch.nn.Linear(1, 1, device="meta"), np.array([None]), w.as_subclass(Tagged)],
        {"state": net.state_dict(), "views": [w, w.T[1:], w.to(torch.uint16), (w * 1j).conj()]},
        [w.to_sparse(), torch.quantize_per_tensor(w, 0.5, 1, torch.qint8)],
        argparse.Namespace(a=np.ones((2, 2)), b=np.float32(1), c=Path("a"), d=dt.datetime.min),
        {(1, "a"): {2}, len: collections.deque([1], 2), 3: functools.partial(max, range(2))},
        [collections.defaultdict(list, a=b"x"), collections.Counter("ab"), torch.Size([1]), 1j],
    ]


def mutated(data, chance):
    """Mostly whole instructions change, so that many mutants are still pickles."""
    starts = [at for _, _, at in pickletools.genops(data)]
    ops = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]
    for _ in range(chance.choice([1, 1, 2, 4])):
        at = chance.randrange(1, len(ops) - 1)
        alike = [i for i, op in enumerate(ops) if op[:1] == ops[at][:1]]
        numbers = [i for i, op in enumerate(ops) if op[:1] in b"KMJ"] or [at]
        match chance.randrange(8):
            case 0:
                del ops[at]
            case 1:
                ops[at] = chance.choice(ops)
            case 2:
                ops[at] = ops[at][:-1] + chance.randbytes(1)
            case 3 | 4:
                ops[at] = ops[chance.choice(alike)]
            case 5:
                ops[chance.choice(numbers)] = number(chance.choice(NUMBERS))
            case _:  # one value in the place of another
                fetched = [op for op in ops[:at] if op[:1] == b"h"]
                ops[at] += b"0" + chance.choice([b"N", b"]", b"}", b")", text(b"a"), *fetched])
    return b"".join(ops)


def opens(path):
    cap(megabytes=400, seconds=10)
    found = refusals(path)
    assert not any("installed" in x and "Error" in x for x in found.values()), found
    with contextlib.suppress(pt.CheckpointError):
        pt.save(pt.open(path), path.parent / "copy.h5", overwrite=True)
        assert "open" not in refusals(path.parent / "copy.h5", ["open"])
    return "open" not in found


def _fuzz(folder, seed, count):
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chance, zips, older = random.Random(seed), [], []
    for i, tree in enumerate(corpus(torch)):
        torch.save(tree, held := io.BytesIO(), pickle_protocol=(2, 5, 1)[i % 3])
        with zipfile.ZipFile(held) as archive:
            members = {x.rpartition("/")[2]: archive.read(x) for x in archive.namelist()}
        zips.append((members.pop("data.pkl"), members))
        torch.save(tree, held := io.BytesIO(), _use_new_zipfile_serialization=False)
        held.seek(0)
        ends = [[*pickletools.genops(held)] and held.tell() for _ in range(5)]
        older.append((held.getvalue(), ends))
    state = corpus(torch)[2] | {"step": 3, "list": [{"a": 1}]}
    dcp.save(state, checkpoint_id=folder / "dcp", no_dist=True)
    metadata = (folder / "dcp" / ".metadata").read_bytes()
    outcomes = set()
    for _ in range(count):  # after a crash, the mutant is still there
        kind, path = chance.choice(["zip", "zip", "older", "dcp"]), folder / "m.pt"
        if kind == "zip":
            pickled, storages = chance.choice(zips)
            torch_zip(path, mutated(pickled, chance), storages)
        elif kind == "older":
            (data, ends), n = chance.choice(older), chance.choice([2, 2, 2, 3])
            inner = mutated(data[ends[n] : ends[n + 1]], chance) if n == 2 else b"]."
            path.write_bytes(data[: ends[n]] + inner + data[ends[n + 1] :])
        else:
            path = folder / "dcp"
            (path / ".metadata").write_bytes(mutated(metadata, chance))
        outcomes.add((kind, opens(path)))
    return outcomes


@pytest.mark.slow
def test_a_mutated_pickle_is_read_or_refused_in_little_time_and_memory(tmp_path):
    outcomes = set()
    for start in range(0, EXAMPLES, 1000):
        (folder := tmp_path / str(start)).mkdir()
        outcomes |= isolated(_fuzz, folder, start, min(1000, EXAMPLES - start))
    assert len(outcomes) == 6


def doubled(levels, pair=b"\x86"):
    return b"K\x00" + (b"2" + pair) * levels


def module(children):
    tables = text(b"_parameters") + b"}" + text(b"_buffers") + b"}" + text(b"_modules")
    return b"cm\nM\n)\x81}(" + tables + b"}(" + children + b"uub"


def modules_doubled(levels):
    twice = text(b"a") + b"h\x00" + text(b"b") + b"h\x00"
    return module(b"") + (b"q\x000" + module(twice)) * levels


LONG = text(b"k" * 100_000)
COLLIDING = b"".join(number(i * (2**61 - 1)) + b"N" for i in range(2000))
BOMBS = {
    "a tuple doubled": (doubled(60), "unpacks to more than"),
    "such a tuple as a key": (b"}" + doubled(60) + b"Ns", "unpacks to more than"),
    "such a tuple in a set": (b"(" + doubled(60) + b"\x91", "unpacks to more than"),
    "modules doubled": (modules_doubled(60), "unpacks to more than"),
    "a long text repeated": (b"(" + LONG + b"2" * 50_000 + b"l", "unpacks to more than"),
    "a long key above many": (b"}" + LONG + b"(" + b"N" * 50_000 + b"ls", "paths are longer"),
    "deep lists": (b"]" * 50_000 + b"a" * 49_999, "nested deeper"),
    "a deep key": (b"})" + b"\x85" * 50_000 + b"Ns", "nested deeper"),
    "depth by reference": (b"()" + (b"\x85" * 150 + b"2") * 3 + b"l", "nested deeper"),
    "equal hashes": (b"}(" + COLLIDING + b"u", "same hash"),
    "a huge length": (b"\x8e" + struct.pack("<Q", 2**40), "ends early"),
    "a huge place in the memo": (b"Np%d\n" % 2**61, "memo"),
    "an endless name": (b"c" + b"m" * 5000 + b"\nx\n", "name in its pickle"),
    "a buffer from outside": (b"\x97", "outside"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOMBS)
def test_a_small_pickle_that_would_build_something_huge_is_refused(name, tmp_path):
    pickled, why = BOMBS[name]
    with pytest.raises(pt.CheckpointError, match=why):
        pt.open(torch_zip(tmp_path / "m.pt", b"\x80\x04" + pickled + b"."))


def test_a_tensor_must_lie_within_its_storage(tmp_path):
    def tensor(count, offset, length):
        storage = text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + text(b"cpu")
        arguments = b"(" + storage + number(count) + b"tQ" + number(offset) + number(length)
        pickled = b"ctorch._utils\n_rebuild_tensor\n(" + arguments + b"\x85K\x01\x85tR."
        return torch_zip(tmp_path / "m.pt", pickled, {"0": np.arange(4, dtype="f4").tobytes()})

    assert pt.restore(tensor(4, 1, 3)).tolist() == [1, 2, 3]
    for hurt in ((5, 0, 1), (4, 2, 3)):
        with pytest.raises(pt.CorruptCheckpointError, match="bytes"):
            pt.open(tensor(*hurt))
