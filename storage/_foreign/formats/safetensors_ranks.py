"""The safetensors files that each rank writes through PyTorch's `HuggingFaceStorageWriter`.

A file says where its chunks start. None gives a tensor's whole shape or the number of ranks, so
the loss of the last ranks leaves no gap, and has to be noticed from other signs.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....core._arrays.grid import Shape
from ....core._runtime.text import listing
from ..._errors import Damage, Refusal
from ..._limits import MAX_ITEMS, require_count
from ..._places.file_range import FileRange
from ..._places.protocol import Readable, map_requests
from ..base import Foreign, ForeignArray, Unreadable
from ..files import file_in, files_named, read_json, stored_bytes
from ..protocol import Candidate
from ..refusals import blaming
from .safetensors_file import CHUNK_INFO, RANK_FILE, chunk_corners, fits, stored_arrays
from .torch_chunks import INCOMPLETE, JoinedArray, require_tiling
from .torch_pickle import Budget

_BY_TOKEN = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|lm_head|wte|word_embeddings)\.weight"
)


class _Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    array: ForeignArray


class _Tensor(JoinedArray):
    def __init__(self, folder: Readable, shape: Shape, chunks: Sequence[_Chunk]) -> None:
        super().__init__(folder, chunks[0].array._spec._replace(shape=shape), chunks)
        self._arrays = [chunk.array for chunk in chunks]

    def _chunk(self, number: int) -> ForeignArray:
        return self._arrays[number]


def join_ranks(folder: Readable, names: list[str]) -> Foreign:
    """Whole tensors from the files with these names, which all match `RANK_FILE`."""
    _require_every_file(names)
    files = dict(zip(names, map_requests(folder, lambda x: file_in(folder, x), names), strict=True))
    chunks: dict[str, list[_Chunk]] = {}
    metadata: dict[str, object] = {}
    for own, about in map_requests(folder, _chunks_in, files.values()):
        for name, chunk in own.items():
            chunks.setdefault(name, []).append(chunk)
        require_count(len(chunks))
        metadata |= about
    del metadata[CHUNK_INFO]
    budget = Budget(stored_bytes(files), MAX_ITEMS)
    tree = {name: _joined(folder, name, own, budget) for name, own in chunks.items()}
    _require_vocabulary(folder, chunks)
    parts = tuple(x.place for x in files.values())
    return Foreign(tree, "safetensors", metadata, parts=parts, is_ordered=False)


def _require_every_file(names: list[str]) -> None:
    """Each rank up to the last one seen must have written each of the numbered files."""
    numbers = [
        tuple(map(int, found.groups())) for found in map(RANK_FILE.fullmatch, names) if found
    ]
    if len(counts := {count for _, _, count in numbers}) > 1:
        raise Refusal(f"holds the ranks' files of several saves: {listing(names)}.")
    ranks, count, present = max(rank for rank, _, _ in numbers), counts.pop(), set(names)
    expected = (
        f"shard-{rank:05}-model-{index:05}-of-{count:05}.safetensors"
        for rank, index in itertools.product(range(1, ranks + 1), range(1, count + 1))
    )
    if missing := next((name for name in expected if name not in present), None):
        raise Refusal(f"is a distributed checkpoint that lacks {missing}. {INCOMPLETE}")
    if ranks < 2:
        raise Refusal(
            f"is a distributed checkpoint with the files of only its first rank. {INCOMPLETE} "
            "If one process wrote it all, remove 'shard-00001-' from the files' names."
        )


def _chunks_in(file: FileRange) -> tuple[dict[str, _Chunk], dict[str, object]]:
    """A file's chunks by their tensors' names, and its metadata."""
    with blaming(file.shown):
        if not fits(candidate := Candidate(file, file.shown, in_folder=True)):
            raise Damage("it does not start as a safetensors file does")
        arrays, metadata = stored_arrays(candidate)
        corners = chunk_corners(metadata)
        if CHUNK_INFO not in metadata or corners.keys() != arrays.keys():
            raise Damage("it does not say where each of its chunks lies")
    return {name: _Chunk(corners[name], x.shape, x) for name, x in arrays.items()}, metadata


def _joined(folder: Readable, name: str, chunks: list[_Chunk], budget: Budget) -> ForeignArray:
    if unreadable := [x.array for x in chunks if type(x.array) is Unreadable]:
        return unreadable[0]
    filled = [x for x in chunks if 0 not in x.shape]  # there may be more ranks than rows
    if not filled and len(chunks) == 1:
        return chunks[0].array
    ranks = {len(numbers) for x in chunks for numbers in (x.corner, x.shape)}
    if len(ranks) > 1 or len({x.array._spec.shown_dtype for x in chunks}) > 1:
        raise Damage(f"the chunks of {name!r} differ in their dtypes or their numbers of axes")
    axes = range(ranks.pop())
    shape = tuple(max(x.corner[a] + x.shape[a] for x in filled or chunks) for a in axes)
    require_tiling(name, shape, filled, budget)
    return _Tensor(folder, shape, filled or chunks)


def _require_vocabulary(folder: Readable, chunks: Mapping[str, list[_Chunk]]) -> None:
    """Refuse embeddings that end where a further rank's share of `vocab_size` would begin."""
    cut = {
        name: rows
        for name, own in chunks.items()
        if _BY_TOKEN.fullmatch(name)
        and len(rows := {x.corner[0]: x.shape[0] for x in own if len(x.shape) == 2}) > 1
    }
    if not cut or not (file := files_named(folder, ["config.json"]).get("config.json")):
        return
    with blaming(file.shown):
        config = read_json(file)
    text = config.get("text_config") or config if type(config) is dict else None
    size = text.get("vocab_size") if type(text) is dict else None
    name = max(cut, key=lambda x: sum(cut[x].values()))
    held, share = sum(cut[name].values()), max(cut[name].values())
    if type(size) is int and 0 < held < size and -(-size // (ranks := -(-size // share))) == share:
        raise Refusal(
            f"lacks the files of its last ranks: {name!r} has {held:,} of the {size:,} rows that "
            f"config.json gives it, which were cut into {ranks:,} chunks. {INCOMPLETE}"
        )
