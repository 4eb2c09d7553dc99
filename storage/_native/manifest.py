"""The manifest: writing it, and reading it as untrusted input. docs/format.md specifies it."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NotRequired, TypedDict, cast

import xxhash

from ...core._arrays.dispatch import LIBRARIES
from ...core._arrays.dtypes import dtype_from_json, dtype_to_json
from ...core._arrays.grid import SMALL_BYTES, Shape, grid_shape
from ...core._arrays.spec import Spec, checked_traits
from ...core._json.decode import MALFORMED, Decoder
from ...core._libraries.blame import library_fault
from ...core._runtime.gc_pause import collector_paused
from ...core._runtime.text import listing, printable
from .._errors import CheckpointError, CorruptCheckpointError, Damage, UnstorableError, unsupported
from .._limits import MAX_ARRAYS, MAX_ITEMS, MAX_MANIFEST
from .array_names import VALID
from .lineage import Lineage
from .per_process import PerProcess

VERSION = 1
CODECS = ("blosc", "deflate")
FEATURES = (*CODECS, "processes")
NONFINITE_RULE = 2
"""The version of the rule that counts leaves with NaN or Inf. Other versions' counts are unused."""

checksum = xxhash.xxh3_64_hexdigest
_START = '{"about":'
_ENTRY = '{"path":'
_BASE = re.compile(r',"base":"(\w{1,64})"', re.ASCII)


@dataclass(slots=True, eq=False)
class Entry:
    """One stored array.

    Attributes:
        aliases: The stored names of the paths tied to it.
        offset: In HDF5, where its bytes start.
        extents: In compressed HDF5, the offset and the size of each chunk.
        small_bytes: Once it is parsed, its bytes if it is read among other small arrays; else 0.
    """

    path: str
    name: str
    spec: Spec
    cell: Shape
    checksums: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    codec: str | None = None
    offset: int | None = None
    extents: list[list[int]] | None = None
    stats: object = None
    small_bytes: int = 0

    @property
    def chunk_count(self) -> int:
        spec = self.spec
        if self.cell == spec.shape:
            return 1 if spec.dtype.itemsize else 0
        return math.prod(grid_shape(spec.shape, self.cell)) if spec.dtype.itemsize else 0

    @property
    def cell_bytes(self) -> int:
        return math.prod(self.cell) * self.spec.dtype.itemsize

    def to_json(self) -> dict[str, object]:
        spec = self.spec
        fields: dict[str, object] = {
            "path": self.path,
            "name": self.name,
            "dtype": dtype_to_json(spec.dtype),
            "shape": spec.shape,
            "library": spec.library,
            "chunks": self.cell,
            "checksums": self.checksums,
        }
        if spec.traits:
            fields["traits"] = spec.traits
        for name in ("aliases", "codec", "offset", "extents", "stats"):
            if value := getattr(self, name):
                fields[name] = value
        return fields


class _EntryJson(TypedDict):
    """An entry as a manifest should hold it. `_entries` checks that it does."""

    path: str
    name: str
    dtype: object
    shape: list[int]
    library: str
    chunks: list[int]
    checksums: list[str]
    traits: NotRequired[object]
    aliases: NotRequired[list[str]]
    codec: NotRequired[str]
    offset: NotRequired[int]
    extents: NotRequired[list[list[int]]]
    stats: NotRequired[object]


def _lengths(values: Sequence[int], least: int) -> Shape:
    for n in values:
        if type(n) is not int or not least <= n < 1 << 62:
            raise ValueError("a length or an offset is out of range")
    if len(values) > 64:
        raise ValueError("an array has more than 64 axes")
    return tuple(values)


_Grid = tuple[Spec, Shape, int, int]
"""An array's spec, the shape of its chunks, their number, and its `small_bytes`."""


def _checked_grid(fields: _EntryJson) -> _Grid:
    shape, dtype = _lengths(fields["shape"], 0), dtype_from_json(fields["dtype"])
    cell = _lengths(fields["chunks"], 1)
    spec = Spec(shape, dtype, fields["library"], checked_traits(fields.get("traits"), shape))
    if spec.library not in LIBRARIES or dtype.subdtype:
        raise ValueError(f"{fields['name']!r} has an unknown library or dtype")
    if cell != shape or not dtype.itemsize:
        fits = all(c <= max(n, 1) for c, n in zip(cell, shape, strict=True))
        if not fits or math.prod(filter(None, shape)) * (dtype.itemsize or 1) >= 1 << 62:
            raise ValueError(f"the chunks of {fields['name']!r} do not fit its shape")
    # A copy of a structured array would skip the padding between its fields.
    is_small = cell == shape and spec.nbytes <= SMALL_BYTES and dtype.names is None
    return spec, cell, Entry("", "", spec, cell).chunk_count, spec.nbytes if is_small else 0


def _grids(records: list[_EntryJson]) -> Iterator[_Grid]:
    """`_checked_grid` for each record. Most arrays are alike, so the last few are cached."""
    cache = deque[tuple[object, _Grid]](maxlen=16)
    for x in records:
        described = x["shape"], x["chunks"], x["dtype"], x["library"], x.get("traits")
        for known, grid in cache:  # noqa: B007 - the one that matches is used below
            if known == described:
                break
        else:
            cache.appendleft((described, grid := _checked_grid(x)))
        yield grid


def _entries(records: list[_EntryJson]) -> list[Entry]:
    """The validated entries. Each field is checked for all of them at once."""
    if not records:
        return []
    specs, cells, counts, small = zip(*_grids(records), strict=True)
    paths, names, sums = ([*map(itemgetter(key), records)] for key in ("path", "name", "checksums"))
    aliases, codecs, offsets, extents, stats = (
        [*map(dict.get, cast("list[Any]", records), itertools.repeat(key))]
        for key in ("aliases", "codec", "offset", "extents", "stats")
    )
    "".join([*paths, *itertools.chain.from_iterable(sums)])  # raises unless all are text
    stored = itertools.chain(names, *filter(None, aliases))
    for name in itertools.filterfalse(VALID.fullmatch, stored):
        raise ValueError(f"the name {name!r} is not allowed")
    for codec in {*codecs} - {None, *CODECS}:
        raise ValueError(f"{names[codecs.index(codec)]!r} has an unknown codec")
    if {*map(type, sums)} != {list} or (*map(len, sums),) != counts:
        raise ValueError("an array does not have one checksum for each chunk")
    rest = [x or [] for x in aliases], codecs, offsets, extents, stats, small
    return [*map(Entry, paths, names, specs, cells, sums, *rest)]


@dataclass(frozen=True)
class About:
    """The part of a manifest that a store's log reads."""

    id: str
    time: float
    step: int | None
    metrics: dict[str, float]
    nbytes: int
    new_bytes: int
    nonfinite: int | None
    lineage: Lineage
    copy_of: str = ""


@dataclass(frozen=True)
class Manifest:
    """A parsed manifest.

    `tree`, `metadata` and `models` are still JSON. `base` is any folder that holds the arrays.
    `processes` has the values in which the processes of a save differed, if they did.
    """

    about: About
    tree: object
    metadata: object
    entries: list[Entry]
    base: str = ""
    processes: PerProcess | None = None
    models: Any = ()


def count_items(text: str | bytes | bytearray) -> int:
    """About the number of values in some JSON."""
    return sum(map(text.count, ",[{")) if isinstance(text, str) else sum(map(text.count, b",[{"))


def _too_large(text: bytes | bytearray) -> str | None:
    if len(text) > MAX_MANIFEST:
        return f"has {len(text):,} bytes, past the limit of {MAX_MANIFEST:,}"
    if len(text) > MAX_ITEMS and count_items(text) > MAX_ITEMS:
        return f"has more than the limit of {MAX_ITEMS:,} items"
    return None


def dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def require_room(text: bytes) -> bytes:
    if reason := _too_large(text):
        raise UnstorableError(
            f"The manifest {reason}. It holds every leaf that is not an array: "
            "keep long lists and large bytes as NumPy arrays."
        )
    return text


@collector_paused()
def render(
    about: dict[str, object],
    tree: str,
    metadata: str,
    entries: list[Entry],
    base: str = "",
    *,
    processes: PerProcess | None = None,
    models: str = "",
) -> bytes:
    """The manifest's bytes, given the tree, the metadata and any models as JSON text."""
    needs = sorted({entry.codec for entry in entries if entry.codec})
    after = ""
    if processes:
        needs.append("processes")
        after = f',"processes":{dumps(processes.to_json())}'
    if models:
        after += f',"models":{models}'
    head = dumps({"version": VERSION, "requires": needs, **about})
    arrays = dumps([entry.to_json() for entry in entries])
    under = f',"base":{dumps(base)}' if base else ""
    text = f'{_START}{head}{under},"metadata":{metadata},"tree":{tree},"arrays":{arrays}{after}}}'
    return require_room(text.encode("ascii"))


@contextmanager
def parsing(where: object) -> Iterator[None]:
    """Report errors as a damaged manifest, unless a broken library caused them."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        if fault := library_fault(error):
            raise unsupported(where, fault) from error
        if not isinstance(error, (Damage, *MALFORMED)):
            raise
        reason = str(error) if type(error) in (Damage, ValueError) else repr(error)
        if isinstance(error, RecursionError):
            reason = "it is nested deeper than the limit"
        raise CorruptCheckpointError(
            f"The manifest of {where} is damaged or malformed: {printable(reason[:300])}. "
            "Use another copy or an earlier step."
        ) from error


def checked(text: bytes | bytearray, expected: str) -> str:
    if reason := _too_large(text):
        raise Damage(f"it {reason}")
    if checksum(text) != expected:
        raise Damage("its checksum does not match")
    return text.decode("ascii")


def parse_about(text: str, where: object) -> About:
    """Read only the start of a manifest."""
    if not text.startswith(_START):
        raise ValueError('it does not start with "about"')
    head = json.JSONDecoder().raw_decode(text, len(_START))[0]
    unknown = [printable(name) for name in head["requires"] if name not in FEATURES]
    if int.__index__(head["version"]) > VERSION or unknown:
        needs = listing(unknown) or f"format version {head['version']}"
        raise CheckpointError(f"{where} needs {needs}. Upgrade pytree-nb to read it.")
    decoder = Decoder()
    metrics = {name: decoder.value(value) for name, value in dict.items(head["metrics"])}
    for metric in metrics.values():
        if type(metric) not in (int, float):
            raise ValueError("a metric is not a number")
        float(metric)  # raises for an integer that is too large
    if head["version"] < 1 or not 0 <= head["time"] < 2**35 or type(head["id"]) is not str:
        raise ValueError("its version, time or id is out of range")
    step = None if head["step"] is None else _lengths([head["step"]], 0)[0]
    nbytes, new, count = _lengths([head["nbytes"], head["new_bytes"], head["nonfinite"]], 0)
    nonfinite = count if head.get("nonfinite_rule") == NONFINITE_RULE else None
    time, given = float(head["time"]), head.get("lineage")
    lineage = Lineage.from_json(given) if given else Lineage("", min(int(time * 1e9), 2**62))
    copy_of = str(head.get("copy_of", ""))
    return About(head["id"], time, step, metrics, nbytes, new, nonfinite, lineage, copy_of)


def parse(text: str, where: object) -> Manifest:
    about = parse_about(text, where)
    document = json.loads(text)
    if len(document["arrays"]) > MAX_ARRAYS:
        raise ValueError(f"it lists more than the limit of {MAX_ARRAYS:,} arrays")
    entries = _entries(document["arrays"])
    if len({entry.name.lower() for entry in entries}) < len(entries):
        raise ValueError("two arrays have the same name")
    given = document.get("processes")
    processes = None if given is None else PerProcess.from_json(given, len(entries))
    tree, metadata, models = document["tree"], document["metadata"], document.get("models", ())
    return Manifest(about, tree, metadata, entries, parse_base(text), processes, models)


class ManifestParts:
    """A manifest that is parsed on demand, one entry at a time.

    It needs the key order that `render` writes. For any other it raises one of `MALFORMED`, and the
    caller falls back on `parse`.
    """

    def __init__(self, text: str, where: object) -> None:
        parse_about(text, where)
        scan = json.JSONDecoder().raw_decode
        end = scan(text, len(_START))[1]
        if base := _BASE.match(text, end):
            end = base.end()
        end = scan(text, _skip_key(text, end, "metadata"))[1]
        self.tree, end = scan(text, start := _skip_key(text, end, "tree"))
        self.tree_text = text[start:end]
        # In JSON no string holds a bare quote, and no part of an entry has a key "path".
        self._entries = text[_skip_key(text, end, "arrays") :].split(_ENTRY)[1:]

    def entry(self, place: int) -> Entry:
        fields = json.JSONDecoder().raw_decode(_ENTRY + self._entries[place])[0]
        return _entries([fields])[0]


def _skip_key(text: str, at: int, key: str) -> int:
    if not text.startswith(lead := f',"{key}":', at):
        raise ValueError(f"{key} is not in its usual place")
    return at + len(lead)


def parse_base(text: str) -> str:
    """The folder that holds the arrays, which follows "about" if there is one."""
    end = json.JSONDecoder().raw_decode(text, len(_START))[1]
    found = _BASE.match(text, end)
    return found[1] if found else ""
