"""The groups and datasets of a plain HDF5 file, as a tree of lazy arrays."""

from __future__ import annotations

import io
import math
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5l, h5o, h5t, h5z

from ....core._arrays.dtypes import ml_dtype
from ....core._arrays.grid import BLOCK_BYTES, Box, Shape, grouped
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array, DType, Spec
from ....core._libraries.h5py_private import h5py_lock
from ....core._runtime.text import natural_key
from ..._errors import Damage, Refusal
from ..._limits import require_count, require_depth, require_proportion
from ..._native.hdf5_fallback import BUILT_IN_FILTERS, open_stream, require_contained
from ..._places.file_range import BlobStream, FileRange
from ..._places.protocol import OutBuffer
from ..base import Foreign, ForeignArray, Unreadable
from ..byte_runs import Plain
from ..strided_array import Strided
from .plain_strings import StringBudget, Unsupported, nested

_MAX_ATTRIBUTES = 200  # of the root, which become the metadata
_LEAST_ENTRY = 8  # bytes that an entry takes in a file
_MAX_SOFT_LINKS = 16  # on the way to a node, as in the library
_OUTSIDE = "it points to another file, and nothing outside a checkpoint is read"
_NOWHERE = "it is a link to nothing"

_LEAST_CHUNK = 512  # bytes that a chunk counts for, since each costs time
_HEAP_HEADER = 16  # bytes, of a heap and of each entry in it
_REFERENCE = 16  # bytes: a string's length, its heap's address, and its number there
_VARIABLE = 9  # the class of a type, in the low bits of its first byte


class _Dataset(ForeignArray):
    """A dataset whose bytes only the library can find or convert."""

    def __init__(self, source: FileRange, name: bytes, spec: Spec, chunk: Shape | None) -> None:
        cell = chunk and grouped(spec.shape, chunk, spec.dtype.itemsize, BLOCK_BYTES)
        super().__init__(source.place, spec, cell)
        self._source, self._name = source, name

    def _open(self) -> Reader:
        def read(box: Box) -> Array:
            with self._source.stream() as stream, open_stream(stream) as file:
                values: Array = np.asarray(file[self._name][(*box, ...)])
            return values.view(self.dtype)

        return read


def open_hdf5(source: FileRange) -> Foreign:
    with source.stream() as stream, open_stream(guard := _GuardedStream(stream, source)) as file:
        walk = _GroupWalk(source, guard, keras="keras_version" in file.attrs)
        metadata = {name: walk.attribute(file, name) for name in [*file.attrs][:_MAX_ATTRIBUTES]}
        tree = walk.node(file["/"], b"")
    require_proportion(walk.declared, source.size)
    return Foreign(tree, "hdf5", {k: v for k, v in metadata.items() if v is not None})


def _child(group: Any, name: bytes) -> Any:
    """`group[name]`, one link at a time, since a soft link may lead through an external one."""
    node, left, followed = group, [name], 0
    while left:
        part = left.pop()
        if not isinstance(node, h5py.Group) or (followed and not node.id.links.exists(part)):
            raise Unsupported(_NOWHERE)
        kind = node.id.links.get_info(part).type
        if kind == h5l.TYPE_HARD:
            node = node[part]
        elif kind != h5l.TYPE_SOFT:
            raise Unsupported(_OUTSIDE)
        elif (followed := followed + 1) > _MAX_SOFT_LINKS:
            raise Unsupported(_NOWHERE)
        else:
            target = node.id.links.get_val(part)
            left += [x for x in reversed(target.split(b"/")) if x not in (b"", b".")]
            node = node["/"] if target.startswith(b"/") else node
    return node


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _bare(dtype: DType) -> DType:
    """A dtype without the metadata that h5py adds to strings and enums."""
    return np.lib.format.drop_metadata(dtype)  # type: ignore[no-any-return,attr-defined,unused-ignore]


class _GroupWalk:
    """One pass over a file's groups, which counts what they declare."""

    def __init__(self, source: FileRange, guard: _GuardedStream, *, keras: bool) -> None:
        self._source, self._guard, self._keras = source, guard, keras
        # Each node's value and count of entries, by address, so that links to a dataset are tied.
        self._seen: dict[int, tuple[object, int]] = {}
        self._count = self._characters = self.declared = 0
        self._budget = StringBudget()

    def node(self, node: Any, path: bytes) -> object:
        address = h5o.get_info(node.id).addr
        if address in self._seen:
            self._add(self._seen[address][1])
        elif isinstance(node, h5py.Group):
            circle = Unreadable(self._source.place, "it is a link to a group that contains it")
            self._seen[address], before = (circle, 0), self._count
            self._seen[address] = self._group(node, path), self._count - before
        else:
            before = self._count
            self._seen[address] = self._leaf(node, path), self._count - before
        return self._seen[address][0]

    def _add(self, count: int) -> None:
        self._count += count
        require_count(self._count)
        if self._count * _LEAST_ENTRY > self._source.size:
            raise Refusal("repeats its groups through links, far beyond its size.")

    def _group(self, group: Any, path: bytes) -> dict[str, object]:
        require_depth(path.count(b"/"))
        names, tree = list(group.id), dict[str, object]()
        self._add(len(names))
        if not group.id.get_create_plist().get_link_creation_order():
            names.sort(key=lambda name: natural_key(_text(name)))
        for name in names:
            try:
                node = _child(group, name)
            except Unsupported as error:
                tree[_text(name)] = Unreadable(self._source.place, str(error))
                continue
            except (KeyError, RuntimeError) as error:
                reason = f"HDF5 says: {error}"
                tree[_text(name)] = Unreadable(self._source.place, reason, damage=True)
                continue
            if not isinstance(node, h5py.Datatype):
                tree[_text(name)] = self.node(node, path + b"/" + name)
        return tree

    def _string(self, value: str | bytes) -> str:
        """Decode a string and count its length, since many can point to the same long text."""
        self._characters += len(value)
        require_proportion(self._characters, 0)
        return value if isinstance(value, str) else _text(value)

    def attribute(self, node: Any, name: str) -> object:
        """Its value if it is one string or has a fixed size; else None."""
        if name not in node.attrs:
            return None
        about = node.attrs.get_id(name)
        if about.shape == () and h5py.check_string_dtype(about.dtype):
            if about.get_type().is_variable_str():
                self._guard.check_attribute(name)
            return self._string(node.attrs[name])
        if about.shape is None or about.dtype.hasobject:
            return None
        return np.asarray(node.attrs[name]).tolist()

    def _leaf(self, node: Any, path: bytes) -> object:
        place, settings = self._source.place, node.id.get_create_plist()
        if settings.get_layout() == h5d.VIRTUAL or settings.get_external_count():
            return Unreadable(place, _OUTSIDE)
        if node.shape is None:
            return None
        try:
            stored = node.dtype
            if stored.hasobject and h5py.check_string_dtype(stored):
                return self._strings(node)
            self.declared += require_contained(node.id)
        except (Damage, TypeError) as error:
            return Unreadable(place, str(error))
        filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
        if len(set(filters)) < len(filters):
            return Unreadable(place, "it is compressed more than once")
        base, inner = stored.subdtype or (stored, ())
        spec = Spec((*node.shape, *inner), self._true_dtype(node, _bare(base)))
        offset = node.id.get_offset() if node.id.get_storage_size() else None
        if offset is not None and node.id.get_type() == h5t.py_create(stored, logical=True):
            return Strided(place, spec, Plain(self._source.part(offset, spec.nbytes)))
        if inner:
            return Unreadable(place, "its elements are arrays, stored in chunks")
        return _Dataset(self._source, path, spec, node.chunks)

    def _strings(self, node: Any) -> object:
        place = self._source.place
        try:
            return _read_strings(node, self._source, self._budget)
        except Unsupported as reason:
            return Unreadable(place, str(reason))
        except (Damage, OSError, RuntimeError, LookupError, zlib.error) as error:
            if getattr(error, "errno", None):  # of the disk or the network
                raise
            return Unreadable(place, str(error), damage=True)

    def _true_dtype(self, node: Any, dtype: DType) -> DType:
        """The real dtype. Keras stores bfloat16 and the like as bits, with a name attribute."""
        if dtype.kind not in "Vu" or dtype.names:
            return dtype
        name = self.attribute(node, "dtype")
        if name is None and self._keras and dtype == "V2":  # its legacy files name nothing
            name = "bfloat16"
        named = None if name is None else ml_dtype(str(name))
        return named if named is not None and named.itemsize == dtype.itemsize else dtype


def _claimed_lengths(references: Array, source: FileRange, width: int = _REFERENCE) -> int:
    """The bytes that the strings with these references claim together."""
    lengths = references.reshape(-1, width)[:, :4].copy().view("<u4")
    if lengths.max(initial=0) > source.size:
        raise Damage("a string declares more bytes than the file has")
    return int(lengths.sum(dtype="u8"))


class _GuardedStream:
    """The file object given to h5py, which checks variable-length strings before HDF5 uses them.

    HDF5 loops for ever on a heap whose entries do not add up. It also clears as much memory as a
    string claims, up to 4 GiB, before it looks at the heap.
    """

    def __init__(self, stream: io.BufferedReader[BlobStream], source: FileRange) -> None:
        self._stream, self._source = stream, source
        self.seek, self.tell, self.read = stream.seek, stream.tell, stream.read
        self._reads: list[tuple[int, int]] = []
        self._searched: dict[str, int] = {}

    def readinto(self, buffer: OutBuffer) -> int:
        start, count = self.tell(), self._stream.readinto(buffer)
        self._reads.append((start, count))
        if bytes(memoryview(buffer).cast("B")[:4]) == b"GCOL":
            self._check_heap(start)
        return count

    def _check_heap(self, start: int) -> None:
        size = int.from_bytes(self._source.read(start + 8, 8).data, "little")
        heap, at = self._source.part(start, size).read(0, size).data, _HEAP_HEADER
        while at + _HEAP_HEADER <= size:
            number, length = struct.unpack_from("<H6xQ", heap, at)
            # Entry 0 is the free space, whose length counts its header.
            at += _HEAP_HEADER + length + -length % 8 if number else length
            if at > size or (length < _HEAP_HEADER and not number):
                raise Damage("a heap of strings is malformed")

    def check_attribute(self, name: str) -> None:
        """Check the length of an open attribute that is one string.

        The library does not tell where an attribute lies, so we look for its name in what was read.
        """
        text = name.encode(errors="surrogateescape") + b"\0"
        # A version, flags, and the sizes of the name, the type and the shape that come next.
        sizes = b"." + re.escape(struct.pack("<H", len(text))) + b"(....)"
        message = re.compile(b"(?s)(?:([\1\2])%b|\3%b.)%b" % (sizes, sizes, re.escape(text)))
        reads, self._searched[name] = self._reads[self._searched.get(name, 0) :], len(self._reads)
        for start, count in reads:
            for found in message.finditer(self._source.read(start, count + len(text) + 9).data):
                parts = len(text), *struct.unpack("<HH", found[2] or found[3])
                padded = [n + -n % 8 if found[1] == b"\1" else n for n in parts]
                at = start + found.end() - len(text)
                if (self._source.read(at + padded[0], 1) & 15 == _VARIABLE).any():
                    run = self._source.part(at + sum(padded), _REFERENCE)
                    _claimed_lengths(run.read(0, _REFERENCE), self._source)


def _read_strings(node: Any, source: FileRange, budget: StringBudget) -> object:
    budget.take_strings(node.shape)
    if not node.size:
        return nested([], node.shape)
    width = 8 + node.file.id.get_create_plist().get_sizes()[0]  # a length, an address, a number
    settings = node.id.get_create_plist()
    runs = _references(node, width, source, budget)
    total = sum(_claimed_lengths(run, source, width) for run in runs)
    if settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        total += len(node.fillvalue or b"") * node.size
    budget.take_bytes(total)  # many strings can point to the same long text
    texts = [x.decode(errors="surrogateescape") for x in node[...].flat]
    return nested(texts, node.shape)


def _references(node: Any, width: int, source: FileRange, budget: StringBudget) -> Iterator[Array]:
    """The stored bytes that say where each string lies, and how long it is."""
    settings = node.id.get_create_plist()
    if settings.get_layout() == h5d.COMPACT:
        raise Unsupported("its strings are stored in its header, where we cannot check them")
    if settings.get_layout() != h5d.CHUNKED:
        if node.id.get_storage_size():
            run = source.part(node.id.get_offset(), node.size * width)
            yield run.read(0, run.size)
        return
    filters = [settings.get_filter(i) for i in range(settings.get_nfilters())]
    codes = [code for code, *_ in filters]
    if not set(codes) <= set(BUILT_IN_FILTERS):
        raise Unsupported("it needs a filter that is not built into h5py")
    if len(set(codes)) < len(codes) or {h5z.FILTER_DEFLATE, h5z.FILTER_LZF} <= set(codes):
        raise Unsupported("it is compressed more than once")
    size = math.prod(node.chunks) * width
    budget.take_bytes(max(size, _LEAST_CHUNK) * max(node.id.get_num_chunks(), 1))
    chunks: list[Any] = []
    node.id.chunk_iter(chunks.append)
    source.part(0, sum(chunk.size for chunk in chunks))
    for chunk in chunks:
        with h5py_lock():
            skipped, data = node.id.read_direct_chunk(chunk.chunk_offset)
        for i, (code, _, values, _) in reversed(list(enumerate(filters))):
            data = data if skipped >> i & 1 else _undo_filter(code, values, data, size)
        if len(data) != size:
            raise Damage("a chunk does not unpack to the size of its shape")
        yield np.frombuffer(data, np.uint8)


def _undo_filter(code: int, values: tuple[int, ...], data: bytes, size: int) -> bytes:
    """Undo one filter of a chunk. The library verifies any checksum later."""
    if code == h5z.FILTER_FLETCHER32:
        return data[:-4]
    if code == h5z.FILTER_DEFLATE:
        return zlib.decompressobj().decompress(data, size + 8)
    if code == h5z.FILTER_SHUFFLE:
        whole = len(data) - len(data) % values[0]
        planes = np.frombuffer(data, np.uint8, whole).reshape(values[0], -1)
        return planes.T.tobytes() + data[whole:]
    # h5py offers its LZF only through a dataset.
    with h5py_lock(), h5py.File(io.BytesIO(), "w") as scratch:
        dataset = scratch.create_dataset("chunk", (size,), "u1", chunks=(size,), compression="lzf")
        dataset.id.write_direct_chunk((0,), data)
        return bytes(dataset[...])
