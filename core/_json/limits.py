"""A limit, for writers and readers alike, on trees that are small in a file and huge in memory."""

from __future__ import annotations

from .._tree.branch import Branch
from .._tree.path_text import key_text, path_key

MAX_MEAN_PATH = 256
_FREE_PATH_TEXT = 16_000_000


def require_short_paths(root: Branch) -> None:
    """Refuse a tree whose paths are too long on average.

    A file stores a key once, but in memory it is repeated in the path of everything below it.
    """
    spare, waiting = _FREE_PATH_TEXT, [(root, 0)]
    while waiting:
        branch, above = waiting.pop()
        spare += (MAX_MEAN_PATH - above) * len(branch.children)
        for key, child in zip(branch.keys, branch.children, strict=False):
            if type(child) is Branch and child.children:
                waiting.append((child, above + 1 + len(key_text(path_key(key)))))
    if spare < 0:
        raise ValueError(
            f"the tree's paths are longer than the limit of {MAX_MEAN_PATH} characters on average"
        )
