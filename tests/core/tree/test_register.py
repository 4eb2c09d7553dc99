"""Registering nodes, and Partial."""

import functools
import pickle
import subprocess
import sys
from dataclasses import dataclass, field

import jax
import jax.tree_util as jtu
import numpy as np
import pytest

from pytree_nb import core


def new_class(**members):
    return type("Node", (), members)


@pytest.mark.parametrize("cls", [list, dict, type(None), core.Partial])
def test_a_node_cannot_be_registered_again(cls):
    with pytest.raises(ValueError, match=r"Duplicate custom PyTreeDef type registration"):
        core.register_static(cls)


@pytest.mark.parametrize(
    ("register", "error", "words"),
    [
        (lambda: core.register_static(new_class()()), TypeError, "Only a class"),
        (lambda: core.register_pytree_node(new_class(), None, max), TypeError, "pass functions"),
        (lambda: core.register_pytree_node_class(new_class()), AttributeError, "tree_flatten"),
        (lambda: core.register_pytree_with_keys_class(new_class()), AttributeError, "with_keys"),
        (lambda: core.register_dataclass(new_class()), TypeError, "not a dataclass"),
    ],
)
def test_a_bad_registration_says_what_is_wrong(register, error, words):
    with pytest.raises(error, match=words):
        register()


@pytest.mark.parametrize("result", [None, [1, 2], (1, None), ([], None, None)])
def test_a_flatten_function_must_return_children_and_static_data(result):
    cls = new_class()
    core.register_pytree_node(cls, lambda _: result, max)
    with pytest.raises(ValueError, match=r"Node should return a \(children, aux_data\) tuple"):
        core.tree_leaves(cls())


def test_a_keyed_flatten_function_must_give_pairs():
    cls = new_class()
    core.register_pytree_with_keys(cls, lambda _: ([1, 2], None), max)
    with pytest.raises(ValueError, match=r"\(key, child\) pairs"):
        core.tree_leaves(cls())


def test_custom_keys_may_be_any_object():
    cls = new_class()
    core.register_pytree_with_keys(cls, lambda _: ([(["un", "hashable"], 1), (2.5, 2)], 0), max)
    paths = [core.keystr(path) for path, _ in core.tree_leaves_with_path({"a": cls()})]
    assert paths == ["['a']['un', 'hashable']", "['a']2.5"]


def new_dataclass():
    @dataclass
    class Config:
        x: int = 1
        y: int = 2
        mode: str = field(default="a", metadata={"static": True})

    return Config


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_fields": ["y", "x"], "meta_fields": ["mode"]},
        {"data_fields": ["x"], "meta_fields": ["mode", "y"]},
        {"data_fields": ["x"], "meta_fields": ["mode"], "drop_fields": ["y"]},
        {"data_fields": ["x"]},
        {"data_fields": ["x"], "meta_fields": []},
        {"data_fields": ["x", "y", "z"], "meta_fields": ["mode"]},
        pytest.param(
            {"data_fields": ["x", "y"], "meta_fields": ["mode", "y"]}, marks=pytest.mark.recent
        ),
    ],
)
def test_dataclass_options_work_or_fail_as_in_jax(options):
    def outcome(lib):
        try:
            cls = lib.register_dataclass(new_dataclass(), **options)
        except (TypeError, ValueError) as error:
            return type(error)
        tree = cls(5, 6, "b")
        return repr((lib.tree_flatten_with_path(tree), lib.tree_map(str, tree)))

    assert outcome(core) == outcome(jtu)


def test_a_field_that_init_does_not_take_is_never_dropped_in_silence():
    @dataclass
    class Counter:
        start: int
        count: int = field(default=0, init=False)

    with pytest.raises(ValueError, match=r"Unexpected fields: \{'count'\}"):
        core.register_dataclass(Counter)
    core.register_dataclass(Counter, drop_fields=["count"])
    assert core.tree_leaves(Counter(1)) == [1]


def test_a_class_registered_with_us_passes_through_jit_and_grad():
    cls = core.register_dataclass(new_dataclass())
    gradient = jax.jit(jax.grad(lambda c: c.x * c.y))(cls(2.0, 3.0, "b"))
    assert gradient == cls(3.0, 2.0, "b")
    assert jtu.tree_leaves_with_path(gradient)[0][0] == (jtu.GetAttrKey("x"),)


def test_a_class_registered_with_jax_is_a_node_with_our_keys():
    cls = jtu.register_dataclass(new_dataclass())
    assert core.tree_map_with_path(lambda path, _: path, cls(mode="b")) == cls(
        (core.GetAttrKey("x"),), (core.GetAttrKey("y"),), "b"
    )
    assert str(core.tree_structure(cls())) == str(jtu.tree_structure(cls()))


WITHOUT_JAX = """
import sys
import numpy as np
from pytree_nb import core

@core.register_static
class Name(str): ...

tree = {"f": core.Partial(np.add, np.ones(2)), "name": Name("relu")}
assert core.ravel_pytree(tree)[0].tolist() == [1, 1]
assert core.scan(np.add, np.ones(2)).tolist() == [1, 2]
assert not {"jax", "torch"} & set(sys.modules)

import jax
core.tree_leaves(0)
print(jax.tree.leaves(tree))
"""


@pytest.mark.slow
def test_jax_is_not_needed_and_learns_of_our_classes_when_it_comes_later():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_JAX], text=True)
    assert printed == "[array([1., 1.])]\n"


def collect(*args, **kwargs):
    return args, kwargs


def test_partial_is_a_node_over_its_arguments_as_in_jax():
    ours, theirs = (lib.Partial(collect, 1, [2], z=3, func_name=4) for lib in (core, jtu))
    assert repr(core.tree_flatten_with_path(ours)) == repr(jtu.tree_flatten_with_path(theirs))
    assert core.tree_map(str, ours)(5) == jtu.tree_map(str, theirs)(5)
    assert pickle.loads(pickle.dumps(ours))(5) == ours(5)


@pytest.mark.parametrize("wrap", [functools.partial, core.Partial])
def test_partial_does_not_merge_with_a_partial_that_it_wraps(wrap):
    inner = wrap(collect, 1, a=2)
    outer = core.Partial(inner, 3, b=4)
    assert core.tree_leaves(outer) == [3, 4]
    assert (outer.func, hash(outer.func)) == (inner, hash(inner))
    assert core.tree_map(str, outer)(5) == ((1, "3", 5), {"a": 2, "b": "4"})
    assert core.tree_structure(outer) == core.tree_structure(core.Partial(inner, 0, b=0))


def test_partial_is_an_argument_that_jit_takes():
    add = core.Partial(jax.numpy.add, np.float32(2))
    assert jax.jit(lambda f, x: f(x))(add, 3.0) == 5
