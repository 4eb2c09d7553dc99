"""The public function that opens a browser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..storage._run import Run
from ..storage._sources import as_tree, run_of

if TYPE_CHECKING:
    from .browser import Browser


def browse(
    source: object,
    other: object = None,
    *,
    name: str | None = None,
    other_name: str | None = None,
    grad: bool = False,
    actions: bool | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Browser:
    """A widget to explore a source or a whole run, or to compare two sources.

    `name` and `other_name` are the sources' expressions, such as "state.params". The widget follows
    them and shows them in its Python. One that a cell could not evaluate is only a title.
    With `grad` it shows the gradients of a PyTorch model.

    The `actions` let whoever sees the widget run Python, and read and write files. By default they
    are on in a notebook that its viewer edits, and off in an app, as under `marimo run` or Voilà.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.browse({"w": np.ones(2)}).selection
    []
    """
    from .browser import open_browser  # `from pytree_nb import *` must not import IPython

    if storage_options is not None:
        source, other = (_opened(x, storage_options) for x in (source, other))
    return open_browser(source, other, name, other_name, grad, actions)


def _opened(source: object, options: Mapping[str, object]) -> object:
    """The source in a form that carries its options."""
    return Run(run) if (run := run_of(source, options)) else as_tree(source, options)
