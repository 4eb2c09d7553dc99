"""Seeing what a look at another tool's run reads and writes."""

import pytest

from pytree_nb.storage._foreign.base import ForeignArray
from pytree_nb.storage._foreign.strided_array import Strided


def reading_weights_fails(monkeypatch):
    monkeypatch.setattr(ForeignArray, "_reader", lambda x: pytest.fail(f"{x._path} was read"))
    monkeypatch.setattr(Strided, "_read_together", lambda _, family: [None] * len(family))


def state_of(folder):
    return {x: (x.stat().st_mtime_ns, x.stat().st_size) for x in (folder, *folder.rglob("*"))}
