"""Where things lie in an HDF5 file of ours: the locator of the manifest, and each chunk."""

from __future__ import annotations

import re

from ...core._arrays.grid import Box
from .manifest import Entry

SIGNATURE = b"\x89HDF\r\n\x1a\n"
LOCATOR_ATTRIBUTE = "pytree_nb"
LOCATOR = re.compile(rb"pytree-nb manifest ([0-9a-f]{16}) ([0-9a-f]{16}) ([0-9a-f]{16})")


def locator(offset: int, length: int, digest: str) -> str:
    """The text near the start of the file that says where the manifest is."""
    return f"pytree-nb manifest {offset:016x} {length:016x} {digest}"


def slab_offset(entry: Entry, box: Box) -> int:
    """Where a chunk of a contiguous dataset starts."""
    elements = 0
    for part, length in zip(box, entry.spec.shape, strict=True):
        elements = elements * length + part.start
    return (entry.offset or 0) + elements * entry.spec.dtype.itemsize
