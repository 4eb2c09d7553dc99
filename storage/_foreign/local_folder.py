"""The files of a folder, without following a link that leads out of it."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core._runtime.text import printable
from ...core._tree.branch import MAX_DEPTH
from .base import Refusal, Source, require_count


@dataclass(frozen=True)
class Folder:
    """`path` is absolute and holds no link. `shown` is for messages."""

    path: str
    shown: str

    def has(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self.path, name))

    def names(self) -> list[str]:
        """Without hidden ones, such as the `._model.safetensors` that macOS leaves on drives."""
        return sorted(name for name in os.listdir(self.path) if not name.startswith("."))

    def child(self, name: str) -> Folder:
        return Folder(self._resolved(name), os.path.join(self.shown, printable(name)))

    def _homes(self) -> Iterator[Path]:
        yield Path(self.path)
        # In Hugging Face's cache, <repository>/snapshots/<revision> holds links to shared blobs.
        for above in Path(self.path).parents:
            if above.name == "snapshots" and "--" in above.parent.name:
                yield from (above.parent / "blobs", above.parent.parent / "blobs")

    def _resolved(self, name: str) -> str:
        target = os.path.realpath(os.path.join(self.path, name))
        if not any(map(Path(target).is_relative_to, self._homes())):
            raise Refusal(
                f"points outside its folder at {name!r}, and nothing outside a checkpoint is "
                "read. If the link is your own, open its target, or copy that into the folder."
            )
        return target

    def file(self, name: str) -> Source:
        path = self._resolved(name)
        if not os.path.isfile(path):
            raise Refusal(f"lacks the file {name!r}; the download or copy may be incomplete.")
        return Source.at(path, os.path.join(self.shown, printable(name)))

    def files(self) -> dict[str, Source]:
        """Every file below, by its key. Messages about them name this folder."""
        found: dict[str, Source] = {}
        left = [""]
        while left:
            start = left.pop()
            if start.count("/") >= MAX_DEPTH:
                raise Refusal(f"is nested deeper than the limit of {MAX_DEPTH} levels.")
            for name in os.listdir(os.path.join(self.path, start)):
                key = start + name
                path = os.path.join(self.path, key)
                info = os.lstat(path)
                if stat.S_ISDIR(info.st_mode) and not getattr(info, "st_reparse_tag", 0) & 1 << 29:
                    left.append(key + "/")
                else:
                    path = path if stat.S_ISREG(info.st_mode) else self.file(key).path
                    found[key] = Source.at(path, self.shown)
            require_count(len(found) // 10)
        return found


def stored_bytes(files: dict[str, Source]) -> int:
    """Links to one file count once."""
    distinct: dict[Any, int] = {x.stamp if x.stamp[0] else x.path: x.size for x in files.values()}
    return sum(distinct.values())
