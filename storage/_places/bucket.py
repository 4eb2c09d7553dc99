"""Writing to a bucket."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ...core._runtime.text import printable
from ...core._runtime.threads import run_all
from .._errors import CheckpointError, Damage, UsageError
from . import bucket_commit
from .bucket_client import Client
from .bucket_lease import Lease, lease
from .bucket_read import ReadableBucket
from .local_commit import ASIDE
from .protocol import (
    UNFINISHED,
    Buffer,
    CommitMarker,
    Options,
    Readable,
    Staging,
    Version,
    Writable,
    marked_among,
)

_SCHEMES = ("s3", "gs", "az")
_LOCK = ".pytree-lock"


def bucket_place(url: str, marker: CommitMarker, options: Options) -> BucketPlace:
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if scheme.lower() not in _SCHEMES:
        raise UsageError(
            f"{printable(scheme)}:// is not one of s3://, gs://, az://, hf:// and https://. "
            "Download the file first."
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
    return BucketPlace(Client(f"{scheme.lower()}://{bucket}", options), "/".join(parts), marker)


class BucketPlace(ReadableBucket, Writable):
    """A key or a prefix that can be written. `bucket_commit` makes each change all or nothing."""

    def holding_checkpoints(self, names: list[str]) -> list[str]:
        # Listed again: a mark comes before a folder's first object, and goes after its last.
        present = set(self.names())
        for name in present:
            if name.startswith(ASIDE) and (own := name.removeprefix(ASIDE)) not in present:
                old, step = printable(name), printable(own)
                raise CheckpointError(
                    f"{self} was copied while {step} was being replaced, so it lacks that step. "
                    f"Rename {old} to {step}, or copy the store again."
                )
        names = [name for name in names if name in present]
        marked = {name for name in names if UNFINISHED + name in present}
        # Pruning and rewinding leave empty folders at the ends, where a service keeps those.
        absent = self._absent({*marked, *sorted(names)[:1], *sorted(names)[-1:]})
        if absent - marked or bucket_commit.FOLDERS_STAY in present:
            absent |= self._absent(set(names) - absent)
        return [name for name in names if name not in absent]

    def _absent(self, names: set[str]) -> set[str]:
        kinds = run_all((self.child(name).kind for name in names), self.threads)
        return {name for name, kind in zip(names, kinds, strict=True) if kind is None}

    def staged_keys(self) -> list[str]:
        return [self._relative(key) for key in self.client.keys(self.key)]

    def keys(self) -> list[str]:
        found = self.staged_keys()
        return (
            [key for key in found if not self.marker.is_own(key)] if self.is_unfinished() else found
        )

    def write(self, key: str, data: Buffer, size: int | None = None) -> None:
        self.require_lease()
        self.client.put(self.at(key), _padded(data, size or 0))

    def share(self, key: str, data: Buffer, size: int, other: Readable, other_key: str) -> bool:
        assert isinstance(other, ReadableBucket)
        source, wanted = other.at(other_key), _padded(data, size)
        try:
            # Where the server's tag is an MD5, as it mostly is, that spares the download.
            meta = self.client.head(source)
            tag = (meta["e_tag"] if meta else None) or ""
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
            target = BucketPlace(self.client, self.key, self.marker, held)
            with (
                bucket_commit.stage_folder(target, check, shared=shared)
                if folder
                else bucket_commit.stage_file(target, check)
            ) as staging:
                yield staging

    def publish(self, key: str, data: bytes) -> None:
        self.write(key, data)

    def remove(self, *keys: str) -> None:
        for key in keys:
            self.require_lease()
            if self.client.head(self.at(key)):
                self.client.delete([self.at(key)])
            else:
                bucket_commit.remove_folder(self.child(key))

    def settled_versions(self) -> dict[str, Version | None]:
        return {key: x if x and x.tag else None for key, x in self.walk() if "/" not in key}

    @contextmanager
    def lock(self, prefix: str) -> Iterator[None]:
        with lease(self.client, self.at(_LOCK)) as held:
            self.held = held
            try:
                marked = marked_among(self.names())
                children = [self.child(name) for name in marked if name.startswith(prefix)]
                run_all((functools.partial(bucket_commit.tidy, x) for x in children), 1)
                yield
            finally:
                self.held = None


def _padded(data: Buffer, size: int) -> bytes:
    return bytes(data).ljust(size, b"\0")
