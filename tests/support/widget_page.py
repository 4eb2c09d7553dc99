"""The page's end of a browser widget's messages, for testing the kernel's end with no browser."""

import json

import numpy as np
import pytest

from pytree_nb._explorer import explorer
from pytree_nb._explorer.operations import faults
from pytree_nb._widget import notebook_explorer

LISTING = {"query": "", "sort": None, "descending": False, "flat": False, "broken": False}
LISTING |= {"base": "open", "folds": {}}
OPERATIONS = {**explorer.OPERATIONS, **notebook_explorer.OPERATIONS}
UNTOUCHED_FIELDS = {"save": {"step": ""}, "restore": {"like": True}}


class RefusedError(Exception):
    """The kernel answered with an error. `retries` has the options of each button, by label."""

    def __init__(self, text, retries=()):
        super().__init__(text)
        self.retries = {retry["label"]: retry["options"] for retry in retries}


class Page:
    def __init__(self, widget):
        self.widget, self.listing = widget, dict(LISTING)
        self.messages, self.sent_bytes = [], 0
        widget.send = self._receive

    def _receive(self, content, buffers=None):
        wire = json.dumps(content, allow_nan=False, ensure_ascii=False).encode()
        self.sent_bytes += len(wire) + sum(map(len, buffers or []))
        self.messages.append(json.loads(wire) | {"buffers": buffers})

    def ask(self, op, **args):
        """The reply to a request, which must be of the type that the page's scripts expect."""
        request = json.loads(json.dumps({"view": "v", "id": 1, "op": op, "args": args}))
        self.widget._handle_custom_msg(request, [])
        reply = self.messages[-1]
        if "error" in reply:
            raise RefusedError(reply["error"])
        result = reply["result"] | ({"buffer": reply["buffers"][0]} if reply["buffers"] else {})
        assert list(faults(result, OPERATIONS[op].reply, op)) == []
        return result

    def page(self, start=0, count=300, work=False, **listing):
        self.listing = self.listing | listing
        window = {"start": start, "count": count, "visible": [start, start + count]}
        return self.ask("rows", listing=self.listing, work=work, **window)

    def measured(self, **listing):
        """The first page, once every statistic is in."""
        while (page := self.page(work=True, **listing))["overview"]["pending"]:
            pass
        return page

    def names(self, **listing):
        return [row["name"] for row in self.measured(**listing)["rows"]]

    def rows(self, **listing):
        """Leaves by path, and groups by name."""
        return {row.get("path", row["name"]): row for row in self.measured(**listing)["rows"]}

    def tick(self, *ids, on=True):
        self.ask("tick", listing=self.listing, ids=list(ids) or None, on=on)

    def act(self, kind, stage="apply", options=None, **fields):
        """Send a form. `stage` is "line", "preview" or "apply"."""
        form = {"kind": kind} | UNTOUCHED_FIELDS.get(kind, {}) | fields
        reply = self.ask(stage, form=form, listing=self.listing, options=options or {})
        if "failure" in reply:
            raise RefusedError(**reply["failure"])
        return reply if stage == "line" else next(iter(reply.values()))

    def tile(self, path, size, bins=(500, 500), **view):
        """A tile's description, with its cells as `values`."""
        usual = {"side": "values", "axes": [0, 1], "index": [0, 0], "start": [0, 0]}
        view = usual | {"pooling": "extreme", "size": list(size), "bins": list(bins)} | view
        tile = self.ask("tile", path=path, **view)
        values = np.frombuffer(tile["buffer"], f"<f{tile['itemsize']}")
        return tile | {"values": values.reshape(tile["shape"])}


def browse(nb, arguments):
    """The page of `%pytree browse`, run in the shell `nb`."""
    nb.run(f"widget = %pytree browse {arguments}")
    return Page(nb["widget"])


def refusal(page, kind, **fields):
    with pytest.raises(RefusedError) as caught:
        page.act(kind, **fields)
    return caught.value
