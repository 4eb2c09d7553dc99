"""Temporary files, for values that must wait and should not take memory meanwhile."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref

import numpy as np

from .memory import as_bytes
from .spec import Array


class ScratchFile:
    """A temporary file with no name, so that not even a killed process leaves it behind.

    Its space is freed with the last reference to it.

    Args:
        contents: What an error calls the values in it.
    """

    def __init__(self, contents: str, folder: str | None = None) -> None:
        self.stream = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.process = os.getpid()  # after a fork, both would write at one shared position
        self.size = 0
        self._contents, self._folder, self._lock = contents, folder, threading.Lock()
        weakref.finalize(self, self.stream.close)

    def append(self, block: Array) -> int:
        """Write a C-contiguous array, and return its offset."""
        with self._lock:
            try:
                start = self.stream.seek(self.size)
                self.stream.write(as_bytes(block).data)
                self.stream.flush()
            except OSError as error:
                where = self._folder or f"{tempfile.gettempdir()}, or where TMPDIR says"
                error.add_note(f"{self._contents} wait in {where}.")
                raise
            self.size += block.nbytes
        return start

    def read(self, start: int, size: int) -> Array:
        with self._lock:
            self.stream.seek(start)
            return np.frombuffer(self.stream.read(size), np.uint8)
