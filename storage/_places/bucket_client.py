"""A bucket, through obstore. Its failures become OSErrors that hold no credential."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, TypedDict, TypeVar

from .._errors import CheckpointError, UsageError
from .protocol import Options

_SECRET_NAME = re.compile(r"key|secret|token|password|sas|credential", re.IGNORECASE)
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
_STORES: dict[tuple[int, str, str, str], object] = {}
_MOST_STORES = 16
_PAUSES = (0.01, 0.05, 0.25, 1.0)
_UPLOAD_MARK = "pytreeupload"  # Azure allows no dash in such a name, and some proxies no underscore

T = TypeVar("T")


class PutResult(TypedDict):
    """What obstore tells of an object that was written."""

    e_tag: str | None
    version: str | None


class ObjectMeta(PutResult):
    """What obstore tells of an object that is there."""

    path: str
    size: int


ObjectVersion = dict[str, str]
Condition = Literal["create", "overwrite"] | ObjectVersion
"""What a put must find: no object, anything, or one version."""


class Conflict(FileExistsError):
    """The condition of a put did not hold."""


class Client:
    """The requests to one bucket, such as "s3://bucket". It can be pickled, for an executor."""

    def __init__(self, root: str, options: Options) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise UsageError(f"storage_options= is a dict; got {type(options).__name__}.")
        self.root = root
        self._options: dict[str, Any] = dict(options or {})
        self._settings = {k: v for k, v in os.environ.items() if k.startswith(_CLOUD_VARIABLES)}
        # Connections and fetched credentials are worth keeping from one call to the next.
        key = os.getpid(), root, repr(self._options), repr(self._settings)
        if (store := _STORES.get(key)) is None:
            if len(_STORES) >= _MOST_STORES:
                _STORES.clear()
            store = _STORES[key] = self._connect()
        self._store = store

    def __reduce__(self) -> tuple[object, ...]:
        return Client, (self.root, self._options)

    def _connect(self) -> object:
        try:
            from obstore.store import from_url
        except ImportError:
            raise CheckpointError(
                f"{self.root} needs obstore, which comes with pytree-nb's extra 'cloud'."
            ) from None
        options = dict(self._options)
        given = {**self._settings, **options, **options.get("config", {})}
        plain = any(
            "endpoint" in k.lower() and str(v).startswith("http://") for k, v in given.items()
        )
        # obstore's own limit of 30 s covers the whole body, however slow the line.
        defaults = {"timeout": "10m"} | ({"allow_http": True} if plain else {})
        options["client_options"] = defaults | options.get("client_options", {})
        try:
            if self.root.startswith("s3:") and _uses_profile(given):
                from obstore.auth.boto3 import Boto3CredentialProvider

                options["credential_provider"] = Boto3CredentialProvider()
            return from_url(self.root, **options)
        except Exception as error:
            reason = self._reason(error)
        raise UsageError(f"The settings for {self.root} cannot be used: {reason}")

    def _reason(self, error: Exception) -> str:
        text = str(error).partition("\n\nDebug source")[0]
        if code := re.search(r"<Code>(\w+)</Code>", text):
            text = f"the server answered {code[1]}"  # the rest of its answer repeats the key
        text = re.sub(r"\?\S*", "", " ".join(text.split()))
        given = {**self._settings, **self._options, **self._options.get("config", {})}
        for name, value in given.items():
            if _SECRET_NAME.search(name) and isinstance(value, str) and len(value) > 3:
                text = text.replace(value, "***")
        return text[:400]

    def _failure(self, error: Exception) -> OSError:
        from obstore import exceptions as known

        reason = self._reason(error)
        if isinstance(error, known.AlreadyExistsError | known.PreconditionError):
            return Conflict(errno.EEXIST, "Another writer changed it")
        if "NoSuchBucket" in reason:
            return OSError(errno.ENXIO, "There is no such bucket")
        if isinstance(error, FileNotFoundError | known.NotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such object")
        refused = isinstance(error, known.PermissionDeniedError | known.UnauthenticatedError)
        if refused or "403 Forbidden" in str(error):
            return PermissionError(errno.EACCES, _denied(reason))
        if _broke_off(error):
            return ConnectionResetError(errno.ECONNRESET, f"The connection broke ({reason})")
        return ConnectionError(errno.ECONNABORTED, reason)

    def _once(self, request: Callable[[Any], T]) -> T:
        from obstore.exceptions import BaseError

        try:
            return request(self._store)
        except (BaseError, OSError, ValueError) as error:
            failure = self._failure(error)
        raise failure from None

    def _ask(self, request: Callable[[Any], T]) -> T:
        """Send it until a connection holds. So it must be harmless to do twice."""
        for pause in _PAUSES:
            with suppress(ConnectionResetError):
                return self._once(request)
            time.sleep(pause)
        return self._once(request)

    def head(self, key: str) -> ObjectMeta | None:
        try:
            meta: ObjectMeta = self._ask(lambda store: store.head(key))
        except FileNotFoundError:
            return None
        return meta

    def get(self, key: str, limit: int, **options: object) -> tuple[ObjectMeta, memoryview | None]:
        """What is known of an object, and its bytes unless they are more than `limit`."""

        def request(store: Any) -> tuple[ObjectMeta, memoryview | None]:
            result = store.get(key, options=options)
            meta, (start, end) = result.meta, result.range
            return meta, memoryview(result.bytes()) if end - start <= limit else None

        return self._ask(request)

    def put(self, key: str, data: bytes, mode: Condition = "overwrite") -> ObjectVersion:
        """Write an object if `mode` holds, and give its new version."""
        try:
            return version_of(self._ask(lambda s: s.put(key, data, mode=mode, use_multipart=False)))
        except Conflict:
            # A put whose answer was lost is sent again, and then conflicts with itself.
            try:
                meta, held = self.get(key, len(data))
            except FileNotFoundError:
                raise Conflict(errno.EEXIST, "Another writer changed it") from None
            if held is None or bytes(held) != bytes(data):
                raise
            return version_of(meta)

    def upload(self, key: str, parts: Callable[[], Iterator[bytes]], part_size: int) -> None:
        mark = {_UPLOAD_MARK: os.urandom(16).hex()}

        def request(store: Any) -> None:
            try:
                store.put(key, parts(), chunk_size=part_size, max_concurrency=8, attributes=mark)
            except Exception:
                # If only the last answer was lost, the object is there.
                if not mark.items() <= self._attributes(key).items():
                    raise

        self._ask(request)

    def _attributes(self, key: str) -> dict[str, str]:
        try:
            return dict(self._ask(lambda store: store.get(key, options={"head": True}).attributes))
        except OSError:
            return {}

    def copy(self, source: str, target: str) -> None:
        self._ask(lambda store: store.copy(source, target))

    def delete(self, keys: list[str]) -> None:
        try:
            self._ask(lambda store: store.delete(keys))
        except FileNotFoundError:  # some services object to a missing key, and stop there
            for key in keys if len(keys) > 1 else ():
                self.delete([key])

    def delete_version(self, key: str, version: ObjectVersion) -> None:
        """Delete a key that is at `version`, and that another writer may make anew at once.

        A delete takes no condition, so it is sent again only if that version is still there.
        """
        unrepeated = Client(self.root, self._options | {"retry_config": {"max_retries": 0}})
        for pause in _PAUSES:
            with suppress(ConnectionError):
                unrepeated._once(lambda store: store.delete([key]))
                return
            time.sleep(pause)
            if (meta := self.head(key)) is None or version_of(meta) != version:
                return

    def names(self, prefix: str) -> list[str]:
        found = self._ask(lambda store: store.list_with_delimiter(prefix or None))
        paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
        return list({path.rpartition("/")[2] for path in paths if path != prefix})

    def objects(self, prefix: str) -> list[ObjectMeta]:
        found = self._ask(lambda store: store.list(prefix or None, chunk_size=1000).collect())
        return [meta for meta in found if meta["path"] != prefix]

    def keys(self, prefix: str) -> list[str]:
        return [meta["path"] for meta in self.objects(prefix)]


def _broke_off(error: Exception) -> bool:
    """Whether a connection broke where obstore does not try again, or not to the end.

    It repeats no conditional put or delete after a reset, and no listing that was cut short.
    Resets are ordinary: MinIO hangs up after each put that it refuses.
    """
    text = " ".join(str(error).split())
    given_up = re.search(r"retries: (\d+), max_retries: \1,", text)
    return not given_up and ("kind: Interrupted" in text or "response body error" in text)


def version_of(meta: PutResult) -> ObjectVersion:
    parts = {"e_tag": meta["e_tag"], "version": meta["version"]}
    return {name: value for name, value in parts.items() if value is not None}


def _denied(reason: str) -> str:
    return f"Access was denied, so check the credentials and their permissions ({reason})"


def _uses_profile(given: Mapping[str, object]) -> bool:
    """obstore reads AWS's variables, but not its files of profiles. boto3 does."""
    own = r"access_key_id|skip_signature|credential_provider|web_identity|container_credentials"
    if any(re.search(own, name.lower()) for name in given):
        return False
    file = given.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    return "AWS_PROFILE" in given or os.path.exists(os.path.expanduser(str(file)))
