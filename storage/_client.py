"""A bucket, through obstore. Its failures become OSErrors that hold no credential."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ._errors import CheckpointError, UsageError

_SECRET_NAME = re.compile(r"key|secret|token|password|sas|credential", re.IGNORECASE)
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
_STORES: dict[Any, Any] = {}
_MOST_STORES = 16


class Conflict(FileExistsError):
    """The condition of a put did not hold."""


class Client:
    """`root` is like "s3://bucket". It can be pickled, for the workers of an executor."""

    def __init__(self, root: str, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise UsageError(f"storage_options= is a dict; got {type(options).__name__}.")
        self.root, self._options = root, dict(options or {})
        self._settings = {k: v for k, v in os.environ.items() if k.startswith(_CLOUD_VARIABLES)}
        # Connections and fetched credentials are worth keeping from one call to the next.
        key = os.getpid(), root, repr(self._options), repr(self._settings)
        if (store := _STORES.get(key)) is None:
            if len(_STORES) >= _MOST_STORES:
                _STORES.clear()
            store = _STORES[key] = self._connect()
        self._store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.root, self._options)

    def _connect(self) -> Any:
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

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        from obstore import exceptions as known

        failure: OSError
        try:
            yield self._store
            return
        except (known.AlreadyExistsError, known.PreconditionError):
            failure = Conflict(errno.EEXIST, "Another writer changed it")
        except (known.PermissionDeniedError, known.UnauthenticatedError) as error:
            failure = PermissionError(errno.EACCES, _denied(self._reason(error)))
        except (known.BaseError, OSError, ValueError) as error:
            reason = self._reason(error)
            if "NoSuchBucket" in reason:
                failure = OSError(errno.ENXIO, "There is no such bucket")
            elif isinstance(error, FileNotFoundError | known.NotFoundError):
                failure = FileNotFoundError(errno.ENOENT, "No such object")
            elif "403 Forbidden" in str(error):
                failure = PermissionError(errno.EACCES, _denied(reason))
            else:
                failure = ConnectionError(errno.ECONNABORTED, reason)
        failure.__suppress_context__ = True
        raise failure

    def head(self, key: str) -> dict[str, Any] | None:
        try:
            with self._asking() as store:
                return dict(store.head(key))
        except FileNotFoundError:
            return None

    def get(self, key: str, limit: int, **options: Any) -> tuple[dict[str, Any], memoryview | None]:
        """What is known of an object, and its bytes unless they are more than `limit`."""
        with self._asking() as store:
            result = store.get(key, options=options)
            meta, (start, end) = dict(result.meta), result.range
            return meta, memoryview(result.bytes()) if end - start <= limit else None

    def put(self, key: str, data: Any, mode: Any = "overwrite") -> dict[str, Any]:
        """Gives the new version. `mode` is "create", or the version that must still be there."""
        try:
            with self._asking() as store:
                return version_of(store.put(key, data, mode=mode, use_multipart=False))
        except Conflict:
            # A put whose answer was lost is sent again, and then conflicts with itself.
            try:
                meta, held = self.get(key, len(data))
            except FileNotFoundError:
                raise Conflict(errno.EEXIST, "Another writer changed it") from None
            if held is None or bytes(held) != bytes(data):
                raise
            return version_of(meta)

    def upload(self, key: str, parts: Iterator[Any], part_size: int) -> None:
        with self._asking() as store:
            store.put(key, parts, chunk_size=part_size, max_concurrency=8)

    def copy(self, source: str, target: str) -> None:
        with self._asking() as store:
            store.copy(source, target)

    def delete(self, keys: list[str]) -> None:
        try:
            with self._asking() as store:
                store.delete(keys)
        except FileNotFoundError:  # some services object to a missing key, and stop there
            for key in keys if len(keys) > 1 else ():
                self.delete([key])

    def names(self, prefix: str) -> list[str]:
        with self._asking() as store:
            found = store.list_with_delimiter(prefix or None)
        paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
        return list({path.rpartition("/")[2] for path in paths if path != prefix})

    def keys(self, prefix: str) -> list[str]:
        with self._asking() as store:
            found = store.list(prefix or None, chunk_size=1000).collect()
        return [meta["path"] for meta in found if meta["path"] != prefix]


def version_of(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {name: meta[name] for name in ("e_tag", "version") if meta[name] is not None}


def _denied(reason: str) -> str:
    return f"Access was denied, so check the credentials and their permissions ({reason})"


def _uses_profile(given: Mapping[str, Any]) -> bool:
    """obstore reads AWS's variables, but not its files of profiles. boto3 does."""
    own = r"access_key_id|skip_signature|credential_provider|web_identity|container_credentials"
    if any(re.search(own, name.lower()) for name in given):
        return False
    file = given.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    return "AWS_PROFILE" in given or os.path.exists(os.path.expanduser(file))
