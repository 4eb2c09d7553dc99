"""What we worked out about other tools' steps, kept in the user's cache folder.

A step has a folder there, with one file for the state in which its own files were last seen. Each
line of that file is a key and a record, so that several processes can add to it without a lock.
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

_EDITION = "2"
"""To be changed with the records, or with any value that a format's reader gives."""


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("PYTREE_NB_CACHE") or platformdirs.user_cache_dir("pytree-nb"))


def _hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _state_of(place: Readable) -> object:
    """None if a change of the file would go unnoticed."""
    if place.is_local:  # the time of a change of status is one that no program can set back
        info = os.stat(place.path)
        return info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino
    version = place.version()
    return tuple(version) if version and version.tag is not None else None


class Cache:
    """Records by key, which hold for as long as some files stay as they are now.

    Args:
        about: The step's place, and a word for the kind of its records.
        files: Those on which the records depend.
    """

    def __init__(self, about: tuple[Readable, str], files: list[Readable]) -> None:
        self._file: Path | None = None
        self._records: dict[str, object] | None = None
        with suppress(FileNotFoundError):
            states = {file.path: _state_of(file) for file in files}
            if states and all(states.values()):
                step = _hashed([about[0].identity(), about[1]])
                self._file = cache_folder() / step / _hashed([_EDITION, sorted(states.items())])

    def __getstate__(self) -> dict[str, object]:
        """Only the process that opened the step uses its records."""
        return {"_file": None, "_records": None}

    def _loaded(self) -> dict[str, object]:
        if self._records is None:
            found: dict[str, object] = {}
            with suppress(OSError):
                for line in self._file.read_bytes().split(b"\n") if self._file else ():
                    if line[:16] == checksum(line[16:]).encode():  # a kill may tear a line
                        found |= json.loads(line[16:])
            self._records = found
        return self._records

    def get(self, key: str) -> object:
        return self._loaded().get(key)

    def keep(self, records: Mapping[str, object]) -> None:
        self._loaded().update(records)
        if self._file is None:
            return
        line = json.dumps(records, separators=(",", ":")).encode()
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
