"""Noticing that `map` was given a function's body, such as `x*2`, in place of a function."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Mapping, Sequence

from ..core._runtime.text import shorten

_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Compare)
_OPERATORS = frozenset(("+", "-", "*", "/", "//", "**", "%", "@", "<", ">", "<=", ">=", "==", "!="))


def missing_lambda(
    words: Sequence[str], options: Sequence[str], variables: Mapping[str, object]
) -> str:
    """What is wrong with the words of `map`, if the first is a body. Nothing is evaluated."""
    count = 1
    while count + 2 < len(words) and words[count] in _OPERATORS:  # as in x * 2
        count += 2
    body, sources = " ".join(words[:count]), words[count:]
    try:
        expression = ast.parse(body, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        if not sources or "lambda" in body:
            return ""
        return f"{shorten(body, 80)} is not Python. Write the function as in (lambda x: x * 2)."
    if not sources or not (parameters := _parameters(expression, variables)):
        return ""
    start = f"map takes a function, and {body} is only its body. Put lambda before it"
    if len(parameters) != len(sources) or "--with-path" in options:
        return f"{start}, with a name for each tree, as in (lambda x, y: x - y)."
    inner = ast.get_source_segment(body, expression)
    line = " ".join([f"(lambda {', '.join(parameters)}: {inner})", *sources, *options])
    return f"{start}: %pytree map {line}"


def _parameters(expression: ast.expr, variables: Mapping[str, object]) -> list[str]:
    """The names that seem to stand for an array."""
    if isinstance(expression, ast.Name | ast.Lambda):
        return []
    nodes = list(ast.walk(expression))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    free = sorted({name.id for name in names} - bound - set(vars(builtins)))
    unknown = [name for name in free if name not in variables]
    if not isinstance(expression, _ARITHMETIC):
        return [name for name in unknown if len(name) == 1]
    # Most notebooks have a variable x. Arithmetic on it gives no function, unless it is one.
    usual = [x for x in free if x in ("x", "y", "z") and not callable(variables.get(x))]
    return sorted({*usual, *(name for name in unknown if len(name) == 1)}) or unknown
