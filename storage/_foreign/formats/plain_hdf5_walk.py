"""The groups and datasets of a plain HDF5 file, as a tree of lazy arrays."""

from __future__ import annotations

import zlib
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5l, h5o, h5t

from ....core._arrays.dtypes import ml_dtype
from ....core._arrays.grid import BLOCK_BYTES, Box, Shape
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array, DType, Spec
from ....core._runtime.text import natural_key
from ..._errors import Damage, Refusal
from ..._limits import require_count, require_depth, require_proportion
from ..._native.hdf5_fallback import open_stream, require_contained
from ..._places.file_range import FileRange
from ..base import Foreign, ForeignArray, Unreadable, grouped
from ..byte_runs import Plain
from ..strided_array import Strided
from .plain_hdf5_strings import Guard, read_strings
from .plain_strings import Allowance, Unsupported

_MOST_ATTRIBUTES = 200  # of the root, which become the metadata
_LEAST_ENTRY = 8  # bytes that an entry takes in a file
_MOST_LINKS = 16  # soft ones on the way to a node, as in the library
_OUTSIDE = "it points to another file, and nothing outside a checkpoint is read"
_NOWHERE = "it is a link to nothing"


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
    with source.stream() as stream, open_stream(guard := Guard(stream, source)) as file:
        walk = _Walk(source, guard, keras="keras_version" in file.attrs)
        metadata = {name: walk.attribute(file, name) for name in [*file.attrs][:_MOST_ATTRIBUTES]}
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
        elif (followed := followed + 1) > _MOST_LINKS:
            raise Unsupported(_NOWHERE)
        else:
            target = node.id.links.get_val(part)
            left += [x for x in reversed(target.split(b"/")) if x not in (b"", b".")]
            node = node["/"] if target.startswith(b"/") else node
    return node


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _bare(dtype: DType) -> DType:
    """A dtype without the notes that h5py hangs on strings and enums."""
    return np.lib.format.drop_metadata(dtype)  # type: ignore[no-any-return,attr-defined,unused-ignore]


class _Walk:
    """One pass over a file's groups, which counts what they declare."""

    def __init__(self, source: FileRange, guard: Guard, *, keras: bool) -> None:
        self._source, self._guard, self._keras = source, guard, keras
        # By address, so that links to one dataset are tied; each with the entries below it.
        self._seen: dict[int, tuple[object, int]] = {}
        self._count = self._characters = self.declared = 0
        self._allowance = Allowance()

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
            return read_strings(node, self._source, self._allowance)
        except Unsupported as reason:
            return Unreadable(place, str(reason))
        except (Damage, OSError, RuntimeError, LookupError, zlib.error) as error:
            if getattr(error, "errno", None):  # of the disk or the network
                raise
            return Unreadable(place, str(error), damage=True)

    def _true_dtype(self, node: Any, dtype: DType) -> DType:
        """The dtype that is meant. Keras stores bfloat16 and its kin as bits, with their name."""
        if dtype.kind not in "Vu" or dtype.names:
            return dtype
        name = self.attribute(node, "dtype")
        if name is None and self._keras and dtype == "V2":  # its legacy files name nothing
            name = "bfloat16"
        named = None if name is None else ml_dtype(str(name))
        return named if named is not None and named.itemsize == dtype.itemsize else dtype
