"""A notebook's live tree as a subject, which is looked up again by its expression."""

from __future__ import annotations

import ast
import os

from .._explorer.python_text import access, is_name, literal
from .._explorer.subjects import Subject, open_saved
from .._explorer.weak_leaves import WeakLeaves
from .._explorer.wire import RefusalError, explain
from .._namespace.undo import Namespace
from ..core._arrays.dispatch import tie_key
from ..core._runtime.text import printable
from ..core._tree.branch import BranchSource
from ..storage._store import Store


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
    """A tree in memory.

    Attributes:
        code: The expression for it.
        root: The variable from which `code` looks it up. None if it cannot be looked up again.
    """

    def __init__(self, tree: object, code: str, root: str | None, namespace: Namespace) -> None:
        self.code, self.root, self._namespace = code, root, namespace
        self.title, self.kind = printable(code), printable(type(tree).__name__)
        self.leaves = WeakLeaves(tree)
        self._identity = id(tree)
        if root is not None:
            self.leaves.settle()

    @property
    def variable(self) -> str | None:
        """Its name, if it is a plain variable."""
        return self.root if self.root == self.code else None

    @property
    def tree_code(self) -> str:
        return self.code

    def tree(self) -> object:
        return self.leaves.rebuild() if self.root is None else evaluate(self.code, self._namespace)

    def reload(self) -> LiveSubject:
        if self.root is None:
            return self  # the same arrays, which are measured again
        return LiveSubject(self.tree(), self.code, self.root, self._namespace)

    def was_replaced(self) -> bool:
        """Whether its expression now gives another tree, or one with other leaves."""
        if self.root not in self._namespace:
            return False
        rebound = self.variable is not None and id(self._namespace[self.code]) != self._identity
        return rebound or self.leaves.any_gone()

    def expression(self, index: int) -> str:
        path = self.leaves.paths[index]
        general = f'pt.select({self.code}, "*")[{literal(path)}]'
        if (steps := access(self.leaves.skeleton, path)) is None:
            return general
        if self.root is None:
            return self.code + steps
        try:  # a registered class may give its children keys that Python does not know
            found, (leaf,) = evaluate(self.code + steps, self._namespace), self.leaves.get([index])
        except (RefusalError, LookupError):
            return general
        same = type(found) is type(leaf) or tie_key(found) == tie_key(leaf) is not None
        return self.code + steps if same else general


def open_subject(source: object, name: str | None, namespace: Namespace) -> Subject:
    """The subject for any source. Without a `name`, a live tree's is looked for in `namespace`."""
    if isinstance(source, Store | str | os.PathLike):
        return open_saved(source)
    if name is None:
        # IPython's `_` and `_3` would name it only until they move on.
        names = (key for key, value in list(namespace.items()) if value is source and is_name(key))
        name = next((key for key in names if not key.startswith("_")), None)
    root = root_variable(name) if name else None
    code = name or ("checkpoint" if isinstance(source, BranchSource) else "tree")
    known = root in namespace and (root != code or namespace[code] is source)
    return LiveSubject(source, code, root if known else None, namespace)
