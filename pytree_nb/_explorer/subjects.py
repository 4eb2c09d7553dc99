"""What is being browsed: a live tree, a checkpoint or a step, and the Python that names it."""

from __future__ import annotations

import ast
import os
from typing import Any

from .._namespace.undo import Namespace
from ..core._arrays.dispatch import tie_key
from ..core._runtime.text import printable
from ..core._tree.branch import Opened
from ..storage._resolve import as_tree, is_store, is_url, split_ref
from ..storage._restore.restore import loaded
from ..storage._store import Store
from .weak_leaves import WeakLeaves, is_name, literal
from .wire import RefusalError, explain


def root_variable(code: str) -> str | None:
    """The variable that `code` starts from, if it only looks things up, as `state.mu[0]` does."""
    try:
        node = ast.parse(code, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node)):
        return None
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def evaluate(code: str, namespace: Namespace) -> Any:
    try:
        return eval(code, {}, namespace)
    except Exception as error:
        raise RefusalError(f"Cannot read {code} any more. {explain(error)}") from None


class LiveSubject:
    """A tree in memory.

    Attributes:
        code: The expression for it.
        root: The variable from which `code` looks it up. None if it cannot be looked up again.
    """

    store = step = location = None
    is_remote = False

    def __init__(self, tree: Any, code: str, root: str | None, namespace: Namespace) -> None:
        self.code, self.root, self._namespace = code, root, namespace
        self.title, self.kind = printable(code), printable(type(tree).__name__)
        self.leaves = WeakLeaves(tree)
        self._identity = id(tree)
        if root is not None:
            self.leaves.settle()

    @property
    def variable(self) -> str | None:
        return self.root if self.root == self.code else None

    def tree(self) -> Any:
        return self.leaves.rebuild() if self.root is None else evaluate(self.code, self._namespace)

    def in_memory(self) -> Any:
        return self.tree()

    @property
    def tree_code(self) -> str:
        return self.code

    def reload(self) -> LiveSubject:
        if self.root is None:
            return self  # the same arrays, which are measured again
        return LiveSubject(self.tree(), self.code, self.root, self._namespace)

    def was_replaced(self) -> bool:
        if self.root not in self._namespace:
            return False
        rebound = self.variable is not None and id(self._namespace[self.code]) != self._identity
        return rebound or self.leaves.any_gone()

    def expression(self, index: int) -> str:
        path = self.leaves.paths[index]
        general = f'pt.select({self.code}, "*")[{literal(path)}]'
        if (access := self.leaves.access(path)) is None:
            return general
        if self.root is None:
            return self.code + access
        try:  # a registered class may give its children keys that Python does not know
            found, (leaf,) = evaluate(self.code + access, self._namespace), self.leaves.get([index])
        except (RefusalError, LookupError):
            return general
        same = type(found) is type(leaf) or tie_key(found) == tie_key(leaf) is not None
        return self.code + access if same else general


class SavedSubject:
    """A checkpoint, or a step of a store. Its place is absolute, so `%cd` does it no harm."""

    root = variable = None

    def __init__(self, typed: str, place: str, store: Store | None, ref: Any = None) -> None:
        self._typed, self.place, self.store, self._ref = typed, place, store, ref
        self.step: int | None = None
        if store is not None:
            self.step = store.resolve("latest" if ref is None else ref)
            self._opened = store._checkpoint(self.step)
        else:
            self._opened = as_tree(place)
        self.leaves = WeakLeaves(self._opened)
        self.title, self.is_remote = printable(self.location), is_url(place)
        self.kind = str(self._opened.format) + " store" * (store is not None)

    @property
    def location(self) -> str:
        here = absolute(self._typed) == self.place
        return (self._typed if here else self.place) + (
            "" if self.step is None else f"@{self.step}"
        )

    @property
    def code(self) -> str:
        return literal(self.location)

    @property
    def tree_code(self) -> str:
        return f"pt.open({self.code})"

    def tree(self) -> Any:
        return self._opened

    def in_memory(self) -> Any:
        return loaded(self._opened)

    def opened(self, text: str) -> Any:
        """What `text` names. Our own store opens its steps, since it may hold credentials."""
        path, _, ref = text.rpartition("@")
        ours = self.store is not None and path and absolute(path) == self.place
        return self.store.open(ref) if self.store and ours else text

    def at(self, ref: Any) -> SavedSubject:
        return SavedSubject(self._typed, self.place, self.store, ref)

    def reload(self) -> SavedSubject:
        kept = self.store is None or self._ref is None or self.step in self.store.steps()
        return self.at(self._ref if kept else None)

    def was_replaced(self) -> bool:
        return False

    def expression(self, index: int) -> str:
        return f"{self.tree_code}[{literal(self.leaves.paths[index])}]"


Subject = LiveSubject | SavedSubject


def absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def open_source(source: Any, name: str | None, namespace: Namespace) -> Subject:
    if isinstance(source, Store):
        place = source.directory
        return SavedSubject(place.removeprefix(os.path.join(os.getcwd(), "")), place, source)
    if isinstance(source, str | os.PathLike):
        typed, ref = split_ref(os.fspath(source))
        place = absolute(typed)
        return SavedSubject(typed, place, Store(place) if is_store(place) else None, ref)
    if name is None:
        # IPython's `_` and `_3` would name it only until they move on.
        names = (key for key, value in list(namespace.items()) if value is source and is_name(key))
        name = next((key for key in names if not key.startswith("_")), None)
    root = root_variable(name) if name else None
    code = name or ("checkpoint" if isinstance(source, Opened) else "tree")
    known = root in namespace and (root != code or namespace[code] is source)
    return LiveSubject(source, code, root if known else None, namespace)
