"""Folders of `torch.distributed.checkpoint`: a `.metadata`, and the files that each rank wrote."""

from __future__ import annotations

import functools
import re
from typing import Any

from ....core._runtime.text import listing
from ....core._runtime.threads import run_all
from ..._errors import Damage, Refusal
from ..._limits import MAX_ITEMS, require_proportion
from ..._places.file_range import FileRange
from ..._places.protocol import Readable, require_inside
from ..base import Foreign, Unreadable
from ..files import file_in, stored_bytes
from . import model_folder
from .torch_dcp_chunks import WHAT, Chunked, require_tiling, saved_in
from .torch_dcp_metadata import Chunk, Entry, Keys, entries_in
from .torch_pickle import Budget
from .torch_save import pytorch
from .torch_tensors import is_count, view_of
from .torch_tree import checked_root, tree_of

METADATA = ".metadata"
_OF_RANK_0 = "__0.metadata"
_PLAIN_OVERHEAD = range(512, 2048)
"""The bytes that `torch.save` adds to those of one dense tensor."""


def fits(folder: Readable) -> bool:
    names = (METADATA, _OF_RANK_0) if folder.is_local else (METADATA,)  # each look is a request
    name = next(filter(folder.has, names), None)
    # A model that was consolidated into the same folder is what people open that folder for.
    if name is None or model_folder.fits(folder):
        return False
    file = FileRange.whole(folder.follow(name))
    return file is not None and file.read(0, 1).tobytes() in (b"\x80", b"")


def read(folder: Readable) -> Foreign:
    if not folder.has(METADATA):
        raise Refusal(
            f"is {WHAT} that was saved with use_collectives=False, so each rank has its own "
            "metadata. Load it with torch.distributed.checkpoint.load and pass the result."
        )
    pytorch(WHAT)
    metadata = file_in(folder, METADATA)
    budget = Budget(metadata.size, MAX_ITEMS)  # it grows with the number of ranks
    entries = entries_in(metadata, budget)
    files = _files(folder, entries)
    stored = stored_bytes(files)
    pieces = [[(chunk, _range(files, chunk)) for chunk in entry.chunks] for entry in entries]
    if sum(piece.size for chunks in pieces for _, piece in chunks) > stored:
        raise Damage("its .metadata gives the same bytes to several entries")
    values, tree = _Values(folder, stored), _Nest(budget)
    for entry, chunks in zip(entries, pieces, strict=True):
        if entry.spec is not None:
            require_tiling(entry.name, entry.spec.shape, entry.chunks, budget)
        tree.put(entry.keys, values.of(entry, chunks))
    checked_root(tree.root)
    for made in tree.dicts:
        _renumber(made)
    return Foreign(tree.root, "torch_dcp")


def _files(folder: Readable, entries: list[Entry]) -> dict[str, FileRange]:
    names = sorted({chunk.piece.file for entry in entries for chunk in entry.chunks})
    for name in names:
        require_inside(name)
        if not name or re.search("[\0\ud800-\udfff]", name):
            raise Damage("in its .metadata, a file's name is malformed")

    def find(name: str) -> FileRange | None:
        return FileRange.whole(folder.follow(name))

    found = run_all((functools.partial(find, name) for name in names), folder.threads or 1)
    if missing := [name for name, file in zip(names, found, strict=True) if file is None]:
        raise Refusal(
            f"lacks {len(missing)} of its {len(names)} files: {listing(missing)}. "
            "The copy may be incomplete, or each host may have written to a disk of its own."
        )
    return {name: file for name, file in zip(names, found, strict=True) if file}


def _range(files: dict[str, FileRange], chunk: Chunk) -> FileRange:
    try:
        return files[chunk.piece.file].part(chunk.piece.start, chunk.piece.size)
    except Damage as damage:
        raise Damage(f"as for {chunk.piece.file!r}, {damage}") from None


class _Values:
    """Makes the value of each entry. All their pickles share one set of limits."""

    def __init__(self, place: Readable, stored: int) -> None:
        self._place, self._stored = place, stored
        self._budget, self._declared = Budget(stored), 0

    def _declare(self, nbytes: int) -> None:
        self._declared += nbytes
        require_proportion(self._declared, self._stored)

    def of(self, entry: Entry, chunks: list[tuple[Chunk, FileRange]]) -> object:
        if entry.unread:
            return Unreadable(self._place, entry.unread)
        if transform := next(filter(None, (chunk.piece.transform for chunk, _ in chunks)), None):
            return Unreadable(self._place, f"it was written through the extension {transform}")
        looked_at = entry.spec is None or _may_be_special(entry)
        saved = saved_in(chunks[0][1], self._budget) if looked_at else None
        if entry.spec is not None and (saved is None or view_of(saved.graph, self._budget)):
            self._declare(entry.spec.nbytes)
            return Chunked(self._place, entry.spec, chunks)
        assert saved is not None
        value = tree_of(saved.graph, saved.tensors, self._budget)
        self._declare(saved.tensors.declared)
        return value


def _may_be_special(entry: Entry) -> bool:
    """The metadata describes a tensor subclass as a dense tensor. Only its size gives it away."""
    if entry.spec is None or len(entry.chunks) != 1:
        return False
    return entry.chunks[0].piece.size - entry.spec.nbytes not in _PLAIN_OVERHEAD


def _renumber(node: dict[Any, Any]) -> None:
    """Give an optimizer's state its numbers back. It would load text as the state of nothing."""
    state, groups = node.get("state"), node.get("param_groups")
    if type(state) is dict and type(groups) is list and all(type(x) is dict for x in groups):
        listed = (x["params"] for x in groups if type(x.get("params")) is list)
        numbers = {str(n): n for params in listed for n in params if is_count(n)}
        if numbers.keys() >= state.keys():
            node["state"] = {numbers[key]: value for key, value in state.items()}


class _Nest:
    """The state dict that was saved: dicts, and lists with None where nothing was saved."""

    def __init__(self, budget: Budget) -> None:
        self.root: dict[str, object] = {}
        self.dicts = [self.root]
        self._budget = budget
        self._ours = {id(self.root)}  # the containers made here, unlike those that are values
        self._filled: set[tuple[int, str | int]] = set()

    def put(self, keys: Keys, value: object) -> None:
        node: Any = self.root
        for key, below in zip(keys, [*keys[1:], None], strict=True):
            is_taken = (id(node), key) in self._filled
            fits = id(node) in self._ours and (type(key) is int) == (type(node) is list)
            if not fits or (is_taken and below is None):
                raise Damage(f"its .metadata puts two things at {'.'.join(map(str, keys))!r}")
            if type(key) is int and key >= len(node):
                self._budget.spend(key + 1 - len(node))
                node += [None] * (key + 1 - len(node))
            if not is_taken:
                self._filled.add((id(node), key))
                node[key] = value if below is None else [] if type(below) is int else {}
                if below is not None:
                    self._ours.add(id(node[key]))
                    self.dicts += [node[key]] if type(below) is str else []
            node = node[key]
