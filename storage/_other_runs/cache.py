"""The cache of statistics and other facts about other tools' steps, in the user's cache folder.

Each step has a folder there, with one file that is named by the versions of the step's own files.
Each line is a checksum and a JSON object, so several processes can append without a lock.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...core._runtime.text import printable
from ...core._warnings import warn
from .._native.manifest import checksum
from .._places.protocol import Readable

_CACHE_VERSION = "2"
"""Change this when the cached values change, or any value that a format's reader gives."""


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("PYTREE_NB_CACHE") or platformdirs.user_cache_dir("pytree-nb"))


def _hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _version_of(place: Readable) -> object:
    """A value that changes with the file. None if a change could go unnoticed."""
    if place.is_local:  # a program can set mtime back, but not ctime
        info = os.stat(place.path)
        return info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino
    version = place.version()
    return tuple(version) if version and version.tag is not None else None


class StepCache:
    """JSON values by key, valid for as long as some files do not change.

    Args:
        about: The step's place, and a name for the kind of values.
        files: The files on which the values depend.
    """

    def __init__(self, about: tuple[Readable, str], files: list[Readable]) -> None:
        self._file: Path | None = None
        self._values: dict[str, object] | None = None
        with suppress(FileNotFoundError):
            versions = {file.path: _version_of(file) for file in files}
            if versions and all(versions.values()):
                step = _hashed([about[0].identity(), about[1]])
                self._file = (
                    cache_folder() / step / _hashed([_CACHE_VERSION, sorted(versions.items())])
                )

    def __getstate__(self) -> dict[str, object]:
        """Only the process that opened the step uses its cache."""
        return {"_file": None, "_values": None}

    def _loaded(self) -> dict[str, object]:
        if self._values is None:
            found: dict[str, object] = {}
            with suppress(OSError):
                for line in self._file.read_bytes().split(b"\n") if self._file else ():
                    if line[:16] == checksum(line[16:]).encode():  # a kill may tear a line
                        found |= json.loads(line[16:])
            self._values = found
        return self._values

    def get(self, key: str) -> object:
        return self._loaded().get(key)

    def keep(self, values: Mapping[str, object]) -> None:
        self._loaded().update(values)
        if self._file is None:
            return
        line = json.dumps(values, separators=(",", ":")).encode()
        try:
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            for other in self._file.parent.iterdir():
                if other != self._file:
                    other.unlink(missing_ok=True)
            with self._file.open("ab", buffering=0) as file:
                file.write(b"\n" + checksum(line).encode() + line)
        except OSError as error:
            warn(
                f"Nothing can be cached in {printable(str(cache_folder()))} ({error.strerror}), so "
                "each look at this run reads it again. Set PYTREE_NB_CACHE to another folder."
            )
