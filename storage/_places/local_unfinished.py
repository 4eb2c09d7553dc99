"""Creating and deleting a folder file by file, on a mount that cannot rename one.

As in a bucket, the commit marker is written last and deleted first, and meanwhile an `UNFINISHED`
marker beside the folder hides it. A copy of a bucket may hold such markers too.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from . import local_files
from .local_lock import is_fuse
from .protocol import UNFINISHED, CommitMarker

SCRATCH = re.compile(r"\.pytree-tmp-(?:(\w+)-([0-9]{1,12})-)?[0-9a-f]{16}")
"""The name of a writer's temporary folder, with the realm of its lock and the time of its start."""

SCRATCH_LOCK = "lock"
# gcsfuse answers EMFILE for a folder with more objects than its --rename-dir-limit, 0 by default.
_CANNOT_RENAME = (errno.EMFILE, errno.EXDEV, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def cannot_rename(error: OSError, source: str) -> bool:
    return error.errno in _CANNOT_RENAME and os.path.isdir(source)


def _mark_of(target: str) -> Path:
    parent, name = os.path.split(target)
    return Path(parent, UNFINISHED + name)


def _is_whole(target: str, marker: CommitMarker) -> bool:
    return local_files.is_there(os.path.join(target, marker.key))


def is_unfinished(target: str, marker: CommitMarker) -> bool:
    return os.path.lexists(_mark_of(target)) and not _is_whole(target, marker)


def _mark(target: str, scratch: str) -> Path:
    with local_files.File.create(staged := os.path.join(scratch, os.urandom(8).hex())) as file:
        file.write(os.path.basename(scratch).encode(), 0)
        file.sync()
    local_files.rename_new(staged, str(mark := _mark_of(target)))
    local_files.sync_folder(str(mark.parent))
    return mark


def owner_of(target: str) -> str | None:
    """The temporary folder of the writer that marked `target`. A bucket's marker names none."""
    mark, held = _mark_of(target), bytearray(100)
    with suppress(FileNotFoundError), local_files.File(str(mark), follow=False) as file:
        if SCRATCH.fullmatch(name := held[: file.read_into(held, 0)].decode("latin-1")):
            return str(mark.with_name(name))
    return None


def revoke(scratch: str) -> None:
    """Delete a writer's temporary folder in place. If the writer is alive, its `move_in` fails."""
    Path(scratch, SCRATCH_LOCK).unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


def clear(target: str, marker: CommitMarker) -> None:
    """Delete what an unfinished write or deletion left at `target`, and nothing else."""
    if not os.path.lexists(mark := _mark_of(target)):
        return
    if (scratch := owner_of(target)) and not os.path.islink(scratch):
        revoke(scratch)
    found = [] if os.path.islink(target) else local_files.walk(target)
    if found and marker.key not in found[0][2] and not _is_whole(target, marker):
        if scratch is None and is_fuse(target):  # its cache may show a state that is long past
            raise OSError(
                errno.EBUSY,
                "Through this mount it looks like an unfinished save to the bucket. If it is "
                f"one, and no job is writing it, delete it and {mark.name} beside it",
            )
        for folder, _, names in reversed(found):
            for name in filter(marker.is_own, names):
                os.unlink(os.path.join(folder, name))
            with suppress(OSError):
                os.rmdir(folder)
    mark.unlink(missing_ok=True)


def move_in(staged: str, target: str, marker: CommitMarker) -> None:
    """As `rename_new`, file by file. `staged` lies in a writer's temporary folder."""
    mark = _mark(target, scratch := os.path.dirname(staged))
    if os.path.lexists(target) and (not os.path.isdir(target) or os.listdir(target)):
        mark.unlink()
        raise FileExistsError(errno.EEXIST, "File exists", target)
    last = os.path.join(staged, marker.key)
    has_marker = local_files.is_there(last)  # an exported model has none
    for folder, _, names in local_files.walk(staged):
        os.makedirs(there := target + folder[len(staged) :], exist_ok=True)
        for name in names:
            if (path := os.path.join(folder, name)) != last:
                os.rename(path, os.path.join(there, name))
        local_files.sync_folder(there)
    if not os.path.lexists(os.path.join(scratch, SCRATCH_LOCK)):
        raise OSError(errno.EBUSY, "It stalled, and another writer took over")
    if has_marker:
        os.rename(last, os.path.join(target, marker.key))
    local_files.sync_folder(target)
    with suppress(OSError):
        mark.unlink()


def move_out(target: str, scratch: str, marker: CommitMarker) -> None:
    """Delete a folder, which vanishes for readers at once."""
    _mark_of(target).unlink(missing_ok=True)
    mark = _mark(target, scratch)
    Path(target, marker.key).unlink(missing_ok=True)
    local_files.sync_folder(target)
    shutil.rmtree(target)
    mark.unlink()
