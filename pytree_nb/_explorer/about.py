"""What a checkpoint says of itself: its format, its time, its metrics and its metadata."""

from __future__ import annotations

from collections.abc import Iterator

from ..storage._errors import CheckpointError
from ..storage._open.checkpoint import Checkpoint
from ..storage._runs.log import moment_of
from . import messages as m
from .wire import explain, text

_MOST_FACTS, _MOST_ITEMS, _MOST_TEXT = 300, 16, 2000


def about(title: str, opened: Checkpoint) -> m.About:
    facts: list[tuple[str, object]] = [("format", opened.format), *opened.metrics.items()]
    if saved := moment_of(opened.time):
        facts.insert(1, ("saved", f"{saved:%F %T} UTC"))
    try:
        own = list(_entries(opened.metadata))
    except CheckpointError as error:
        own = [("cannot be read", explain(error))]
    return {
        "title": title,
        "facts": [(text(k, 200), text(x)) for k, x in facts[:_MOST_FACTS]],
        "metadata": [(text(k, 200), text(x, _MOST_TEXT)) for k, x in own[:_MOST_FACTS]],
        "more": max(len(own) - _MOST_FACTS, 0),
    }


def _entries(metadata: object, above: str = "") -> Iterator[tuple[str, object]]:
    """A list is one entry, since a tokenizer's has 100,000 items."""
    if isinstance(metadata, dict):
        for key, value in metadata.items():
            yield from _entries(value, f"{above}/{key}" if above else str(key))
    elif isinstance(metadata, list | tuple) and len(metadata) > _MOST_ITEMS:
        yield above, f"{str(metadata[:_MOST_ITEMS])[:-1]}, … {len(metadata):,} in all"
    else:
        yield above, metadata
