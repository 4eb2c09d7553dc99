"""The tree functions, judged by jax.tree_util."""

import copy
import gc
import inspect
import operator
import pickle
import weakref
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.tree_util as jtu
import numpy as np
import optax
import pytest
from flax import core as flax_core
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import assume, given, settings
from jax._src import tree_util as jax_private
from node_corpus import LEAF_TESTS, SMALL_TREES, TREES, Bag, Point, SubBag, near_pairs

from pytree_nb import core

SHARED = [name for name in core.__all__ if inspect.isfunction(getattr(jtu, name, None))]


def same(ours, theirs):
    """The repr shows classes and the order of keys, which == overlooks."""
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("name", SHARED)
def test_functions_take_the_parameters_that_jax_takes(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default is p.empty) for p in found]

    assert parameters(core) == parameters(jtu)


def test_only_the_registry_object_of_jax_is_left_out():
    public = {name for name in dir(jtu) if not name.startswith("_")}
    assert public - set(core.__all__) == {"default_registry"}


@settings(max_examples=150)
@given(TREES, LEAF_TESTS)
def test_flatten_map_and_paths_agree_with_jax(tree, is_leaf):
    for results in zip(*(_observed(lib, tree, is_leaf) for lib in (core, jtu)), strict=True):
        same(*results)


def _observed(lib, tree, is_leaf):
    leaves, treedef = lib.tree_flatten(tree, is_leaf)
    yield leaves, treedef, treedef.num_leaves, treedef.num_nodes, treedef.node_data()
    yield lib.tree_leaves(tree, is_leaf), lib.tree_structure(tree, is_leaf)
    yield lib.tree_unflatten(treedef, iter(range(len(leaves))))
    yield lib.treedef_children(treedef), lib.treedef_is_leaf(treedef)
    yield [child.num_leaves for child in treedef.children()]
    yield lib.tree_map(lambda *xs: xs, tree, tree, is_leaf=is_leaf)
    yield lib.tree_map(repr, tree, is_leaf=is_leaf)
    yield lib.tree_flatten_with_path(tree, is_leaf)
    yield lib.tree_map_with_path(lambda p, *xs: (lib.keystr(p), xs), tree, tree, is_leaf=is_leaf)
    paths = [path for path, _ in lib.tree_leaves_with_path(tree, is_leaf)]
    yield [lib.keystr(path, simple=True, separator="/") for path in paths]
    yield lib.tree_leaves_with_path(tree, lambda path, _: len(path) == 2, is_leaf_takes_path=True)
    yield lib.tree_reduce(lambda *xs: xs, tree, None, is_leaf)
    yield lib.tree_reduce_associative(lambda *xs: xs, tree, identity=0, is_leaf=is_leaf)
    yield lib.tree_all(tree, is_leaf=is_leaf)
    # JAX would also ask is_leaf about a list of its own making.
    yield lib.all_leaves([tree, 1], is_leaf and (lambda x: x is tree and is_leaf(x)))
    yield lib.is_tree_node(type(tree))
    if lib.is_tree_node(type(tree)):
        children, aux = lib.flatten_one_level(tree)
        yield list(children), aux


def test_the_trees_of_flax_optax_and_equinox_open_as_in_jax():
    params = flax_core.freeze({"dense": {"kernel": np.ones(2), "bias": np.ones(1)}})
    trees = [
        TrainState.create(apply_fn=max, params=params, tx=optax.adamw(0.1)),
        jax.eval_shape(lambda: nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))),
        eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 2, 1, key=jax.random.key(0)),
    ]
    same(core.tree_flatten_with_path(trees), jtu.tree_flatten_with_path(trees))
    assert jtu.tree_flatten(core.tree_map(max, *[jtu.tree_map(id, trees)] * 2)) == (
        [id(leaf) for leaf in jtu.tree_leaves(trees)],
        jtu.tree_structure(trees),
    )


@given(TREES, LEAF_TESTS)
def test_is_leaf_is_asked_about_the_same_subtrees_as_by_jax(tree, is_leaf):
    def asked(lib):
        seen = []
        lib.tree_flatten(tree, lambda x: seen.append(x) or bool(is_leaf and is_leaf(x)))
        return seen

    same(asked(core), asked(jtu))


@given(SMALL_TREES, SMALL_TREES)
def test_treedef_algebra_agrees_with_jax(a, b):
    def observed(lib):
        outer, inner = lib.tree_structure(a), lib.tree_structure(b)
        both, joined = outer.compose(inner), lib.treedef_tuple(iter([outer, inner]))
        tree = both.unflatten(range(both.num_leaves))
        yield both, both.num_leaves, joined, joined.num_leaves, joined.num_nodes
        yield both == lib.tree_structure(tree), outer.flatten_up_to(tree)
        yield lib.tree_broadcast(a, tree)
        if outer.num_leaves:
            yield lib.tree_transpose(outer, inner, tree), lib.tree_transpose(outer, None, tree)

    same(list(observed(core)), list(observed(jtu)))


@given(TREES)
def test_walk_agrees_with_jax(tree):
    def walked(lib, f_leaf):
        leaves, treedef = lib.tree_flatten(tree)
        return treedef.walk(lambda children, aux: [children, aux], f_leaf, leaves)

    same(walked(core, str), walked(jtu, str))
    same(walked(core, None), walked(jtu, lambda x: x))


@given(near_pairs())
def test_treedefs_are_equal_when_jaxs_are_and_then_hash_alike(pair):
    a, b = map(core.tree_structure, pair)
    equal = jtu.tree_structure(pair[0]) == jtu.tree_structure(pair[1])
    assert (a == b, a != b, len({a, b})) == (equal, not equal, 1 if equal else 2)


@given(TREES)
def test_a_treedef_survives_pickle_copy_json_and_a_trip_through_jax(tree):
    leaves, treedef = core.tree_flatten(tree)
    for back in (
        pickle.loads(pickle.dumps(treedef)),
        copy.deepcopy(treedef),
        core.PyTreeDef.from_json(treedef.to_json()),
        core.treedef_tuple([jtu.tree_structure(tree)]).children()[0],
    ):
        assert back == treedef
        assert hash(back) == hash(treedef)
        same(back.unflatten(leaves), jtu.tree_map(lambda x: x, tree))


def _headline(error):
    """The kind and the path. JAX calls every field of a namedtuple by the first one's name."""
    return str(error).replace(".y", ".x").splitlines()[:2]


def _outcome(call):
    try:
        return call()
    except ValueError as error:
        return _headline(error)


@settings(max_examples=150)
@given(near_pairs())
def test_mismatches_have_jaxs_headlines_and_paths(pair):
    def headlines(lib):
        return [_headline(make("axes")) for make in lib.prefix_errors(*pair)]

    try:
        expected = headlines(jax_private)
    except AttributeError:  # JAX fails to word its message where a key has no `.key`
        assume(False)
    assert headlines(core) == expected
    same(*(_outcome(lambda m=m: m.tree_map(lambda *xs: xs, *pair)) for m in (core, jtu)))


@given(near_pairs(), LEAF_TESTS)
def test_a_tree_is_a_prefix_exactly_when_jax_takes_it_as_one(pair, is_leaf):
    prefix, full = pair
    treedef = core.tree_structure(prefix, is_leaf)
    try:
        expected = jtu.tree_structure(prefix, is_leaf).flatten_up_to(full)
    except ValueError:
        assert core.prefix_errors(prefix, full, is_leaf)
        with pytest.raises(ValueError, match="at key path"):
            treedef.flatten_up_to(full)
    else:
        assert core.prefix_errors(prefix, full, is_leaf) == []
        same(treedef.flatten_up_to(full), expected)


@pytest.mark.parametrize(
    "leaf",
    [SubBag([1]), deque([1]), SimpleNamespace(a=1), {1}, type("MyDict", (dict,), {})(a=1), b"ab"],
)
def test_unregistered_containers_and_subclasses_are_leaves(leaf):
    assert core.tree_leaves([leaf])[0] is leaf


def test_dicts_come_back_sorted_and_ordered_dicts_do_not():
    tree = [{"b": 1, "a": 2}, OrderedDict(b=1, a=2), defaultdict(list, b=1, a=2)]
    plain, ordered, default = core.tree_map(abs, tree)
    assert [list(plain), list(ordered), list(default)] == [["a", "b"], ["b", "a"], ["a", "b"]]
    assert default.default_factory is list


def test_keys_that_are_merely_equal_keep_their_own_types():
    trees = core.tree_map(abs, [{1: 0}, {True: 0}, {1.0: 0}])
    assert [type(*tree) for tree in trees] == [int, bool, float]


def test_a_treedef_does_not_change_with_the_tree_or_with_what_it_hands_out():
    tree = {"a": [1], "b": 2}
    treedef = core.tree_structure(tree)
    tree["a"].append(3)
    treedef.node_data()[1].append("c")
    leaves = [4, 5]
    assert core.tree_structure([0, 0]).unflatten(leaves) is not leaves
    assert treedef.unflatten(leaves) == {"a": [4], "b": 5}


def test_a_treedef_keeps_no_leaf_alive():
    leaf = np.ones(3)
    watch = weakref.ref(leaf)
    gc.disable()
    try:
        treedefs = core.tree_structure({"a": leaf}), core.tree_flatten_with_path([leaf])[1]
        del leaf
        assert watch() is None
    finally:
        gc.enable()
    assert [treedef.num_leaves for treedef in treedefs] == [1, 1]


def test_a_treedef_may_be_static_data():
    def holding(inner):
        return core.tree_structure(Bag([1], core.tree_structure(inner)))

    assert len({holding([0]), holding([1]), holding((0,))}) == 2
    assert str(holding([0])) == "PyTreeDef(CustomNode(Bag[PyTreeDef([*])], [*]))"


def test_one_level_with_keys_names_each_field_of_a_namedtuple():
    pairs, aux = core.flatten_one_level_with_keys(Point(1, 2))
    assert (pairs, aux) == ([(core.GetAttrKey("x"), 1), (core.GetAttrKey("y"), 2)], Point)


def test_keys_are_values_that_patterns_match():
    keys = [core.SequenceKey(0), core.DictKey(0), core.FlattenedIndexKey(0), core.GetAttrKey("a")]
    assert len({*keys, *pickle.loads(pickle.dumps(keys))}) == 4
    match keys:
        case [core.SequenceKey(i), core.DictKey(j), core.FlattenedIndexKey(k), core.GetAttrKey(n)]:
            found = i, j, k, n
    assert found == (0, 0, 0, "a")


def test_keystr_takes_jaxs_keys_too():
    ((path, _),) = jtu.tree_leaves_with_path({"a": [Point(1, None)]})
    assert core.keystr(path, simple=True, separator="/") == "a/0/x"


def test_reducing_no_leaves_needs_a_start():
    assert core.tree_reduce(operator.add, [1, (2, 3)]) == 6
    for reduce in (core.tree_reduce, core.tree_reduce_associative):
        with pytest.raises(TypeError):
            reduce(operator.add, [None])


def test_an_outer_tree_without_leaves_can_be_transposed():
    inner = core.tree_structure({"a": 0, "b": 0})
    assert core.tree_transpose(core.tree_structure([]), inner, []) == {"a": [], "b": []}
