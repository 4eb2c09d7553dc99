"""What front ends may ask about a source. Only `store_of` needs the class `Store`."""

from __future__ import annotations

from ._places.protocol import Options
from ._places.schemes import is_url
from ._sources import (
    as_tree,
    has_checkpoint_suffix,
    is_path,
    is_saved,
    is_store,
    open_source,
    reading,
    run_of,
    split_ref,
)
from ._store import Store

__all__ = [
    "as_tree",
    "has_checkpoint_suffix",
    "is_path",
    "is_saved",
    "is_store",
    "is_url",
    "open_source",
    "reading",
    "run_of",
    "split_ref",
    "store_of",
]


def store_of(source: object, options: Options = None) -> Store | None:
    """The store that `source` is or names as a whole; else None."""
    if is_path(source) and is_store(source, options):
        return Store(source, storage_options=options)
    return source if isinstance(source, Store) else None
