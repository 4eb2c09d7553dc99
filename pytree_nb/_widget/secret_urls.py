"""URLs with secrets in the Python that the page shows. The secrets stay in the kernel."""

from __future__ import annotations

from .._explorer.python_text import literal
from .._namespace.change import Namespace
from ..core._url_secrets import without_secrets


class _WithSecrets:
    """A function among the variables, which gives back the whole of a URL that the page showed."""

    def __init__(self) -> None:
        self._urls: dict[str, list[str]] = {}

    def __call__(self, shown: str, number: int = 0) -> str:
        """`number` tells apart the URLs that differ only in their secrets."""
        return self._urls[shown][number]

    def arguments_for(self, url: str) -> str:
        alike = self._urls.setdefault(shown := without_secrets(url), [])
        if url not in alike:
            alike.append(url)
        return f"{literal(shown)}, {number}" if (number := alike.index(url)) else literal(shown)


def location_code(location: str, namespace: Namespace) -> str:
    """The Python that gives a path or URL in a cell. No variable is replaced."""
    if without_secrets(location) == location:
        return literal(location)
    name = "_with_secrets"
    while not isinstance(found := namespace.setdefault(name, _WithSecrets()), _WithSecrets):
        name += "_"
    return f"{name}({found.arguments_for(location)})"
