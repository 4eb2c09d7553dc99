"""obstore's failures as OSErrors, which say what to do and hold no credential."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterable

from ...core._url_secrets import redacted
from .http_client import TransientError, own_session

NO_CREDENTIALS = (
    "No credentials were found. Log in with the cloud's own tool or, for a public bucket, pass "
    "storage_options={'skip_signature': True}"
)
_INSTANCE_SERVICES = r"/latest/api/token|/computeMetadata/v1/|/metadata/identity/oauth2/token"
_WRONG_REGION = r"redirect without LOCATION|AuthorizationHeaderMalformed"


class PutConflict(FileExistsError):
    """The condition of a put did not hold."""


class RequestTimeout(ConnectionError):
    """A request ran out of time."""


class WrongRegion(ConnectionError):
    """The bucket is in `region`, and the request may have been meant for another."""

    def __init__(self, region: str, is_certain: bool) -> None:
        advice = f"pass storage_options={{'region': {region!r}}}, and no other region's endpoint"
        doubt = "The server refused without a reason, as it does when credentials have expired. "
        text = f"The bucket is in {region}, so {advice}"
        super().__init__(errno.ECONNABORTED, text if is_certain else f"{doubt}If not: {text}")
        self.region = region


def _summary(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())


def reason_of(error: Exception, secrets: Iterable[str]) -> str:
    text = _summary(error)
    if code := re.search(r"<Code>(\w+)</Code>", text):
        text = f"the server answered {code[1]}"  # the rest of the response quotes the key
    for secret in filter(None, (" ".join(x.split()) for x in secrets)):
        text = text.replace(secret, "***")
    return redacted(re.sub(r"\?\S*", "", text))[:400]


def failure_of(error: Exception, secrets: Iterable[str]) -> OSError | TransientError:
    from obstore import exceptions as known

    reason, text = reason_of(error, secrets), " ".join(str(error).split())
    if re.search(_INSTANCE_SERVICES, text):
        return PermissionError(errno.EACCES, NO_CREDENTIALS)
    if isinstance(error, known.AlreadyExistsError | known.PreconditionError):
        return PutConflict(errno.EEXIST, "Another writer changed it")
    if re.search(r"NoSuchBucket|ContainerNotFound", reason):
        return OSError(errno.ENXIO, "There is no such bucket")
    if isinstance(error, FileNotFoundError | known.NotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object")
    refused = isinstance(error, known.PermissionDeniedError | known.UnauthenticatedError)
    if refused or "403 Forbidden" in text or "ExpiredToken" in reason:
        advice = "Access was denied, so check the credentials and their permissions"
        return PermissionError(errno.EACCES, f"{advice} ({reason})")
    is_certain = re.search(_WRONG_REGION, text) is not None
    # The response to a HEAD has no body that could name the cause.
    if (is_certain or _summary(error).endswith("400 Bad Request:")) and (region := _region(text)):
        return WrongRegion(region, is_certain)
    if re.search(r"kind: Timeout|TimedOut", text):
        return RequestTimeout(errno.ETIMEDOUT, f"The server did not answer in time ({reason})")
    if "429 Too Many Requests" in text:  # Google allows one write a second to an object
        return TransientError(f"The server has too many requests ({reason})")
    if _broke_off(text):
        return TransientError(f"The connection broke ({reason})")
    return ConnectionError(errno.ECONNABORTED, reason)


def _region(text: str) -> str | None:
    """A bucket's region. S3 sends it in a header that obstore hides, so we repeat the request."""
    from requests import RequestException

    session, url = own_session(), re.search(r"performing [A-Z]+ (https?://[^\s?]+)", text)
    try:
        found = session.head(url[1], timeout=30).headers.get("x-amz-bucket-region") if url else None
    except RequestException:
        return None
    return found if found and re.fullmatch(r"[\w-]{1,64}", found) else None


def _broke_off(text: str) -> bool:
    """Whether a connection broke, and obstore did not use up its retries on it.

    obstore does not retry a conditional put or a delete after a reset, nor a listing that was cut
    short. Resets are ordinary: MinIO hangs up after each put that it refuses.
    """
    given_up = re.search(r"retries: (\d+), max_retries: \1,", text)
    return not given_up and ("kind: Interrupted" in text or "response body error" in text)
