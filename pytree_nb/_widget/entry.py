"""The public function that opens a browser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._verbs.verb import Verb
from ..core._state.rename import Rename
from ..storage._source.source import resolve

if TYPE_CHECKING:
    from .browser import Browser


@Verb({"source": "SOURCE", "other": "[OTHER]"}, "the interactive browser", "runs/exp", gives="view")
def browse(
    source: object,
    other: object = None,
    *,
    name: str | None = None,
    other_name: str | None = None,
    rename: Rename = None,
    grad: bool = False,
    actions: bool | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Browser:
    """A widget to explore a source, a run or a folder of runs, or to compare two sources.

    `name` and `other_name` are the sources' expressions, such as "state.params". The widget follows
    them and shows them in its Python. One that a cell could not evaluate is only a title.
    With `grad` it shows the gradients of a PyTorch model. `rename` moves the leaves of `source`.

    The `actions` let whoever sees the widget run Python, and read and write files. By default they
    are on in a notebook that its viewer edits, and off in an app, as under `marimo run` or Voilà.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.browse({"w": np.ones(2)}).selection
    []
    """
    from .browser import open_browser  # `from pytree_nb import *` must not import IPython

    first = resolve(source, storage_options, rename)
    second = None if other is None else resolve(other, storage_options)
    return open_browser(first, second, name, other_name, grad, actions)
