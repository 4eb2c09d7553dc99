"""Model surgery: like=, where=, rename=, strict=, cast= and plan."""

import ast
import collections
import dataclasses
import enum
import re
import sys
import types
import warnings

import numpy as np
import pytest
from exact import assert_same

import pytree_nb as pt
from pytree_nb.storage._native import stored_array


@pytest.fixture
def fetched(monkeypatch):
    paths, fetch = [], stored_array.ChunkReader.fetch

    def noting(session, entry, *rest):
        paths.append(entry.path)
        return fetch(session, entry, *rest)

    monkeypatch.setattr(stored_array.ChunkReader, "fetch", noting)
    monkeypatch.setattr(
        stored_array.ChunkReader, "fetch_small", lambda _, entries: [None] * len(entries)
    )
    return paths


def layers(count, value):
    return {"layers": [{"w": np.full((2, 3), value + i, "f4")} for i in range(count)]}


def test_a_template_is_matched_by_path_whatever_its_classes_and_stays_untouched(saved):
    Pair = collections.namedtuple("Pair", "b a")
    like = {"p": Pair(np.zeros(2), 0), "seq": (np.zeros(1),)}
    found = pt.restore(saved({"seq": [np.ones(1)], "p": {"a": 7, "b": np.ones(2)}}), like)
    assert_same(found, {"p": Pair(np.ones(2), 7), "seq": (np.ones(1),)})
    assert_same(like, {"p": Pair(np.zeros(2), 0), "seq": (np.zeros(1),)})


def test_one_error_lists_every_mismatch(saved, fetched):
    path = saved(layers(12, 1) | {"bias": np.ones(3), "count": np.int32([1]), "head": np.ones(4)})
    like = layers(16, 0) | {"bias": None, "count": np.float32([0]), "head": np.ones(5)}
    with pytest.raises(pt.MismatchError) as raised:
        pt.restore(path, like)
    text = str(raised.value)
    assert "layers/{i:12,13,14,15}/w ×4" in text
    assert "    bias" in text
    assert "head: saved float64[4], template float64[5]" in text
    assert "count: saved int32[1], template float32[1]; pass cast=True" in text
    plan = pt.plan(path, like)
    assert plan.loaded == [f"layers/{i}/w" for i in range(12)]
    assert plan.missing == [f"layers/{i}/w" for i in range(12, 16)]
    assert (plan.unexpected, plan.mismatched) == (["bias"], ["count", "head"])
    assert raised.value.plan == plan
    assert fetched == []


def test_without_strict_the_template_fills_in_with_one_warning(saved):
    path = saved(layers(1, 1) | {"head": np.ones(4), "old": np.ones(1)})
    with pytest.warns(UserWarning, match=r"(?s)layers/1/w.*old.*head") as caught:
        found = pt.restore(path, layers(2, 8) | {"head": np.zeros(5)}, strict=False)
    assert [warning.filename for warning in caught] == [__file__]
    assert [layer["w"][0, 0] for layer in found["layers"]] == [1, 9]
    assert_same(found["head"], np.zeros(5))


def test_a_dtype_changes_only_with_cast(saved):
    path, like = saved({"n": np.arange(2_000_000, dtype="i4")}), {"n": np.zeros(2_000_000, "f4")}
    for strict in (True, False):
        with pytest.raises(pt.MismatchError, match="cast=True"):
            pt.restore(path, like, strict=strict)
    assert_same(pt.restore(path, like, cast=True), {"n": np.arange(2_000_000, dtype="f4")})


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        ([2**40], "i4", "does not fit in int32"),
        ([-1], "u8", "does not fit in uint64"),
        ([np.nan], "i4", "does not fit in int32"),
        ([1j], "f8", "no cast leads"),
        (["abc"], "U2", "no cast leads"),
    ],
)
def test_a_cast_never_wraps_or_cuts(saved, values, dtype, message):
    with pytest.raises(pt.MismatchError, match=message):
        pt.restore(saved([np.array(values)]), [np.zeros(1, dtype)], cast=True)


def test_where_reads_only_what_it_selects(saved, fetched):
    path = saved({"a": {"w": np.ones(2), "b": np.ones(1)}, "seq": [np.ones(3), 5]})
    assert_same(
        pt.restore(path, where=["a/w", "seq/1"]), {"a": {"w": np.ones(2)}, "seq": [None, 5]}
    )
    like = {"a": {"w": np.zeros(2), "new": np.zeros(9)}}
    assert_same(pt.restore(path, like, where="a/w"), {"a": {"w": np.ones(2), "new": np.zeros(9)}})
    assert_same(pt.select(path, lambda _, x: getattr(x, "size", 0) == 2), {"a/w": np.ones(2)})
    assert fetched == ["a/w"] * 3


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("_orig_mod.", "", {"_orig_mod.": ""}),
        ("module.", "", {"module.": ""}),
        ("", "module.", {"": "module."}),
        ("transformer.", "model.body.", {"transformer.": "model.body."}),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_the_error_offers_the_rename_that_fits(saved, old, new, rule, nested):
    def model(prefix, value):
        tree = {f"{prefix}h.{i}.{n}": np.full(2, value + i) for i in range(3) for n in "wb"}
        return {"model": tree, "step": value} if nested else tree

    path = saved(model(old, 1))
    with pytest.raises(pt.MismatchError) as raised:
        pt.restore(path, model(new, 0))
    offered = ast.literal_eval(re.search(r"rename=(\{.*\})", str(raised.value))[1])
    assert offered == {"model/" * nested + a: "model/" * nested + b for a, b in rule.items()}
    assert_same(pt.restore(path, model(new, 0), rename=offered), model(new, 1))


@pytest.mark.parametrize(
    ("nested", "options", "offer"),
    [
        (False, {}, "rename={'model/': ''} and where=['!opt', '!step']."),
        (False, {"where": "model"}, "rename={'model/': ''} and where=['!opt', '!step']."),
        (False, {"rename": {"model/": ""}}, "out with where=['!opt', '!step']."),
        (True, {}, "out with where=['!opt', '!step']."),
        (True, {"where": "!step"}, "out with where=['!step', '!opt']."),
    ],
)
def test_the_error_offers_all_that_takes_a_model_out_of_a_run(saved, nested, options, offer):
    def model(value):
        return {"fc.w": np.full(2, value), "fc.b": np.full(3, value)}

    path = saved({"model": model(1), "opt": {"mu": model(2), "nu": model(3)}, "step": 4})
    like, expected = ({"model": model(n)} if nested else model(n) for n in (0, 1))
    with pytest.raises(pt.MismatchError, match=re.escape(offer)):
        pt.restore(path, like, **options)
    offered = {k: ast.literal_eval(x) for k, x in re.findall(r"(\w+)=(.*?[]}])", offer)}
    assert_same(pt.restore(path, like, **options | offered), expected)


def test_a_prefix_that_is_left_after_a_rename_is_named(saved):
    with pytest.raises(
        pt.MismatchError, match="prefix 'net/' where the template has none"
    ) as raised:
        pt.restore(saved({"model": {"w": 1, "b": 2}}), {"w": 0, "b": 0}, rename={"model": "net"})
    assert not raised.value.remedies


def test_a_rename_that_would_collide_is_not_offered(saved):
    path = saved({"model": {"w": 1, "b": 2, "step": 3}, "step": 4})
    assert "rename={'model/': ''}" not in repr(pt.plan(path, {"w": 0, "b": 0, "step": 0}))


def test_a_selector_for_the_old_names_is_explained(saved):
    with pytest.raises(ValueError, match="after renaming"):
        pt.restore(saved({"model": {"w": 1}}), {"w": 0}, rename={"model/": ""}, where="model")


def test_rename_takes_the_longest_rule_once_and_before_where(saved):
    path = saved({"a": {"x": 1, "y": 2}, "b": {"x": 3}, "ab": 4})
    rules = {"a": "b", "b": "a", "a/y": "c/0"}
    assert pt.restore(path, rename=rules) == {"b": {"x": 1}, "c": {0: 2}, "a": {"x": 3}, "ab": 4}
    assert pt.restore(path, rename=rules, where="a") == {"a": {"x": 3}}
    with pytest.raises(ValueError, match="puts both 'a/x' and 'b/x' at 'b/x'"):
        pt.restore(path, rename={"a": "b"})
    with pytest.raises(ValueError, match="'nothing' applies to no path"):
        pt.restore(path, rename={"nothing": "b"})


def test_plain_values_come_from_the_file(saved):
    tree = {"step": 7, "best": 0.3, "name": None, "count": np.array(4), "lr": 0.5, "n": np.int8(3)}
    like = {
        "step": 0,
        "best": None,
        "name": "x",
        "count": 0,
        "lr": np.zeros((), "f4"),
        "n": np.int8(0),
    }
    assert_same(pt.restore(saved(tree), like), tree | {"lr": np.array(0.5, "f4")})


def test_ties_of_plain_arrays(saved):
    z, one = np.zeros(2), np.ones(2)
    reused = pt.restore(saved({"mu": one, "nu": one * 2}), {"mu": z, "nu": z})
    assert_same(reused, {"mu": one, "nu": one * 2})
    path = saved({"mu": one, "nu": one})
    both = pt.restore(path, {"mu": z, "nu": z})
    assert both["mu"] is both["nu"]
    apart = pt.restore(path, {"mu": z, "nu": z.copy()})
    assert not np.shares_memory(apart["mu"], apart["nu"])


class Averager:
    def __init__(self, value, seen=()):
        self.state = {"w": np.full(2, value), "seen": list(seen)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_object_with_a_state_dict_is_loaded_in_place_or_comes_back_as_that_dict(saved):
    path, target = saved({"ema": Averager(1.0, [3, 4])}), Averager(0.0)
    expected = {"w": np.ones(2), "seen": [3, 4]}
    assert_same(pt.restore(path), {"ema": expected})
    assert pt.restore(path, {"ema": target})["ema"] is target
    assert_same(target.state, expected)


def test_nothing_is_loaded_in_place_unless_every_leaf_is_sound(saved):
    late = np.frombuffer(b"a recognisable run of bytes!", "u1")
    path, target = saved({"ema": Averager(1.0), "late": late}), Averager(0.0)
    file = path if path.is_file() else path / "late" / "c.0"
    file.write_bytes(file.read_bytes().replace(b"recognisable", b"recognizable"))
    with pytest.raises(pt.CorruptCheckpointError) as raised:
        pt.restore(path, {"ema": target, "late": late})
    assert raised.value.paths == ["late"]
    assert_same(target.state["w"], np.zeros(2))
    assert b"recognizable" in pt.restore(path, verify=False)["late"].tobytes()


def test_a_live_tree_is_a_source_and_is_copied():
    source = {"old": Averager(1.0)}
    found = pt.restore(source, rename={"old": "new"})
    assert_same(found, {"new": {"w": np.ones(2), "seen": []}})
    assert not np.shares_memory(found["new"]["w"], source["old"].state["w"])


CELL = """
import collections, dataclasses, enum
Moments = collections.namedtuple("Moments", "mu nu")
class Mode(enum.Enum):
    TRAIN = 1
def relu(x): return max(x, 0)
@dataclasses.dataclass
class State:
    moments: object
    mode: object
    activation: object
    def __post_init__(self): calls.append("init")
calls = []
def make(value): return State(Moments(value, 2), Mode.TRAIN, relu)
"""


@pytest.fixture
def cell(monkeypatch):
    module = types.ModuleType("a_notebook")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(CELL, vars(module))
    return module


def test_a_class_whose_cell_was_run_again_restores_as_the_new_one_without_init(saved, cell):
    checkpoint = pt.open(saved(cell.make(np.ones(2))))
    exec(CELL, vars(cell))
    with pytest.warns(UserWarning, match="stand-ins for <function a_notebook:relu>"):
        found = pt.restore(checkpoint)
    assert (type(found), type(found.moments), found.mode) == (
        cell.State,
        cell.Moments,
        cell.Mode.TRAIN,
    )
    assert cell.calls == []
    with pytest.raises(TypeError, match="Restore with like="):
        found.activation(1)


def test_unknown_classes_are_stand_ins_that_save_again_unchanged(saved, cell):
    path = saved(cell.make(np.ones(2)))
    del sys.modules[cell.__name__]
    with pytest.warns(UserWarning, match="stand-ins") as caught:
        found = pt.restore(path)
    assert len(caught) == 1
    assert cell.__name__ not in sys.modules
    assert (found.moments.nu, found.moments[1], found.mode.name) == (2, 2, "TRAIN")
    path = saved(found)
    sys.modules[cell.__name__] = cell
    with warnings.catch_warnings(action="ignore"):
        assert type(pt.restore(path).moments) is cell.Moments
    with warnings.catch_warnings(action="error"):
        assert_same(pt.restore(path, cell.make(np.zeros(2))), cell.make(np.ones(2)))


def test_a_class_whose_fields_changed_is_a_stand_in(saved, cell):
    path = saved(cell.Moments(1, 2))
    exec(CELL.replace('"mu nu"', '"nu mu"'), vars(cell))
    with pytest.warns(UserWarning, match="a_notebook:Moments"):
        assert pt.restore(path).mu == 1
    assert pt.restore(path, cell.Moments(0, 0)) == cell.Moments(mu=1, nu=2)


def test_an_enum_member_is_matched_by_name(saved):
    Old, New = enum.Enum("Old", "A B"), enum.Enum("New", "B A")
    assert pt.restore(saved([Old.B]), [New.A]) == [New.B]


def test_a_registered_leaf_is_rebuilt_by_its_own_function(saved):
    @dataclasses.dataclass
    class Tokenizer:
        words: list

    pt.register_leaf(
        Tokenizer, "test tokenizer", lambda t: " ".join(t.words), lambda s: Tokenizer(s.split())
    )
    path = saved({"t": Tokenizer(["a", "b"])})
    assert [*pt.open(path)] == ["t"]
    assert pt.restore(path) == {"t": Tokenizer(["a", "b"])}


def test_an_unknown_library_is_refused(saved):
    with pytest.raises(ValueError, match="to= is one of"):
        pt.restore(saved(1), to="tensorflow")


def test_swapped_arguments_are_named(saved, tmp_path):
    tree, store = {"w": np.ones(2)}, pt.Store(tmp_path / "run")
    path = saved(tree)
    store.save(tree)
    for call, message in [
        (lambda: pt.save("new.h5", tree), "The tree comes first"),
        (lambda: pt.restore(tree, path, strict=False), "The checkpoint comes first"),
        (lambda: pt.plan(tree, path), "The checkpoint comes first"),
        (lambda: store.restore(tree), "got a dict. To restore into a template, pass it as like="),
        (lambda: store.save(5, tree), r"whole number; got a dict\.$"),
    ]:
        with pytest.raises(pt.CheckpointError, match=message):
            call()


def test_the_holes_of_a_filtered_model_do_not_replace_its_settings_in_silence(saved):
    Layer = collections.namedtuple("Layer", "w rate")
    path, like = saved({"layer": Layer(np.ones(2), None)}), {"layer": Layer(np.zeros(2), 0.1)}
    with pytest.raises(pt.MismatchError, match=r"(?s)layer/rate: saved None.*strict=False"):
        pt.restore(path, like)
    assert pt.restore(path, {"layer": Layer(np.zeros(2), None)})["layer"].rate is None
    with pytest.warns(UserWarning, match="restored in part"):
        assert pt.restore(path, like, strict=False)["layer"].rate == 0.1
    with warnings.catch_warnings(action="error"):
        assert pt.restore(saved(Layer("a", None)), Layer("b", 0.1)) == ("a", None)


@pytest.mark.parametrize("where", ["!/w", "!Layers", "! layers", "!bias,layers", "!*W"])
def test_an_exclude_that_nearly_matches_is_refused(where):
    with pytest.raises(ValueError, match=r"leaves nothing out.*layers/0/w, layers/1/w"):
        pt.select(layers(2, 0), where)


def test_an_exclude_that_names_the_middle_of_a_path_is_refused(saved):
    path = saved(layers(2, 0))
    with pytest.raises(ValueError, match=r"'!\*w' would leave out layers/0/w, layers/1/w"):
        pt.restore(path, layers(2, 1), where="!w")
    assert not pt.select(path, "!*w")
    with warnings.catch_warnings(action="error"):
        assert len(pt.select(path, ["!bias", "!ayers"])) == 2
        path = saved({"model": {"body": 1, "head": 2}, "epoch": 3})
        assert pt.plan(path, {"body": 0}, rename={"model/": ""}, where="!head").loaded == ["body"]


def test_a_dtype_is_no_value_for_cast(saved):
    for dtype in ("bfloat16", np.float16, np.dtype("f2")):
        with pytest.raises(ValueError, match="cast= is True or False"):
            pt.restore(saved(np.ones(2)), cast=dtype)


def test_a_plan_says_whether_the_restore_would_fail(saved):
    path, like = saved(layers(2, 0)), layers(1, 0)
    assert repr(pt.plan(path, like)).startswith("The restore would fail. 1 leaf fits.")
    assert repr(pt.plan(path, like, strict=False)).startswith("1 leaf would be loaded.")


def test_an_empty_list_in_a_template_is_answered_with_a_way_to_its_values(saved):
    path = saved({"losses": [0.5, 0.25], "step": 2})
    with pytest.raises(pt.MismatchError, match=r"empty at losses.*where=\['losses'\]"):
        pt.restore(path, {"losses": [], "step": 0})
    assert pt.restore(path, where=["losses"]) == {"losses": [0.5, 0.25]}
    with pytest.raises(pt.MismatchError, match=r"empty at losses.*\n.*rename={'a/': 'b/'}"):
        pt.restore(saved({"losses": [0.5], "a": {"w": 1}}), {"losses": [], "b": {"w": 0}})


@pytest.mark.parametrize("empty", [None, (), [], {}])
def test_a_rename_does_not_put_a_leaf_over_an_empty_node(empty):
    with pytest.raises(ValueError, match=r"puts both 'a' and 'b' at 'b'"):
        pt.restore({"a": np.ones(2), "b": empty}, rename={"a": "b"})
    with pytest.raises(ValueError, match="puts both"):
        pt.restore({"a": np.ones(2), "b": empty}, rename={"b": "a"})


def test_a_rename_may_fill_an_empty_dict_but_not_a_none():
    assert pt.restore({"a": 1, "b": {}}, rename={"a": "b/a"}) == {"b": {"a": 1}}
    with pytest.raises(ValueError, match="puts both 'b' and other leaves"):
        pt.restore({"a": 1, "b": None}, rename={"a": "b/a"})
