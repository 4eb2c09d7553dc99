"""Reading chunks: each is checked, and a failure is told apart from a replaced checkpoint."""

from __future__ import annotations

import errno
import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, suppress

from ...core._arrays.grid import Box
from ...core._arrays.lazy import StatsCache
from ...core._arrays.spec import Array
from .._errors import CorruptCheckpointError, Damage, replaced
from .._look_again import SWAP_TRIES, look_again
from .._places.protocol import Readable
from .._places.schemes import is_on_web
from .layouts import manifest_at
from .manifest import Entry, Manifest, checksum, parse_about, parse_base, parsing
from .protocol import ChunkFinder, ChunkSource, Layout

_SIGNS_OF_DAMAGE = (errno.ELOOP, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.ENAMETOOLONG)


def reason_of(error: Damage | OSError) -> str:
    """What is wrong with a chunk. An error that says nothing about the chunk is raised again."""
    if isinstance(error, Damage):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return "a file of it is missing"
    if error.errno in _SIGNS_OF_DAMAGE:
        return str(error.strerror)
    raise error


class Origin:
    """The checkpoint that a manifest came from. It holds no file open, and can be pickled.

    Attributes:
        stamp: That of the manifest's file, when it was last read.
        cache: For the statistics that the manifest lacks.
        remote: Whether reading its arrays downloads them. A bucket of ours does not count.
    """

    def __init__(
        self,
        place: Readable,
        layout: Layout,
        manifest: Manifest,
        stamp: Hashable,
        cache: StatsCache | None,
    ) -> None:
        self.place, self.layout, self.stamp, self.cache = place, layout, stamp, cache
        self._identity, self.base = manifest.about.id, manifest.base
        self.remote = is_on_web(place.path) and place.needs_download()
        self.first_finder = 0

    def confirm(self) -> Readable:
        """Where it is now. Raises if it has been replaced or deleted."""
        return look_again(self._find, SWAP_TRIES)

    def _find(self) -> Readable:
        place, text = self.place.readable(), None
        try:
            if kind := place.kind():
                stamp, text = place.stamp(self.layout.manifest_key), manifest_at(place, kind)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except CorruptCheckpointError:  # the chunks' checksums still decide
            return place
        with parsing(place):
            if text is None or parse_about(text, place).id != self._identity:
                raise replaced(self.place)
            self.stamp, self.base = stamp, parse_base(text)
        return place

    def current(self) -> Readable:
        """As `confirm`, but the manifest is read only if its file looks different."""
        try:
            if self.place.stamp(self.layout.manifest_key) == self.stamp:
                return self.place
        except (FileNotFoundError, NotADirectoryError):
            pass
        return self.confirm()


class ChunkReader:
    """Reads and checks chunks during one call, from any number of threads."""

    def __init__(self, origin: Origin, verify: bool = True) -> None:
        self._origin, self._verify = origin, verify
        self._readers = ExitStack()
        self._asking = threading.Lock()
        self._confirmed = False
        try:
            self._connect(origin.current())
        except FileNotFoundError:
            self._connect(origin.confirm())

    def _connect(self, place: Readable) -> None:
        self._at = place.path, self._origin.base
        self.reader = self._origin.layout.reader(place, self._origin.base)
        self._readers.callback(self.reader.close)
        self._finders: tuple[ChunkFinder, ...] = self.reader.finders()

    def __enter__(self) -> ChunkReader:
        return self

    def __exit__(self, *_: object) -> None:
        self._readers.close()

    def _moved(self, since: ChunkSource) -> bool:
        """After a failure: whether the checkpoint has moved, so that another try is worthwhile."""
        with self._asking:
            if self.reader is since:
                # Where clocks are coarse, a new file can have the stamp of the one before.
                trusted = self._confirmed and self._origin.stamp
                place = self._origin.current() if trusted else self._origin.confirm()
                self._confirmed = True
                if (place.path, self._origin.base) != self._at:
                    self._connect(place)
            return self.reader is not since

    def _in_order(self) -> tuple[ChunkFinder, ...]:
        return self._finders[::-1] if self._origin.first_finder else self._finders

    def require(self, entry: Entry, box: Box) -> None:
        reader, reasons = self.reader, []
        for finder in self._in_order():
            try:
                return finder.require(entry, box)
            except (Damage, OSError) as error:
                reasons.append(reason_of(error))
        if not self._moved(reader):
            raise Damage(reasons[0])
        self.require(entry, box)

    def fetch(self, entry: Entry, number: int, box: Box, out: Array) -> None:
        """Fill `out` with one chunk's bytes, or raise `Damage`."""
        reader, reasons, complete = self.reader, [], []
        for finder in self._in_order():
            try:
                finder.read(entry, number, box, out)
            except (Damage, OSError) as error:
                reasons.append(reason_of(error))
                continue
            if checksum(out.data) == entry.checksums[number]:
                if reasons:
                    self._origin.first_finder = self._finders.index(finder)
                return
            reasons.append("its checksum does not match")
            complete.append(finder)
        if self._moved(reader):
            return self.fetch(entry, number, box, out)
        if self._verify or not complete:
            raise Damage(reasons[0])
        # The last finder is the one that follows a repacked file.
        max(complete, key=self._finders.index).read(entry, number, box, out)

    def fetch_small(self, entries: list[Entry]) -> Iterator[memoryview | None]:
        """The checked bytes of arrays of one chunk; or None for one that is left to `fetch`."""
        done = 0
        with suppress(OSError):
            for data in () if self._origin.first_finder else self.reader.read_small(entries):
                sound = data is not None and checksum(data) == entries[done].checksums[0]
                done += 1
                yield data if sound else None
        yield from [None] * (len(entries) - done)

    def require_plain(self, entry: Entry) -> None:
        """Raise unless the format's own library would see this array, too."""
        reader = self.reader
        try:
            reader.require_plain(entry)
        except (Damage, OSError) as error:
            if not self._moved(reader):
                raise Damage(reason_of(error)) from None
            self.require_plain(entry)
