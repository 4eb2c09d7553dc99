"""A run's home: the folder that holds its checkpoints, its logs and its settings."""

from __future__ import annotations

import re

from .._places.protocol import Readable

CHECKPOINT_FOLDERS = ("checkpoints", "checkpoint", "ckpts", "ckpt")
"""The usual names of a subfolder for checkpoints alone, whose logs lie beside it."""


def last_name(path: str) -> str:
    """The last part of a path that a tool recorded, with either kind of slash."""
    return re.split(r"[\\/]", path.rstrip("\\/"))[-1]


def home_of(checkpoints: Readable) -> Readable:
    """The home of the run whose checkpoints lie in this folder."""
    is_below = last_name(checkpoints.path) in CHECKPOINT_FOLDERS
    return checkpoints.parent() if is_below else checkpoints
