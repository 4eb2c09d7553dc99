"""What a misspelt variable, attribute or key in an expression may have meant."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping

from ..core._runtime.text import did_you_mean
from ..core._state.flat import Flat
from ..core._state.selector import Selector


def public(names: Iterable[object]) -> list[str]:
    return [name for name in names if isinstance(name, str) and not name.startswith("_")]


def near_name(error: Exception, code: str, variables: Mapping[str, object]) -> str:
    """A question, after a space, about the name at which `code` failed with `error`."""
    if isinstance(error, NameError):
        return did_you_mean(error.name or "", public(variables))
    if isinstance(error, AttributeError) and error.name:
        return did_you_mean(error.name, public(dir(error.obj)))
    if isinstance(error, KeyError) and error.args and isinstance(key := error.args[0], str):
        return did_you_mean(key, _keys_beside(key, code, variables))
    return ""


def inner_path(word: str, variables: Mapping[str, object]) -> str:
    """A sentence, after a space, if `word` is a variable and then a path in it, as `state/opt`."""
    found = re.fullmatch(r"(\w+)[/.]([\w./]+)", word)
    if not found or found[1] not in variables:
        return ""
    try:
        flat = Flat.of(variables[found[1]])
    except Exception:  # it is no tree, and the first error says enough
        return ""
    if not any(map(Selector(found[2]).takes, flat.paths, flat.leaves)):
        return ""
    return f" {found[2]} is a path in {found[1]}. To select it, write {found[1]} --where {found[2]}"


def value_of(word: str, variables: Mapping[str, object]) -> object:
    """What a word such as `state["params"]` stands for, or None. No code is run."""
    try:
        return _looked_up(ast.parse(word, mode="eval").body, variables)
    except (SyntaxError, ValueError):
        return None


def _keys_beside(key: str, code: str, variables: Mapping[str, object]) -> Iterable[str]:
    for node in ast.walk(ast.parse(code, mode="eval")):
        match node:
            case ast.Subscript(value, ast.Constant(asked)) if asked == key:
                if isinstance(found := _looked_up(value, variables), dict):
                    yield from (other for other in found if isinstance(other, str))


def _looked_up(node: ast.expr, variables: Mapping[str, object]) -> object:
    """The value of a variable, or of an item in it. Anything else might run the user's code."""
    match node:
        case ast.Name(name):
            return variables.get(name)
        case ast.Subscript(value, ast.Constant(key)):
            holder = _looked_up(value, variables)
            return holder.get(key) if isinstance(holder, dict) else None
    return None
