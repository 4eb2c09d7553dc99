"""One commit of a repository on the Hugging Face Hub, through huggingface_hub."""

from __future__ import annotations

import errno
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...core._runtime.text import printable
from .._errors import CheckpointError, MissingError
from .._limits import require_count
from .http_client import TIMEOUT, Server, TransientError, cause_of, wait_asked, with_retries
from .http_file import WebFiles
from .local_files import File
from .protocol import Blob, Version

T = TypeVar("T")
Listing = dict[str, Version | None]
"""The files of a folder by name. A folder in it has no version."""

_ADVICE = "If it is private or gated, ask for access on its page, and sign in with: hf auth login"


class NoRevisionError(MissingError):
    """A repository has no branch, tag or commit of that name."""


def library() -> Any:
    try:
        return importlib.import_module("huggingface_hub")
    except ModuleNotFoundError as error:
        if error.name != "huggingface_hub":
            raise
        raise CheckpointError(
            "Reading from the Hub needs huggingface_hub: pip install 'pytree-nb[hub]'"
        ) from None


def _settings() -> Any:
    library()
    return importlib.import_module("huggingface_hub.constants")


def _session() -> object:
    return importlib.import_module("huggingface_hub.utils").get_session()


def _credentials() -> dict[str, str]:
    return dict(importlib.import_module("huggingface_hub.utils").build_hf_headers())


class Name(NamedTuple):
    """A repository's name. `kind` is "model", "dataset" or "space"."""

    kind: str
    id: str

    def __str__(self) -> str:
        return f"hf://{self.id}" if self.kind == "model" else f"hf://{self.kind}s/{self.id}"

    def revisions(self) -> dict[str, str]:
        """The commit of each branch and tag. In offline mode, those that the cache has."""
        if _settings().HF_HUB_OFFLINE:
            refs = _cache_of(self) / "refs"
            return {x.name: x.read_text().strip() for x in refs.glob("*") if x.is_file()}
        found = _ask(self, lambda api: api.list_repo_refs(self.id, repo_type=self.kind))
        return {ref.name: ref.target_commit for ref in (*found.tags, *found.branches)}


def _cache_of(name: Name) -> Path:
    """Its folder in the Hub's local cache, whose layout is documented."""
    return Path(_settings().HF_HUB_CACHE, f"{name.kind}s--{name.id.replace('/', '--')}")


def _ask(name: object, question: Callable[[Any], T]) -> T:
    """Call the Hub's API. Its errors become ours, without their text, which may quote a token."""
    api = library().HfApi()

    def attempt() -> T:
        try:
            return question(api)
        except Exception as error:
            failure = _failure(name, error)
        raise failure

    return with_retries(attempt)


def _failure(name: object, error: Exception) -> Exception:
    response = getattr(error, "response", None)
    if response is None:
        return TransientError(f"the Hub gave no sound answer ({cause_of(error)})")
    status, kind = response.status_code, type(error).__name__
    if status == 429 or status >= 500:
        return TransientError(f"the Hub answered {status}", wait_asked(response.headers))
    if kind == "RevisionNotFoundError":
        return NoRevisionError()
    if kind == "RepositoryNotFoundError" or status == 404:  # it answers 401 for a stranger
        return MissingError(f"The Hub has no {name} that you may see. Check its name. {_ADVICE}")
    return PermissionError(errno.EACCES, f"the Hub answered {status}. {_ADVICE}")


class Repository:
    """A repository as of the commit that `revision` means now. It pickles with that commit."""

    def __init__(self, name: Name, revision: str | None, commit: str | None = None) -> None:
        self.name, self.revision = name, revision
        self._files = WebFiles(Server(_session, _credentials, _ADVICE))
        self._endpoint: str = _settings().ENDPOINT
        self._offline: bool = _settings().HF_HUB_OFFLINE
        self._listings: dict[str, Listing] = {}
        self._commit = commit

    @property
    def commit(self) -> str:
        self._commit = self._commit or self._pin(self.revision or "main")
        return self._commit

    def _pin(self, revision: str) -> str:
        name, cached = self.name, self._cached_commit(revision)
        if self._offline:
            if cached is None:
                raise NoRevisionError(
                    f"The Hub's cache has no {name}@{printable(revision)}, and HF_HUB_OFFLINE "
                    "forbids asking the Hub."
                )
            return cached
        options = {"repo_type": name.kind, "revision": revision, "timeout": TIMEOUT}
        try:
            shown = f"{name}@{printable(revision)}" if self.revision else name
            return str(_ask(shown, lambda api: api.repo_info(name.id, **options).sha))
        except NoRevisionError:
            text = f"{name} has no branch, tag or commit {revision!r}."
            raise NoRevisionError(text) from None
        except ConnectionError as error:
            if cached is None:
                raise
            raise ConnectionError(
                error.errno,
                f"{error.strerror}. The cache may be old or lack files. To read it even so, set "
                f"HF_HUB_OFFLINE=1 before Python starts, or open {str(self._snapshot(cached))!r}",
            ) from None

    def _cached_commit(self, revision: str) -> str | None:
        ref = _cache_of(self.name) / "refs" / revision
        commit = ref.read_text().strip() if os.path.isfile(ref) else revision
        is_commit = re.fullmatch(r"[0-9a-f]{40}", commit)
        return commit if is_commit and self._snapshot(commit).is_dir() else None

    def _snapshot(self, commit: str) -> Path:
        return _cache_of(self.name) / "snapshots" / commit

    def listing(self, folder: str) -> Listing:
        """What lies directly in a folder; nothing if there is none."""
        if folder not in self._listings:
            above, _, last = folder.rpartition("/")
            if folder and self.listing(above).get(last, True) is not None:
                return {}
            self.list_below(folder, recursive=False)
        return self._listings[folder]

    def list_below(self, folder: str, *, recursive: bool) -> None:
        """Fetch a folder's listing and, if `recursive`, those of all below it in the same call."""
        commit, found = self.commit, {folder: Listing()}
        for key, version in (self._in_cache if self._offline else self._on_hub)(
            commit, folder, recursive
        ):
            above, _, last = key.rpartition("/")
            if last not in ("", ".", "..") and "\\" not in last:
                found.setdefault(above, {})[last] = version
        self._listings |= found

    def _on_hub(
        self, commit: str, folder: str, recursive: bool
    ) -> list[tuple[str, Version | None]]:
        def entries(api: Any) -> list[tuple[str, Version | None]]:
            options = {"recursive": recursive, "revision": commit, "repo_type": self.name.kind}
            return [
                (x.path, Version(x.size, x.blob_id) if hasattr(x, "blob_id") else None)
                for x in api.list_repo_tree(self.name.id, folder or None, **options)
            ]

        require_count(len(found := _ask(self.name, entries)))
        return found

    def _in_cache(self, commit: str, folder: str, deep: bool) -> list[tuple[str, Version | None]]:
        top = self._snapshot(commit)
        return [
            (
                x.relative_to(top).as_posix(),
                None if x.is_dir() else Version(x.stat().st_size, commit),
            )
            for x in (top / folder).glob("**/*" if deep else "*")
            if x.exists()
        ]

    def version(self, key: str) -> Version | None:
        folder, _, last = key.rpartition("/")
        return self.listing(folder).get(last)

    def cached(self, key: str) -> str | None:
        """The path of a file's whole copy in the Hub's local cache."""
        path, version = self._snapshot(self.commit) / key, self.version(key)
        whole = version and os.path.isfile(path) and path.stat().st_size == version.size
        return str(path) if whole else None

    def open(self, key: str, shown: str) -> Blob:
        if (version := self.version(key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file in the repository")
        if path := self.cached(key):
            return File(path)
        options = {"repo_type": self.name.kind, "revision": self.commit, "endpoint": self._endpoint}
        return self._files.get(library().hf_hub_url(self.name.id, key, **options), shown, version)
