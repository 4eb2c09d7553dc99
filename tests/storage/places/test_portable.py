"""The path that systems without POSIX calls take, forced here."""

import ast
import os
from pathlib import Path

import numpy as np
import pytest
from changes import FORMATS, SUFFIXES
from damage import outcome, saved

import pytree_nb as pt
from pytree_nb.storage._places import local_files

ROOT = Path(__file__).parents[3]
POSIX_MODULES = {"fcntl", "grp", "posix", "pwd", "resource", "termios"}
POSIX_NAMES = {"pread", "preadv", "pwrite", "pwritev", "readv", "writev", "fdatasync", "fork"} | {
    *("posix_fadvise", "posix_fallocate", "statvfs", "uname", "getuid", "sync", "lockf", "fchmod"),
    *("O_DIRECTORY", "O_NOFOLLOW", "O_NONBLOCK", "O_CLOEXEC", "O_SYNC"),
}


def _posix_only(file):
    found = set()
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names} & POSIX_MODULES
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module} & POSIX_MODULES
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "os":
            found |= {node.attr} & POSIX_NAMES
    return found


def test_only_one_file_uses_what_windows_lacks():
    files = [file for folder in ("core", "storage") for file in (ROOT / folder).rglob("*.py")]
    assert [file.name for file in files if _posix_only(file)] == ["posix_calls.py"]


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setattr(local_files, "posix", None)
    for name in ("pread", "preadv", "pwrite"):
        monkeypatch.delattr(os, name, raising=False)
    return monkeypatch


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_what_the_portable_path_writes_both_paths_read(format, compress, portable, tmp_path):
    source, _ = saved(tmp_path, format, compress, in_store=True)
    assert outcome(source) == "harmless"
    portable.undo()
    assert outcome(source) == "harmless"


@pytest.mark.parametrize("format", FORMATS)
def test_threads_that_share_a_file_position_do_not_mix_up_blocks(format, portable, tmp_path):
    portable.setattr(local_files, "_MOST_PER_CALL", 50_000)
    path, array = tmp_path / f"big{SUFFIXES[format]}", np.arange(2_500_000)
    pt.save(array, path)
    assert np.array_equal(pt.restore(path), array)


def test_the_portable_path_follows_no_link_out_of_a_checkpoint(portable, tmp_path):
    source, path = saved(tmp_path, "zarr")
    chunk = path / "layer/bias/c.0"
    chunk.symlink_to(chunk.rename(tmp_path / "outside"))
    with pytest.raises(pt.CorruptCheckpointError, match="is a link"):
        pt.restore(source)
