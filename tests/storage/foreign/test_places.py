"""Files are read through any place: a bucket, or one that has only the members that it must."""

import pickle

import numpy as np
import pytest
from foreign_files import WRITERS, assert_same

import pytree_nb as pt
from pytree_nb.storage._open.contents import read_contents
from pytree_nb.storage._places.protocol import Readable, Version

RNG = np.random.default_rng(0)
SMALL = {"cube": RNG.integers(-99, 99, (5, 6, 7), np.int16), "scalar": np.array(2.5)}
ARRAYS = {"big": RNG.integers(0, 256, (2300, 4000), np.uint8), **SMALL}
ANYWHERE = [name for name in WRITERS if name != "orbax"]


def files_of(path):
    found = (x for x in (path, *path.rglob("*")) if x.is_file())
    return {x.relative_to(path.parent).as_posix(): x.read_bytes() for x in found}


@pytest.fixture
def upload(s3, tmp_path):
    def put(writer, arrays):
        WRITERS[writer](tmp_path / "model", arrays)
        for key, data in files_of(tmp_path / "model").items():
            s3.plain(s3.prefix).put(key, data)
        return f"{s3.url}/model"

    return put


@pytest.mark.parametrize("writer", ANYWHERE)
def test_a_file_in_a_bucket_restores_and_a_slice_fetches_about_the_slice(s3, upload, writer):
    url = upload(writer, ARRAYS)
    tree = pt.restore(url, **s3.direct)
    assert sorted(tree) == sorted(ARRAYS)
    for key, expected in ARRAYS.items():
        assert_same(tree[key], expected)
    big = pickle.loads(pickle.dumps(pt.open(url, **s3.watched)["big"]))
    if writer != "npz_compressed":  # which unpacks only from its start
        assert_same(big[2000:2003, :50], ARRAYS["big"][2000:2003, :50])
    assert 0 < sum(request.received for request in s3.requests) < ARRAYS["big"].nbytes / 4


@pytest.mark.parametrize("writer", ANYWHERE)
def test_a_replaced_or_deleted_object_says_so(s3, upload, writer):
    cube = pt.open(url := upload(writer, SMALL), **s3.direct)["cube"]
    upload(writer, SMALL | {"cube": -SMALL["cube"]})
    with pytest.raises(pt.CheckpointError, match=r"model.* was replaced"):
        cube[0]
    cube = pt.open(url, **s3.direct)["cube"]
    assert_same(cube, -SMALL["cube"])
    s3.plain(s3.prefix).delete(s3.keys(s3.prefix))
    with pytest.raises(pt.CheckpointError, match="replaced or deleted"):
        cube[0]


def test_an_index_in_a_bucket_finds_its_shards_and_no_other_object(s3, upload):
    index = upload("safetensors_shards", SMALL) + "/model.safetensors.index.json"
    assert not pt.diff(index, SMALL, **s3.direct)
    s3.plain(s3.prefix).put("other/m.index.json", b'{"weight_map": {"cube": "../model"}}')
    with pytest.raises(pt.CheckpointError, match="points outside its folder"):
        pt.open(f"{s3.url}/other/m.index.json", **s3.direct)


def test_a_safetensors_object_must_fit_its_header_too(s3):
    header = b'{"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 8]}}'
    s3.plain(s3.prefix).put("m", len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(pt.CorruptCheckpointError, match="does not fit its bytes"):
        pt.open(f"{s3.url}/m", **s3.direct)


def test_a_format_that_needs_a_local_path_says_so(s3, upload):
    with pytest.raises(pt.CheckpointError, match=r"Orbax format.*local.*Download it first"):
        pt.open(upload("orbax", SMALL), **s3.direct)


class InMemory(Readable):
    def __init__(self, files, key):
        self.files, self.key = files, key

    @property
    def path(self):
        return f"memory://{self.key}"

    def child(self, key):
        return InMemory(self.files, f"{self.key}/{key}".strip("/"))

    def parent(self):
        return InMemory(self.files, self.key.rpartition("/")[0])

    def kind(self):
        return "file" if self.key in self.files else "folder" if self.names() else None

    def names(self):
        below = [x[len(self.key) + 1 :] for x in self.files if x.startswith(f"{self.key}/")]
        return list({key.partition("/")[0] for key in below})

    def version(self, key=""):
        data = self.files.get(self.child(key).key)
        return None if data is None else Version(len(data), hash(data))

    def open(self, key="", version=None):
        if (now := self.version(key)) is None or version not in (None, now):
            raise FileNotFoundError(key)
        return Bytes(self.files[self.child(key).key])


class Bytes:
    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read_into(self, buffer, offset):
        part = self.data[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def has_changed(self):
        return False

    def close(self):
        self.data = None


@pytest.mark.parametrize("name", [*ANYWHERE, "ours.h5", "ours.zarr"])
def test_a_place_that_can_only_be_read_is_enough(name, tmp_path):
    WRITERS.get(name, lambda path, tree: pt.save(tree, path))(tmp_path / name, SMALL)
    tree = pt.restore(pt.Checkpoint(read_contents(InMemory(files_of(tmp_path / name), name))))
    assert sorted(tree) == sorted(SMALL)
    for key, expected in SMALL.items():
        assert_same(tree[key], expected)
