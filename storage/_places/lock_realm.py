"""Who shares a folder's locks. A free lock proves a writer dead only to those who share it."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

import xxhash

_DISKS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_MOUNTS, _BOOT = Path("/proc/self/mounts"), Path("/proc/sys/kernel/random/boot_id")
DISK, CLUSTER = "disk", "cluster"


def _mount_of(folder: str) -> tuple[str, set[str]]:
    """The type and the options of the file system, where Linux tells them."""
    try:
        lines = os.fsdecode(_MOUNTS.read_bytes()).split("\n")
    except OSError:
        return "", set()
    kind, options, longest = "", "", 0
    for _, point, own_kind, own_options, *_ in (line.split(" ") for line in lines if line):
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point).rstrip("/") + "/"
        if f"{folder}/".startswith(point) and len(point) >= longest:
            kind, options, longest = own_kind, own_options, len(point)
    return kind, set(options.split(","))


def is_fuse(folder: str) -> bool:
    return _mount_of(folder)[0].partition(".")[0] == "fuse"


def realm_of(folder: str) -> str:
    """A word that is the same for two processes only if their locks in `folder` meet."""
    kind, options = _mount_of(folder)
    if kind in _DISKS:
        return DISK
    if (
        (kind in ("nfs", "nfs4") and not options & {"nolock", "local_lock=flock", "local_lock=all"})
        or (kind == "lustre" and "flock" in options)
        or kind == "ceph"
    ):
        return CLUSTER
    # As with FUSE, each mount on each host may have locks of its own.
    host = _BOOT.read_text() if _BOOT.exists() else platform.node()
    return xxhash.xxh3_64_hexdigest(f"{host} {os.stat(folder).st_dev}".encode())
