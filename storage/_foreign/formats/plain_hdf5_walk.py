"""The groups and datasets of a plain HDF5 file, as a tree of lazy arrays."""

from __future__ import annotations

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
from ..._native.hdf5_fallback import require_contained
from ..._places.file_range import FileRange
from ..base import Foreign, ForeignArray, Unreadable, grouped
from ..byte_runs import Plain
from ..strided_array import Strided
from .plain_hdf5_guard import Guard

_MOST_ATTRIBUTES = 200  # of the root, which become the metadata
_LEAST_ENTRY = 8  # bytes that an entry takes in a file
_MOST_STRINGS = 10_000  # in one dataset; they are read when the file is opened


class _Dataset(ForeignArray):
    """A dataset whose bytes only the library can find or convert."""

    def __init__(self, source: FileRange, name: bytes, spec: Spec, chunk: Shape | None) -> None:
        cell = chunk and grouped(spec.shape, chunk, spec.dtype.itemsize, BLOCK_BYTES)
        super().__init__(source.shown, spec, cell)
        self._source, self._name = source, name

    def _open(self) -> Reader:
        def read(box: Box) -> Array:
            with self._source.stream() as stream, h5py.File(stream, "r") as file:
                values: Array = np.asarray(file[self._name][(*box, ...)])
            return values.view(self.dtype)

        return read


def open_hdf5(source: FileRange) -> Foreign:
    with source.stream() as stream, h5py.File(guard := Guard(stream, source), "r") as file:
        walk = _Walk(source, guard, keras="keras_version" in file.attrs)
        metadata = {name: walk.attribute(file, name) for name in [*file.attrs][:_MOST_ATTRIBUTES]}
        # Before any link is followed, since a soft link may lead through one of these.
        for name, kind in _links(file):
            if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
                raise _outside(name)
        tree = walk.node(file["/"], b"")
    require_proportion(walk.declared, source.size)
    return Foreign(tree, "hdf5", {k: v for k, v in metadata.items() if v is not None})


def _links(file: Any) -> list[tuple[bytes, int]]:
    found: list[tuple[bytes, int]] = []
    file.id.links.visit(lambda name, info: found.append((name, info.type)), info=True)
    return found


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _outside(name: bytes) -> Refusal:
    return Refusal(
        f"points to another file at {_text(name).lstrip('/')!r}, "
        "and nothing outside a checkpoint is read."
    )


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

    def node(self, node: Any, path: bytes) -> object:
        address = h5o.get_info(node.id).addr
        if address in self._seen:
            self._add(self._seen[address][1])
        elif isinstance(node, h5py.Group):
            circle = Unreadable(self._source.shown, "it is a link to a group that contains it")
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
                node = group[name]
            except (KeyError, RuntimeError) as error:
                soft = group.id.links.get_info(name).type == h5l.TYPE_SOFT
                reason = "it is a link to nothing" if soft else f"HDF5 says: {error}"
                tree[_text(name)] = Unreadable(self._source.shown, reason, damage=not soft)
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
        shown, settings = self._source.shown, node.id.get_create_plist()
        if settings.get_layout() == h5d.VIRTUAL or settings.get_external_count():
            raise _outside(path)
        if node.shape is None:
            return None
        try:
            stored = node.dtype
            if stored.hasobject and h5py.check_string_dtype(stored):
                return self._strings(node)
            self.declared += require_contained(node.id)
        except (Damage, TypeError) as error:
            return Unreadable(shown, str(error))
        filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
        if len(set(filters)) < len(filters):
            return Unreadable(shown, "it is compressed more than once")
        base, inner = stored.subdtype or (stored, ())
        spec = Spec((*node.shape, *inner), self._true_dtype(node, _bare(base)))
        offset = node.id.get_offset() if node.id.get_storage_size() else None
        if offset is not None and node.id.get_type() == h5t.py_create(stored, logical=True):
            return Strided(shown, spec, Plain(self._source.part(offset, spec.nbytes)))
        if inner:
            return Unreadable(shown, "its elements are arrays, stored in chunks")
        return _Dataset(self._source, path, spec, node.chunks)

    def _strings(self, node: Any) -> object:
        if node.size > _MOST_STRINGS or 0 in node.shape[1:]:
            raise Damage(f"it has more than the limit of {_MOST_STRINGS:,} strings")
        if node.size and node.id.get_offset() is None:
            raise Damage("its strings are stored in chunks, or were never written")
        self._guard.check_strings(node.id.get_offset() or 0, node.size)
        self._add(node.size)
        texts = [self._string(node[index]) for index in np.ndindex(node.shape)]
        return np.array(texts, object).reshape(node.shape).tolist()

    def _true_dtype(self, node: Any, dtype: DType) -> DType:
        """The dtype that is meant. Keras stores bfloat16 and its kin as bits, with their name."""
        if dtype.kind not in "Vu" or dtype.names:
            return dtype
        name = self.attribute(node, "dtype")
        if name is None and self._keras and dtype == "V2":  # its legacy files name nothing
            name = "bfloat16"
        named = None if name is None else ml_dtype(str(name))
        return named if named is not None and named.itemsize == dtype.itemsize else dtype
