"""An explorer for each open page. All show the sources that the command named."""

from __future__ import annotations

import secrets
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypedDict

from .._explorer.explorer import Explorer
from .._explorer.operations import Reply, validated
from .._explorer.subjects import subject_of
from .._explorer.sweep import sweep_or_subject
from .._explorer.wire import RefusalError
from ..storage._source.source import Source

MOST_PAGES = 16


class PageRequest(TypedDict):
    """A request, with the id of the page that sends it."""

    page: str
    op: str
    args: object


class Pages:
    """The open pages, in an LRU cache of `MOST_PAGES`. It is thread-safe."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self._lock = sources, threading.Lock()
        self._open = OrderedDict[str, tuple[Explorer, threading.Lock]]()

    def explorer(self) -> Explorer:
        first, *others = (x.afresh() for x in self._sources)
        if others:
            return Explorer(*map(subject_of, [first, *others]))
        return Explorer(sweep_or_subject(first, subject_of))

    def open(self) -> Reply:
        explorer, page = self.explorer(), secrets.token_hex(16)
        first = explorer.rows(explorer.first_request())
        with self._lock:
            self._open[page] = explorer, threading.Lock()
            if len(self._open) > MOST_PAGES:
                self._open.popitem(last=False)
        return {"page": page, "first": first}

    def answer(self, message: object) -> Reply:
        request = validated(message, PageRequest, "request")
        with self._lock:
            if request["page"] not in self._open:
                raise RefusalError(f"Over {MOST_PAGES} pages were opened since. Reload this one.")
            self._open.move_to_end(request["page"])
            explorer, page_lock = self._open[request["page"]]
        with page_lock:
            return explorer.answer(request["op"], request["args"])
