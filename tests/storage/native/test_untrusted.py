"""A stranger's checkpoint or store, with valid checksums, runs no code and reads only itself."""

import collections
import contextlib
import dataclasses
import enum
import os
import shutil
import sys
import types
import warnings

import h5py
import numpy as np
import pytest
from changes import FORMATS, store_in
from crafted import READS, crafted, keyed, listed, refusals, sealed, value
from forks import isolated

import pytree_nb as pt

both_formats = pytest.mark.parametrize("format", FORMATS)
ARRAY = {"type": "array", "index": 0}


def naming(name):
    """Each kind of record that holds the name of a class or a function."""
    return [
        {"type": "function", "name": name},
        {"type": "opaque", "class": name},
        {"type": "enum", "class": name, "member": "a", "bits": 1},
        {"type": "registered", "name": name, "value": "a"},
        value(name, "a"),
        value(name.replace(":", "."), "a"),
        keyed("a", [1], "defaultdict", factory={"type": "function", "name": name}),
        *(
            keyed("a", [1], kind, **{"class": name}, fields=["a"], aux=None, **more)
            for kind in ("namedtuple", "dataclass", "mapping", "custom")
            for more in ({}, {"holder": "data", "static": {"b": 2}})
        ),
    ]


def _bait(ran):
    """A loaded module in which whatever could be made to run says so."""

    def note(name):
        return lambda *_, **__: ran.append(name)

    hooks = {name: note(name) for name in ("__new__", "__init__", "__setattr__", "__setstate__")}
    hooks |= {"__module__": "bait", "b": property(None, note("a setter"))}
    plain = {"__annotations__": {"a": int}, "__post_init__": note("__post_init__"), **hooks}
    module = types.ModuleType("bait")
    vars(module).update(
        function=note("a function"),
        Plain=type("Plain", (), hooks),
        Data=dataclasses.dataclass(init=False)(type("Data", (), plain)),
        Named=type("Named", (collections.namedtuple("Named", "a"),), hooks),
        Dict=type("Dict", (dict,), hooks | {"__setitem__": note("__setitem__")}),
        Table=type("Table", (collections.UserDict,), hooks),
        Final=type("Final", (dict,), {"__module__": "bait", "__del__": note("__del__")}),
        Choice=enum.Flag("Choice", "x", module="bait"),
    )
    module.Choice._missing_ = note("_missing_")
    names = [name for name in vars(module) if not name.startswith("_")]
    module.__getattr__ = lambda name: ran.append(name) if name == "lazy" else None
    return module, [f"bait:{name}" for name in (*names, "lazy", "Plain.__init__")]


def _what_runs(folder):
    ran, events = [], []
    sys.modules["bait"], names = _bait(ran)
    (folder / "unloaded.py").write_text("class Thing(dict): pass")
    sys.path.insert(0, str(folder))
    names += ["unloaded:Thing", "os:system", "builtins:eval", "subprocess:Popen", "pickle:loads"]
    records = [record for name in names for record in naming(name)]
    path = crafted(folder, tree=listed(ARRAY, *records), metadata=listed(*records))
    assert refusals(crafted(folder / "warm")) == {}
    watched = ("import", "exec", "compile", "os.system", "subprocess.Popen", "pickle.find_class")
    sys.addaudithook(lambda event, args: event in watched and events.append((event, str(args[0]))))
    refused = refusals(path)
    with pytest.warns(UserWarning, match="stand-ins"):
        built = {type(x).__name__ for x in pt.restore(path)}
    return ran, events, refused, built


def test_no_name_in_a_manifest_is_imported_or_called(tmp_path):
    ran, events, refused, built = isolated(_what_runs, tmp_path)
    assert (ran, events, refused) == ([], [], {})
    assert built >= {"Data", "Named", "Dict", "Table", "Choice"}
    assert built.isdisjoint({"Plain", "Final", "Thing", "Popen"})


OBJECTS = {"names": ["a"], "formats": ["O"], "offsets": [0], "titles": [None], "itemsize": 8}


@pytest.mark.parametrize(
    "dtype",
    ["O", "|O8", "object", "T", "i8,O", {"base": "O", "shape": [1]}, OBJECTS | {"aligned": False}],
    ids=str,
)
def test_a_dtype_that_holds_pointers_is_refused_wherever_it_stands(dtype, tmp_path):
    scalar = {"type": "scalar", "dtype": dtype, "data": "QUFBQUFBQUE="}
    inline = scalar | {"type": "inline", "shape": [1], "library": "numpy", "traits": {}}
    trees = [{"tree": record} for record in (scalar, inline, value("numpy.dtype", dtype))]
    for parts in ({"array": {"dtype": dtype}}, *trees):
        with pytest.raises(pt.CorruptCheckpointError, match="malformed"):
            pt.restore(crafted(tmp_path, **parts))


def test_a_time_unit_of_zero_which_numpy_would_divide_by_is_refused(tmp_path):
    with pytest.raises(pt.CorruptCheckpointError, match="unknown dtype"):
        pt.open(crafted(tmp_path, array={"dtype": "<M8[0s]"}))


def test_a_library_other_than_the_three_is_refused(tmp_path):
    inline = {"type": "inline", "dtype": "int8", "data": "AA==", "shape": [], "traits": {}}
    for parts in ({"array": {"library": "this"}}, {"tree": inline | {"library": "this"}}):
        with pytest.raises(pt.CorruptCheckpointError, match="malformed"):
            pt.restore(crafted(tmp_path, **parts))
    assert "this" not in sys.modules


MESH = {"platform": "cpu", "ids": [0], "axes": [["x", 1]], "axis_types": ["Auto"]}


@pytest.mark.parametrize("spec", [["x", "x"], [["x", "x"]], ["y"], [1], [{}], [None] * 3], ids=str)
def test_a_sharding_that_does_not_fit_its_array_is_left_out(spec, tmp_path):
    pytest.importorskip("jax")
    array = {"library": "jax", "dtype": "int32", "shape": [2, 4], "chunks": [2, 4]}
    path = crafted(tmp_path, "hdf5", array=array | {"traits": {"mesh": MESH | {"spec": spec}}})
    assert pt.restore(path)["w"].tolist() == [[0, 0, 1, 0], [2, 0, 3, 0]]


@pytest.mark.parametrize(
    ("kind", "dtype"), [("os", "uint32"), ("rbg", "float32"), ("threefry2x32", "uint32")]
)
def test_data_that_makes_no_random_key_is_refused(kind, dtype, tmp_path):
    pytest.importorskip("jax")
    array = {"library": "jax", "dtype": dtype, "shape": [2, 4], "chunks": [2, 4]}
    path = crafted(tmp_path, "hdf5", array=array | {"traits": {"key_impl": kind, "key_rank": 1}})
    with pytest.raises(pt.CheckpointError, match="random key"):
        pt.restore(path)


# Below, what lies outside has the very bytes that the manifest expects, so a read would succeed.


@pytest.fixture
def outside(tmp_path):
    pt.save({"w": np.arange(4)}, tmp_path / "outside.zarr")
    pt.save({"w": np.arange(4)}, tmp_path / "outside.h5")
    return tmp_path / "outside.zarr"


@both_formats
@pytest.mark.parametrize(
    "name",
    ["../outside.zarr/w", "w/../../outside.zarr/w", "{}/w", "..\\outside.zarr\\w", "C:w", ""],
)
def test_a_name_that_leads_out_is_refused(name, format, outside, tmp_path):
    for field in ({"name": name.format(outside)}, {"aliases": [name.format(outside)]}):
        with pytest.raises(pt.CorruptCheckpointError, match="is not allowed"):
            pt.open(crafted(tmp_path, format, array=field))


@pytest.mark.parametrize("base", ["../outside.zarr", "{}", "link"])
def test_a_base_that_leads_out_is_not_followed(base, outside, tmp_path):
    path = crafted(tmp_path, base=base.format(outside))
    shutil.rmtree(path / "w")
    (path / "link").symlink_to(outside)
    assert {"restore", "verify"} <= refusals(path).keys()


def test_a_base_inside_is_followed(tmp_path):
    path = crafted(tmp_path, base="inner")
    os.renames(path / "w", path / "inner/w")
    assert pt.restore(path)["w"].tolist() == [0, 1, 2, 3]


def replace(path, by, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(target) if by == "link" else os.mkfifo(path)


@pytest.mark.parametrize("by", ["link", "pipe"])
@pytest.mark.parametrize("part", ["zarr.json", "w", "w/c.0"])
def test_a_link_or_a_pipe_in_a_zarr_checkpoint_is_refused(part, by, outside, tmp_path):
    path = crafted(tmp_path)
    replace(path / part, by, outside / part)
    assert {"restore", "verify", "stats"} <= refusals(path).keys()


def _redirect(file, name, how, folder):
    other = str(folder / "outside.h5")
    with h5py.File(other) as source:
        shape, dtype = source[name].shape, source[name].dtype
        place = [(other, source[name].id.get_offset(), source[name].nbytes)]
    del file[name]
    if how == "external link":
        file[name] = h5py.ExternalLink(other, name)
    elif how == "soft link":
        file["door"] = h5py.ExternalLink(other, "/")
        file[name] = h5py.SoftLink(f"/door/{name}")
    elif how == "external storage":
        file.create_dataset(name, shape, dtype, external=place)
    else:
        layout = h5py.VirtualLayout(shape, dtype)
        layout[:] = h5py.VirtualSource(other, name, shape)
        file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize("name", ["w", "_pytree_manifest"])
@pytest.mark.parametrize("how", ["external link", "soft link", "external storage", "virtual"])
def test_a_repacked_hdf5_file_reads_no_other_file(how, name, outside, tmp_path):
    path = tmp_path / "repacked.h5"
    with h5py.File(tmp_path / "outside.h5") as source, h5py.File(path, "w") as file:
        for key in reversed(list(source)):
            source.copy(key, file)
    assert refusals(path) == {}
    with h5py.File(path, "r+") as file:
        _redirect(file, name, how, tmp_path)
    with h5py.File(path) as file, h5py.File(tmp_path / "outside.h5") as source:
        assert np.array_equal(file[name], source[name])
    path.write_bytes(path.read_bytes().replace(np.arange(4).tobytes(), bytes(32)))
    assert {"restore", "verify", "stats"} <= refusals(path).keys()


def test_a_repacked_hdf5_file_loads_no_filter_plugin(tmp_path):
    path = crafted(tmp_path, "hdf5", array={"offset": 1})
    assert pt.restore(path)["w"].tolist() == [0, 1, 2, 3]
    with h5py.File(path, "r+") as file:
        del file["w"]
        options = {"compression": 32001, "allow_unknown_filter": True}
        dataset = file.create_dataset("w", (4,), "int64", chunks=(4,), **options)
        # The mask says that the filter was skipped, so the library alone would read this.
        dataset.id.write_direct_chunk((0,), np.arange(4).tobytes(), filter_mask=1)
    assert {"restore", "verify"} <= refusals(path).keys()


def _two_stores(folder, format):
    stores = [store_in(folder / name, format) for name in ("theirs", "mine")]
    for store in stores:
        store.save({"w": np.arange(4)}, 1, tags="good")
    return [folder / name / "runs/store" for name in ("theirs", "mine")]


@both_formats
@pytest.mark.parametrize("by", ["link", "pipe"])
@pytest.mark.parametrize("part", ["store.json", "step-*", "tags", "tags/*"])
def test_a_link_or_a_pipe_in_a_store_is_refused(part, by, format, tmp_path):
    theirs, mine = _two_stores(tmp_path, format)
    replace(next(theirs.glob(part)), by, next(mine.glob(part)))
    assert refusals(f"{theirs}@good").keys() == READS.keys()


def _contents(folder):
    return {x: x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@both_formats
@pytest.mark.parametrize(
    "part", ["step-*", "tags", ".pytree-lock", ".pytree-tmp-" + "0" * 16, ".pytree-old-tags"]
)
def test_changing_a_store_changes_nothing_that_its_links_lead_to(part, format, tmp_path):
    theirs, mine = _two_stores(tmp_path, format)
    link = next(theirs.glob(part), theirs / part)
    target = mine / "new" if part == ".pytree-lock" else next(mine.glob(part), mine)
    link.exists() or link.touch()
    replace(link, "link", target)
    before, tree = _contents(mine), {"w": np.ones(2)}
    for change in (
        lambda store: store.tag(1, "other"),
        lambda store: store.untag("good"),
        lambda store: store.save(tree, 1, overwrite=True),
        lambda store: store.save(tree, 2, tags="good"),
        lambda store: store.delete(1),
    ):
        with contextlib.suppress(pt.CheckpointError), warnings.catch_warnings(action="ignore"):
            change(pt.Store(theirs, keep_last=1))
        assert _contents(mine) == before


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ("tags/*", sealed(tag="good", step="../../../mine/runs/store/step-00000001")),
        ("tags/*", sealed(tag="good", step=-1)),
        ("tags/*", sealed(tag="\x1b[2J", step=1)),
        ("tags/*", sealed(tag="good", step=1, padding="x" * 70_000)),
        ("tags/*", "[" * 60_000),
        ("store.json", sealed(format="/../../../mine", best=None)),
        ("store.json", sealed(format="zarr", best=["loss", "os.system"])),
        ("store.json", sealed(format="zarr", best=None, pytree_nb_store="1")),
        (".pytree-rewind.json", sealed(step="..")),
    ],
    ids=lambda x: x[:60],
)
def test_a_store_s_small_files_hold_only_what_they_should(part, text, tmp_path):
    theirs, _ = _two_stores(tmp_path, "zarr")
    next(theirs.glob(part), theirs / part).write_text(text)
    refused = refusals(f"{theirs}@good")
    assert refused.keys() == READS.keys()
    assert all(message.isprintable() for message in refused.values())
