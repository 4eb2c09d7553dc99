"""GET requests that follow redirects, and the retry policy for all requests.

No credential leaves its host or enters an error.
"""

from __future__ import annotations

import errno
import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urljoin, urlsplit

from ...core._runtime.text import printable

if TYPE_CHECKING:
    from requests import Session

T = TypeVar("T")

TIMEOUT = 60
_PAUSES = (0.01, 0.25, 0.5, 1.0, 2.0)
"""The seconds before each retry. The first is short, since a reset connection is ordinary."""
_LONGEST_WAIT = 300
_MAX_REDIRECTS = 10
_CHUNK = 1 << 20
_CONNECTIONS = 32


class Response(NamedTuple):
    """A server's response, and the URL that gave it. `headers` is case-insensitive."""

    url: str
    status: int
    headers: Mapping[str, str]
    chunks: Iterator[bytes]


class TransientError(Exception):
    """A failure that a retry may cure, after at least `wait` seconds."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


@functools.cache
def _session_of(process: int) -> Session:
    from http.cookiejar import DefaultCookiePolicy

    import requests

    session = requests.Session()
    # A cookie that one URL earned with its credentials must not go along with another.
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session


def own_session() -> Session:
    """This process's session. A forked child must not use its parent's connections."""
    return _session_of(os.getpid())


@dataclass(frozen=True)
class Server:
    """The session and credentials for one host. It can be pickled if its functions can.

    Attributes:
        session: Gives a session of requests, or a client of httpx.
        credentials: Gives the headers that only this host may see.
        advice: What to tell a user whom the host refuses.
    """

    session: Callable[[], object]
    credentials: Callable[[], Mapping[str, str]]
    advice: str

    @contextmanager
    def get(self, home: str, url: str, headers: Mapping[str, str]) -> Iterator[Response]:
        """GET `url`, following redirects. Only the origin of `home` is sent the credentials."""
        for _ in range(_MAX_REDIRECTS):
            secret = self.credentials() if _origin(url) == _origin(home) else {}
            with _send(self.session(), url, {**secret, **headers}) as response:
                if not 300 <= response.status < 400 or "location" not in response.headers:
                    self._require_success(response)
                    yield response
                    return
                url = urljoin(url, response.headers["location"])
            if _origin(url)[0] not in ("https", _origin(home)[0]):
                raise OSError(errno.EPROTO, "it redirects to an address that is not HTTPS")
        raise OSError(errno.EPROTO, f"it redirects more than {_MAX_REDIRECTS} times")

    def _require_success(self, response: Response) -> None:
        status = response.status
        if status in (200, 206, 416):
            return
        name = {x.value: x.phrase for x in HTTPStatus}.get(status, "")
        host = printable(urlsplit(response.url).hostname or "")
        reason = f"{host} answered {status} {name}".strip()
        if status in (408, 429, 500, 502, 503, 504):
            raise TransientError(reason, retry_after(response.headers))
        if status in (401, 403):
            raise PermissionError(errno.EACCES, f"{reason}. {self.advice}")
        raise OSError(errno.ENOENT if status in (404, 410) else errno.EPROTO, reason)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


def retry_after(headers: Mapping[str, str]) -> int:
    """The seconds that a busy server asks us to wait. The Hub uses the header RateLimit."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*", headers.get("retry-after", ""))
    found = found or re.search(r"\br=0; *t=(\d{1,9})", headers.get("ratelimit", ""))
    return int(found[1]) if found else 0


@contextmanager
def _send(session: Any, url: str, headers: Mapping[str, str]) -> Iterator[Response]:
    """Send one request, through a session of requests or a client of httpx.

    Requests to the Hub use huggingface_hub's own session, which has the user's proxies and
    certificates. It is from requests before release 1.0, and from httpx after.
    """
    options = {"headers": {**headers, "Accept-Encoding": "identity"}, "timeout": TIMEOUT}
    with ExitStack() as stack:
        with _as_transient():
            if callable(session.stream):
                sent = session.stream("GET", url, follow_redirects=False, **options)
                raw = stack.enter_context(sent)
                chunks = raw.iter_bytes()
            else:
                # Without an `auth`, requests would put a login from .netrc in the place of ours.
                auth = (lambda x: x) if "authorization" in map(str.lower, headers) else None
                sent = session.get(url, stream=True, allow_redirects=False, auth=auth, **options)
                raw = stack.enter_context(sent)
                chunks = raw.iter_content(_CHUNK)
        yield Response(url, raw.status_code, raw.headers, _checked_chunks(chunks))


def _checked_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    with _as_transient():
        yield from chunks


@contextmanager
def _as_transient() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"the connection failed ({cause_of(error)})"
    else:
        return
    # Outside the handler, or the traceback would show the first error.
    raise TransientError(reason)


def cause_of(error: BaseException) -> str:
    """The system's message for a failed connection. A library's would quote URLs and headers."""
    cause: BaseException | None = error
    for _ in range(20):
        if isinstance(cause, OSError) and cause.errno and isinstance(cause.strerror, str):
            return printable(cause.strerror)
        cause = cause and (cause.__cause__ or cause.__context__)
    return type(error).__name__


def with_retries(attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Call `attempt` until it raises no `TransientError`, or else raise a ConnectionError.

    The count of failures starts again whenever `progress` has changed.
    """
    failures, done = 0, progress()
    while True:
        try:
            return attempt()
        except TransientError as failure:
            failures, done = failures + 1 if progress() == done else 1, progress()
            if failure.wait > _LONGEST_WAIT:
                reason = f"{failure}, and asks for a pause of {failure.wait:,} s"
                raise ConnectionError(errno.ECONNABORTED, reason) from None
            if failures > len(_PAUSES):
                raise ConnectionError(errno.ECONNABORTED, f"{failure}, {failures} times") from None
            time.sleep(max(failure.wait, _PAUSES[failures - 1]))
