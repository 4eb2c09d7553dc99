"""Guessing a leaf's role from the usual names."""

from __future__ import annotations

import re
from collections.abc import Container

from .._tree.path_text import dotted

_MOMENT = re.compile(
    r"mu|nu|nu_max|trace|(max_)?exp_(avg|inf)(_sq)?(_row|_col)?|momentum(_buffer)?|velocity"
    r"|square_avg|sum_of_squares|acc_(grads|delta)|v_row|v_col|grads?|gradients?"
)
_OPTIMIZER = re.compile(r"(\w+_)?opt(im(i[sz]ers?)?)?(_\w+)?")
_BIAS = re.compile(r"(\w+_)?(bias(es)?|b|beta|offset|shift|mean)(\d+|_\w+)?")
_SCALE = re.compile(r"(\w+_)?(scale|gamma|g|weight|var|variance|norm|ln)(\d+|_\w+)?")
_BUFFER = re.compile(r"(\w+_)?(mask|masks|masked_bias|cache|cached)(\d+|_\w+)?")
_BEST_SCORE = re.compile(r"(\w+_)?(best|kth)(_\w+)?")
_PARAMETER = re.compile(r"(\w+_)?(weight|kernel|bias|embedding|gamma|beta)(_\w+)?")
_WRAPPERS = ("value", "raw_value")


def _words(path: str) -> list[str]:
    return dotted(path).lower().split(".")


def name(path: str) -> str:
    """The last word of a path, ignoring the `value` that Flax adds to a parameter's."""
    words = _words(path)
    return words[-2] if len(words) > 1 and words[-1] in _WRAPPERS else words[-1]


def is_bias(path: str) -> bool:
    return bool(_BIAS.fullmatch(name(path)))


def is_scale(path: str) -> bool:
    return bool(_SCALE.fullmatch(name(path)))


def is_parameter(path: str) -> bool:
    return bool(_PARAMETER.fullmatch(name(path)))


def is_nameless(path: str) -> bool:
    """Whether the leaf has only a position, as in a list or a Keras file."""
    return name(path).isdecimal()


def is_buffer(path: str) -> bool:
    """Whether the leaf is a mask or a cache, which may well be constant, huge or infinite."""
    return bool(_BUFFER.fullmatch(name(path)))


def is_expert(path: str) -> bool:
    """Whether the leaf is part of an expert, which a router may seldom choose."""
    return "expert" in path.lower()


def is_best_score(path: str) -> bool:
    """Whether the leaf is the best score so far, which starts out infinite."""
    return bool(_BEST_SCORE.fullmatch(name(path)))


def optimizer_slot(path: str, paths: Container[str]) -> str | None:
    """The name of the optimizer's moment, or of the gradients, that a leaf is part of."""
    words = _words(path)
    if moment := next(filter(_MOMENT.fullmatch, words), None):
        return moment
    keys = path.split("/")
    for i, key in enumerate(keys):
        # On its own, "v" is as likely to be the values of an attention layer.
        twin = {"m": "v", "v": "m"}.get(key)
        if twin and "/".join([*keys[:i], twin, *keys[i + 1 :]]) in paths:
            return key
    return "optimizer" if any(map(_OPTIMIZER.fullmatch, words[:-1])) else None
