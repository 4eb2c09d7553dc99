"""What each node of a PyTorch pickle becomes in the tree."""

from __future__ import annotations

import argparse
import enum
import functools
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ....core._json.encode import require_short_paths
from ....core._state.flat import Flat
from ....core._tree.branch import Branch, NestingError, expand
from ....core._tree.class_names import find_class
from ....core._tree.stand_ins import Unresolved, left_out
from ..._errors import Refusal
from .torch_pickle import DICT, Budget, Global, Instance, Persistent, fields_of, pairs_of
from .torch_stand_ins import any_object, hashable, omegaconf, whole_module
from .torch_tensors import TorchTensors, View, is_count, storage_of, view_of
from .torch_values import (
    CALLS,
    CONSTANTS,
    LAYOUT,
    allowed_globals,
    allowed_object,
    plain_value,
    special_tensor,
    tensor_subclass,
)
from .torch_walk import Mode, Recipe, RecipeMismatch, TreeBuilder, ready, too_deep

_MAPPINGS: dict[str, Callable[..., Any]] = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": defaultdict,
}
_SETS = {"builtins.set": set, "builtins.frozenset": frozenset}
_NAMESPACES = {"argparse.Namespace": argparse.Namespace, "types.SimpleNamespace": SimpleNamespace}
_SEARCH_COST = 50  # one search for a class takes as long as building this many values
_TORCH_HOMES = ("torch", "torch.cuda", "torch.sparse", "torch.nn.parameter")
_RESERVED = frozenset(dir(OrderedDict))
_CLASS_AS_TEXT = re.compile(r"\('module', <class '([\w.]+)\.(\w+)'>")


def tree_of(graph: object, tensors: TorchTensors, budget: Budget) -> object:
    book = _RecipeBook(tensors, budget)
    tree = TreeBuilder(book.recipes, budget).tree(graph)
    root = checked_root(tree)
    if not book.called:
        return tree
    flat = Flat(root)  # tensors that the user's classes expose can become lazy again
    return flat.rebuild(map(tensors.lazy_again, flat.leaves))


def checked_root(tree: object) -> object:
    """The tree opened into Branches, once its depth and its paths are within the limits."""
    try:
        if type(root := expand(tree)) is Branch:
            require_short_paths(root)
    except NestingError:
        raise too_deep() from None
    except ValueError as error:
        raise Refusal(f"is not read, since {error}.") from None
    return root


class _RecipeBook:
    """The recipes for one file.

    Attributes:
        called: Whether anything that the user allowed was called.
    """

    def __init__(self, tensors: TorchTensors, budget: Budget) -> None:
        self._tensors, self._budget = tensors, budget
        self._allowed = allowed_globals()
        self._classes: dict[Global, type | None] = {}
        self.called = False

    def recipes(self, node: Any, mode: Mode) -> Iterator[Recipe]:
        if type(node) in (list, tuple):
            yield Recipe(node, type(node), mode)
        elif view := node if type(node) is View else view_of(node, self._budget):
            yield ready(self._tensors.real(view) if mode is Mode.REAL else self._tensors.lazy(view))
        elif type(node) is Global:
            yield ready(self._named(node, mode))
        elif type(node) is Persistent:
            yield ready(self._persistent(node, mode))
        else:
            node.callee = _module_class(node.callee) or node.callee
            yield from self._instance_recipes(node, mode)

    def _instance_recipes(self, node: Instance, mode: Mode) -> Iterator[Recipe]:
        name, budget = node.name, self._budget
        budget.spend(len(node.args) // 8)
        if recipe := self._container(node, mode) or omegaconf(node, mode, budget):
            yield recipe
        unsaveable = name == LAYOUT and mode is Mode.INSIDE
        if name in CALLS and not (node.items or node.pairs or node.keywords or unsaveable):
            unread = Mode.LAZY if mode is Mode.REAL else mode
            finish = functools.partial(plain_value, name)
            yield Recipe([*node.args, node.state], finish, unread, needs_real=True)
        yield from special_tensor(node, mode, self._tensors)
        yield from tensor_subclass(node, self._allowed, budget)
        if name in self._allowed:
            self.called = True
            yield allowed_object(node, self._allowed[name])
        if len(node.args) == 1 and not node.new and (cls := self._enum(node.callee)):
            yield Recipe(node.args, lambda xs: _member(cls, xs[0]), Mode.INSIDE, needs_real=True)
        yield whole_module(node, budget) or any_object(node, budget, self._loaded)

    def _container(self, node: Instance, mode: Mode) -> Recipe | None:
        name, args = node.name, node.args
        if name in _MAPPINGS and not node.items:
            return self._mapping(node, mode)
        if node.pairs:
            return None
        if name in _NAMESPACES and not args and not node.items:
            if (fields := fields_of(node.state, self._budget)) is None:
                return None
            empty, count = _NAMESPACES[name](), len(fields)
            parts = [*fields.values(), *fields]  # so that long names count against the limits
            return Recipe(parts, lambda xs: _filled(empty, fields, xs[:count]), mode)
        if node.state is not None or (args and type(args[0]) not in (list, tuple)):
            return None
        given, added = args[0] if args else (), node.items or ()
        if name in _SETS and len(args) <= 1:
            members = [*given, *added]
            return Recipe(members, lambda xs: _SETS[name](hashable(xs)), mode, len(members))
        if name == "collections.deque" and len(args) <= 2:
            limit = args[1] if len(args) == 2 else None
            if limit is None or (is_count(limit) and len(given) + len(added) <= limit):
                return Recipe([*given, *added], lambda xs: deque(xs, limit), mode)
        return None

    def _mapping(self, node: Instance, mode: Mode) -> Recipe | None:
        cls, factory = _MAPPINGS[node.name], list[object]()
        held: object = node
        if cls is defaultdict and len(node.args) <= 1:
            held, factory = Instance(DICT, pairs=node.pairs), list(node.args)
        elif cls is Counter and not node.pairs:
            held = node.args[0] if len(node.args) == 1 else None if node.args else Instance(DICT)
        pairs, own = pairs_of(held, self._budget), fields_of(node.state, self._budget)
        if pairs is None or own is None or (own and (cls is not OrderedDict or _RESERVED & {*own})):
            return None
        count = len(pairs) // 2

        def finish(parts: list[Any]) -> object:
            if factory and parts[0] is not None and not callable(parts[0]):
                raise RecipeMismatch
            made = cls(*parts[: len(factory)])
            keys = hashable(parts[len(parts) - 2 * count : len(parts) - count])
            for key, value in zip(keys, parts[len(parts) - count :], strict=True):
                made[key] = value
            return _filled(made, own, parts[: len(own)]) if own else made

        parts = [*factory, *own.values(), *pairs[::2], *pairs[1::2]]
        return Recipe(parts, finish, mode, len(parts) - count)

    def _loaded(self, name: Global) -> type | None:
        """The class of that name if it is loaded. None of its code is run."""
        if name not in self._classes:
            self._budget.spend(_SEARCH_COST)
            self._classes[name] = find_class(name.id)
        return self._classes[name]

    def _enum(self, name: object) -> type | None:
        cls = self._loaded(name) if type(name) is Global else None
        return cls if cls is not None and issubclass(cls, enum.Enum) else None

    def _named(self, name: Global, mode: Mode) -> object:
        torch = sys.modules["torch"]
        home = sys.modules.get(name.module) if name.module in _TORCH_HOMES else None
        own = vars(home).get(name.name) if home else None
        if name.dotted in CONSTANTS:
            return CONSTANTS[name.dotted]
        classes = torch.Tensor, torch.Size, torch.device, torch.nn.Parameter
        if type(own) in (torch.dtype, type(torch.FloatTensor)) or any(own is x for x in classes):
            return own
        if type(own) is torch.qscheme and mode is not Mode.INSIDE:
            return own
        if name.dotted in self._allowed:
            return self._allowed[name.dotted]
        owner, _, member = name.name.rpartition(".")
        cls = self._enum(Global(name.module, owner)) if owner else None
        if cls is not None and member in vars(cls)["_member_map_"]:
            return vars(cls)["_member_map_"][member]
        return Unresolved({"type": "function", "name": name.id})

    def _persistent(self, node: Persistent, mode: Mode) -> object:
        if (name := _module_class(node)) is not None:
            return self._named(name, mode)
        if (storage := storage_of(node)) is None:
            return left_out("builtins:object", "outside the pickle")
        if mode is not Mode.INSIDE:
            return self._tensors.real_storage(storage)
        return self._tensors.lazy(View(storage, storage.dtype, 0, (storage.count,), (1,)))


def _module_class(node: object) -> Global | None:
    """The class in a reference to a module's source, which the older format writes on first use."""
    found: Any = node.id if type(node) is Persistent else None
    if type(found) is str and (parts := _CLASS_AS_TEXT.match(found[:1000])):
        return Global(parts[1], parts[2])
    is_module = type(found) is tuple and len(found) > 1 and found[0] == "module"
    return found[1] if is_module and type(found[1]) is Global else None


def _filled(made: object, names: dict[str, object], values: list[object]) -> object:
    vars(made).update(zip(names, values, strict=True))
    return made


def _member(cls: type, value: object) -> object:
    try:
        return vars(cls)["_value2member_map_"][value]
    except (KeyError, TypeError):
        raise RecipeMismatch from None
