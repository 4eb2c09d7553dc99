"""What differs between two trees and has no row: their empty nodes, such as `None` and `{}`."""

from __future__ import annotations

import re

from ..core._analysis.diff import diff
from ..core._runtime.text import listing, plural
from ..core._state.selector import SelectorError
from ..storage._errors import CheckpointError
from .subjects import Subject
from .wire import RefusalError


def notice_of_empty_nodes(before: Subject, after: Subject) -> str | None:
    """A sentence that names those that differ, if any do."""
    old, new = before.leaves.empty, after.leaves.empty
    paths = [
        path
        for path in old | new
        if old.get(path) != new.get(path)
        and path not in before.leaves.index
        and path not in after.leaves.index
    ]
    if paths and (paths := _differing(before, after, paths)):
        count = plural(len(paths), "empty node differs", "empty nodes differ")
        return f"{count}, with no row here: {listing(paths, 5)}."
    return None


def _differing(before: Subject, after: Subject, paths: list[str]) -> list[str]:
    """`diff` knows which formats keep no empty nodes, and which nodes were only filled."""
    exactly = re.compile(rf"\A(?:{'|'.join(map(re.escape, paths))})\Z")
    try:
        found = diff(before.tree(), after.tree(), exactly)
    except SelectorError:
        return []
    except (CheckpointError, LookupError, RefusalError):  # a tree is gone
        return paths
    return [*found.changed, *found.renamed, *found.renamed.values(), *found.added, *found.removed]
