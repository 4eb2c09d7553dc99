"""URLs with secrets in the Python that the page shows. The secrets stay in the kernel."""

from __future__ import annotations

from .._explorer.python_text import literal
from .._namespace.variables import Namespace
from ..core._url_secrets import without_secrets
from ..storage._places.protocol import Options
from ..storage._source.source import resolve


class _WithSecrets:
    """A function in the namespace that turns a URL as the page shows it into the whole one."""

    def __init__(self) -> None:
        self._whole: dict[str, list[tuple[str, Options]]] = {}

    def __call__(self, shown: str, number: int = 0) -> object:
        """`number` tells apart the locations that differ only in their secrets."""
        location, options = self._whole[shown][number]
        return resolve(location, options) if options else location

    def arguments_for(self, location: str, options: Options) -> str:
        alike = self._whole.setdefault(shown := without_secrets(location), [])
        if (location, options) not in alike:
            alike.append((location, options))
        number = alike.index((location, options))
        return f"{literal(shown)}, {number}" if number else literal(shown)


def location_code(namespace: Namespace, location: str, options: Options = None) -> str:
    """The Python that gives a path or URL, with its storage options. No variable is replaced."""
    if without_secrets(location) == location and not options:
        return literal(location)
    name = "_with_secrets"
    while not isinstance(found := namespace.setdefault(name, _WithSecrets()), _WithSecrets):
        name += "_"
    return f"{name}({found.arguments_for(location, options)})"
