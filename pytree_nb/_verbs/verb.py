"""Declaring a public function to be a verb, and the table of all verbs."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, TypeVar

from .options import OPTIONS, RENAMING, flags_for

F = TypeVar("F", bound=Callable[..., Any])
DESTINATIONS = ("DESTINATION", "FOLDER", "FILE")
TEXTS = (*DESTINATIONS, "NAME")
_DECLARED: dict[str, Verb] = {}


@dataclass(frozen=True)
class Verb:
    """What the magic and the command need to know of a function, beside its signature.

    Attributes:
        words: For each parameter that is typed as a word, what help calls it. Brackets mark it as
            optional, and dots as repeatable. All but `TEXTS` are sources.
        example: Words and options that could follow its name.
        gives: "view" for a result that shows itself, "tree" for a new source, and else "nothing".
        found: Whether a result means trouble, so that the command exits with 1.
        more: Flags that a front end acts on, beside those of the function's parameters.
        without: Flags to leave out. By default it has its parameters' flags, and `RENAMING`.
        no_command: Why the command lacks it, if it does.
    """

    words: Mapping[str, str]
    help: str
    example: str
    _: KW_ONLY
    gives: Literal["view", "tree", "nothing"] = "nothing"
    found: Callable[[Any], bool] = lambda result: False
    more: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    no_command: str = ""
    function: Callable[..., Any] | None = field(default=None, repr=False)

    def __call__(self, function: F) -> F:
        """As a decorator, it adds the function to the table."""
        declared = replace(self, function=function)
        _DECLARED[function.__name__.replace("_", "-")] = declared
        return function

    @property
    def usage(self) -> str:
        return " ".join(self.words.values())

    @property
    def description(self) -> str:
        """Its help as a sentence."""
        return f"{self.help[0].upper()}{self.help[1:]}."

    @property
    def destination(self) -> str:
        """The parameter that names what it writes. Only for a verb that has one."""
        (name,) = (name for name, slot in self.words.items() if slot in DESTINATIONS)
        return name

    @property
    def parameters(self) -> list[str]:
        return [*inspect.signature(self.function).parameters] if self.function else []

    @property
    def required(self) -> list[str]:
        """The flags of its keyword parameters that have no default."""
        found = inspect.signature(self.function).parameters.values() if self.function else ()
        names = (x.name for x in found if x.kind is x.KEYWORD_ONLY and x.default is x.empty)
        return [flag for name in names for flag in flags_for(name)]

    @property
    def options(self) -> list[str]:
        """Its flags, in the order of `OPTIONS`."""
        flags = {
            flag for name in self.parameters if name not in self.words for flag in flags_for(name)
        }
        flags.update(self.more, RENAMING if self.function else ())
        return [flag for flag in OPTIONS if flag in flags and flag not in self.without]


def verbs() -> dict[str, Verb]:
    """Every function that is a verb, by the verb's name."""
    package = sys.modules["pytree_nb"]
    for name in dir(package):
        if name.islower() and not name.endswith("ipython_extension"):
            getattr(package, name)  # it is imported, and so declared, on first use
    return dict(sorted(_DECLARED.items()))
