"""Rules against NumPy and einops, and backwards."""

import math
import pickle

import einops
import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pytree_nb as pt
from pytree_nb.core._arrays import grid, tiles

GPT2 = """
    wte.weight                =>  embed/embedding
    h.{i}.mlp.{name}.weight   =>  layers/{i}/{name}/weight                 | a b -> b a
    h.{i}.ln_{n}.weight       =>  blocks/norm{n}/scale                     | d -> i d
    h.{i}.attn.c_attn.weight  =>  blocks/attn/{p:query,key,value}/kernel | d (p h k) -> i d h k, h=2
    h.{i}.attn.bias           =>                                           # dropped
"""
RNG = np.random.default_rng(0)


def gpt2(layers=11):
    shapes = {
        "mlp.fc.weight": (4, 6),
        "ln_1.weight": (4,),
        "attn.c_attn.weight": (4, 12),
        "attn.bias": (2,),
    }
    tree = {f"h.{i}.{name}": RNG.random(x) for i in range(layers) for name, x in shapes.items()}
    return {"wte.weight": RNG.random((5, 4)), **dict(sorted(tree.items())), "step": 7}


def remapped(tree, text):
    return {path: np.asarray(x).tolist() for path, x in pt.remap(tree, pt.Rules(text)).items()}


def test_one_form_of_rule_renames_transposes_splits_and_stacks():
    old = gpt2()
    new = pt.restore(pt.remap(old, pt.Rules(GPT2)))
    assert set(new) == {"embed", "layers", "blocks", "step"}
    assert (new["embed"]["embedding"] == old["wte.weight"]).all()
    assert (new["layers"][10]["fc"]["weight"] == old["h.10.mlp.fc.weight"].T).all()
    assert (new["blocks"]["norm1"]["scale"] == [old[f"h.{i}.ln_1.weight"] for i in range(11)]).all()
    keys = [old[f"h.{i}.attn.c_attn.weight"][:, 4:8].reshape(4, 2, 2) for i in range(11)]
    assert (new["blocks"]["attn"]["key"]["kernel"] == keys).all()
    back = pt.diff(old, pt.remap(new, pt.Rules(GPT2).inverse()))
    assert [row["path"] for row in back.records()] == sorted(f"h.{i}.attn.bias" for i in range(11))


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        ("{x*}.w => {x}/k", {"a.b.w": 1, "c": {"d.w": 2}}, {"a.b/k": 1, "c/d/k": 2}),
        ("{x}.w => {x}/k", {"a.b.w": 1, "c.w": 2}, {"a.b.w": 1, "c/k": 2}),
        ("{p:q,k}_proj => {p:query,key}", {"k_proj": 1, "o_proj": 2}, {"key": 1, "o_proj": 2}),
        ("{a}.{a} => same/{a}", {"x.x": 1, "x.y": 2}, {"same/x": 1, "x.y": 2}),
        ("a => b\nb => a", {"a": 1, "b": 2}, {"b": 1, "a": 2}),
        (r"{{a}}\#1 => b # note", {"{a}#1": 1}, {"b": 1}),
        ("w{i} => w", {"w1": [3], "w0": [2]}, {"w": [[2], [3]]}),
        ("{p:b,a} => w", {"a": 1, "b": 2}, {"w": [2, 1]}),
        ("{i}/{j} => w | -> j i", {"0/0": 1, "0/1": 2}, {"w": [[1], [2]]}),
        ("w => w/{i}", {"w": [1, 2]}, {"w/0": 1, "w/1": 2}),
        ("w => w{i} | (i d) -> d, i=2", {"w": [1, 2, 3, 4]}, {"w0": [1, 2], "w1": [3, 4]}),
        ("w => {p:a=1,b=2}", {"w": [1, 2, 3]}, {"a": [1], "b": [2, 3]}),
        ("w => {p:a=1,b=2} | d p -> p d", {"w": [[1, 2, 3]]}, {"a": [[1]], "b": [[2], [3]]}),
        (
            "w => {p:a=1,b=2} | (g p) -> g p",
            {"w": [*range(6)]},
            {"a": [[0], [3]], "b": [[1, 2], [4, 5]]},
        ),
        ("w => v | ... a -> a () ...", {"w": [[1, 2]]}, {"v": [[[1]], [[2]]]}),
    ],
)
def test_a_rule_gives_what_it_says_and_its_inverse_leads_back(text, old, new):
    old = {key: x if isinstance(x, dict) else np.array(x) for key, x in old.items()}
    assert remapped(old, text) == new
    sized = text + ", g=2" * ("(g p)" in text)
    back = pt.remap(pt.remap(old, pt.Rules(sized)), pt.Rules(sized).inverse())
    assert not pt.diff(old, back)


@st.composite
def cases(draw):
    """A rule over random axes, the leaves that it takes, and what einops makes of them."""
    names = list("abcde")[: draw(st.integers(1, 5))]
    sizes = {name: draw(st.integers(1, 4)) for name in names}
    stacked, cut = (draw(st.sampled_from([None, *names])) for _ in range(2))
    cut = None if cut == stacked else cut

    def side(without):
        axes = [x for x in draw(st.permutations(names)) if x != without]
        return "(" + "".join(x + draw(st.sampled_from([" ", ") ("])) for x in axes) + ")"

    before, after = side(stacked), side(cut)
    dtype = np.dtype(draw(st.sampled_from(["u1", ">i2", "f4", "c16", ml_dtypes.bfloat16])))
    bits = np.random.default_rng(draw(st.integers(0, 9))).bytes(
        math.prod(sizes.values()) * dtype.itemsize
    )
    whole = np.frombuffer(bits, dtype).reshape(list(sizes.values()))
    olds = einops.rearrange(whole, f"{' '.join(names)} -> {stacked or '()'} {before}")
    news = einops.rearrange(whole, f"{' '.join(names)} -> {cut or '()'} {after}")
    left, right = (
        f"{x}{{{name}}}" if name else f"{x}0" for x, name in (("old", stacked), ("new", cut))
    )
    lengths = "".join(f", {name}={size}" for name, size in sizes.items())
    trees = (
        {f"{x}{i}": part for i, part in enumerate(parts)}
        for x, parts in (("old", olds), ("new", news))
    )
    return pt.Rules(f"{left} => {right} | {before} -> {after}{lengths}"), *trees


def assert_same_bits(found, expected):
    assert sorted(found) == sorted(expected)
    for key, x in expected.items():
        assert (found[key].shape, found[key].dtype, found[key].tobytes()) == (
            x.shape,
            x.dtype,
            x.tobytes(),
        )


@settings(max_examples=200)
@given(cases(), st.sampled_from([1, 7, 24, 1 << 20]), st.data())
def test_any_rule_equals_einops_in_any_slice_and_its_inverse_gives_the_same_bits(case, block, data):
    rules, old, new = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "BLOCK_BYTES", block)
        patch.setattr(tiles, "_MEMORY_BLOCKS", 2)
        patch.setattr(tiles, "_TILES_IN_BOX", 2)
        lazy = {key: Counted(x) for key, x in old.items()}
        ported = pt.remap(data.draw(st.sampled_from([old, lazy])), rules)
        assert_same_bits(pt.restore(ported), new)
        read, shape = ported["new0"]._reader(), new["new0"].shape
        for _, box in grid.cells(shape, tuple(data.draw(st.integers(1, n)) for n in shape)):
            assert read(box).tobytes() == new["new0"][box].tobytes()
        assert_same_bits(pt.restore(pt.remap(ported, rules.inverse())), old)
        index = tuple(data.draw(st.slices(n)) for n in new["new0"].shape)
        assert ported["new0"][index].tobytes() == new["new0"][index].tobytes()
    assert str(pt.Rules(str(rules.inverse())).inverse()) == str(rules)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 3), st.data())
def test_unequal_parts_are_cut_and_joined_as_numpy_does(lengths, layers, data):
    old = {f"l{i}": RNG.random((3, sum(lengths))) for i in range(layers)}
    parts = ",".join(f"p{n}={x}" for n, x in enumerate(lengths))
    rules = pt.Rules(f"l{{i}} => {{p:{parts}}} | d p -> i p d")
    cuts = np.split(np.stack([x.T for x in old.values()]), np.cumsum(lengths)[:-1], axis=1)
    new = {f"p{n}": x for n, x in enumerate(cuts)}
    assert_same_bits(pt.restore(pt.remap(old, rules)), new)
    back, index = pt.remap(new, rules.inverse()), data.draw(st.slices(sum(lengths)))
    assert_same_bits(pt.restore(back), old)
    assert (back["l0"][1:, index] == old["l0"][1:, index]).all()


@given(st.lists(st.integers(1, 3), min_size=2, max_size=3), st.data())
def test_unequal_parts_may_lie_within_a_dimension(lengths, data):
    old = {"w": RNG.random((2 * sum(lengths) * 4, 3))}
    parts = ",".join(f"p{n}={x}" for n, x in enumerate(lengths))
    rules = pt.Rules(f"w => {{p:{parts}}} | (g p k) d -> d (g p) k, g=2, k=4")
    cuts = np.split(old["w"].reshape(2, -1, 4, 3), np.cumsum(lengths)[:-1], axis=1)
    new = {f"p{n}": einops.rearrange(x, "g p k d -> d (g p) k") for n, x in enumerate(cuts)}
    assert_same_bits(pt.restore(pt.remap(old, rules)), new)
    back, index = pt.remap(new, rules.inverse()), data.draw(st.slices(len(old["w"])))
    assert (back["w"][index] == old["w"][index]).all()


def test_a_rule_without_a_left_side_lets_the_template_keep_a_leaf_and_its_inverse_drops_it():
    old, like = {"a": np.ones(2)}, {"b": np.zeros(2), "table": {"cos": np.arange(3.0)}}
    rules = pt.Rules("a => b\n=> table/{rest*}")
    new = pt.restore(old, like=like, rename=rules)
    assert not pt.diff(new, like | {"b": old["a"]})
    assert not pt.diff(pt.remap(new, rules.inverse()), old)
    assert str(pt.Rules(str(rules))) == "a => b\n=> table/{rest*}"
    for template in (
        like | {"other": np.zeros(1)},
        pt.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like),
    ):
        with pytest.raises(pt.MismatchError):
            pt.restore(old, like=template, rename=rules)


class Counted(pt.LazyArray):
    def __init__(self, values):
        self.values, self.read = values, 0

    @property
    def _spec(self):
        from pytree_nb.core._arrays.spec import Spec

        return Spec(self.values.shape, self.values.dtype)

    def _reader(self):
        def read(box):
            self.read += self.values[box].size
            return self.values[box]

        return read


@pytest.mark.parametrize("use", ["restore", "m.h5", "m.zarr", "m.safetensors", "stats"])
def test_shapes_cost_no_read_and_each_value_is_read_once(use, tmp_path):
    old = {f"h.{i}.qk": Counted(RNG.random((700, 2000))) for i in range(2)} | {
        "w": Counted(RNG.random((1500, 1000)))
    }
    rules = pt.Rules("h.{i}.qk => {p:q,k} | d (p e) -> i e d\nw => t | a b -> b a")
    ported = pt.remap(old, rules)
    like = {
        "q": np.empty((2, 1000, 700)),
        "k": np.empty((2, 1000, 700)),
        "t": np.empty((1000, 1500)),
    }
    assert pt.plan(ported, like).loaded == pt.plan(old, like, rename=rules).loaded == list(like)
    assert "[2, 1000, 700]" in repr(pt.show(ported, stats=False))
    assert not any(x.read for x in old.values())
    getattr(pt, use)(ported) if "." not in use else pt.save(old, tmp_path / use, rename=rules)
    assert [x.read for x in old.values()] == [x.size for x in old.values()]
    if "." in use:
        assert (pt.restore(tmp_path / use)["k"][1] == old["h.1.qk"].values[:, 1000:].T).all()


def test_one_layer_of_a_stack_reads_that_layer_alone():
    old = {f"w{i}": Counted(RNG.random((4, 4))) for i in range(3)}
    pickle.loads(pickle.dumps(stack := pt.remap(old, pt.Rules("w{i} => w"))["w"]))
    stack[1, 2]
    assert [x.read for x in old.values()] == [0, 4, 0]


def test_ties_libraries_and_untouched_nodes_are_kept():
    import torch

    shared = torch.arange(6.0).reshape(2, 3).bfloat16()
    old = {"a": shared, "b": shared, "opt": (1, [np.ones(1), None]), "n": {"0": {"x": 1, "y": 2}}}
    new = pt.restore(pt.remap(old, pt.Rules("{x:a,b} => t/{x} | a b -> b a\nn/{i}/x => n/{i}/z")))
    assert new["t"]["a"] is new["t"]["b"]
    assert torch.equal(new["t"]["a"], shared.T)
    assert (new["opt"], new["n"]) == ((1, [1, None]), {"0": {"z": 1, "y": 2}})


ONES = np.ones((2, 6))


@pytest.mark.parametrize(
    ("text", "tree", "words"),
    [
        ("wte => x", {"model.wte": 1}, r"matches no whole path\. The source has model\.wte"),
        ("h.{i}.atn => x{i}\nz => y", {"h.0.attn": 1}, r"has h\.0\.attn.*line 3 is unused too"),
        ("a => x", {"a": 1, "x": 2}, "puts a at x, where x, which no rule takes"),
        ("a => x", {"a": 1, "x": None}, "puts a at x, where x, which no rule takes"),
        ("a => x/y", {"a": 1, "x/y": 2}, "puts a at x/y"),
        ("a => x/y", {"a": 1, "x": 2}, "puts a at x/y"),
        ("a => x", {"a": 1, "x": {"y": 2}}, "puts a at x, where x/y"),
        (
            "{a}/{b} => {a}{b}",
            {"x/yz": 1, "xy/z": 2},
            'puts "xy/z" at xyz, where "x/yz", by line 2',
        ),
        ("{a}_{b} => {a}/{b}", {"x_y_z": 1}, "x_y_z fits it in two ways: a='x_y', b='z' and a='x'"),
        ("a/{i} => x", {"a/0": ONES, "a": [ONES]}, 'cannot tell "a/0" from a/0'),
        ("w{i} => w", {"w0": ONES, "w2": ONES}, "a gap, since there is no w1"),
        ("w{i} => w", {"w1": ONES}, "no w0"),
        ("w{i} => w", {"w0": ONES, "w999999999999": ONES}, "no w1"),
        ("w{i} => w | a b -> i a b, i=3", {"w0": ONES, "w1": ONES}, "i=3, but there are 2"),
        ("{p:q,k} => w", {"q": ONES}, "no k"),
        ("w{i} => w", {"w00": ONES}, "'00' in w00, and no plain number"),
        (
            "w{i} => w",
            {"w0": ONES, "w1": ONES.T},
            r"w1 is float64\[6, 2\], but w0 is float64\[2, 6\]",
        ),
        ("w{i} => w", {"w0": ONES, "w1": ONES.astype("f4")}, "w1 is float32"),
        ("w => v | a -> a", {"w": ONES}, r"at w, its shape \[2, 6\] does not fit a"),
        ("w => v | a (h k) -> a h k, h=4", {"w": ONES}, r"does not fit a \(h k\), with h=4"),
        ("w => v | a (h k) -> a h k", {"w": ONES}, "lengths of h, k cannot be told from 6"),
        ("w => {p:a=1,b=2} | d p -> d p", {"w": ONES}, "with p=3"),
        ("w => {p:a,b,c}", {"w": ONES}, "with p=3"),
        ("w => v | -> ()", {"w": "text"}, "w is no array"),
    ],
)
def test_a_rule_that_does_not_fit_names_its_line_and_the_leaf(text, tree, words):
    with pytest.raises(ValueError, match=f"rule on line 2, .*{words}"):
        pt.remap(tree, pt.Rules("\n" + text))


def test_a_rule_behind_another_is_told_which():
    with pytest.raises(ValueError, match="line 2, a => b: line 1 takes its leaves, such as a"):
        pt.remap({"a": 1}, pt.Rules("{x} => new/{x}\na => b"))


def test_an_inverse_that_lacks_a_length_says_so():
    rules = pt.Rules("w => v | a b -> (a b)")
    with pytest.raises(ValueError, match=r"inverse of the rule on line 1.*as in , a=2"):
        pt.remap(pt.remap({"w": ONES}, rules), rules.inverse())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a -> b", "a rule is OLD => NEW"),
        ("=>", "has no path"),
        ("=> b | x -> x", "keeps its leaves"),
        ("a => b  x y -> y x", r"put \| before"),
        ("a. => b/", "empty key"),
        ("{a => b", "has no partner"),
        ("{} => b", "is none of"),
        ("{p:a,a} => b", "must differ"),
        ("{p:a,a} => b{p}", "must differ"),
        ("{p:a,b} => {p:x,x}", "must differ"),
        ("h{i:3..1} => l{i}", "must rise"),
        ("h{i:0..99999999} => l{i}", "10,000 values"),
        ("a => {p:q=1,k}", "every part"),
        ("{p:a,b} => {p:x}", "differ in length"),
        ("h{i} => l{j}", "spell it alike"),
        ("h{x*} => l", "cannot become an axis"),
        ("a => b | x y -> y", "x must stand on both sides"),
        ("h{i} => b | x -> x", "i must stand on both sides"),
        ("h{i} => b | i x -> i x", "counts the leaves on the left"),
        ("a => {p:q=1,k=2} | p -> (p 1) ()  , z=2", "no axis z"),
        ("a => {p:q=1,k=2} | p x -> x", "need p as an axis on the right"),
        ("a => b | (x 2) -> x 2", "give each axis a name"),
        ("a => b | (x -> x", "einops says"),
        ("a => b | x -> x h=2", "after a comma"),
        ("a => | x -> x", "drops its leaves"),
    ],
)
def test_a_malformed_rule_is_refused_with_its_line(text, words):
    with pytest.raises(ValueError, match=f"line 3, .*{words}"):
        pt.Rules(f"# a comment\n\n{text}")


def test_a_file_saved_on_windows_with_odd_spacing_reads_the_same(tmp_path):
    odd = (
        GPT2.replace("  =>  ", "\t=>\u00a0")
        .replace("query,key", " query , key")
        .replace("h=2", "h = 2 ")
    )
    (file := tmp_path / "a.rules").write_bytes(
        ("# é\n\n" + odd).replace("\n", "\r\n").encode("utf-8-sig")
    )
    old = gpt2(2)
    assert not pt.diff(pt.remap(old, pt.Rules(file)), pt.remap(old, pt.Rules(GPT2)))
    file.write_text(GPT2, "utf-16")
    with pytest.raises(ValueError, match="is not UTF-8 text"):
        pt.Rules(file)
    with pytest.raises(ValueError, match=r"For a file, write pt\.Rules\(pathlib\.Path"):
        pt.Rules("a.rules")


@given(st.text("ab{}*:,=>|()-. /#\n1", max_size=30))
def test_any_text_gives_a_tree_or_an_error_of_ours(text):
    try:
        result = pt.restore(pt.remap({"a": ONES, "b": {"1": ONES}}, pt.Rules(text)))
    except ValueError as error:
        assert "on line" in str(error)
    else:
        assert isinstance(result, dict)


SLIPS = ["y,", "y;", "y# note", '"y"', "'y'", "`y`", "\u201cy\u201d", "y\u200b", "y z", "y*", "y."]


@pytest.mark.parametrize("name", [*SLIPS, "y:", "y\\", "{p:'q','k'}"])
def test_a_slip_does_not_become_part_of_a_name_in_either_direction(name):
    with pytest.raises(ValueError, match=r"line 1.*the new name would have"):
        pt.Rules(f"w => {name}")
    with pytest.raises(ValueError, match=r"inverse of the rule.*the new name would have"):
        pt.Rules(f"{name} => w").inverse()


@pytest.mark.parametrize("name", [x for x in SLIPS if '"' not in x and "'" not in x])
def test_a_backslash_vouches_for_any_character(name):
    rules = pt.Rules("w => " + "".join(x if x.isalpha() else "\\" + x for x in name))
    assert pt.restore(moved := pt.remap({"w": 1}, rules)) == {name: 1}
    assert pt.restore(pt.remap(moved, pt.Rules(str(rules.inverse())))) == {"w": 1}


@pytest.mark.parametrize("name", ["kernel:0", "onnx::MatMul_1", "~", "h[0]", "gr\u00f6\u00dfe-2"])
def test_the_names_of_other_tools_need_no_backslash(name):
    assert pt.restore(pt.remap({"w": 1}, pt.Rules(f"w => {name}"))) == {name: 1}


def test_a_character_of_the_old_name_may_be_in_the_new_one():
    assert pt.restore({"a, b": 1}, rename=pt.Rules("a, b => b, a")) == {"b, a": 1}


@pytest.mark.parametrize("pattern", ["", " | a b -> b a"])
def test_a_value_that_the_left_list_repeats_is_copied_to_each_partner(pattern):
    old = {f"h.{i}.w": np.full((2, 2), i) for i in range(4)}
    rules = pt.Rules("h.{i:0..2,1..3}.w => h.{i:0..5}.w" + pattern)
    new = pt.restore(pt.remap(old, rules))
    assert [new[f"h.{i}.w"][0, 0] for i in range(len(new))] == [0, 1, 2, 1, 2, 3]
    with pytest.raises(ValueError, match=r"inverse.*must differ"):
        rules.inverse()
