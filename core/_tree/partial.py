"""A partial application that is a node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

from .jax_registration import catch_up
from .register import register_pytree_node


class Partial(functools.partial[Any]):
    """A `functools.partial` that is a tree: its arguments are children, its function is static.

    >>> from pytree_nb.core import tree_map
    >>> power = Partial(pow, 2)
    >>> tree_map(lambda x: x + 1, power)(2)
    9
    """

    def __new__(cls, /, func: Callable[..., object], *args: object, **kw: object) -> Self:
        catch_up()
        self = super().__new__(cls, func, *args, **kw)
        if self.func is not func:
            # functools has merged a wrapped partial into this one, which would turn the
            # arguments that the user bound statically into leaves.
            self.__setstate__((func, args, kw, None))  # type: ignore[attr-defined]
        return self

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.keywords.items())
        parts = (repr(self.func), *map(repr, self.args), *named)
        return f"{type(self).__name__}({', '.join(parts)})"


register_pytree_node(
    Partial,
    lambda partial: ((partial.args, partial.keywords), partial.func),
    lambda func, children: Partial(func, *children[0], **children[1]),
)
