"""Every remedy that an error offers is pasted, and must give the right values."""

import ast
import itertools
import re
import warnings

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pytree_nb as pt

_TEXT = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_OPTION = re.compile(rf"(\w+)=(True|False|[\[{{](?:{_TEXT}|[:, ])*[]}}])")


def remedies(error):
    """The options on each line of a message, as someone would paste them."""
    for line in str(error).splitlines():
        found = {name: ast.literal_eval(value) for name, value in _OPTION.findall(line)}
        found |= {"where": None} if "without where=" in line else {}
        if found and not line.startswith("    "):
            yield found


def refusal(call, *arguments, **options):
    with pytest.raises(pt.CheckpointError) as raised:
        call(*arguments, **options)
    return raised.value


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return pt.restore(*arguments, **options)


def model(layers, filled, prefix=""):
    """`layers` maps a name to its identity and width. A saved value is that identity."""
    return {
        f"{prefix}{name}.{part}": np.full(width, float(who) if filled else 0.0)
        for name, (who, width) in layers.items()
        for part in ("weight", "bias")
    }


@st.composite
def ports(draw):
    """A saved model and the same one under new names, where a name that stays keeps its meaning."""
    count = draw(st.integers(1, 4))
    widths = draw(st.lists(st.integers(1, 2), min_size=count, max_size=count))
    names = ["query", "key", "value", "out"][:count]
    new_names = draw(st.permutations(["q_proj", "k_proj", "v_proj", "o_proj"]))
    renamed = draw(st.sets(st.sampled_from(range(count))))
    old = {name: (i + 1, widths[i]) for i, name in enumerate(names)}
    order = draw(st.permutations(range(count)))
    new = {(new_names if i in renamed else names)[i]: (i + 1, widths[i]) for i in order}
    if draw(st.booleans()):
        new["head"] = 0, 5
    prefixes = draw(st.lists(st.sampled_from(["", "module.", "net.body."]), min_size=2, max_size=2))
    saved, above = model(old, True, prefixes[0]), draw(st.sampled_from(["", "model/"]))
    if above:
        moments = {path: np.full_like(x, -1) for path, x in saved.items()}
        saved = {"model": saved, "opt": {"mu": moments}, "step": 4}
    where, chosen = None, set(range(count + 1))
    if side := draw(st.sampled_from([None, "saved", "template"])):
        i = draw(st.sampled_from(range(count)))
        name = next(name for name, (who, _) in new.items() if who == i + 1)
        where = above + prefixes[0] + names[i] if side == "saved" else prefixes[1] + name
        chosen = {i + 1}
    expected = model(
        {k: (who * (who in chosen), n) for k, (who, n) in new.items()}, True, prefixes[1]
    )
    return saved, model(new, False, prefixes[1]), where, expected


@settings(max_examples=400)
@given(ports())
def test_a_pasted_remedy_loads_the_right_values_and_no_others(port):
    saved, like, where, expected = port
    try:
        pt.restore(saved, like, where=where)
    except pt.MismatchError as error:
        for options in remedies(error):
            found = quietly(saved, like, **{"where": where} | options)
            assert any(x.any() for x in found.values()), "it loads nothing"
            loaded = pt.plan(saved, like, **{"where": where} | options).loaded
            for path, x in found.items():  # only strict=False may keep the template's 0
                assert x[0] == expected[path][0] * (path in loaded or "strict" not in options)


def layers(names, filled=True, prefix="", width=2):
    return model({name: (i + 1, width) for i, name in enumerate(names)}, filled, prefix)


@pytest.mark.parametrize("names", [*itertools.permutations(["q_proj", "k_proj", "v_proj"])])
def test_names_that_fit_in_several_ways_are_listed_and_not_paired(names):
    error = refusal(pt.restore, layers(["query", "key", "value"]), layers(names, False))
    assert re.search(r"(?s)k_proj\.weight.*query\.weight", str(error))
    assert not list(remedies(error))


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        ({"model": layers("ab"), "ema": layers("ab")}, layers("ab")),
        ({"model": layers("ab"), "ema": layers("ab", prefix="net.")}, layers("ab", prefix="net.")),
        (layers("01"), layers("12")),
        (layers("01", prefix="features."), layers("12", prefix="net.")),
        (layers("01234", prefix="features."), layers("12345", prefix="net.")),
    ],
)
def test_no_rename_is_offered_for_two_models_or_for_shifted_layers(saved, like):
    assert "rename=" not in str(refusal(pt.restore, saved, like))


def test_an_old_head_is_not_offered_for_a_new_one_that_has_its_shape():
    body = {"embeddings": (4, 2), "encoder": (1, 2)}
    saved = model(body | {"vocab_transform": (2, 4), "vocab_projector": (3, 9)}, True, "bert.")
    like = model(body | {"pre_classifier": (0, 4), "classifier": (0, 3)}, False)
    error = refusal(pt.restore, saved, like)
    (options,) = remedies(error)
    assert options["rename"] == {"bert.": ""}
    assert "All but pre_classifier.weight" in str(error)


def test_a_layer_of_another_shape_is_not_offered_for_a_missing_one():
    saved, like = {"body": (1, 2), "old": (2, 9)}, {"body": (1, 2), "new": (0, 3)}
    assert "rename=" not in str(refusal(pt.restore, model(saved, True), model(like, False)))


@pytest.mark.parametrize("where", ["!model/1", "!1", ["model", "!model/1"]])
def test_the_remedy_leaves_out_what_was_excluded_under_either_name(where):
    saved, like = {"model": layers("012"), "step": 4}, layers("012", False)
    (options,) = remedies(refusal(pt.restore, saved, like, where=where))
    assert [x[0] for x in pt.restore(saved, like, **options).values()] == [1, 1, 0, 0, 3, 3]


def test_a_nested_tree_is_offered_the_prefix_that_pairs_it_with_dotted_names():
    saved = {"params": {name: {"weight": np.ones(2), "bias": np.ones(2)} for name in "ab"}}
    like = layers("ab", False, "net.")
    (options,) = remedies(refusal(pt.restore, saved, like))
    assert options == {"rename": {"params/": "net."}}
    assert all(x.all() for x in pt.restore(saved, like, **options).values())


@pytest.mark.parametrize("where", ["model/0", "0", lambda path, _: path.startswith("model/0")])
def test_the_remedy_for_one_layer_loads_one_layer(saved, where):
    path, like = saved({"model": layers("012"), "step": 4}), layers("012", False)
    (options,) = remedies(refusal(pt.restore, path, like, where=where))
    found = pt.restore(path, like, **{"where": where} | options)
    assert {key: x[0] for key, x in found.items() if x.any()} == {"0.weight": 1, "0.bias": 1}


def test_a_remedy_names_all_the_options_that_it_needs():
    saved = layers("ab", prefix="module.") | {"module.head.bias": np.ones(9)}
    like = {k: x.astype("float32") for k, x in layers("ab", False).items()} | {
        "head.bias": np.zeros(3)
    }
    error = refusal(pt.restore, saved, like)
    assert "All but head.bias would match" in str(error)
    (options,) = remedies(error)
    assert options == {"rename": {"module.": ""}, "cast": True, "strict": False}
    assert quietly(saved, like, **options)["b.bias"].tolist() == [2, 2]


KEYS = ["a", "a.b", "a*", "!a", "re:a", "0", "x/y", "[a]", "a b", "it's"]


@given(st.lists(st.sampled_from(KEYS), min_size=3, unique=True), st.booleans())
def test_leaving_out_what_cannot_be_saved_keeps_all_else_that_was_selected(tmp_path, keys, narrow):
    part = {key: np.ones(1) for key in keys} | {keys[0]: object()}
    tree, where = {"part": part, "other": np.ones(1)}, "part" if narrow else None
    for path in (tmp_path / "m.h5", tmp_path / "m.npz"):
        (options,) = remedies(refusal(pt.save, tree, path, where=where, overwrite=True))
        with warnings.catch_warnings(action="ignore"):
            pt.save(tree, path, overwrite=True, **options)
        assert len(pt.open(path)) == len(keys) - narrow


def test_nothing_is_offered_that_would_leave_nothing(tmp_path):
    assert "where" not in str(refusal(pt.save, {"a": object()}, tmp_path / "m.h5"))
    assert "where" not in str(refusal(pt.save, [1], tmp_path / "m.h5", metadata={"a": object()}))


@pytest.mark.parametrize("rename", [None, {"part": "new"}])
def test_the_remedy_for_damage_reads_the_sound_leaves_of_the_selection(tmp_path, rename):
    path, top = tmp_path / "m.zarr", "new" if rename else "part"
    pt.save({"part": {"w": np.ones(2), "w.scale": np.ones(3)}, "other": np.ones(4)}, path)
    (path / "part/w/c.0").write_bytes(bytes(16))
    (options,) = remedies(refusal(pt.restore, path, where=top, rename=rename))
    assert list(pt.select(pt.restore(path, rename=rename, **options), None)) == [f"{top}/w.scale"]
    (options,) = remedies(refusal(pt.verify, path))
    assert list(pt.select(pt.restore(path, **options), None)) == ["part/w.scale", "other"]


@pytest.fixture
def with_links(tmp_path):
    with h5py.File(path := tmp_path / "plain.h5", "w") as file:
        file["part/w"] = file["other"] = np.ones(2)
        for i in range(60):
            file[f"part/links/{i}"] = h5py.SoftLink("/nowhere")
    return path


@pytest.mark.parametrize("rename", [None, {"part": "new"}])
def test_the_remedy_for_unreadable_entries_stays_within_the_selection(with_links, rename):
    top = "new" if rename else "part"
    (options,) = remedies(refusal(pt.restore, with_links, where=top, rename=rename))
    assert list(pt.select(pt.restore(with_links, rename=rename, **options), None)) == [f"{top}/w"]


def test_any_other_verb_says_what_to_add_to_the_selector(with_links):
    added = re.search(r"by adding '(.*)' to where=", str(refusal(pt.select, with_links, "part")))
    assert list(pt.select(with_links, ["part", added[1]])) == ["part/w"]


def test_a_pattern_is_not_offered_where_patterns_do_not_work(saved):
    with pytest.raises(ValueError, match=r"applies to no path\. Did you mean h\.attn\?"):
        pt.restore(saved({"h.attn.w": 1}), rename={"attn": "x"})
