"""A notebook's live tree as a subject, which is looked up again by its expression."""

from __future__ import annotations

import ast
import copy
import functools
import itertools
import weakref
from contextlib import suppress

from .._explorer.python_text import access, is_name, literal
from .._explorer.subjects import Subject, open_saved
from .._explorer.weak_leaves import WeakLeaves
from .._explorer.wire import RefusalError, explain
from .._namespace.variables import Namespace, provide_library
from .._training.capture import required_grads
from ..core._arrays.dispatch import tie_key
from ..core._runtime.text import printable
from ..core._tree.branch import BranchSource
from ..core._url_secrets import redacted
from ..storage._source.source import resolve
from .secret_urls import location_code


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


def evaluate(code: str, namespace: Namespace) -> object:
    try:
        return eval(code, {}, namespace)
    except Exception as error:
        raise RefusalError(f"Cannot read {code} any more. {explain(error)}") from None


class LiveSubject:
    """A tree in memory, which an expression looks up.

    Attributes:
        code: The expression.
        root: The variable from which it starts.
        notice: Why it cannot be read now, if so.
    """

    def __init__(self, leaves: WeakLeaves, code: str, namespace: Namespace) -> None:
        self.leaves, self.code, self._namespace = leaves, code, namespace
        self.root = root_variable(code)
        self.title, self.kind = printable(code), leaves.kind
        self.notice: str | None = None

    @property
    def variable(self) -> str | None:
        """Its name, if it is a plain variable."""
        return self.root if self.root == self.code else None

    def tree_code(self, library: str) -> str:
        return self.code

    def tree(self) -> object:
        return evaluate(self.code, self._namespace)

    def _read(self) -> WeakLeaves:
        leaves = WeakLeaves(self.tree())
        leaves.release_shared()
        return leaves

    def reload(self) -> LiveSubject:
        """The subject as it is now: this one, if it has the same leaves or cannot be read.

        The values of those leaves may have changed all the same.
        """
        try:
            leaves = self._read()
        except Exception as error:
            why = explain(error)
            if self.root is not None and self.root not in self._namespace:
                why = f"{self.root} is no longer defined."
            self.notice = f"{why} The figures of {self.title} are from before that."
            return self
        self.notice = None
        if leaves.same_as(self.leaves):
            return self
        fresh = copy.copy(self)
        fresh.leaves = leaves
        fresh.kind = self.kind if self.root is None else leaves.kind
        return fresh

    def expression(self, index: int, library: str) -> str:
        path = self.leaves.paths[index]
        general = f'{library}.select({self.code}, "*")[{literal(path)}]'
        if (steps := access(self.leaves.skeleton, path)) is None:
            return general
        try:  # a registered class may give its children keys that Python does not know
            found, (leaf,) = evaluate(self.code + steps, self._namespace), self.leaves.get([index])
        except (RefusalError, LookupError):
            return general
        key = tie_key(leaf)
        same = type(found) is type(leaf) or (key is not None and tie_key(found) == key)
        return self.code + steps if same else general


class PassedSubject(LiveSubject):
    """A tree that no expression looks up: the arrays and objects that it had when it was passed.

    For the Python that the page shows, a function that gives it is put among the variables.
    """

    def __init__(self, tree: object, name: str | None, namespace: Namespace) -> None:
        leaves = WeakLeaves(tree)
        names = (f"_browsed_{n}" for n in itertools.count(1))
        handle = next(x for x in names if x not in namespace)
        super().__init__(leaves, f"{handle}()", namespace)
        self._give = give = _TreeGetter(leaves, tree if isinstance(tree, BranchSource) else None)
        self.title = printable(
            redacted(name or "") or ("tree" if give.opened is None else "checkpoint")
        )
        if give.opened is None:
            self.kind += ", as it was passed"
        namespace[handle] = functools.partial(_while_open, weakref.ref(give))

    def tree(self) -> object:
        return self._give()

    def _read(self) -> WeakLeaves:
        tree = self.tree()  # this fails if a leaf is gone
        if not self.leaves.has_objects and not self.leaves.has_lost_values():
            return self.leaves
        leaves = WeakLeaves(tree)
        leaves.release_all()  # the first reading still holds whatever has no other owner
        return leaves


class _TreeGetter:
    def __init__(self, leaves: WeakLeaves, opened: BranchSource | None) -> None:
        self._leaves, self.opened = leaves, opened

    def __call__(self) -> object:
        return self._leaves.rebuild() if self.opened is None else self.opened


def _while_open(handle: weakref.ref[_TreeGetter]) -> object:
    """The tree of a `PassedSubject`. The reference is weak, to let the browser free it."""
    if (give := handle()) is None:
        raise LookupError("The browser that held this tree has been closed, or shows another.")
    return give()


def open_subject(named: object, name: str | None, namespace: Namespace) -> Subject:
    """The subject for any source. Without a `name`, a live tree's is looked for in `namespace`."""
    if (resolved := resolve(named)).is_saved:
        return open_saved(resolved, functools.partial(location_code, namespace))
    source = resolved.single_tree
    if resolved.rename:
        return PassedSubject(source, name and f"{name}, renamed", namespace)
    if name is None:
        # IPython's `_` and `_3` would name it only until they move on.
        names = (key for key, value in list(namespace.items()) if value is source and is_name(key))
        name = next((key for key in names if not key.startswith("_")), None)
    if name is not None and root_variable(name) in namespace and redacted(name) == name:
        with suppress(RefusalError):  # the name may be that of a function's own variable
            leaves = WeakLeaves(found := evaluate(name, namespace))
            if found is source or leaves.same_as(WeakLeaves(source)):
                leaves.release_shared()
                return LiveSubject(leaves, name, namespace)
    return PassedSubject(source, name, namespace)


def open_gradients(model: object, name: str | None, namespace: Namespace) -> Subject:
    """A model's gradients. If an expression looks the model up, they follow each backward pass."""
    found = required_grads(model, name or "The model")
    if not isinstance(own := open_subject(model, name, namespace), PassedSubject):
        return LiveSubject(
            WeakLeaves(found), f"{provide_library(namespace)}.grads({own.code})", namespace
        )
    return PassedSubject(found, f"gradients of {own.title}", namespace)
