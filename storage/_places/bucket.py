"""A place in a bucket."""

from __future__ import annotations

import errno
import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from ...core._runtime.text import printable
from ...core._runtime.threads import run_all
from .._errors import Damage, UsageError
from .._native.zarr_layout import ROOT
from . import bucket_commit
from .bucket_client import Client, Conflict
from .bucket_commit import UNFINISHED
from .bucket_lease import Lease, lease

if TYPE_CHECKING:
    from .protocol import Options, Place, Staging

_SCHEMES = ("s3", "gs", "az")
_LOCK = ".pytree-lock"
_PAGE = 64 << 10


def bucket_place(url: str, options: Options) -> BucketPlace:
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if scheme.lower() not in _SCHEMES:
        raise UsageError(
            f"{printable(scheme)}:// is not one of s3://, gs:// and az://. Download the file first."
        )
    if not re.fullmatch(r"[\w.$-]+", bucket) or re.search(r"\?.*=", key):
        # The URL is not repeated, since what is wrong with it may be a secret.
        raise UsageError(
            f"A URL is {scheme}://bucket/path and no more. "
            "Credentials go in the cloud's usual settings, or in storage_options=."
        )
    parts = [part for part in key.split("/") if part not in ("", ".")]
    if ".." in parts or not key.isprintable():
        raise UsageError(f"{url!r} has '..' or a control character, which no key may have.")
    return BucketPlace(Client(f"{scheme.lower()}://{bucket}", options), "/".join(parts))


class BucketPlace:
    """`held` is the lease under which it may be written, in the process that took that."""

    threads = 16

    def __init__(self, client: Client, key: str, held: Lease | None = None) -> None:
        self.client, self.key, self.held = client, key, held

    def __str__(self) -> str:
        return printable(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketPlace, (self.client, self.key)

    @property
    def path(self) -> str:
        return f"{self.client.root}/{self.key}".rstrip("/")

    def at(self, key: str) -> str:
        return f"{self.key}/{key}".strip("/")

    def beside(self, prefix: str) -> str:
        parent, slash, name = self.key.rpartition("/")
        return f"{parent}{slash}{prefix}{name}"

    def child(self, key: str) -> BucketPlace:
        return BucketPlace(self.client, self.at(key), self.held)

    def readable(self) -> BucketPlace:
        return self

    def is_unfinished(self) -> bool:
        return self.client.head(self.beside(UNFINISHED)) is not None

    def kind(self) -> str | None:
        if self.key and self.client.head(self.key):
            return "file"
        if self.client.head(self.at(ROOT)):
            return "folder"
        if not self.client.names(self.key) or self.is_unfinished():
            # The write may have ended since its root was looked for.
            return "folder" if self.client.head(self.at(ROOT)) else None
        return "folder"

    def stamp(self, key: str) -> None:
        return None

    def names(self) -> list[str]:
        return self.client.names(self.key)

    def holding_checkpoints(self, names: list[str]) -> list[str]:
        # Listed again: a mark comes before a step's first object, and goes after its last.
        present = set(self.names())
        doubtful = [x for x in names if UNFINISHED + x in present or x == max(names)]
        absent = {name for name in doubtful if self.child(name).kind() is None}
        return [name for name in names if name in present and name not in absent]

    def staged_keys(self) -> list[str]:
        return [key[len(self.key) :].lstrip("/") for key in self.client.keys(self.key)]

    def keys(self) -> list[str]:
        found = self.staged_keys()
        return (
            [key for key in found if not bucket_commit.is_own(key)]
            if self.is_unfinished()
            else found
        )

    def open(self) -> _Object:
        return _Object(self.client, self.key)

    def read(self, key: str, limit: int) -> bytes:
        meta, data = self.client.get(self.at(key), limit)
        if data is None:
            raise Damage(f"{key} has {meta['size']:,} bytes, past the limit of {limit:,}")
        return bytes(data)

    def read_into(self, key: str, buffer: Any, size: int) -> None:
        meta, data = self.client.get(self.at(key), size)
        if data is None or len(data) != size:
            raise Damage(f"a chunk has {meta['size']:,} bytes instead of {size:,}")
        memoryview(buffer)[:] = data[: len(buffer)]

    def total_size(self, folder: str, keys: list[str]) -> None:
        return None

    def require_lease(self) -> None:
        if self.held is not None:
            self.held.require()

    def write(self, key: str, data: Any, size: int | None = None) -> None:
        self.require_lease()
        self.client.put(self.at(key), _padded(data, size or 0))

    def share(self, key: str, data: Any, size: int, other: Place, other_key: str) -> bool:
        assert isinstance(other, BucketPlace)
        source, wanted = other.at(other_key), _padded(data, size)
        try:
            # Where the server's tag is an MD5, as it mostly is, that spares the download.
            tag = (self.client.head(source) or {}).get("e_tag") or ""
            vouched = tag.strip('"') == hashlib.md5(wanted, usedforsecurity=False).hexdigest()
            if not vouched and other.read(other_key, size) != wanted:
                return False
            self.require_lease()
            self.client.copy(source, self.at(key))
        except (FileNotFoundError, Damage):
            return False
        return True

    def flush(self) -> None:
        """An object is durable when its put returns."""

    def _leased(self) -> AbstractContextManager[Lease]:
        return nullcontext(self.held) if self.held else lease(self.client, self.beside(f"{_LOCK}-"))

    @contextmanager
    def stage(
        self, *, folder: bool, check: Callable[[], bool], shared: bool = False
    ) -> Iterator[Staging]:
        with self._leased() as held:
            target = BucketPlace(self.client, self.key, held)
            stage_folder = functools.partial(bucket_commit.stage_folder, shared=shared)
            start = stage_folder if folder else bucket_commit.stage_file
            with start(target, check) as staging:
                yield staging

    def publish(self, key: str, data: bytes) -> None:
        self.write(key, data)

    def remove(self, key: str) -> None:
        self.require_lease()
        if self.client.head(self.at(key)):
            self.client.delete([self.at(key)])
        else:
            bucket_commit.remove_folder(self.child(key))

    @contextmanager
    def lock(self) -> Iterator[None]:
        with lease(self.client, self.at(_LOCK)) as held:
            self.held = held
            try:
                marks = [name for name in self.names() if name.startswith(f"{UNFINISHED}step-")]
                steps = [self.child(name.removeprefix(UNFINISHED)) for name in marks]
                run_all((functools.partial(bucket_commit.tidy, step) for step in steps), 1)
                yield
            finally:
                self.held = None


def _padded(data: Any, size: int) -> bytes:
    return bytes(data).ljust(size, b"\0")


class _Object:
    """One version of an object, read in ranges."""

    def __init__(self, client: Client, key: str) -> None:
        if (meta := client.head(key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object")
        self._client, self._key, self._tag = client, key, meta["e_tag"]
        self.size: int = meta["size"]
        # HDF5's own structures, and small arrays, lie close together.
        self._page = functools.lru_cache(maxsize=64)(lambda n: self._range(n * _PAGE, _PAGE))

    def _range(self, start: int, length: int) -> memoryview:
        span = start, min(start + length, self.size)
        try:
            data = self._client.get(self._key, length, range=span, if_match=self._tag)[1]
        except Conflict:
            raise FileNotFoundError(errno.ENOENT, "The object was replaced") from None
        return data or memoryview(b"")

    def read_into(self, buffer: Any, offset: int) -> int:
        out = memoryview(buffer)
        if offset >= self.size or not len(out):
            return 0
        page, start = divmod(offset, _PAGE)
        if start + len(out) <= _PAGE:
            data = self._page(page)[start : start + len(out)]
        else:
            data = self._range(offset, len(out))
        out[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._page.cache_clear()
