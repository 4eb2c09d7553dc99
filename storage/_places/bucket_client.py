"""The requests to a bucket, through obstore, with retries and timeouts."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypedDict, TypeVar

from .._errors import UsageError
from .bucket_failures import PutConflict, RequestTimeout, WrongRegion, failure_of
from .bucket_settings import BucketSettings
from .http_client import TransientError, with_retries
from .protocol import Options

TIMEOUTS = (30.0, 120.0, 600.0)
"""A request's timeouts in seconds. The first is short to catch a stall; a slow link gets more."""

_obstore_pid: int | None = None
_UPLOAD_MARK = "pytreeupload"  # Azure allows no dash in such a name, and some proxies no underscore

T = TypeVar("T")


class PutResult(TypedDict):
    """obstore's result of a put."""

    e_tag: str | None
    version: str | None


class ObjectMeta(PutResult):
    """obstore's metadata of an object."""

    path: str
    size: int


ObjectVersion = dict[str, str]
Condition = Literal["create", "overwrite"] | ObjectVersion
"""The precondition of a put: no object, anything, or one version."""


def _refuse_forked_child(root: str) -> None:
    """obstore starts its threads once. A forked child has none, and would wait for ever."""
    global _obstore_pid
    _obstore_pid = _obstore_pid or os.getpid()
    if _obstore_pid != os.getpid():
        raise UsageError(
            f"{root} cannot be reached from a process that was forked after its parent had used a "
            "bucket. Start workers with 'spawn', as in "
            "ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn')) or "
            "DataLoader(data, num_workers=2, multiprocessing_context='spawn')."
        )


class Client:
    """The requests to one bucket, such as "s3://bucket". It can be pickled, for an executor.

    Attributes:
        keeps_folders: Whether a folder is still listed once its objects are gone; None until seen.
    """

    def __init__(self, root: str, options: Options) -> None:
        self.root, self._settings = root, BucketSettings(root, options)
        self.keeps_folders: bool | None = None
        self._first_timeout = 0
        self._settings.store(TIMEOUTS[0])  # wrong settings are refused here

    def __reduce__(self) -> tuple[object, ...]:
        return Client, (self.root, self._settings.options)

    def _once(self, request: Callable[[Any], T], seconds: float, *, retries: bool = True) -> T:
        from obstore.exceptions import BaseError

        _refuse_forked_child(self.root)
        store = self._settings.store(seconds, retries=retries)
        try:
            return request(store)
        except (BaseError, OSError, ValueError) as error:
            failure = failure_of(error, self._settings.secrets())
        raise failure from None

    def _retrying(self, request: Callable[[Any], T]) -> T:
        """Send an idempotent request, and retry transient failures."""
        return with_retries(lambda: self._with_timeouts(request))

    def _with_timeouts(self, request: Callable[[Any], T]) -> T:
        """Send a request. Resend it after a timeout with a longer one, or to the right region."""
        limit, moved = self._first_timeout, False
        while True:
            began = time.monotonic()
            try:
                result = self._once(request, TIMEOUTS[limit])
            except (ConnectionError, TransientError) as failure:
                is_late = (
                    isinstance(failure, RequestTimeout)
                    or time.monotonic() - began > TIMEOUTS[limit]
                )
                if isinstance(failure, WrongRegion) and not moved:
                    self._settings.move_to(failure.region)
                    moved = True
                elif is_late and limit + 1 < len(TIMEOUTS):
                    limit += 1
                else:
                    raise
            else:
                if limit and time.monotonic() - began > TIMEOUTS[limit - 1]:  # the link is slow
                    self._first_timeout = limit
                return result

    def head(self, key: str) -> ObjectMeta | None:
        try:
            meta: ObjectMeta = self._retrying(lambda store: store.head(key))
        except FileNotFoundError:
            return None
        return meta

    def get(self, key: str, limit: int, **options: object) -> tuple[ObjectMeta, memoryview | None]:
        """An object's metadata, and its bytes unless there are more than `limit`."""

        def request(store: Any) -> tuple[ObjectMeta, memoryview | None]:
            result = store.get(key, options=options)
            meta, (start, end) = result.meta, result.range
            return meta, memoryview(result.bytes()) if end - start <= limit else None

        return self._retrying(request)

    def put(self, key: str, data: bytes, mode: Condition = "overwrite") -> ObjectVersion:
        """Write an object if `mode` holds, and give its new version."""
        try:
            return version_of(
                self._retrying(lambda s: s.put(key, data, mode=mode, use_multipart=False))
            )
        except PutConflict:
            # A put whose response was lost is retried, and then conflicts with itself.
            try:
                meta, held = self.get(key, len(data))
            except FileNotFoundError:
                raise PutConflict(errno.EEXIST, "Another writer changed it") from None
            if held is None or bytes(held) != bytes(data):
                raise
            return version_of(meta)

    def upload(self, key: str, parts: Callable[[], Iterator[bytes]], part_size: int) -> None:
        mark = {_UPLOAD_MARK: os.urandom(16).hex()}

        def request(store: Any) -> None:
            try:
                store.put(key, parts(), chunk_size=part_size, max_concurrency=8, attributes=mark)
            except Exception:
                # If only the last response was lost, the object is there.
                if not mark.items() <= self._attributes(key).items():
                    raise

        self._retrying(request)

    def _attributes(self, key: str) -> dict[str, str]:
        try:
            return dict(
                self._retrying(lambda store: store.get(key, options={"head": True}).attributes)
            )
        except OSError:
            return {}

    def copy(self, source: str, target: str) -> None:
        """Copy an object. Any object at `target` may be missing for a moment."""
        try:
            self._retrying(lambda store: store.copy(source, target))
        except PutConflict:  # on Google's service, obstore 0.9 copies only to a name that is free
            self.delete([target])
            self._retrying(lambda store: store.copy(source, target))

    def delete(self, keys: list[str]) -> None:
        try:
            self._retrying(lambda store: store.delete(keys))
        except FileNotFoundError:  # some services object to a missing key, and stop there
            for key in keys if len(keys) > 1 else ():
                self.delete([key])

    def delete_version(self, key: str, version: ObjectVersion) -> None:
        """Delete one version of a key that another writer may create again at once.

        A delete takes no condition, so it is retried only if that version is still there.
        """
        is_first = True

        def attempt() -> None:
            nonlocal is_first
            if is_first or ((meta := self.head(key)) and version_of(meta) == version):
                is_first = False
                try:
                    self._once(lambda store: store.delete([key]), TIMEOUTS[0], retries=False)
                except ConnectionError as failure:
                    raise TransientError(str(failure)) from None

        with_retries(attempt)

    def names(self, prefix: str) -> list[str]:
        found = self._retrying(lambda store: store.list_with_delimiter(prefix or None))
        paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
        return list({path.rpartition("/")[2] for path in paths if path != prefix})

    def objects(self, prefix: str) -> list[ObjectMeta]:
        found = self._retrying(lambda store: store.list(prefix or None, chunk_size=1000).collect())
        return [meta for meta in found if meta["path"] != prefix]

    def has_objects(self, prefix: str) -> bool:
        """Whether any object has the prefix. Unlike `names`, it ignores empty folders."""

        def request(store: Any) -> bool:
            batches = store.list(prefix or None, chunk_size=2)
            return any(meta["path"] != prefix for batch in batches for meta in batch)

        return self._retrying(request)

    def keys(self, prefix: str) -> list[str]:
        return [meta["path"] for meta in self.objects(prefix)]


def version_of(meta: PutResult) -> ObjectVersion:
    parts = {"e_tag": meta["e_tag"], "version": meta["version"]}
    return {name: value for name, value in parts.items() if value is not None}
