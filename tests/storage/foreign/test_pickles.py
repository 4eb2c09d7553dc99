"""What research checkpoints of PyTorch hold besides tensors."""

import argparse
import codecs
import dataclasses
import datetime as dt
import enum
import functools
import os
import pickle
import sys
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from crafted import displayed, torch_zip
from exact import assert_same
from foreign_files import bytes_read
from torch import nn

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("ignore:Restored with stand-ins", "ignore:Couldn't retr")
in_every_form = pytest.mark.parametrize(
    "form",
    [
        {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
        for zipped in (True, False)
        for protocol in range(6)
    ],
    ids=lambda form: "-".join(map(str, form.values())),
)
Point = namedtuple("Point", "x y")
Color = enum.Enum("Color", "RED GREEN", module=__name__)
RECONSTRUCT, START, _ = np.zeros(1).__reduce__()


@dataclasses.dataclass
class Config:
    scale: object


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Pickled:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@in_every_form
def test_arguments_paths_and_numpy_values_come_back_and_tensors_stay_unread(form, tmp_path):
    values = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs/a"), sizes=[np.int64(3)]),
        "best": np.float64(0.75),
        "flags": {np.int32(2): np.True_, "name": np.str_("é"), "nothing": b""},
        "rng": np.random.RandomState(0).get_state(),
        "arrays": [np.arange(6, dtype="f2").reshape(2, 3).T, np.zeros((0, 2)), np.array(["a"])],
        "type": np.dtype(">i4"),
        "when": [dt.datetime(2024, 2, 29, 1, 2, tzinfo=dt.UTC), dt.date.min, dt.timedelta(3, 4)],
        "tables": [defaultdict(list, a=[1]), Counter("aab"), deque([1], 3), SimpleNamespace(a=1)],
        "sets": [{1, (2, "x")}, frozenset("a"), set()],
        "small": [1j, range(3), slice(None, 2), ..., bytearray(b"\xff"), 2**80, "\ud800\n"],
        "classes": [torch.FloatTensor, nn.Parameter, int],
        "torch": [torch.Size([2]), torch.device("cuda", 1), torch.bfloat16, torch.sparse_coo],
    }
    allowed = set(torch.serialization.get_safe_globals())
    tree = values | {"w": torch.ones(3)}
    torch.save(tree, tmp_path / "m.pth", **form)
    assert_same(pt.restore(tmp_path / "m.pth"), tree)
    assert not torch.is_tensor(pt.open(tmp_path / "m.pth")["w"])
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_class_that_the_user_allowed_in_pytorch_is_allowed_here(tmp_path):
    w = torch.ones(2)
    torch.save(argparse.Namespace(config=Config(w), w=w), tmp_path / "m.pt")
    assert type(pt.restore(tmp_path / "m.pt").config) is pt.StandIn
    with torch.serialization.safe_globals([Config, argparse.Namespace]):
        found = pt.restore(tmp_path / "m.pt")
        assert isinstance(pt.open(tmp_path / "m.pt")["config/scale"], pt.LazyArray)
        assert argparse.Namespace in torch.serialization.get_safe_globals()
    assert_same(found.config, Config(w))
    assert found.config.scale is found.w


def test_a_user_s_class_is_never_handed_a_stand_in(tmp_path):
    torch.save([Config(np.ones(2)), Config([Thing(a=1)])], tmp_path / "m.pt")
    with torch.serialization.safe_globals([Config]):
        plain, holding = pt.restore(tmp_path / "m.pt")
    assert_same(plain, Config(np.ones(2)))
    assert (type(holding), holding.scale[0].a) == (pt.StandIn, 1)


@pytest.mark.parametrize(
    "value",
    [
        np.array([None]),
        np.zeros(2, [("a", "i4")]),
        Pickled(RECONSTRUCT, START, (1, (10**12,), np.dtype("f8"), False, b"1")),
        Pickled(RECONSTRUCT, START, (1, (1,), "O", False, b"12345678")),
        Pickled(np.ndarray, ((10**12,),)),
        Pickled(bytes, (10**12,)),
        Pickled(bytearray, (10**12,)),
        Pickled(codecs.encode, (b"ab", "hex")),
        Pickled(torch.Tensor, (10**12,)),
        Pickled(set, (torch.zeros(1).expand(10**7),)),
        Pickled(list, (range(10**12),)),
        Pickled(dt.date, (b"\xff\xff\x01\xff",)),
    ],
)
def test_a_familiar_name_called_in_an_odd_way_builds_nothing(value, tmp_path):
    torch.save({"x": value, "w": torch.ones(2)}, tmp_path / "m.pt")
    assert type(pt.open(tmp_path / "m.pt")._root().children[0].origin) is pt.StandIn
    assert_same(pt.restore(tmp_path / "m.pt", where="w")["w"], torch.ones(2))


def test_allowing_numpy_s_dtypes_lets_no_file_make_pointers(tmp_path):
    forged = Pickled(RECONSTRUCT, START, (1, (1,), np.dtype("O"), False, b"12345678"))
    torch.save(forged, tmp_path / "m.pt")
    with torch.serialization.safe_globals([np.dtype]):
        assert pt.restore(tmp_path / "m.pt").values == b"12345678"


def test_the_meta_tensors_of_a_module_cost_no_other_leaf(tmp_path):
    net = nn.Sequential(nn.Linear(2, 3, bias=False, device="meta"), nn.Linear(1, 1))
    torch.save(net, tmp_path / "m.pt")
    found = pt.restore(tmp_path / "m.pt")
    assert (found["0.weight"].device, found["0.weight"].shape) == ("meta", (3, 2))
    assert_same(found["1.bias"], net[1].bias.detach())


def test_allowing_a_class_that_is_allowed_anyway_changes_nothing(tmp_path):
    tree = {"args": argparse.Namespace(lr=np.float32(0.5))}
    torch.save(tree, tmp_path / "m.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_same(pt.restore(tmp_path / "m.pt"), tree)


def test_diff_sees_the_empty_nodes_and_key_types_that_pytorch_keeps(tmp_path):
    torch.save({0: 1, "ema": None}, tmp_path / "m.pt")
    found = pt.diff(tmp_path / "m.pt", {"0": 1})
    assert {*found.removed, *found.renamed} == {"0", "ema"}


LIBRARY = """
import collections, enum, torch
Mode = enum.Enum("Mode", "FAST SLOW")
Pair = collections.namedtuple("Pair", "first second")
class Plain: pass
class Items(dict): pass
class Rows(list): pass
class Image(torch.Tensor): pass
class Mirror(dict):
    def __init__(self, **items): super().__init__(items); vars(self).update(items)
class Slots:
    __slots__ = ("a",)
    def __getstate__(self): return None, {"a": self.a}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = torch.nn.ModuleList([torch.nn.BatchNorm1d(3)] * 2)
        self.gain = torch.nn.Parameter(torch.rand(3))
        self.register_buffer("mean", torch.rand(3))
        self.register_buffer("cache", torch.rand(3), persistent=False)
        self.register_module("absent", None)
        self.names, self.stride = {0: "cat"}, torch.ones(1)
        self.head.owner = [self]
def act(x): return x
"""


@pytest.fixture
def library(monkeypatch):
    """A project's own module. A test forgets it after saving, as another machine would lack it."""
    monkeypatch.setitem(sys.modules, "their_code", module := ModuleType("their_code"))
    exec(LIBRARY, vars(module))
    return module


def saved_without(library, tree, path, **form):
    torch.save(tree, path, **form)
    sys.modules[library.__name__] = None
    return path


@in_every_form
def test_objects_of_a_missing_library_keep_what_they_hold(library, form, tmp_path):
    w, plain, slots = torch.rand(3), library.Plain(), library.Slots()
    plain.w, plain.me, slots.a = w, [plain], 4
    tree = {
        **{"w": w, "plain": plain, "slots": slots, "act": library.act, "mode": library.Mode.SLOW},
        **{"items": library.Items(a=w), "rows": library.Rows([1, w]), "pair": library.Pair(1, 2)},
        **{"mirror": library.Mirror(lr=0.5), "image": w.as_subclass(library.Image)},
        **{"made": functools.partial(library.act, x=2), "lazy": defaultdict(library.act, a=1)},
    }
    path = saved_without(library, tree, tmp_path / "m.pt", **form)
    assert isinstance(pt.open(path)["plain/w"], pt.LazyArray)
    found = pt.restore(path)
    assert_same(found["w"], w)
    for tied in (found["plain"].w, found["items"]["a"], found["rows"][1], found["image"].data):
        assert tied is found["w"]
    assert repr(found["plain"].me) == "[<Plain that holds this>]"
    assert (found["slots"].a, list(found["pair"]), found["made"].keywords) == (4, [1, 2], {"x": 2})
    assert (dict(found["mirror"]), found["lazy"]) == ({"lr": 0.5}, {"a": 1})
    assert found["act"].name == "their_code:act"
    assert repr(found["mode"]) in ("StandIn[Mode](0=2)", "<function their_code:Mode.SLOW>")


def test_a_tree_with_stand_ins_shows_diffs_and_saves(library, tmp_path):
    def tree(rate):
        plain, net = library.Plain(), library.Net()
        plain.rate, plain.me, plain.layout = rate, plain, torch.strided
        keyed = {library.Plain(): 1, library.Plain(): 2, library.Net: 3, library.Mode.FAST: 4}
        return {"config": plain, "net": net, "optimizer": stepped(net), "keyed": keyed}

    def stepped(net):
        optimizer = torch.optim.Adam(net.parameters())
        net.gain.sum().backward()
        optimizer.step()
        return optimizer

    for name, rate in (("a.pt", 0.25), ("b.pt", 0.5)):
        torch.manual_seed(0)
        torch.save(tree(rate), tmp_path / name)
    sys.modules[library.__name__] = None
    text, _ = displayed(pt.show(tmp_path / "a.pt"))
    assert all(word in text for word in ("config Plain", "0.25", "net Net", "optimizer Adam"))
    changed = pt.diff(tmp_path / "a.pt", tmp_path / "b.pt").records()
    assert [x["path"] for x in changed] == ["config/rate"]
    pt.save(pt.open(tmp_path / "a.pt"), tmp_path / "a.h5")
    assert not pt.diff(tmp_path / "a.h5", tmp_path / "a.pt")
    again = pt.restore(tmp_path / "a.h5")
    assert (list(again["keyed"].values()), again["net"].names) == ([1, 2, 3, 4], {0: "cat"})


@in_every_form
def test_a_whole_module_gives_its_state_dict_and_restores_into_a_model(library, form, tmp_path):
    net, fresh = library.Net(), library.Net()
    path = saved_without(library, {"model": net, "ema": None}, tmp_path / "best.pt", **form)
    found = pt.restore(path)["model"]
    assert_same(dict(found), dict(net.state_dict()))
    assert found["head.weight"] is found["embed.weight"]
    assert (found.names, repr(found.stride)) == ({0: "cat"}, "<Tensor outside the state dict>")
    pt.restore(path, like={"model": fresh}, where="model")
    assert_same(fresh.state_dict(), net.state_dict())


@pytest.mark.parametrize("wrap", [lambda x: x, torch.fx.symbolic_trace])
def test_a_file_of_one_module_restores_into_a_model(wrap, tmp_path):
    net, fresh = (nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3)) for _ in range(2))
    torch.save(wrap(net), tmp_path / "m.pt")
    pt.restore(tmp_path / "m.pt", like=fresh)
    assert_same(fresh.state_dict(), net.state_dict())


def test_loaded_enums_and_namedtuples_lend_their_names(tmp_path):
    torch.save({Color.RED: Color.GREEN, "at": Point(1, torch.ones(2))}, tmp_path / "m.pt")
    template = {Color.RED: Color.RED, "at": Point(0, torch.zeros(2))}
    found = pt.restore(tmp_path / "m.pt", like=template)
    assert_same(found, {Color.RED: Color.GREEN, "at": Point(1, torch.ones(2))})


@in_every_form
def test_nothing_that_a_file_names_is_called_or_imported(form, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("open(__file__ + '.ran', 'w')\nclass Trap: pass")
    monkeypatch.syspath_prepend(tmp_path)
    trap = __import__("trap").Trap()
    calls = [Pickled(os.mkdir, (str(tmp_path / "ran"),)), Pickled(eval, ("1 / 0",))]
    torch.save({"calls": calls, "trap": trap, "w": torch.ones(2)}, tmp_path / "m.pt", **form)
    del sys.modules["trap"]
    (tmp_path / "trap.py.ran").unlink()
    found = pt.restore(tmp_path / "m.pt")
    assert repr(found["calls"][1]) == "StandIn[eval](0='1 / 0')"
    assert_same(found["w"], torch.ones(2))
    assert not list(tmp_path.glob("*ran")) and "trap" not in sys.modules


@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_stays_refused(protocol, tmp_path):
    (tmp_path / "m.pt").write_bytes(pickle.dumps({"w": np.ones(2)}, protocol))
    with pytest.raises(pt.CheckpointError, match="seems to be"):
        pt.open(tmp_path / "m.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_odd_leaves_do_not_make_opening_read_the_weights(zipped, tmp_path):
    net = nn.Linear(1000, 1000)
    tree = {"net": net, "optimizer": torch.optim.SGD(net.parameters()), "c": Config(torch.ones(2))}
    tree["optimizer"].state[net.weight] = {}
    tree["sparse"] = torch.eye(2).to_sparse()
    torch.save(tree, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    with torch.serialization.safe_globals([Config]):
        pt.open(tmp_path / "m.pt")  # for its imports
        start = bytes_read()
        row = pt.open(tmp_path / "m.pt")["net/weight"][7]
    assert bytes_read() - start < 400_000
    assert_same(row, net.weight[7].detach().numpy())


def test_the_versions_of_a_state_dict_come_back(tmp_path):
    state = nn.Sequential(nn.BatchNorm1d(2)).state_dict()
    torch.save(state, tmp_path / "m.pt")
    found = pt.restore(tmp_path / "m.pt")
    assert (type(found), found._metadata) == (OrderedDict, state._metadata)


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_that_only_pytorch_can_make_are_what_was_saved(zipped, tmp_path):
    dense, scales = torch.arange(6.0).reshape(2, 3), torch.tensor([0.5, 0.25])
    with warnings.catch_warnings(action="ignore"):
        tree = {
            "csr": dense.to_sparse_csr(),
            "coo": nn.Parameter(dense.to_sparse()),
            "int8": torch.quantize_per_tensor(dense, 0.5, 3, torch.qint8),
            "rows": torch.quantize_per_channel(dense, scales, torch.tensor([0, 1]), 0, torch.qint8),
            "nested": torch.nested.nested_tensor([dense[0], dense[1, :2]]),
            "meta": torch.empty(2, 3, device="meta"),
        }
        torch.save(tree, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    found = pt.open(tmp_path / "m.pt")
    for key in ("csr", "coo"):
        assert (type(found[key]), found[key].layout) == (type(tree[key]), tree[key].layout)
        assert torch.equal(found[key].to_dense(), dense)
    assert found["int8"].equal(tree["int8"]) and found["rows"].equal(tree["rows"])
    assert [x.tolist() for x in found["nested"].unbind()] == [[0, 1, 2], [3, 4]]
    assert (found["meta"].is_meta, found["meta"].shape) == (True, (2, 3))


def test_the_text_and_the_ordered_dicts_of_python_2_are_read(tmp_path):
    pairs = b"]](U\x02\xc3\xa9U\x01\xffea"
    torch_zip(tmp_path / "m.pt", b"\x80\x02ccollections\nOrderedDict\n" + pairs + b"\x85R.")
    assert_same(pt.restore(tmp_path / "m.pt"), OrderedDict({"é": "\udcff"}))


def test_a_container_that_holds_itself_costs_only_that_link(tmp_path):
    tree = {"w": torch.ones(2), "list": (inner := [1]), "tuple": (inner,)}
    inner += [tree, inner]
    torch.save(tree, tmp_path / "m.pt")
    found = pt.restore(tmp_path / "m.pt")
    assert repr(found["list"]) == "[1, <dict that holds this>, <list that holds this>]"
    assert_same(found["w"], torch.ones(2))


def test_objects_that_all_link_to_each_other_do_not_cost_the_weights(tmp_path):
    things = [Thing() for _ in range(25)]
    for thing in things:
        thing.others = list(things)
    state = nn.Linear(2, 2).state_dict()
    torch.save({"web": things[0], "model": state, "ema": state}, tmp_path / "m.pt")
    assert_same(pt.restore(tmp_path / "m.pt", where="ema")["ema"], state)


def test_a_long_chain_of_objects_is_cut_and_says_so(tmp_path):
    link = b"cm\nLink\n)\x81}X\x01\x00\x00\x00n"
    torch_zip(tmp_path / "m.pt", b"\x80\x02" + link * 5000 + b"K\x01" + b"sb" * 5000 + b".")
    assert [*map(repr, pt.open(tmp_path / "m.pt").values())] == ["<Link nested too deeply>"]
    pt.save(pt.open(tmp_path / "m.pt"), tmp_path / "m.h5")
    assert not pt.diff(tmp_path / "m.pt", tmp_path / "m.h5")


def test_an_optimizer_pickled_whole_is_refused_and_its_model_still_restores(tmp_path):
    model, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save({"model": model, "opt": torch.optim.Adam(model.parameters())}, tmp_path / "a.pt")
    like = {"model": fresh, "opt": torch.optim.Adam(fresh.parameters())}
    with pytest.raises(pt.MismatchError, match="not as its state_dict"):
        pt.restore(tmp_path / "a.pt", like)
    pt.restore(tmp_path / "a.pt", like, where="model")
    assert torch.equal(fresh.weight, model.weight)
