"""The body of a `%%pytree map` cell, as a function."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Callable

from .mistake import Mistake

FILENAME = "<%%pytree map>"
_NAMES = ("x", "y", "z")


def compile_body(
    body: str, trees: int, namespace: dict[str, object]
) -> tuple[Callable[..., object], bool]:
    """The function for `pt.map`, and whether it takes a path.

    It may write to its arrays, so map it with `copy`. A body that never names `path` gets none,
    so that tied leaves stay tied.
    """
    if trees > len(_NAMES):
        raise Mistake("A cell maps over at most three trees, as x, y and z.")
    try:
        # The blank line makes line numbers those of the cell.
        statements = ast.parse("\n" + textwrap.dedent(body), FILENAME).body
        if not statements:
            raise Mistake("The cell is empty. Write an expression over x and path below its line.")
        if any(map(_yields, statements)):
            raise Mistake("A cell cannot yield. End it with the new value, or assign that to x.")
        _return_last(statements)
        nodes = [node for statement in statements for node in ast.walk(statement)]
        with_path = any(isinstance(node, ast.Name) and node.id == "path" for node in nodes)
        names = ("path", *_NAMES[:trees]) if with_path else _NAMES[:trees]
        module = ast.parse(f"def cell({', '.join(names)}): return x")
        definition = next(node for node in module.body if isinstance(node, ast.FunctionDef))
        definition.body[:0] = statements
        made: dict[str, Callable[..., object]] = {}
        exec(compile(ast.fix_missing_locations(module), FILENAME, "exec"), namespace, made)
    except SyntaxError as error:
        raise Mistake(f"SyntaxError on line {error.lineno} of the cell: {error.msg}") from None
    cell = made["cell"]

    def function(*values: object) -> object:
        if (result := cell(*values)) is None:
            raise Mistake("The cell gave None. End it with the new value, or assign that to x.")
        return result

    return function, with_path


def _yields(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return False
    return isinstance(node, ast.Yield | ast.YieldFrom) or any(
        map(_yields, ast.iter_child_nodes(node))
    )


def _return_last(statements: list[ast.stmt]) -> None:
    """Make a closing expression the result, in each arm of a closing `if` too."""
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        _return_last(last.body)
        _return_last(last.orelse)
    elif isinstance(last, ast.Expr):
        statements[-1] = ast.copy_location(ast.Return(last.value), last)
