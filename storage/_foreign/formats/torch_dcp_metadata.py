"""The `.metadata` of a distributed checkpoint: a pickle that says where each piece lies."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....core._arrays import torch_adapter
from ....core._arrays.grid import Shape
from ....core._arrays.spec import Spec
from ..._errors import Damage, Refusal
from ..._limits import MAX_BYTES, require_count, require_depth
from ..._places.file_range import FileRange
from .torch_pickle import Budget, Global, Instance, PickleReader, as_items, fields_of, pairs_of
from .torch_tensors import counts_of, dtype_of, is_count

_LONGEST_TEXT = 4096
Keys = tuple[str | int, ...]


class Piece(NamedTuple):
    """What one call of `torch.save` wrote into a file. `transform` names its compression."""

    file: str
    start: int
    size: int
    transform: str | None


class Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    piece: Piece


class DcpEntry(NamedTuple):
    """A tensor with its chunks, or another value with its one piece.

    Attributes:
        name: Its flat name, such as "model.fc.weight".
        keys: Its path in the state dict that was saved. A number is a position in a list.
        unread: Why it cannot be read, if so.
    """

    name: str
    keys: Keys
    spec: Spec | None
    chunks: list[Chunk]
    unread: str | None = None


def entries_in(file: FileRange, budget: Budget) -> list[DcpEntry]:
    if file.size > MAX_BYTES:
        raise Refusal(f"has {file.size:,} bytes of metadata, past the limit of {MAX_BYTES:,}.")
    stream = io.BytesIO(file.read(0, file.size).data)
    return list(_MetadataReader(budget).entries(PickleReader(stream, file.size, budget).load()))


def _malformed(what: str) -> Damage:
    return Damage(f"in its .metadata, {what} is malformed")


def _text(value: object, what: str) -> str:
    if type(value) is not str or len(value) > _LONGEST_TEXT:
        raise _malformed(what)
    return value


def _counts(node: object, what: str) -> Shape:
    if (found := counts_of(node)) is None:
        raise _malformed(what)
    return found


def _class(node: object) -> str:
    """An instance's class without its module. These classes have moved, and others have copies."""
    return node.name.rpartition(".")[2] if type(node) is Instance else ""


class _MetadataReader:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        # By name and corner. Corners are text, since a file could pick colliding numbers.
        self._pieces: dict[tuple[str, str], Piece] = {}

    def _fields(self, node: object, what: str) -> dict[str, Any]:
        found = fields_of(node.state, self._budget) if type(node) is Instance else None
        if found is None:
            raise _malformed(what)
        return found

    def entries(self, root: object) -> Iterator[DcpEntry]:
        top = self._fields(root, "the top") if _class(root) == "Metadata" else {}
        described = fields_of(top.get("state_dict_metadata", 0), self._budget)
        if described is None:
            raise Damage("its .metadata is not that of a distributed checkpoint")
        require_count(len(described))
        if (pairs := pairs_of(top.get("storage_data"), self._budget)) is None:
            raise Refusal("was not written by PyTorch's FileSystemWriter, so it is not read.")
        for index, info in as_items(pairs):
            self._add_piece(self._fields(index, "an index"), self._fields(info, "a location"))
        # Another planner may keep anything there. Its entries stay flat, as it wrote them.
        planned = fields_of(top.get("planner_data"), self._budget) or {}
        for name in {name: None for name in planned if name in described} | described:
            keys = self._keys(_text(name, "a name"), planned.get(name))
            yield self._entry(name, keys, described[name])

    def _add_piece(self, index: dict[str, Any], info: dict[str, Any]) -> None:
        name, corner = _text(index.get("fqn"), "a name"), index.get("offset")
        file, start, size = (info.get(x) for x in ("relative_path", "offset", "length"))
        if not (is_count(start) and is_count(size)):
            raise _malformed(f"the location of {name!r}")
        transforms = info.get("transform_descriptors")
        first = transforms[0] if type(transforms) in (list, tuple) and transforms else None
        corner = None if corner is None else _counts(corner, "an offset")
        piece = Piece(_text(file, "a file's name"), start, size, first and _text(first, "a codec"))
        self._pieces[name, str(corner)] = piece

    def _keys(self, name: str, path: Any) -> Keys:
        if type(path) is not tuple or not path or type(path[0]) is not str:
            return (name,)
        require_depth(len(path))
        self._budget.spend(len(path))
        plain = all(is_count(key) or (type(key) is str and len(key) <= len(name)) for key in path)
        return path if plain and ".".join(map(str, path)) == name else (name,)

    def _piece(self, name: str, corner: Shape | None) -> Piece:
        if (piece := self._pieces.get((name, str(corner)))) is None:
            raise Damage(f"its .metadata does not say where a piece of {name!r} lies")
        return piece

    def _entry(self, name: str, keys: Keys, node: Any) -> DcpEntry:
        if _class(node) == "BytesStorageMetadata":
            return DcpEntry(name, keys, None, [Chunk((), (), self._piece(name, None))])
        what = f"the description of {name!r}"
        fields = self._fields(node, what)
        shape, listed = _counts(fields.get("size"), what), fields.get("chunks")
        properties = fields.get("properties")
        if type(listed) is not list or type(properties) is not Instance:
            raise _malformed(what)
        state = properties.state  # a tuple since PyTorch 2.3
        is_packed = type(state) is tuple and len(state) > 2
        named = state[0] if is_packed else self._fields(properties, what).get("dtype")
        if type(named) is not Global:
            raise _malformed(what)
        chunks = []
        for chunk in (self._fields(x, what) for x in listed):
            corner, lengths = (_counts(chunk.get(x), what) for x in ("offsets", "sizes"))
            self._budget.spend(1 + len(shape))
            if not len(corner) == len(lengths) == len(shape):
                raise _malformed(what)
            if 0 not in lengths:  # there may be more ranks than rows
                chunks.append(Chunk(corner, lengths, self._piece(name, corner)))
        if (dtype := dtype_of(named)) is None:
            return DcpEntry(
                name, keys, None, chunks, f"the installed PyTorch has no {named.dotted}"
            )
        return DcpEntry(name, keys, torch_adapter.described(dtype, shape, {}), chunks)
