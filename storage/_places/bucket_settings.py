"""How to reach one bucket: the user's options, the cloud's variables and AWS's profiles."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from .._errors import CheckpointError, UsageError
from .bucket_failures import NO_CREDENTIALS, reason_of
from .protocol import Options, checked_options

_SECRET_NAME = re.compile(r"key|secret|token|password|sas|credential|header", re.IGNORECASE)
_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_OWN_CREDENTIALS = (
    r"access_key_id|skip_signature|credential_provider|web_identity|container_credentials"
)
_SIGNATURE_LIFE = 180
"""The seconds for which obstore may retry a request, since it reuses the first signature."""

_CONNECTIONS: dict[tuple[int, str, str, str], _Connection] = {}
_MAX_CONNECTIONS = 16


class _Connection:
    """The resolved options and obstore's stores for one bucket, cached between calls."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.stores: dict[tuple[float, bool], object] = {}


class BucketSettings:
    """Makes obstore's stores for a bucket, such as "s3://bucket"."""

    def __init__(self, root: str, options: Options) -> None:
        self.root = root
        self.options: dict[str, Any] = dict(checked_options(options))
        self.options.pop("headers", None)  # they are for a web server in the same call
        for name, value in self.options.items():
            if isinstance(value, str) and value != value.strip():  # obstore would panic
                raise UsageError(
                    f"The storage option {name} has a space or a line break at an end."
                )
        start = _VARIABLES[root.partition(":")[0]]
        variables = {k: v for k, v in os.environ.items() if k.startswith(start)}
        self._given = {**variables, **self.options, **self.options.get("config", {})}
        key = os.getpid(), root, repr(self.options), repr(variables)
        if (connection := _CONNECTIONS.get(key)) is None:
            if len(_CONNECTIONS) >= _MAX_CONNECTIONS:
                _CONNECTIONS.clear()
            connection = _CONNECTIONS[key] = _Connection(self._resolved())
        self._connection = connection

    def secrets(self) -> Iterator[str]:
        return _secrets_in(self._given)

    def _unusable(self, error: Exception) -> UsageError:
        reason = reason_of(error, self.secrets())
        return UsageError(f"The settings for {self.root} cannot be used: {reason}")

    def _is_given(self, pattern: str) -> bool:
        return any(re.search(pattern, name.lower()) for name in self._given)

    def _uses_profile(self) -> bool:
        """Whether to ask botocore for an AWS profile, since obstore reads only AWS's variables."""
        if not self.root.startswith("s3:") or self._is_given(_OWN_CREDENTIALS):
            return False
        files = [self._given.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")]
        if importlib.util.find_spec("botocore"):
            files.append(self._given.get("AWS_CONFIG_FILE", "~/.aws/config"))
        is_named = self._is_given(r"^aws_(default_)?profile$")
        return is_named or any(os.path.exists(os.path.expanduser(file)) for file in files)

    def _resolved(self) -> dict[str, Any]:
        try:
            profile = _profile() if self._uses_profile() else {}
        except Exception as error:
            failure = self._unusable(error)
        else:
            spelt = "^(aws_)?(default_)?{}(_url)?$".format
            options = {k: x for k, x in profile.items() if x and not self._is_given(spelt(k))}
            options |= self.options
            endpoints = (x for k, x in (self._given | options).items() if "endpoint" in k.lower())
            if any(str(x).startswith("http://") for x in endpoints):
                options["client_options"] = {"allow_http": True} | options.get("client_options", {})
            return options
        raise failure

    def store(self, seconds: float, *, retries: bool = True) -> object:
        """A store whose requests time out after `seconds`, unless the user has set a timeout."""
        stores = self._connection.stores
        if (store := stores.get((seconds, retries))) is None:
            store = stores[seconds, retries] = self._make(seconds, retries)
        return store

    def _make(self, seconds: float, retries: bool) -> object:
        try:
            from obstore.store import from_url
        except ImportError:
            raise CheckpointError(
                f"{self.root} needs obstore, which comes with pytree-nb's extra 'cloud'."
            ) from None
        options = dict(self._connection.options)
        # obstore must not retry after a timeout: `Client` does, with a longer one.
        window = {"retry_timeout": timedelta(seconds=min(seconds, _SIGNATURE_LIFE))}
        try:
            limit = {"timeout": timedelta(seconds=seconds)}
            options["client_options"] = limit | options.get("client_options", {})
            options["retry_config"] = window | (options.get("retry_config") or {})
            if not retries:
                options["retry_config"]["max_retries"] = 0
            return from_url(self.root, **options)
        except Exception as error:
            failure = self._unusable(error)
        raise failure

    def move_to(self, region: str) -> None:
        """Sign for this region from now on."""

        def without_region(options: Mapping[str, object]) -> dict[str, object]:
            return {k: x for k, x in options.items() if "region" not in k.lower()}

        options = self._connection.options
        config = {"config": without_region(options["config"])} if "config" in options else {}
        self._connection.options = without_region(options) | config | {"region": region}
        self._connection.stores = {}


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    """The texts under a name that suggests a secret, at any depth, and Google's key files."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_in(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, str) and len(value) > 3 and (is_secret or '"private_key"' in value):
        yield value


def _profile() -> dict[str, Any]:
    """obstore's options for the profile that AWS's own tools would use."""
    from botocore.session import Session

    session = Session()
    if (credentials := session.get_credentials()) is None:
        raise ValueError(NO_CREDENTIALS)

    def current() -> dict[str, object]:
        # Only botocore knows when they expire, so obstore must ask every time.
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC),
        }

    current()
    profile = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    return {
        "credential_provider": current,
        "region": session.get_config_variable("region"),
        "endpoint": os.environ.get("AWS_ENDPOINT_URL_S3")
        or services.get("s3", profile).get("endpoint_url"),
    }
