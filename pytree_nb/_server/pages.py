"""An explorer for each open page, all of the sources that the command named."""

from __future__ import annotations

import secrets
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypedDict

from .._explorer.explorer import Explorer
from .._explorer.operations import Reply
from .._explorer.subjects import subject_of
from .._explorer.validation import conforms, faults
from .._explorer.wire import RefusalError, text
from ..storage._source.source import Source

MOST_PAGES = 16


class Envelope(TypedDict):
    """A request of the page with this id."""

    page: str
    op: str
    args: object


class Pages:
    """Any thread may call it. Past `MOST_PAGES`, the one that has been idle longest is dropped."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self._lock = sources, threading.Lock()
        self._open = OrderedDict[str, tuple[Explorer, threading.Lock]]()

    def explorer(self) -> Explorer:
        return Explorer(*(subject_of(x.afresh()) for x in self._sources))

    def open(self) -> Reply:
        explorer, page = self.explorer(), secrets.token_hex(16)
        first = explorer.rows(explorer.first_request())
        with self._lock:
            self._open[page] = explorer, threading.Lock()
            if len(self._open) > MOST_PAGES:
                self._open.popitem(last=False)
        return {"page": page, "first": first}

    def answer(self, message: object) -> Reply:
        if not conforms(message, Envelope):
            fault = next(faults(message, Envelope, "request"))
            raise RefusalError(text(f"The request is malformed: {fault}."))
        with self._lock:
            if message["page"] not in self._open:
                raise RefusalError(f"Over {MOST_PAGES} pages were opened since. Reload this one.")
            self._open.move_to_end(message["page"])
            explorer, turn = self._open[message["page"]]
        with turn:
            return explorer.answer(message["op"], message["args"])
